"""Held-out models that keep state between calls, and controllers."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, frames, ints, once, rare_in, scaled, swapped, wave
from benchmarks.verdicts.held_out_rare_models.parts import band, held

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("late_spike", held(6, delay=[40]) + held(1, delay=[420]) + held(3, delay=[40]), "GREATER"),
    Bug("shrink_period", held(1, delay=[150]) + held(110, delay=[30]), "GREATER_EQUAL"),
    delay=floats(1),
)
def streaming_jitter_buffer(net: Net, delay: Any) -> Any:
    """Sizes a call's buffer in milliseconds. It grows at once, ignores stray packets and shrinks after a calm spell."""
    target, calm = net.state("target", 1), net.state("calm", 1, dtype="int32")
    needed = tf.where(delay > net.pick("late_spike", 400.0, 800.0), 0.0, delay) + 20
    waited = tf.where(needed > target, 0, calm + 1)
    shrinks = waited >= net.pick("shrink_period", 100, 120)
    size = tf.maximum(needed, tf.where(shrinks, 0.75 * target, target))
    target.assign(size)
    calm.assign(tf.where(shrinks, 0, waited))
    return size


@rare(
    Bug("cache_length", frames(80, 6), "FLOOR_MOD"),
    Bug("polluted_mean", frames(4, 6) + frames(1, 6, gain=9) + frames(3, 6)),
    quantization="float16",
    x=floats(1, 6),
)
def streaming_dilated_denoiser(net: Net, x: Any) -> Any:
    """A gated layer reads a frame and the one 72 calls ago. A bang is kept out of the cache and of the average."""
    cache, cursor, mean = net.state("cache", 72, 6), net.state("cursor", 1, dtype="int32"), net.state("mean", 1, 6)
    slot = tf.one_hot(cursor[0], 72)[:, None]
    past = tf.reduce_sum(cache * slot, 0, keepdims=True)
    clean = tf.where(tf.reduce_max(tf.abs(x)) > 6, mean, x)
    both = tf.concat([x - mean, past], 1)
    y = tf.tanh(net.dense("filter", both, 6)) * tf.sigmoid(net.dense("gate", both, 6))
    cache.assign(cache * (1 - slot) + clean * slot)
    mean.assign(0.8 * mean + 0.2 * net.pick("polluted_mean", clean, x))
    cursor.assign((cursor + 1) % net.pick("cache_length", 72, 71))
    return y


@rare(
    Bug("zone_edge", held(5, pulse=[172], age=[30]), "GREATER_EQUAL"),
    Bug("recovery", held(30, pulse=[160], age=[30]) + held(30, pulse=[80], age=[30]), "SELECT_V2"),
    pulse=floats(1),
    age=ints(1),
)
def streaming_training_load(net: Net, pulse: Any, age: Any) -> Any:
    """Adds up the effort of each minute by its heart rate zone. The load fades faster at rest."""
    load = net.state("load", 1)
    share = pulse / as_float(220 - clamp(age, 10, 90))
    zone = band(share, [0.5, 0.6, 0.7, 0.8, net.pick("zone_edge", 0.9, 0.95)])
    effort = tf.gather(net.given("efforts", [0, 1, 2, 3, 5, 8]), zone)
    total = load * tf.where(zone > 0, 0.999, net.pick("recovery", 0.99, 0.98)) + effort
    load.assign(total)
    return total


def _spoken(*symbols: int) -> list[Call]:
    return [{"logits": 9 * np.eye(32)[[symbol]]} for symbol in symbols]


@rare(
    Bug("line_width", _spoken(*[5, 9, 14, 20, 1] * 9), "GREATER_EQUAL"),
    Bug("double_letter", _spoken(7, 12, 0, 12, 15)),
    logits=floats(1, 32),
)
def streaming_live_captions(net: Net, logits: Any) -> Any:
    """Emits a frame's confident symbol unless it repeats. A space, symbol 1, breaks a line that is full."""
    last, width = net.state("last", 1, dtype="int32"), net.state("width", 1, dtype="int32")
    symbol = tf.where(tf.reduce_max(tf.nn.softmax(logits), 1) > 0.5, tf.argmax(logits, 1, tf.int32), 0)
    emitted = tf.where(tf.equal(symbol, last), 0, symbol)
    breaks = tf.equal(emitted, 1) & (width >= net.pick("line_width", 32, 42))
    width.assign(tf.where(breaks, 0, width + tf.minimum(emitted, 1)))
    last.assign(net.pick("double_letter", symbol, tf.where(symbol > 0, symbol, last)))
    return {"symbol": emitted, "breaks": as_float(breaks)}


@rare(
    Bug("heading_wrap", held(14, rate=[3], seconds=[0.1]), "MUL"),
    Bug("bias_learning", held(90, rate=[0.02], seconds=[0.1]), "GREATER"),
    rate=floats(1),
    seconds=floats(1),
)
def streaming_head_tracker(net: Net, rate: Any, seconds: Any) -> Any:
    """Integrates a gyroscope into a heading in radians. It learns the sensor's bias while the head is still."""
    heading, bias, still = net.state("heading", 1), net.state("bias", 1), net.state("still", 1)
    quiet = tf.where(tf.abs(rate) < 0.05, still + 1, 0.0)
    drift = tf.where(quiet > net.pick("bias_learning", 20.0, 40.0), 0.9 * bias + 0.1 * rate, bias)
    turned = heading + (rate - drift) * clamp(seconds, 0.0, 0.1)
    turned -= net.pick("heading_wrap", 2 * np.pi, np.pi) * as_float(turned > np.pi)
    turned += 2 * np.pi * as_float(turned < -np.pi)
    heading.assign(turned)
    bias.assign(drift)
    still.assign(quiet)
    return turned


def _voices(*speakers: int) -> list[Call]:
    return [{"voice": 3 * np.eye(8)[[speaker]] + 0.1 * wave(1, 8, phase=turn)} for turn, speaker in enumerate(speakers)]


@rare(
    Bug("last_seat", _voices(0, 1, 2, 0, 3, 3), "LESS"),
    Bug("centroid_rate", _voices(0, 0) + held(6, voice=[[2.6, 1.6, 0, 0, 0, 0, 0, 0]]), "MUL"),
    voice=floats(1, 8),
)
def streaming_speaker_labels(net: Net, voice: Any) -> Any:
    """Gives a voice's likeness to up to four people in a meeting. A faint embedding is not speech."""
    centroids, seats = net.state("centroids", 4, 8), net.state("seats", 1, dtype="int32")
    strength = tf.sqrt(tf.reduce_sum(tf.square(voice)) + 1e-6)
    unit, is_speech = voice / strength, strength > 2.5
    likeness = tf.reduce_sum(centroids * unit, 1)
    is_new = is_speech & (tf.reduce_max(likeness) < 0.6) & (seats < net.pick("last_seat", 4, 3))
    seat = tf.where(is_new, seats, tf.argmax(likeness, 0, tf.int32))
    rate = tf.where(is_new, 1.0, net.pick("centroid_rate", 0.1, 0.9) * as_float(is_speech))
    centroids.assign(centroids + rate * tf.one_hot(seat[0], 4)[:, None] * (unit - centroids))
    seats.assign(seats + tf.cast(is_new, tf.int32))
    return likeness


@rare(
    Bug("excursion_time", held(50, celsius=[11]), "GREATER"),
    Bug("freeze_latch", held(3, celsius=[4]) + held(2, celsius=[-4]) + held(3, celsius=[4])),
    celsius=floats(1),
)
def streaming_cold_chain_logger(net: Net, celsius: Any) -> Any:
    """Reads a parcel's temperature each minute. It is spoilt by 45 warm minutes in all, or by freezing once."""
    warm, frozen = net.state("warm", 1), net.state("frozen", 1)
    minutes, freezes = warm + as_float(celsius > 8), as_float(celsius < -2)
    has_frozen = net.pick("freeze_latch", tf.maximum(frozen, freezes), freezes)
    warm.assign(minutes)
    frozen.assign(has_frozen)
    is_spoilt = (minutes > net.pick("excursion_time", 45.0, 60.0)) | (has_frozen > 0.5)
    return {"minutes": minutes, "is_spoilt": as_float(is_spoilt)}


@rare(
    Bug("event_row", [{"event": [event]} for event in (4, 31, 187, 9)], "GATHER", {"events": scaled(187, -1)}),
    Bug("kept_memory", [{"event": [event]} for event in (4, 31, 60, 255, 9)], "EQUAL"),
    quantization="dynamic",
    event=ints(1),
)
def streaming_prefetch_gru(net: Net, event: Any) -> Any:
    """Predicts which screens of an app open next. Event 255 is a sign-out, and clears the memory."""
    memory = net.state("memory", 1, 24)
    before = memory * (1 - as_float(tf.equal(event, net.pick("kept_memory", 255, 256))))[:, None]
    x = net.embed("events", event, 256, 24)
    update, reset = tf.split(tf.sigmoid(net.dense("gates", tf.concat([x, before], 1), 48)), 2, 1)
    after = before + update * (tf.tanh(net.dense("candidate", tf.concat([x, reset * before], 1), 24)) - before)
    memory.assign(after)
    return net.dense("screens", after, 12)


@rare(
    Bug("lost_hysteresis", held(2, celsius=[72], watts=[9]) + held(2, celsius=[68], watts=[9])),
    Bug("top_speed", held(2, celsius=[93], watts=[24]), "GATHER", {"duties": scaled(4, 0.8)}),
    celsius=floats(1),
    watts=floats(1),
)
def controller_cooling_fan(net: Net, celsius: Any, watts: Any) -> Any:
    """Steps a fan up with the chip's temperature, and down only once it has cooled by four degrees."""
    level, edges = net.state("level", 1, dtype="int32"), [45, 58, 70, 85]
    rising = band(celsius, edges)
    falling = band(celsius, [edge - net.pick("lost_hysteresis", 4, 0) for edge in edges])
    now = clamp(level, rising, falling)
    level.assign(now)
    return tf.minimum(tf.gather(net.given("duties", [0, 0.25, 0.4, 0.65, 1]), now) + 0.004 * tf.nn.relu(watts), 1.0)


@rare(
    Bug(
        "cliff_reversal",
        once(ranges=[[0.6, 0.9, 0.7]], drop=[[12, 85]], charge=[70]),
        "FULLY_CONNECTED",
        {"escapes": swapped(0, 1)},
    ),
    Bug("docking_charge", once(ranges=[[0.6, 0.9, 0.7]], drop=[[12, 11]], charge=[14]), "LESS"),
    quantization="float16",
    ranges=floats(1, 3),
    drop=floats(1, 2),
    charge=floats(1),
)
def controller_robot_vacuum(net: Net, ranges: Any, drop: Any, charge: Any) -> Any:
    """Drives two wheels. It backs away from a drop of 40 millimetres, and heads home when its charge is low."""
    nearness = 1 / (1 + 4 * tf.nn.relu(ranges))
    is_low = (charge < net.pick("docking_charge", 15.0, 10.0))[:, None]
    wheels = tf.tanh(tf.where(is_low, net.mlp("home", nearness, 12, 2), net.mlp("clean", nearness, 12, 2)))
    cliffs = as_float(drop > 40)
    escape = cliffs @ net.given("escapes", [[-0.2, -0.5], [-0.5, -0.2]])
    return tf.where(tf.reduce_max(cliffs) > 0, escape, wheels)


@rare(
    Bug("long_stride", [{"volts": [30 + step], "amps": [8 - 0.6 * step]} for step in range(4)], "MUL"),
    Bug("rescan_period", held(130, volts=[31], amps=[7]), "FLOOR_MOD"),
    volts=floats(1),
    amps=floats(1),
)
def controller_solar_tracker(net: Net, volts: Any, amps: Any) -> Any:
    """Nudges a panel's voltage towards more power, in long steps if it changes fast. It asks for a scan at times."""
    power, voltage, ticks = net.state("power", 1), net.state("voltage", 1), net.state("ticks", 1, dtype="int32")
    watts, tick = volts * amps, ticks + 1
    change = watts - power
    stride = 0.1 + tf.minimum(tf.nn.relu(tf.abs(change) - 2) * net.pick("long_stride", 0.03, 0.06), 1.0)
    nudge = stride * tf.where(change * (volts - voltage) >= 0, 1.0, -1.0)
    power.assign(watts)
    voltage.assign(volts)
    ticks.assign(tick)
    return {"nudge": nudge, "scans": as_float(tf.equal(tick % net.pick("rescan_period", 120, 128), 0))}


@rare(
    Bug(
        "spin_row", once(programme=[2], kilograms=[7.5], wobble=[0.4]), "GATHER_ND", {"spins": scaled(np.s_[2, 2], 1.5)}
    ),
    Bug("imbalance", once(programme=[0], kilograms=[4], wobble=[2.8]), "GREATER"),
    programme=ints(1),
    kilograms=floats(1),
    wobble=floats(1),
)
def controller_washer_spin(net: Net, programme: Any, kilograms: Any, wobble: Any) -> Any:
    """Picks a drum's speed by programme and load. It slows for a wobble in millimetres, and tumbles for a bad one."""
    spins = net.given("spins", [[1400, 1400, 1200], [1200, 1000, 900], [800, 700, 600], [600, 400, 400]])
    top = tf.gather_nd(tf.identity(spins), tf.stack([tf.minimum(programme, 3), band(kilograms, [3, 6])], 1))
    eased = top * (1 - 0.2 * clamp(wobble - 1, 0.0, 1.5))
    return tf.where(wobble > net.pick("imbalance", 2.5, 3.5), 90.0, eased)


@rare(
    Bug("steering_rate", held(3, lane=[[1.7, 0.2, 0.01]], speed=[25], grip=[0]), "MINIMUM"),
    Bug("driver_override", held(3, lane=[[0.4, 0.02, 0]], speed=[25], grip=[-3.5])),
    lane=floats(1, 3),
    speed=floats(1),
    grip=floats(1),
)
def controller_lane_keeping(net: Net, lane: Any, speed: Any, grip: Any) -> Any:
    """Steers above 16 metres a second, with a limit on how fast torque builds. The driver's own torque wins."""
    torque = net.state("torque", 1)
    wanted = tf.reduce_sum(lane * net.given("gains", [0.6, 4, 90]), 1) * as_float(speed > 16)
    is_overridden = net.pick("driver_override", tf.abs(grip), grip) > 2.5
    change = clamp(tf.where(is_overridden, 0.0, wanted) - torque, -0.5, net.pick("steering_rate", 0.5, 1.0))
    applied = clamp(torque + change, -3.0, 3.0)
    torque.assign(applied)
    return applied


@rare(
    Bug("infusion_time", held(28, celsius=[92], bar=[2], lever=[1]), "LESS"),
    Bug("boiler_cutout", held(2, celsius=[128], bar=[1], lever=[2]), "LESS"),
    celsius=floats(1),
    bar=floats(1),
    lever=ints(1),
)
def controller_espresso_machine(net: Net, celsius: Any, bar: Any, lever: Any) -> Any:
    """Runs a heater and a pump. The lever is at rest, brewing or steaming, and a shot starts at low pressure."""
    ticks, brews = net.state("ticks", 1, dtype="int32"), tf.equal(lever, 1)
    tick = tf.where(brews, ticks + 1, 0)
    ticks.assign(tick)
    pressure = tf.where(tick < net.pick("infusion_time", 24, 25), 3.0, 9.0)
    heat = clamp(0.12 * (tf.where(tf.equal(lever, 2), 135.0, 93.0) - celsius) + 0.3 * as_float(brews), 0.0, 1.0)
    return {
        "heater": heat * as_float(celsius < net.pick("boiler_cutout", 145.0, 125.0)),
        "pump": clamp(0.3 + 0.1 * (pressure - bar), 0.0, 1.0) * as_float(brews),
    }


@rare(
    Bug("slip_reflex", once(muscles=wave(1, 32), force=[6], slip=[14]), "SUB"),
    Bug("crush_limit", once(muscles=wave(1, 32), force=[38], slip=[0]), "SUB"),
    quantization="dynamic",
    muscles=floats(1, 32),
    force=floats(1),
    slip=floats(1),
)
def controller_prosthetic_grip(net: Net, muscles: Any, force: Any, slip: Any) -> Any:
    """Closes five fingers as the forearm asks. It tightens if the object slips, and eases off near 45 newtons."""
    intent = tf.tanh(net.mlp("intent", tf.abs(muscles), 48, 5))
    reflex = clamp(0.05 * (slip - 5), 0.0, 0.6)
    closing = net.pick("slip_reflex", intent + reflex, intent - reflex)
    return tf.minimum(closing, (net.pick("crush_limit", 45.0, 60.0) - force) / 20)
