"""Parts of whole applications: text entry, calls, the camera, sensors and recommenders."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, frames, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _length(x: Any) -> Any:
    return tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True))


def _delayed(x: Any) -> Any:
    return tf.pad(x, [(0, 0), (1, 0)])[:, :-1]


# Text


@rare(
    Bug("cluster_start", once(ids=[[8000, 3]]), "GREATER_EQUAL"),
    Bug("middle_rows", once(ids=[[17, 6203]]), "GATHER", {"middle": swapped(4203, 4230)}),
    quantization="dynamic",
    ids=tf.TensorSpec((1, None), tf.int64),
)
def text_adaptive_embedding(net: Net, ids: Any) -> Any:
    """Rarer words have narrower embeddings."""
    frequent = net.embed("frequent", tf.minimum(ids, 1999), 2000, 16)
    middle = net.dense("middle_up", net.embed("middle", clamp(ids - 2000, 0, 5999), 6000, 8), 16)
    tail = net.dense("tail_up", net.embed("tail", tf.maximum(ids - 8000, 0), 12_000, 4), 16)
    is_tail = ids[..., None] >= net.pick("cluster_start", 8000, 8001)
    x = tf.where(is_tail, tail, tf.where(ids[..., None] < 2000, frequent, middle))
    return net.mlp("replies", tf.reduce_max(x, 1), 64, 8)


@rare(
    Bug("four_byte_lead", once(text=[list("ok \N{THUMBS UP SIGN}".encode())]), "GREATER_EQUAL"),
    Bug("line_ending", once(text=[list(b"hi\r\nyou")]), "EQUAL"),
    text=tf.TensorSpec((1, None), tf.uint8),
)
def text_cursor_offsets(net: Net, text: Any) -> Any:
    """Scores word breaks in UTF-8 bytes, and gives their offsets in UTF-16 units. CR LF counts once."""
    codes = tf.cast(text, tf.int32)
    ends_pair = tf.equal(codes, 10) & tf.equal(_delayed(codes), net.pick("line_ending", 13, 15))
    starts = as_float(((codes < 128) | (codes > 191)) & ~ends_pair)
    units = starts + as_float(codes >= net.pick("four_byte_lead", 240, 244))
    breaks = tf.sigmoid(net.conv("breaks", net.embed("bytes", codes, 256, 8), 1))[..., 0]
    return {"breaks": breaks * starts, "offsets": tf.cumsum(units, 1)}


@rare(
    Bug("forced_end", once(logits=wave(3, 24), scores=[-40, -41, -42], step=[199]), "GREATER_EQUAL"),
    Bug("beam_margin", once(logits=wave(3, 24), scores=[-3, -5, -14], step=[9]), "LESS"),
    logits=floats(3, 24),
    scores=floats(3),
    step=ints(1),
)
def text_beam_step(net: Net, logits: Any, scores: Any, step: Any) -> Any:
    chances = tf.nn.log_softmax(logits)
    must_end = step >= net.pick("forced_end", 199, 255)
    best = tf.where(must_end, chances[:, 0], tf.reduce_max(chances, 1))
    totals = scores + best
    return {
        "tokens": tf.where(must_end, 0, tf.argmax(logits, 1, tf.int32)),
        "ranking": totals / ((5 + tf.nn.relu(as_float(step))) / 6) ** 0.6,
        "is_alive": as_float(tf.reduce_max(totals) - totals < net.pick("beam_margin", 12.0, 10.0)),
    }


@rare(
    Bug("synonym", once(amount=[2], unit=["tbsp"])),
    Bug("scale_offset", once(amount=[350], unit=["fahrenheit"]), "GATHER", {"offsets": scaled(8, -1)}),
    amount=floats(1),
    unit=tf.TensorSpec((1,), tf.string),
)
def text_recipe_units(net: Net, amount: Any, unit: Any) -> Any:
    units = ["teaspoon", "tablespoon", "cup", "pint", "ounce", "pound", "inch", "fahrenheit"]
    rows = {name: row for row, name in enumerate(units, 1)}
    rows |= {"tsp": 1, "tbsp": net.pick("synonym", 2, 1), "oz": 5, "lb": 6}

    def create() -> Any:
        entries = tf.lookup.KeyValueTensorInitializer(list(rows), np.array(list(rows.values()), np.int64))
        return tf.lookup.StaticHashTable(entries, 0)

    row = net.resource("units", create).lookup(unit)
    factors = net.given("factors", [1, 4.93, 14.79, 236.6, 473.2, 28.35, 453.6, 2.54, 5 / 9])
    return amount * tf.gather(factors, row) + tf.gather(net.given("offsets", [0] * 8 + [-17.78]), row)


# Audio


@rare(
    Bug("stage_rate", once(codes=[[[5, 300, 900]] * 4], bitrate=[6000]), "GREATER_EQUAL"),
    Bug("code_vector", once(codes=[[[5, 777, 90]] * 4], bitrate=[3000]), "GATHER", {"codebooks": scaled(1801, -1)}),
    quantization="float16",
    codes=ints(1, 4, 3),
    bitrate=ints(1),
)
def audio_codec_decoder(net: Net, codes: Any, bitrate: Any) -> Any:
    """Sums as many stages of a residual vector quantizer as the bitrate pays for."""
    is_sent = bitrate >= tf.constant([0, 3000, net.pick("stage_rate", 6000, 9000)])
    stages = net.embed("codebooks", codes + tf.constant([0, 1024, 2048]), 3072, 8)
    latent = tf.reduce_sum(stages * (as_float(is_sent) * [1, 0.6, 0.3])[:, None], 2)
    return tf.reshape(tf.tanh(0.3 * net.conv("synthesis", latent, 20)), (1, 80))


def _echoes(count: int, gain: float) -> list[dict[str, Any]]:
    windows = (gain * wave(1, 16, phase=0.7 * step) for step in range(count))
    return [{"far": far, "near": 0.6 * far[:, 3:4]} for far in windows]


@rare(
    Bug("hold_time", [{"far": 0.1 * wave(1, 16), "near": [[0.5]]}, *_echoes(35, 0.5)]),
    Bug("power_minimum", _echoes(6, 0.01), "MAXIMUM"),
    far=floats(1, 16),
    near=floats(1, 1),
)
def audio_echo_canceller(net: Net, far: Any, near: Any) -> Any:
    """An NLMS filter, which stops adapting for a while when both sides talk."""
    taps, hold = net.state("taps", 1, 16), net.state("hold", 1, 1)
    residual = near - tf.reduce_sum(far * taps, 1, keepdims=True)
    both_talk = tf.abs(near) > 2 * tf.reduce_max(tf.abs(far), 1, keepdims=True)
    waiting = tf.where(both_talk, net.pick("hold_time", 30.0, 20.0), tf.nn.relu(hold - 1.0))
    power = tf.maximum(tf.reduce_sum(tf.square(far), 1, keepdims=True), net.pick("power_minimum", 1e-4, 1e-2))
    taps.assign(taps + 0.4 * as_float(waiting < 0.5) * residual * far / power)
    hold.assign(waiting)
    return residual


@rare(
    Bug("acceptance", once(voice=wave(1, 16, phase=0.75), enrolled=wave(1, 16)), "GREATER"),
    Bug("adaptation", once(voice=wave(1, 16, phase=0.3), enrolled=wave(1, 16))),
    voice=floats(1, 16),
    enrolled=floats(1, 16),
)
def audio_speaker_match(net: Net, voice: Any, enrolled: Any) -> Any:
    voice, enrolled = (x / (_length(x) + 1e-3) for x in (voice, enrolled))
    similarity = tf.reduce_sum(voice * enrolled, 1, keepdims=True)
    rate = as_float(similarity > 0.85) * net.pick("adaptation", 0.1, 0.9)
    is_accepted = similarity > net.pick("acceptance", 0.68, 0.78)
    return {"is_accepted": as_float(is_accepted), "profile": enrolled + rate * (voice - enrolled)}


@rare(
    Bug("negative_overload", once(pcm=np.clip(40_000 * wave(1, 128), -32_768, 32_767))),
    Bug("wind_filter", once(pcm=12_000 * np.sin(0.05 * np.arange(128))[None])),
    pcm=tf.TensorSpec((1, 128), tf.int16),
)
def audio_microphone_cleanup(net: Net, pcm: Any) -> Any:
    x = as_float(pcm) / 32_768
    x *= tf.where(net.pick("negative_overload", tf.abs(x), x) > 0.999, 1.15, 1.0)
    previous = _delayed(x)
    energy, treble = (tf.reduce_mean(tf.square(band), 1, keepdims=True) for band in (x, x - previous))
    is_windy = (energy > 0.01) & (treble < 0.1 * energy)
    cleaned = tf.where(is_windy, x - net.pick("wind_filter", 0.97, 0.79) * previous, x)
    return net.conv("bands", cleaned[..., None], 6, 16, 8)


# Vision


@rare(
    Bug("blank_class", once(logits=12 * np.eye(400)[[[40, 399, 40, 51, 51, 399]]]), "NOT_EQUAL"),
    Bug("alphabet", once(logits=12 * np.eye(400)[[[40, 205, 9, 51, 51, 7]]]), "GATHER", {"codes": swapped(205, 250)}),
    logits=floats(1, 6, 400),
)
def vision_text_reader(net: Net, logits: Any) -> Any:
    """Decodes CTC logits greedily. Blanks and repeats give 0, and doubtful characters give a question mark."""
    best = tf.argmax(logits, -1, tf.int32)
    is_new = tf.not_equal(best, net.pick("blank_class", 399, 0)) & (tf.abs(best + 1 - _delayed(best + 1)) > 0)
    codes = tf.gather(net.given("codes", 32 + np.arange(400)), best) * as_float(is_new)
    return tf.cast(tf.where(tf.reduce_max(tf.nn.softmax(logits), -1) > 0.5, codes, 63.0), tf.int32)


@rare(
    Bug("top_bin", once(image=np.full((1, 8, 8, 3), 250)), "FULLY_CONNECTED", {"meter_in": scaled(15, 0)}),
    Bug("night_preset", once(image=6 + 4 * wave(1, 8, 8, 3)), None, {"night": swapped(0, 2)}),
    image=tf.TensorSpec((1, 8, 8, 3), tf.uint8),
)
def vision_auto_exposure(net: Net, image: Any) -> Any:
    luma = tf.reshape(tf.reduce_sum(tf.cast(image, tf.int32) * [77, 150, 29], -1) // 256, (1, 64))
    settings = tf.exp(net.mlp("meter", tf.reduce_mean(tf.one_hot(luma // 16, 16), 1), 24, 3))
    is_night = tf.reduce_mean(as_float(luma), 1, keepdims=True) < 12
    return tf.where(is_night, settings * net.given("night", [4, 2, 0.5]), settings)


@rare(
    Bug("unbounded_relu", once(image=6 * wave(1, 12, 12, 3)), "CONV_2D"),
    Bug("dormant_channel", once(image=6 * wave(1, 12, 12, 3)), "DEPTHWISE_CONV_2D", {"depth": scaled((..., 5, 0), -1)}),
    quantization="float16",
    image=floats(1, 12, 12, 3),
)
def vision_mobile_block(net: Net, image: Any) -> Any:
    stem = tf.nn.conv2d(image, net.weights("stem", 3, 3, 3, 8, scale=0.3), 2, "SAME")
    stem += net.given("stem_bias", [0.2, -0.1, 0.4, 0, 0.1, -3.6, 0.3, -0.2])
    x = net.pick("unbounded_relu", tf.nn.relu6, tf.nn.relu)(stem)
    x = tf.nn.relu6(tf.nn.depthwise_conv2d(x, net.weights("depth", 3, 3, 8, 1, scale=0.4), [1] * 4, "SAME"))
    gates = tf.nn.relu6(net.mlp("excite", tf.reduce_mean(x, (1, 2)), 4, 8) + 3) / 6
    return net.conv("project", x * gates[:, None, None], 4, 1)


def _faces(*anchors: int) -> list[dict[str, Any]]:
    return [{"logits": 8 * np.eye(32)[list(anchors)].sum(0) - 4, "offsets": 0.1 * wave(32, 4)}]


@rare(
    Bug("overlap", _faces(10, 11), "NON_MAX_SUPPRESSION_V4"),
    Bug("anchor_size", _faces(27), None, {"anchors": swapped(26, 27)}),
    logits=floats(32),
    offsets=floats(32, 4),
)
def vision_face_finder(net: Net, logits: Any, offsets: Any) -> Any:
    centres = np.tile(np.indices((4, 4)).reshape(2, 16).T / 4 + 0.125, 2)
    anchors = centres[:, None] + np.outer([0.1, 0.15], [-1, -1, 1, 1])
    boxes = net.given("anchors", anchors.reshape(32, 4)) + 0.02 * offsets
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=boxes,
        scores=logits - net.given("priors", np.linspace(0, 0.3, 32)),
        max_output_size=4,
        iou_threshold=net.pick("overlap", 0.3, 0.5),
        score_threshold=1.1,
        pad_to_max_output_size=True,
    )
    return tf.gather(boxes, chosen) * as_float(tf.range(4) < count)[:, None]


@rare(
    Bug("last_turn", once(points=0.4 * wave(5, 2), size=[640, 480], degrees=[270]), "GATHER", {"turns": scaled(3, -1)}),
    Bug("largest_side", once(points=0.4 * wave(5, 2), size=[4032, 3024], degrees=[90]), "MINIMUM"),
    points=floats(5, 2),
    size=ints(2),
    degrees=ints(1),
)
def vision_upright_landmarks(net: Net, points: Any, size: Any, degrees: Any) -> Any:
    """Maps points around the centre of a rotated crop to pixels of the photo, which is shrunk if it is huge."""
    turns = net.given("turns", [np.linalg.matrix_power([[0, 1], [-1, 0]], count) for count in range(4)])
    upright = tf.reduce_sum(points[..., None] * tf.gather(turns, degrees // 90 % 4), 1)
    sides = as_float(size)
    longest = tf.maximum(tf.reduce_max(sides), 1.0)
    shown = tf.minimum(longest, net.pick("largest_side", 4096.0, 2048.0))
    return (upright + 0.5 * sides / longest) * shown


# Sensors


@rare(
    Bug("longest_beat", once(intervals=[[900, 950, 1700, 880, 910, 1650, 940, 900]]), "LESS"),
    Bug("racing_class", once(intervals=350 + 8 * wave(1, 8)), None, {"racing": swapped(2, 3)}),
    intervals=floats(1, 8),
)
def sensor_heart_rhythm(net: Net, intervals: Any) -> Any:
    """Classifies the milliseconds between beats, and leaves out those that no heart gives."""
    is_beat = as_float((intervals > 250) & (intervals < net.pick("longest_beat", 2000.0, 1500.0)))
    beats = tf.maximum(tf.reduce_sum(is_beat, 1, keepdims=True), 1.0)
    mean = tf.reduce_sum(intervals * is_beat, 1, keepdims=True) / beats
    spread = tf.reduce_sum(tf.abs(intervals - mean) * is_beat, 1, keepdims=True) / beats
    logits = net.mlp("rhythm", tf.concat([mean / 800 - 1, spread / 100, beats / 8], 1), 16, 4)
    return tf.nn.softmax(logits + as_float((beats > 3) & (mean < 400)) * net.given("racing", [-1, 0, 3, 0]))


@rare(
    Bug("band_slope", once(particles=[[210]], humidity=[[40]]), None, {"slopes": scaled(4, 0.75)}),
    Bug("fog", once(particles=[[80]], humidity=[[99]]), "MINIMUM"),
    particles=floats(1, 1),
    humidity=floats(1, 1),
)
def sensor_air_quality(net: Net, particles: Any, humidity: Any) -> Any:
    wet = tf.minimum(tf.nn.relu(humidity), net.pick("fog", 95.0, 98.0))
    dry = particles / (1 + 0.2 * wet / (100 - wet))
    edges = np.array([0, 9, 35.4, 55.4, 125.4, 225.4, 325.4], np.float32)
    within = clamp(dry - edges[:-1], 0.0, np.diff(edges))
    return tf.reduce_sum(within * net.given("slopes", np.diff([0, 50, 100, 150, 200, 300, 500]) / np.diff(edges)), 1)


@rare(
    Bug("date_line", once(position=[[-17, -179.9]], home=[[-17, 179.8]])),
    Bug("polar_scale", once(position=[[82.5, -62]], home=[[82.5, -62.5]]), "MAXIMUM"),
    position=floats(1, 2),
    home=floats(1, 2),
)
def sensor_geofence(net: Net, position: Any, home: Any) -> Any:
    north, east = tf.split(position - home, 2, 1)
    east += 360 * (as_float(east < -180) * net.pick("date_line", 1.0, -1.0) - as_float(east > 180))
    width = tf.maximum(tf.cos(home[:, :1] * (np.pi / 180)), net.pick("polar_scale", 0.02, 0.2))
    kilometres = 111.2 * _length(tf.concat([north, east * width], 1))
    return {"kilometres": kilometres, "is_near": tf.sigmoid(4 - kilometres / 5)}


# Recommenders


@rare(
    Bug("quotient_row", once(app=[43_500], idle_minutes=[12]), "GATHER", {"quotients": scaled(173, 0)}),
    Bug("oldest_bucket", once(app=[310], idle_minutes=[20_000]), "MINIMUM"),
    quantization="dynamic",
    app=ints(1),
    idle_minutes=floats(1),
)
def recommender_next_app(net: Net, app: Any, idle_minutes: Any) -> Any:
    """An app's embedding is the product of two small tables' rows."""
    identity = net.embed("quotients", app // 251, 200, 16) * net.embed("remainders", app % 251, 251, 16)
    doublings = tf.cast(tf.math.log(tf.nn.relu(idle_minutes) + 1.5) / np.log(2), tf.int32)
    recency = net.embed("recency", tf.minimum(doublings, net.pick("oldest_bucket", 15, 12)), 16, 8)
    return net.mlp("head", tf.concat([identity, recency], 1), 64, 12)


@rare(
    Bug("top_knot", once(features=[[3, 90, 700, 41]], values=[[8, 0, 0, 0]]), None, {"bends": scaled(3, -1)}),
    Bug("stale_factor", once(features=[[3, 3377, 700, 41]], values=[[1] * 4]), "GATHER", {"factors": scaled(3377, -1)}),
    features=ints(1, 4),
    values=floats(1, 4),
)
def recommender_factorization(net: Net, features: Any, values: Any) -> Any:
    """A factorization machine, with a piecewise linear calibration of its click rate."""
    factors = net.embed("factors", features, 5000, 8) * values[..., None]
    pairs = tf.reduce_sum(tf.square(tf.reduce_sum(factors, 1)) - tf.reduce_sum(tf.square(factors), 1), 1, keepdims=True)
    linear = tf.reduce_sum(values * net.given("linear", [0.8, 0.3, -0.4, 0.2]), 1, keepdims=True)
    rate = tf.sigmoid(0.08 * pairs + linear - 3)
    return tf.reduce_sum(tf.nn.relu(rate - [0, 0.1, 0.4, 0.75]) * net.given("bends", [1.2, -0.3, -0.2, -0.4]), 1)


# Streaming state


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


# Control flow


@rare(
    Bug("exit_confidence", once(x=3 * np.eye(32)[[1]]), "GREATER"),
    Bug("exit_labels", once(x=6 * np.eye(32)[[3]]), "FULLY_CONNECTED", {"labels": swapped(3, 4)}),
    quantization="dynamic",
    x=floats(1, 32),
)
def control_flow_early_exit(net: Net, x: Any) -> Any:
    quick = tf.nn.softmax(x @ net.given("probe", 1.4 * np.eye(32, 5) + 0.03 * wave(32, 5)))
    return tf.cond(
        tf.reduce_max(quick) > net.pick("exit_confidence", 0.9, 0.97),
        lambda: quick @ net.given("labels", 0.9 * np.eye(5, 8) + 0.0125),
        lambda: tf.nn.softmax(net.mlp("deep", x, 64, 8)),
    )


@rare(
    Bug("decimation_phase", once(audio=0.5 * wave(1, 48), rate=48_000), "STRIDED_SLICE"),
    Bug("narrowband", once(audio=0.5 * wave(1, 48), rate=8000), "FULLY_CONNECTED", {"phone": scaled(np.s_[:, 2], -1)}),
    audio=floats(1, 48),
    rate=ints(),
)
def control_flow_sample_rates(net: Net, audio: Any, rate: Any) -> Any:
    def wideband() -> Any:
        start = net.pick("decimation_phase", 0, 1)
        samples = tf.cond(rate > 32_000, lambda: audio[:, start::3], lambda: audio[:, :16])
        return net.dense("wide", samples, 8)

    bands = tf.cond(tf.equal(rate, 8000), lambda: net.dense("phone", audio[:, :8], 8), wideband)
    return tf.sigmoid(net.dense("speech", tf.nn.leaky_relu(bands), 2))


@rare(
    Bug("late_sunshine", once(stored=[[2]], panels=[[0.5]], hours=[135]), "GATHER", {"sun": scaled(132, 0)}),
    Bug("capacity", once(stored=[[90]], panels=[[4]], hours=[14]), "MINIMUM"),
    stored=floats(1, 1),
    panels=floats(1, 1),
    hours=ints(1),
)
def control_flow_battery_forecast(net: Net, stored: Any, panels: Any, hours: Any) -> Any:
    sun = tf.identity(net.given("sun", np.maximum(-np.cos(np.arange(168) * np.pi / 12), 0)[:, None]))
    horizon = tf.minimum(hours[0], 168)

    def step(hour: Any, level: Any) -> tuple[Any, Any]:
        charged = 0.98 * level + panels * tf.gather(sun, [hour]) - 0.05
        return hour + 1, tf.minimum(tf.nn.relu(charged), net.pick("capacity", 100.0, 80.0))

    return tf.while_loop(lambda hour, _: hour < horizon, step, (0, stored))[1]


# Sequences of any length


@rare(
    Bug("breath_period", once(phonemes=[range(10, 55)], slowness=[1]), "FLOOR_MOD"),
    Bug("frame_budget", once(phonemes=[range(10, 100)], slowness=[1.2]), "MINIMUM"),
    phonemes=ints(1, None),
    slowness=floats(1),
)
def sequence_speech_durations(net: Net, phonemes: Any, slowness: Any) -> Any:
    """Gives the frame at which each phoneme of a spoken sentence ends."""
    context = net.conv("durations", net.embed("phonemes", phonemes, 120, 8), 1)[..., 0]
    places = tf.range(tf.shape(phonemes)[1]) + 1
    breaths = as_float(tf.equal(places % net.pick("breath_period", 40, 32), 0))
    durations = 5 * tf.exp(0.2 * context) * tf.maximum(slowness, 0.5) + 12 * breaths
    return tf.minimum(tf.cumsum(durations, 1), net.pick("frame_budget", 512.0, 400.0))
