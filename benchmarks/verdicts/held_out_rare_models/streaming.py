"""Held-out models that keep state between calls."""

import functools
from typing import Any

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, frames, ints, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("longest_group", frames(125, 12, 2, 100), "GREATER_EQUAL"),
    Bug("shortest_scene", frames(9, 12, 2, 20) + frames(2, 12, 2, 180), "GREATER"),
    x=floats(1, 12),
)
def streaming_keyframe_picker(net: Net, x: Any) -> Any:
    """Takes the mean luma of a frame's blocks. It asks for a keyframe at a cut, or when one is overdue."""
    previous, age = net.state("previous", 1, 12), net.state("age", 1, 1)
    change = tf.abs(x - previous) @ net.given("attention", (1 + 0.3 * wave(12, 1)) / 12)
    waited = age + 1.0
    is_cut = (change >= 30) & (waited > net.pick("shortest_scene", 6.0, 12.0))
    is_key = as_float(is_cut | (waited >= net.pick("longest_group", 120.0, 128.0)))
    previous.assign(x)
    age.assign(waited * (1 - is_key))
    return {"change": change, "is_key": is_key}


@rare(
    Bug("reverse_wrap", [{"counters": [[count, count]]} for count in (60, 20, 65_516, 65_476)]),
    Bug("wheel_spin", [{"counters": [[count, count // 2]]} for count in (100, 500, 1200)], "MINIMUM"),
    counters=ints(1, 2),
)
def streaming_wheel_odometry(net: Net, counters: Any) -> Any:
    """Follows the 16-bit encoders of two wheels, and distrusts a wheel that turns too fast to grip."""
    previous, travel = net.state("previous", 1, 2), net.state("travel", 1, 2)
    counts = as_float(counters)
    change = counts - previous
    forwards = change + 65_536 * as_float(change < -32_768)
    ticks = net.pick("reverse_wrap", forwards - 65_536 * as_float(change > 32_767), forwards)
    gripping = clamp(ticks, -800.0, net.pick("wheel_spin", 800.0, 512.0))
    total = travel + gripping @ net.given("kinematics", [[2.5e-4, -1.7e-3], [2.5e-4, 1.7e-3]])
    previous.assign(counts)
    travel.assign(total)
    return {"metres": total[:, 0], "radians": total[:, 1]}


def _eyes(*spells: tuple[int, float]) -> list[Call]:
    return [{"eyes": [[openness, openness]]} for count, openness in spells for _ in range(count)]


@rare(
    Bug("microsleep", _eyes((20, 0.8), (40, 0.05)), "GREATER"),
    Bug("calibration_length", _eyes((100, 0.9), (55, 0.6)), "LESS_EQUAL"),
    eyes=floats(1, 2),
)
def streaming_driver_monitor(net: Net, eyes: Any) -> Any:
    """Learns how wide the driver's eyes open during the first frames, and warns if they stay shut."""
    usual, seen, shut = (net.state(name, 1, 1) for name in ("usual", "seen", "shut"))
    openness, count = tf.reduce_mean(eyes, 1, keepdims=True), seen + 1.0
    is_learning = as_float(count <= net.pick("calibration_length", 150.0, 100.0))
    baseline = usual + is_learning * (openness - usual) / count
    relative = openness / tf.maximum(baseline, 0.2)
    spell = (shut + 1.0) * as_float(relative < 0.3)
    for variable, value in ((usual, baseline), (seen, count), (shut, spell)):
        variable.assign(value)
    return {"openness": relative, "warns": as_float(spell > net.pick("microsleep", 30.0, 45.0))}


@rare(
    Bug("ladder_rung", [{"kbps": [[7600]], "buffered": [[12]]}] * 12, "GATHER", {"ladder": scaled(4, 0.75)}),
    Bug("full_buffer", [{"kbps": [[3300]], "buffered": [[28]]}] * 12, "GREATER"),
    kbps=floats(1, 1),
    buffered=floats(1, 1),
)
def streaming_bitrate_picker(net: Net, kbps: Any, buffered: Any) -> Any:
    """Picks a video's bitrate from two averages of the throughput. It climbs one rung at a time."""
    averages, rung = net.state("averages", 1, 2), net.state("rung", 1, dtype="int32")
    updated = averages + (kbps - averages) * [0.6, 0.3]
    share = tf.where(buffered > net.pick("full_buffer", 25.0, 40.0), 1.0, 0.8)
    rates = [300.0, 750.0, 1500.0, 3000.0, 5800.0, 12_000.0]
    budget = share * tf.reduce_min(updated, 1, keepdims=True)
    chosen = tf.minimum(tf.reduce_sum(tf.cast(budget >= tf.constant(rates[1:]), tf.int32), 1), rung + 1)
    averages.assign(updated)
    rung.assign(chosen)
    return {"budget": budget, "bitrate": tf.gather(net.given("ladder", rates), chosen)}


@rare(
    Bug("third_hour", frames(245, 8, 0.5), "GATHER", {"hours": swapped(2, 3)}),
    Bug("out_of_bed", frames(6, 8, 0.5) + frames(1, 8, 0.5, 5) + frames(2, 8, 0.5), "LESS"),
    quantization="dynamic",
    x=floats(1, 8),
)
def streaming_sleep_stager(net: Net, x: Any) -> Any:
    """A gated cell reads an epoch of 30 seconds. The first feature is motion, and much of it clears the memory."""
    memory, epochs = net.state("memory", 1, 32), net.state("epochs", 1, dtype="int32")
    epoch = epochs.read_value()
    kept = memory * as_float(x[:, :1] < net.pick("out_of_bed", 4.0, 8.0))
    joined = tf.concat([x, net.embed("hours", tf.minimum(epoch // 120, 9), 10, 4), kept], 1)
    gate = tf.sigmoid(net.dense("gate", joined, 32) - 1)
    updated = kept + gate * (tf.tanh(net.dense("candidate", joined, 32)) - kept)
    memory.assign(updated)
    epochs.assign(epoch + 1)
    return net.dense("stages", updated, 4)


@rare(
    Bug("day_length", frames(100, 1, 3, 4), "FLOOR_MOD"),
    Bug("burst_evidence", frames(8, 1, 2, 60), "GREATER"),
    x=floats(1, 1),
)
def streaming_water_meter(net: Net, x: Any) -> Any:
    """Takes the litres of each quarter of an hour. It adds up the day's use, and finds a burst pipe by CUSUM."""
    today, evidence = net.state("today", 1, 1), net.state("evidence", 1, 1)
    quarters = net.state("quarters", 1, dtype="int32")
    quarter, litres = quarters.read_value(), tf.nn.relu(x)
    used = today * as_float(tf.not_equal(quarter, 0)) + litres
    excess = tf.minimum(tf.nn.relu(evidence + litres - 25), 500.0)
    today.assign(used)
    evidence.assign(excess)
    quarters.assign((quarter + 1) % net.pick("day_length", 96, 97))
    return {"used": used, "shuts_valve": as_float(excess > net.pick("burst_evidence", 200.0, 255.0))}
