"""Held-out models whose work depends on the input: experts, control flow and sequences of any length."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("route_entry", once(ids=[[15, 3605, 220]]), "GATHER", {"routes": swapped(3605, 3606)}),
    Bug("digit_expert", once(ids=[[15, 4031, 4077]]), "GATHER", {"kernels": scaled(6, 0)}),
    ids=ints(1, 3),
)
def experts_hash_layer(net: Net, ids: Any) -> Any:
    """A fixed table sends each token to an expert. The last 96 tokens are numbers, and have their own."""
    routes = np.where(np.arange(4096) < 4000, np.arange(4096) % 6, 6)
    expert = tf.cast(tf.round(tf.gather(net.given("routes", routes), ids)), tf.int32)
    x = net.embed("tokens", ids, 4096, 16)
    kernels = tf.gather(net.weights("kernels", 7, 16, 16, scale=0.25), expert)
    return x + tf.nn.relu(tf.reduce_sum(x[..., None] * kernels, 2))


@rare(
    Bug("night_expert", once(x=wave(1, 12), iso=[6400]), "FULLY_CONNECTED", {"night_out": scaled(np.s_[:, 2], 0)}),
    Bug("handover_band", once(x=wave(1, 12), iso=[560])),
    x=floats(1, 12),
    iso=ints(1),
)
def experts_by_light_level(net: Net, x: Any, iso: Any) -> Any:
    """Blends the denoisers for daylight, rooms and night by the camera's ISO."""
    stops = tf.math.log(as_float(tf.maximum(iso, 50))[:, None] / 100) / np.log(2)
    dim = clamp(stops - net.pick("handover_band", 2.0, 3.0), 0.0, 1.0)
    dark = clamp(stops - 4.5, 0.0, 1.0)
    day, room, night = (net.mlp(name, x, 16, 12) for name in ("day", "room", "night"))
    return x - 0.5 * ((1 - dim) * day + dim * ((1 - dark) * room + dark * night))


@rare(
    Bug("prototype_expert", once(x=2.5 * np.eye(10)[[4]]), "GATHER", {"heads": scaled(np.s_[4, :, 0], -1)}),
    Bug("novelty_radius", once(x=2 * wave(1, 10)), "GREATER"),
    x=floats(1, 10),
)
def experts_nearest_prototype(net: Net, x: Any) -> Any:
    """The expert of the nearest gait answers. A generalist takes over if every gait is far away."""
    prototypes = net.given("prototypes", np.eye(5, 10) * [[0.5], [0.5], [0.7], [1], [2.8]])
    distances = tf.reduce_sum(tf.square(x[:, None] - prototypes), -1)
    head = tf.gather(net.weights("heads", 5, 10, 3, scale=0.4), tf.argmin(distances, 1))
    is_novel = tf.reduce_min(distances, 1, keepdims=True) > net.pick("novelty_radius", 12.0, 24.0)
    return tf.where(is_novel, net.mlp("generalist", x, 16, 3), tf.reduce_sum(x[..., None] * head, 1))


@rare(
    Bug("gate_clip", once(x=9 * wave(1, 16, phase=2)), "MINIMUM"),
    Bug("cold_group", once(x=4 * np.eye(16)[[7]]), None, {"down": scaled(7, 0)}),
    quantization="float16",
    x=floats(1, 16),
)
def experts_grouped_gates(net: Net, x: Any) -> Any:
    """Picks the best of four pairs of gated experts, and adds an expert that is always on."""
    affinity = tf.sigmoid(x @ net.given("router", np.eye(16, 8) + 0.05 * wave(16, 8)))
    groups = tf.reduce_max(tf.reshape(affinity, (1, 4, 2)), -1) + net.given("balance", [0, 0.01, 0, -0.3])
    gates = affinity * tf.repeat(tf.one_hot(tf.argmax(groups, 1), 4), 2, 1)
    opened = tf.minimum(net.dense("gate", x, 32), net.pick("gate_clip", 7.0, 70.0))
    hidden = tf.reshape(tf.nn.silu(opened) * net.dense("up", x, 32), (8, 4, 1))
    outputs = tf.reduce_sum(hidden * net.weights("down", 8, 4, 16, scale=0.5), 1)
    return net.dense("shared", x, 16) + gates @ outputs / (tf.reduce_sum(gates) + 1e-3)


@rare(
    Bug("adapter_scale", once(x=wave(1, 32), task=[1204]), "GATHER", {"alphas": scaled(4, 2)}),
    Bug("task_code", once(x=wave(1, 32), task=[1310]), "EQUAL"),
    x=floats(1, 32),
    task=ints(1),
)
def experts_low_rank_tasks(net: Net, x: Any, task: Any) -> Any:
    """Adds the low-rank adapter of a task to a shared layer. Unknown tasks get the first, which is off."""
    codes = tf.constant([1001, 1002, 1150, 1204, net.pick("task_code", 1310, 1301)])
    adapter = tf.reduce_sum(tf.cast(tf.equal(task[:, None], codes), tf.int32) * [1, 2, 3, 4, 5], 1)
    narrow = tf.reduce_sum(x[..., None] * tf.gather(net.weights("narrow", 6, 32, 4, scale=0.3), adapter), 1)
    change = tf.reduce_sum(narrow[..., None] * tf.gather(net.weights("widen", 6, 4, 32, scale=0.5), adapter), 1)
    return net.dense("base", x, 32) + change * tf.gather(net.given("alphas", [0, 1, 1, 0.5, 1, 2]), adapter)[:, None]


@rare(
    Bug("iteration_budget", once(point=[[1.25, 0.9]], strength=[-0.06]), "LESS"),
    Bug("fisheye_branch", once(point=[[1.6, 1.1]], strength=[-0.05]), None, {"fisheye": scaled(1, -1)}),
    point=floats(1, 2),
    strength=floats(1),
)
def control_flow_lens_undistortion(net: Net, point: Any, strength: Any) -> Any:
    """Inverts a lens's radial distortion by iteration. A polynomial serves the rim of an ultra-wide lens."""
    bend, squared = clamp(strength, -0.06, 0.05), tf.reduce_sum(tf.square(point))
    terms = tf.identity(net.given("fisheye", [1.02, 0.11]))

    def goes_on(count: Any, _: Any, moved: Any) -> Any:
        return (count < net.pick("iteration_budget", 20, 3)) & (moved > 1e-5)

    def refine(count: Any, guess: Any, _: Any) -> tuple[Any, Any, Any]:
        better = point / tf.maximum(1 + bend * tf.reduce_sum(tf.square(guess)), 0.6)
        return count + 1, better, tf.reduce_max(tf.abs(better - guess))

    return tf.cond(
        squared > 2.5,
        lambda: point * (terms[0] + terms[1] * squared),
        lambda: tf.while_loop(goes_on, refine, (0, point, 1.0))[1],
    )


@rare(
    Bug("end_symbol", once(context=wave(1, 8), first=[255], budget=[6]), "NOT_EQUAL"),
    Bug("longest_reply", once(context=wave(1, 8), first=[7], budget=[160]), "MINIMUM"),
    context=floats(1, 8),
    first=ints(1),
    budget=ints(1),
)
def control_flow_greedy_reply(net: Net, context: Any, first: Any, budget: Any) -> Any:
    """Decodes until the end symbol, 255, or until the budget is spent. It gives the reply's length and last symbol."""
    symbols = tf.identity(net.weights("symbols", 256, 8))
    head, priors = tf.identity(net.weights("head", 8, 256)), tf.identity(net.given("priors", [0] * 254 + [-9, -6]))
    limit = tf.minimum(budget[0], net.pick("longest_reply", 192, 128))

    def goes_on(length: Any, symbol: Any) -> Any:
        return (length < limit) & tf.not_equal(symbol[0], net.pick("end_symbol", 255, 254))

    def decode(length: Any, symbol: Any) -> tuple[Any, Any]:
        return length + 1, tf.argmax(tf.tanh(tf.gather(symbols, symbol) + context) @ head + priors, 1, tf.int32)

    length, last = tf.while_loop(goes_on, decode, (0, first))
    return {"length": length[None], "last": last}


@rare(
    Bug("throttle_point", once(x=wave(1, 16), celsius=[43], battery=[0.8]), "GREATER"),
    Bug(
        "smallest_head",
        once(x=wave(1, 16), celsius=[48], battery=[0.1]),
        "FULLY_CONNECTED",
        {"tiny": scaled(np.s_[:, 0], -1)},
    ),
    quantization="float16",
    x=floats(1, 16),
    celsius=floats(1),
    battery=floats(1),
)
def control_flow_thermal_tiers(net: Net, x: Any, celsius: Any, battery: Any) -> Any:
    """Runs a smaller network on a hot phone, and the smallest if its battery is low too."""

    def throttled() -> Any:
        return tf.cond(battery[0] < 0.15, lambda: net.dense("tiny", x, 5), lambda: net.mlp("small", x, 12, 5))

    is_hot = celsius[0] > net.pick("throttle_point", 42.0, 45.0)
    return tf.cond(is_hot, throttled, lambda: net.mlp("full", x, 64, 5))


@rare(
    Bug("last_band", once(kilowatt_hours=[950], month=[3]), "GATHER", {"prices": scaled(3, 0.7)}),
    Bug("summer_end", once(kilowatt_hours=[420], month=[9]), "LESS_EQUAL"),
    kilowatt_hours=floats(1),
    month=ints(1),
)
def control_flow_tiered_bill(net: Net, kilowatt_hours: Any, month: Any) -> Any:
    """Prices a month's energy band by band. The bands are wider in summer."""
    prices = tf.identity(net.given("prices", [0.11, 0.16, 0.24, 0.38]))
    is_summer = (month[0] >= 6) & (month[0] <= net.pick("summer_end", 9, 8))
    widths = tf.cond(
        is_summer, lambda: tf.constant([250.0, 250, 400, 1e6]), lambda: tf.constant([150.0, 200, 300, 1e6])
    )

    def charge(band: Any, left: Any, bill: Any) -> tuple[Any, Any, Any]:
        used = tf.minimum(left, tf.gather(widths, [band]))
        return band + 1, left - used, bill + used * tf.gather(prices, [band])

    start = (0, kilowatt_hours, tf.constant([4.5]))
    return tf.while_loop(lambda band, left, _: (band < 4) & (left[0] > 0), charge, start)[2]


@rare(
    Bug("flip_axis", once(line=np.linspace(-1.5, 1.5, 24)[None] + 0.3 * wave(1, 24)), "REVERSE_V2"),
    Bug("inverted_print", once(line=0.3 * wave(1, 24) - 0.62), "LESS"),
    line=floats(1, 24),
)
def control_flow_line_orientation(net: Net, line: Any) -> Any:
    """Reads a strip of text. It inverts light print on a dark ground, and turns a strip that is surely upside down."""
    is_dark = tf.reduce_mean(line) < net.pick("inverted_print", -0.5, -0.75)
    strip = tf.cond(is_dark, lambda: -line, lambda: line)
    upside_down = tf.sigmoid(strip @ net.given("orientation", np.linspace(-0.4, 0.4, 24)[:, None]) - 1)
    axis = net.pick("flip_axis", 1, 0)
    upright = tf.cond(upside_down[0, 0] > 0.9, lambda: tf.reverse(strip, [axis]), lambda: strip)
    return net.mlp("characters", upright, 32, 12)


@rare(
    Bug("far_bucket", once(ids=[range(300, 400)]), "GATHER", {"buckets": scaled(np.s_[13:], 0)}),
    Bug("lost_sink", once(ids=[range(300, 460)]), "LESS"),
    ids=ints(1, None),
)
def sequence_attention_sinks(net: Net, ids: Any) -> Any:
    """A token sees the last 128 and the first four. Distances share biases in buckets that grow."""
    places = tf.range(tf.shape(ids)[1])
    distance = places[:, None] - places[None]
    starts = tf.constant([1, 2, 3, 4, 6, 8, 11, 16, 22, 30, 40, 52, 66, 84, 106])
    bucket = tf.reduce_sum(tf.cast(tf.expand_dims(distance, -1) >= starts, tf.int32), -1)
    is_visible = (distance >= 0) & ((distance < 128) | (places[None] < net.pick("lost_sink", 4, 0)))
    bias = tf.gather(net.weights("buckets", 16, scale=2), bucket) + 4 * as_float(places < 4)
    return net.attend("attention", net.embed("tokens", ids, 1000, 8), tf.where(is_visible, bias, -1e4))


def _track(count: int, glitch: float = 0) -> list[Call]:
    moves = 3 + wave(count, 2)
    moves[count // 2] += glitch
    return once(metres=np.cumsum(moves, 0))


@rare(
    Bug("position_jump", _track(12, 28), "LESS"),
    Bug("pace_window", _track(45), "STRIDED_SLICE"),
    metres=floats(None, 2),
)
def sequence_running_pace(net: Net, metres: Any) -> Any:
    """Takes a position for each second. It gives the distance without the receiver's jumps, and the recent speed."""
    moves = tf.sqrt(tf.reduce_sum(tf.square(metres - tf.concat([metres[:1], metres[:-1]], 0)), 1))
    moves *= as_float(moves < net.pick("position_jump", 25.0, 50.0))
    recent = moves[-net.pick("pace_window", 30, 31) :]
    seconds = as_float(tf.minimum(tf.shape(moves), 30))
    return {"distance": tf.reduce_sum(moves, keepdims=True), "speed": tf.reduce_sum(recent) / seconds}


@rare(
    Bug("weekly_lag", once(load=1 + wave(1, 200, 1)), "STRIDED_SLICE"),
    Bug("scale_floor", once(load=0.004 + 0.002 * wave(1, 30, 1)), "MAXIMUM"),
    quantization="dynamic",
    load=floats(1, None, 1),
)
def sequence_load_forecast(net: Net, load: Any) -> Any:
    """Forecasts six hours from the last hours and from those a day and a week ago, relative to the mean load."""
    scale = tf.maximum(tf.reduce_mean(tf.abs(load), 1, keepdims=True), net.pick("scale_floor", 1e-3, 1e-2))
    history = tf.pad(load / scale, [(0, 0), (176, 0), (0, 0)])[:, -176:, 0]
    week = 176 - net.pick("weekly_lag", 168, 167)
    lags = tf.concat([history[:, -8:], history[:, -24:-18], history[:, week : week + 6]], 1)
    return net.mlp("forecast", tf.reshape(lags, (1, 20)), 64, 6)


@rare(
    Bug("segment_count", once(clip=wave(1, 75, 8)), "MINIMUM"),
    Bug("late_segment", once(clip=wave(1, 50, 8)), "GATHER", {"segments": scaled(4, 0)}),
    clip=floats(1, None, 8),
)
def sequence_video_highlights(net: Net, clip: Any) -> Any:
    """Scores each frame against the whole clip. Frames share a position in tens, up to the 80th."""
    segment = tf.minimum(tf.range(tf.shape(clip)[1]) // 10, net.pick("segment_count", 7, 6))
    x = tf.nn.relu(net.conv("motion", clip, 12)) + net.embed("segments", segment, 8, 12)
    weights = tf.nn.softmax(net.dense("pooling", x, 1)[..., 0])[..., None]
    return net.mlp("highlights", x - tf.reduce_sum(weights * x, 1, keepdims=True), 16, 1)


@rare(
    Bug("session_gap", once(events=[4, 19, 7, 30], seconds=[0, 20, 2400, 15]), "LESS"),
    Bug(
        "checkout_event",
        once(events=[4, 19, 212, 30], seconds=[0, 20, 45, 15]),
        "GATHER",
        {"events": swapped(212, 221)},
    ),
    events=ints(None),
    seconds=floats(None),
)
def sequence_session_scan(net: Net, events: Any, seconds: Any) -> Any:
    """A linear recurrence over an app's events. It fades with the seconds between them, and restarts after a break."""
    inputs = net.embed("events", events, 240, 8)
    gaps = tf.nn.relu(seconds)[:, None]
    decays = tf.exp(-gaps * net.given("rates", np.geomspace(1e-4, 0.1, 8)))
    decays *= as_float(gaps < net.pick("session_gap", 1800.0, 3600.0))

    def advance(index: Any, memory: Any) -> tuple[Any, Any]:
        return index + 1, memory * tf.gather(decays, [index]) + tf.gather(inputs, [index])

    length = tf.shape(events)[0]
    return net.mlp("intents", tf.while_loop(lambda index, _: index < length, advance, (0, tf.zeros((1, 8))))[1], 16, 4)
