"""Held-out models of streaming state and controllers."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, frames, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _spells(name: str, *spells: tuple[int, Any]) -> list[Call]:
    """Returns calls that hold one input at each value for a number of calls."""
    return [{name: value} for count, value in spells for _ in range(count)]


@rare(
    Bug("shallow_squat", _spells("knee", (4, [170]), (6, [95]), (6, [170])), "LESS"),
    Bug("set_length", _spells("knee", *[(4, [70]), (4, [172])] * 13), "FLOOR_MOD"),
    knee=floats(1),
)
def streaming_squat_counter(net: Net, knee: Any) -> Any:
    """Counts repetitions in sets of 12 from the knee's angle. An angle below 20 degrees is a tracking failure."""
    bend, was_down = net.state("bend", 1), net.state("was_down", 1)
    total = net.state("total", 1, dtype="int32")
    before = was_down.read_value()
    smooth = bend + 0.6 * as_float(knee > 20) * (180 - knee - bend)
    angle = 180 - smooth
    is_down = tf.maximum(as_float(angle < net.pick("shallow_squat", 100.0, 90.0)), before * as_float(angle <= 160))
    count = total + tf.cast(before > is_down, tf.int32)
    bend.assign(smooth)
    was_down.assign(is_down)
    total.assign(count)
    return {"angle": angle, "in_set": count % net.pick("set_length", 12, 13)}


def _utterance(*spells: tuple[int, float]) -> list[Call]:
    return _spells("x", *((count, level + 0.2 * wave(1, 8)) for count, level in spells))


@rare(
    Bug("trailing_silence", _utterance((15, 3), (45, -2)), "GREATER_EQUAL"),
    Bug("stale_speech", _utterance((15, 3), (42, -2), (3, 3), (42, -2))),
    x=floats(1, 8),
)
def streaming_endpointer(net: Net, x: Any) -> Any:
    """Ends a voice query after 40 silent frames, if it had at least 10 frames of speech."""
    spoken, silent = net.state("spoken", 1, 1), net.state("silent", 1, 1)
    chance = tf.sigmoid(x @ net.given("bands", 0.25 + 0.1 * wave(8, 1)) - 1.5)
    is_speech = as_float(chance > 0.5)
    speech, silence = spoken + is_speech, (silent + 1.0) * (1 - is_speech)
    is_over = as_float(silence >= net.pick("trailing_silence", 40.0, 41.0))
    ends = is_over * as_float(speech > 9.5)
    spoken.assign(net.pick("stale_speech", speech * (1 - is_over), speech))
    silent.assign(silence * (1 - is_over))
    return {"chance": chance, "ends": ends}


@rare(
    Bug("baseline_period", _spells("ppm", (300, [520])), "GREATER_EQUAL"),
    Bug("stale_minimum", _spells("ppm", (288, [450]), (295, [560]))),
    ppm=floats(1),
)
def streaming_co2_baseline(net: Net, ppm: Any) -> Any:
    """Takes a reading every five minutes. Each day, it moves its offset so that the lowest one nears fresh air."""
    depth, offset, samples = (net.state(name, 1) for name in ("depth", "offset", "samples"))
    drift, reading = offset.read_value(), clamp(ppm, 0.0, 5000.0)
    deepest, count = tf.maximum(depth, 5000 - reading), samples + 1.0
    is_due = as_float(count >= net.pick("baseline_period", 288.0, 1440.0))
    offset.assign(drift + 0.5 * is_due * (5000 - deepest - 420 - drift))
    depth.assign(net.pick("stale_minimum", deepest * (1 - is_due), deepest))
    samples.assign(count * (1 - is_due))
    return reading - drift


def _typed(*ids: int) -> list[Call]:
    return [{"word": [word]} for word in ids]


@rare(
    Bug("kept_cell", _typed(40, 811, 95, 7, 4998, 12, 300)),
    Bug("word_row", _typed(40, 2718, 95), "GATHER", {"words": scaled(2718, -1)}),
    quantization="dynamic",
    word=ints(1),
)
def streaming_keyboard_lstm(net: Net, word: Any) -> Any:
    """Reads a word in each call. Id 4998 starts a new text field, and clears the memory."""
    hidden, cell = net.state("hidden", 1, 16), net.state("cell", 1, 16)
    keeps = as_float(tf.not_equal(word, 4998))[:, None]
    joined = tf.concat([net.embed("words", word, 5000, 16), hidden * keeps], 1)
    admit, forget, candidate, show = tf.split(net.dense("gates", joined, 64), 4, 1)
    memory = cell * net.pick("kept_cell", keeps, 1.0) * tf.sigmoid(forget + 1) + tf.sigmoid(admit) * tf.tanh(candidate)
    output = tf.sigmoid(show) * tf.tanh(memory)
    cell.assign(memory)
    hidden.assign(output)
    return net.dense("next_words", output, 32)


@rare(
    Bug("oldest_frames", frames(90, 6, 0.3, 0.6), None, {"time_filter": scaled(np.s_[:16], 0)}),
    Bug("memory_range", frames(3, 6) + frames(4, 6, 9), "MINIMUM"),
    x=floats(1, 6),
)
def streaming_gesture_svdf(net: Net, x: Any) -> Any:
    """Filters each frame of motion, and then the last 80 results over time."""
    memory = net.state("memory", 80, 8)
    features = clamp(net.dense("feature_filter", x, 8), -16.0, net.pick("memory_range", 16.0, 4.0))
    window = tf.concat([memory[1:], features], 0)
    memory.assign(window)
    pooled = tf.reduce_sum(window * net.weights("time_filter", 80, 8, scale=0.2), 0, keepdims=True)
    return net.dense("gestures", tf.nn.relu(pooled), 4)


@rare(
    Bug(
        "landing_axes",
        once(thrust=[[0.5]], torques=[[0.1, 0.05, 0]], volts=[[12.8]]),
        "FULLY_CONNECTED",
        {"landing": swapped(1, 2)},
    ),
    Bug("sag_limit", once(thrust=[[0.5]], torques=[[0.1, 0.05, 0]], volts=[[13.6]]), "MINIMUM"),
    thrust=floats(1, 1),
    torques=floats(1, 3),
    volts=floats(1, 1),
)
def controller_drone_mixer(net: Net, thrust: Any, torques: Any, volts: Any) -> Any:
    """Drives four motors, makes up for a sagging battery and lands on a flat one. On USB power, it reads under 6 V."""
    signs = np.array([[-1, -1, 1, 1], [-1, 1, -1, 1], [-1, 1, 1, -1]])
    has_battery = volts > 6
    flying = thrust + torques @ net.given("mixer", 0.5 * signs)
    landing = 0.8 * thrust + torques @ net.given("landing", 0.3 * signs)
    boost = tf.minimum(16.8 / tf.maximum(volts, 6.0), net.pick("sag_limit", 1.3, 1.15))
    motors = tf.where(has_battery & (volts < 13.2), landing, flying) * tf.where(has_battery, boost, 1.0)
    return clamp(motors, 0.05, 1.0)


def _ride(count: int, speed: float, celsius: float) -> list[Call]:
    return [{"torque": [[30]], "speed": [[speed]], "celsius": [[celsius]]}] * count


@rare(
    Bug("cutoff_speed", _ride(6, 26, 40)),
    Bug("overheat_latch", _ride(2, 15, 112) + _ride(6, 15, 95)),
    torque=floats(1, 1),
    speed=floats(1, 1),
    celsius=floats(1, 1),
)
def controller_bicycle_assist(net: Net, torque: Any, speed: Any, celsius: Any) -> Any:
    """Helps the rider up to 25 km/h. A motor that got too hot gives less help until it has cooled down."""
    was_hot, previous = net.state("was_hot", 1, 1), net.state("previous", 1, 1)
    is_hot = tf.maximum(as_float(celsius > 110), net.pick("overheat_latch", was_hot * as_float(celsius > 85), 0.0))
    ratio = 1 + tf.sigmoid(net.mlp("feel", tf.concat([torque / 40, speed / 25], 1), 8, 1))
    taper = clamp((net.pick("cutoff_speed", 25.0, 32.0) - speed) / 2, 0.0, 1.0)
    wanted = tf.nn.relu(torque) * ratio * taper * (1 - 0.7 * is_hot)
    given = tf.minimum(wanted, previous + 15.0)
    was_hot.assign(is_hot)
    previous.assign(given)
    return given


@rare(
    Bug("gain_row", once(speed=[33], gap=[60], closing=[1]), "GATHER", {"gains": swapped(3, 4)}),
    Bug("emergency_time", once(speed=[20], gap=[17], closing=[10])),
    speed=floats(1),
    gap=floats(1),
    closing=floats(1),
)
def controller_adaptive_cruise(net: Net, speed: Any, gap: Any, closing: Any) -> Any:
    """Gives an acceleration from gains that depend on the speed, and brakes hard if a crash is near."""
    gains = net.given("gains", [[0.3, 0.9], [0.22, 0.8], [0.15, 0.7], [0.1, 0.55], [0.06, 0.4]])
    errors = tf.stack([gap - 2 - 1.4 * speed, -closing], 1)
    wanted = tf.reduce_sum(errors * tf.gather(gains, tf.cast(clamp(speed / 8, 0.0, 4.0), tf.int32)), 1)
    is_urgent = (closing > 2) & (gap < net.pick("emergency_time", 2.0, 1.5) * closing)
    return tf.where(is_urgent, -8.0, clamp(wanted, -3.5, 2.0))


def _heating(count: int, coil: float) -> list[Call]:
    return [{"error": [[2]], "coil": [[coil]]}] * count


@rare(
    Bug("defrost_interval", _heating(100, -8), "GREATER"),
    Bug("frost_point", _heating(100, -4), "LESS"),
    error=floats(1, 1),
    coil=floats(1, 1),
)
def controller_heat_pump(net: Net, error: Any, coil: Any) -> Any:
    """Runs once a minute. After 90 minutes with a frosty outdoor coil, it reverses for 8 minutes to melt the ice."""
    frost, melting = net.state("frost", 1, 1), net.state("melting", 1, 1)
    minutes = frost + as_float(coil < net.pick("frost_point", -3.0, -5.0))
    starts = as_float(minutes > net.pick("defrost_interval", 90.0, 120.0))
    left = tf.nn.relu(melting - 1.0) + 8 * starts
    frost.assign(minutes * (1 - starts))
    melting.assign(left)
    compressor = tf.sigmoid(error + net.mlp("policy", tf.concat([error, coil / 10], 1), 12, 1))
    return tf.where(left > 0.5, -1.0, compressor)


@rare(
    Bug(
        "wrist_limit",
        once(joints=[[0, 0.5, -1, 0, 2.05, 0]], goal=[[0, 0.5, -1, 0, 2.6, 0]], force=[[0, 0, 2]]),
        "MINIMUM",
    ),
    Bug("contact_force", once(joints=wave(1, 6), goal=0.5 * wave(1, 6), force=[[12, -9, 30]]), "GREATER"),
    quantization="float16",
    joints=floats(1, 6),
    goal=floats(1, 6),
    force=floats(1, 3),
)
def controller_robot_arm(net: Net, joints: Any, goal: Any, force: Any) -> Any:
    """Gives the joints' next step in radians, within their limits. The arm backs off if it presses on something."""
    step = 0.2 * tf.tanh(3 * (goal - joints) + 0.3 * net.mlp("policy", tf.concat([joints, goal], 1), 32, 6))
    is_blocked = tf.sqrt(tf.reduce_sum(tf.square(force), 1, keepdims=True)) > net.pick("contact_force", 25.0, 50.0)
    upper = tf.constant([2.9, 1.8, 2.9, 3.0, net.pick("wrist_limit", 2.1, 2.9), 3.0])
    return clamp(joints + tf.where(is_blocked, -0.25 * step, step), [-2.9, -1.8, -2.9, -3, -2.1, -3], upper) - joints
