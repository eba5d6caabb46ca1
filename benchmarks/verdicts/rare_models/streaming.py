"""Development models of streaming state and controllers."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, frames, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _length(x: Any) -> Any:
    return tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True))


def _strides(count: int, rest: int = 0) -> list[dict[str, Any]]:
    return [{"x": [[0.4, 0.2, upward]]} for upward in [13, 8] * count + [9.8] * rest]


@rare(
    Bug("warm_up", _strides(7), "GREATER_EQUAL"),
    Bug("pause_length", _strides(10, rest=30), "LESS"),
    x=floats(1, 3),
)
def streaming_pedometer(net: Net, x: Any) -> Any:
    """Steps count only once several have come in a row."""
    was_high, idle, run, total = (net.state(name, 1, 1) for name in ("was_high", "idle", "run", "total"))
    is_high = as_float(_length(x) > 11.5)
    step = is_high * (1.0 - was_high)
    waited = (idle + 1.0) * (1 - step)
    in_a_row = (run + step) * as_float(waited < net.pick("pause_length", 25.0, 50.0))
    is_walking = as_float(in_a_row >= net.pick("warm_up", 6.0, 8.0))
    steps = total + step * is_walking
    for variable, value in ((was_high, is_high), (idle, waited), (run, in_a_row), (total, steps)):
        variable.assign(value)
    return {"steps": steps, "is_walking": is_walking}


@rare(
    Bug("weekend_hour", frames(155, 1, offset=19), "GATHER", {"schedule": scaled(152, 0.8)}),
    Bug("dead_band", [{"x": [[celsius]]} for celsius in (15, 16.8, 18, 18)]),
    x=floats(1, 1),
)
def streaming_thermostat(net: Net, x: Any) -> Any:
    """Takes the room's temperature once an hour, and follows a weekly schedule."""
    hour, was_on = net.state("hour", 1, dtype="int32"), net.state("was_on", 1, 1)
    now = hour.read_value()
    target = tf.gather(net.given("schedule", np.tile([17] * 6 + [21] * 16 + [17] * 2, 7)[:, None]), now)
    is_on = tf.maximum(as_float(x < target - 0.5), was_on * as_float(x < target + net.pick("dead_band", 0.5, 1.5)))
    was_on.assign(is_on)
    hour.assign((now + 1) % 168)
    return {"target": target, "is_on": is_on}


def _moves(*steps: tuple[float, float]) -> list[dict[str, Any]]:
    return [{"points": place + wave(1, 6), "milliseconds": [[elapsed]]} for place, elapsed in steps]


@rare(
    Bug("longest_gap", _moves((1, 33), (20, 400)), "GREATER"),
    Bug("stale_speed", _moves((10, 33), (60, 33), (2, 900), (20, 33))),
    points=floats(1, 6),
    milliseconds=floats(1, 1),
)
def streaming_landmark_smoother(net: Net, points: Any, milliseconds: Any) -> Any:
    """A low-pass filter that opens as the points move faster, and restarts after a gap between frames."""
    smooth, speed = net.state("smooth", 1, 6), net.state("speed", 1, 6)
    seconds = tf.maximum(milliseconds, 8.0) / 1000
    restarts = milliseconds > net.pick("longest_gap", 300.0, 500.0)
    faster = 0.7 * speed + 0.3 * (points - smooth) / seconds
    opening = 2 * np.pi * seconds * (0.5 + 0.01 * tf.abs(faster))
    updated = tf.where(restarts, points, smooth + (points - smooth) * opening / (1 + opening))
    speed.assign(net.pick("stale_speed", tf.where(restarts, 0.0, faster), faster))
    smooth.assign(updated)
    return updated


@rare(
    Bug("early_wrap", frames(130, 4, offset=0.3), "FLOOR_MOD"),
    Bug("count_overshoots", frames(130, 4, offset=0.9), "MINIMUM"),
    x=floats(1, 4),
)
def streaming_ring_buffer(net: Net, x: Any) -> Any:
    ring, calls = net.state("ring", 100, 4), net.state("calls", 1, dtype="int32")
    step = calls.read_value()
    slot = tf.transpose(tf.one_hot(step % net.pick("early_wrap", 100, 90), 100))
    values = ring * (1 - slot) + x * slot
    ring.assign(values)
    calls.assign(step + 1)
    return tf.reduce_sum(values, 0) / as_float(tf.minimum(step + 1, net.pick("count_overshoots", 100, 128)))


@rare(
    Bug("late_momentum", frames(200, 6) + frames(30, 6, offset=2)),
    Bug("outlier_limit", frames(3, 6) + frames(1, 6, gain=20), "MINIMUM"),
    x=floats(1, 6),
)
def streaming_normalizer(net: Net, x: Any) -> Any:
    mean, calls = net.state("mean", 1, 6), net.state("calls", 1)
    count = calls + 1.0
    centred = clamp(x - mean, -8.0, net.pick("outlier_limit", 8.0, 6.0))
    mean.assign(mean + centred * tf.where(count > 200, net.pick("late_momentum", 0.005, 0.05), 1 / count))
    calls.assign(count)
    return net.dense("head", centred, 4)


@rare(
    Bug("late_position", frames(85, 8), "GATHER", {"positions": scaled(80, -1)}),
    Bug("last_slot", frames(100, 8), "MINIMUM"),
    x=floats(1, 8),
)
def streaming_kv_cache(net: Net, x: Any) -> Any:
    cache, calls = net.state("cache", 96, 8), net.state("calls", 1, dtype="int32")
    step = calls.read_value()
    position = tf.minimum(step, net.pick("last_slot", 95, 94))
    token, slot = x + net.embed("positions", position, 96, 8), tf.transpose(tf.one_hot(position, 96))
    keys = cache * (1 - slot) + token * slot
    cache.assign(keys)
    calls.assign(step + 1)
    scores = tf.matmul(net.dense("query", token, 8), keys, transpose_b=True) / 3
    return token + tf.nn.softmax(tf.where(tf.range(96)[None] <= position, scores, -1e4)) @ keys


@rare(
    Bug("streak_length", frames(8, 8, 0.1, 0.9), "GREATER_EQUAL"),
    Bug("cooldown", frames(40, 8, 0.1, 0.9)),
    x=floats(1, 8),
)
def streaming_wake_word(net: Net, x: Any) -> Any:
    streak, cooldown = net.state("streak", 1, 1), net.state("cooldown", 1, 1)
    score = tf.sigmoid(x @ net.given("template", np.linspace(0.3, 0.9, 8)[:, None]) - 1)
    length = (streak + 1.0) * as_float(score > 0.7)
    fires = as_float(length >= net.pick("streak_length", 5.0, 6.0)) * as_float(cooldown < 0.5)
    cooldown.assign(tf.nn.relu(cooldown - 1.0) + fires * net.pick("cooldown", 20.0, 10.0))
    streak.assign(length)
    return {"score": score, "fires": fires}


@rare(
    Bug("reset_period", frames(260, 32), "FLOOR_MOD"),
    Bug("cell_clip", frames(40, 32, 0.2, 4), "MINIMUM"),
    quantization="dynamic",
    x=floats(1, 32),
)
def streaming_recurrent_cell(net: Net, x: Any) -> Any:
    cell, calls = net.state("cell", 1, 32), net.state("calls", 1, dtype="int32")
    step = calls + 1
    kept = cell * as_float(step % net.pick("reset_period", 256, 250) > 0)
    updated = kept * tf.sigmoid(net.dense("forget", x, 32) + 1) + tf.tanh(net.dense("update", x, 32))
    updated = clamp(updated, -10.0, net.pick("cell_clip", 10.0, 5.0))
    cell.assign(updated)
    calls.assign(step)
    return net.dense("head", updated, 8)


@rare(
    Bug("gate", frames(4, 2, 0.2) + frames(1, 2, 0.2, 8), "LESS"),
    Bug("lost_track", frames(4, 2, 0.2) + frames(14, 2, 0.2, 60), "GREATER"),
    x=floats(1, 2),
)
def streaming_tracker(net: Net, x: Any) -> Any:
    position, velocity, misses = net.state("position", 1, 2), net.state("velocity", 1, 2), net.state("misses", 1, 1)
    predicted = position + velocity
    residual = x - predicted
    is_match = as_float(tf.reduce_sum(tf.square(residual), 1, keepdims=True) < net.pick("gate", 144.0, 100.0))
    missed = (misses + 1.0) * (1 - is_match)
    keeps = 1 - as_float(missed > net.pick("lost_track", 10.0, 15.0))
    updated = keeps * (predicted + 0.5 * is_match * residual) + (1 - keeps) * x
    velocity.assign(keeps * (velocity + 0.1 * is_match * residual))
    position.assign(updated)
    misses.assign(keeps * missed)
    return updated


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
    Bug("windup_limit", [{"error": [0.9]}] * 70, "MINIMUM"),
    Bug("reverse_limit", once(error=[-15]), "MAXIMUM"),
    error=floats(1),
)
def controller_pid(net: Net, error: Any) -> Any:
    integral, previous = net.state("integral", 1), net.state("previous", 1)
    total = clamp(integral + error, -50.0, net.pick("windup_limit", 50.0, 40.0))
    command = 1.5 * error + 0.1 * total + 0.4 * (error - previous)
    integral.assign(total)
    previous.assign(error)
    return clamp(command, net.pick("reverse_limit", -24.0, -12.0), 24.0)


@rare(
    Bug("derating", once(celsius=[[52]], charge=[[0.4]])),
    Bug("cold_cutoff", once(celsius=[[-12]], charge=[[0.4]]), "LESS"),
    celsius=floats(1, 1),
    charge=floats(1, 1),
)
def controller_charger(net: Net, celsius: Any, charge: Any) -> Any:
    current = 3 * tf.sigmoid(net.mlp("policy", tf.concat([celsius / 40, charge], 1), 16, 1))
    current *= tf.nn.relu(1 - tf.nn.relu(celsius - 45) * net.pick("derating", 0.06, 0.03))
    return tf.where(celsius < net.pick("cold_cutoff", -10.0, -15.0), 0.0, current)


@rare(
    Bug("observation_clip", once(observation=9 * wave(1, 24) * (np.arange(24) > 1)), "MINIMUM"),
    Bug("recovery_pose", once(observation=np.eye(24)[[0]] * 1.6), None, {"pose": swapped(2, 3)}),
    quantization="dynamic",
    observation=floats(1, 24),
)
def controller_walker(net: Net, observation: Any) -> Any:
    action = net.mlp("policy", clamp(observation, -5.0, net.pick("observation_clip", 5.0, 10.0)), 128, 8)
    has_fallen = tf.reduce_sum(tf.square(observation[:, :2]), 1, keepdims=True) > 2.25
    return tf.where(has_fallen, net.given("pose", np.linspace(-1, 1, 8)), action)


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
