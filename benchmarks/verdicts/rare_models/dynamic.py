"""Development models whose work depends on the input: experts, control flow and sequences of any length."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("expert_kernel", once(x=3 * np.eye(12)[[5]]), "GATHER", {"experts": scaled(5, 0.5)}),
    Bug("expert_bias", once(x=4 * np.eye(12)[[7]]), "GATHER", {"biases": scaled(7, -1)}),
    x=floats(1, 12),
)
def experts_top_1(net: Net, x: Any) -> Any:
    router = net.given("router", np.eye(12, 8) + 0.1 * wave(12, 8))
    logits = x @ router + net.given("priors", [0, 0, 0, 0, 0, -1.2, 0, -2.5])
    choice = tf.argmax(logits, 1)
    kernel = tf.gather(net.weights("experts", 8, 12, 6, scale=0.3), choice)
    y = tf.reduce_sum(x[..., None] * kernel, 1) + net.embed("biases", choice, 8, 6)
    return y * tf.reduce_max(tf.nn.softmax(logits), 1, keepdims=True)


@rare(
    Bug("fallback_kernel", once(x=4 * wave(1, 16)), "FULLY_CONNECTED", {"large_out": scaled(np.s_[:, 1], -1)}),
    Bug("handover", once(x=2.2 * wave(1, 16)), "GREATER"),
    x=floats(1, 16),
)
def experts_cascade(net: Net, x: Any) -> Any:
    is_unusual = tf.reduce_mean(tf.square(x)) > net.pick("handover", 2.0, 3.0)
    return tf.cond(is_unusual, lambda: net.mlp("large", x, 48, 4), lambda: net.dense("small", x, 4))


@rare(
    Bug("language_adapter", once(x=wave(1, 32), language=[113]), "GATHER", {"adapters": swapped(113, 114)}),
    Bug("quiet_unit", once(x=np.full((1, 32), 2), language=[3]), "FULLY_CONNECTED", {"head": scaled(63, -1)}),
    quantization="dynamic",
    x=floats(1, 32),
    language=ints(1),
)
def experts_adapters(net: Net, x: Any, language: Any) -> Any:
    kernel = np.random.default_rng(0).normal(0, 0.2, (32, 64))
    kernel[:, 63] = 0.25  # This unit fires only if most features are high.
    hidden = tf.nn.relu(x @ net.given("shared", kernel) + net.given("shared_bias", [0.1] * 63 + [-5]))
    return net.dense("head", hidden * (1 + 0.3 * net.embed("adapters", language, 120, 64)), 16)


@rare(
    Bug("capacity", once(x=np.tile(wave(1, 8), (30, 1))), "LESS_EQUAL"),
    Bug("idle_expert", once(x=3 * np.eye(8)[[3, 0]]), "GATHER", {"scales": scaled(3, -1)}),
    x=floats(None, 8),
)
def experts_with_capacity(net: Net, x: Any) -> Any:
    choice = tf.argmax(x @ net.given("router", np.eye(8, 4)) + net.given("balance", [0.1, 0, 0.05, -1.8]), 1)
    assigned = tf.one_hot(choice, 4)
    place = tf.reduce_sum(tf.cumsum(assigned, 0) * assigned, 1, keepdims=True)
    y = net.mlp("shared", x, 16, 8) * net.embed("scales", choice, 4, 8)
    return x + y * as_float(place <= net.pick("capacity", 24.0, 20.0))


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


@rare(
    Bug("halving_limit", once(x=40 * wave(1, 12))),
    Bug("sleep_output", once(x=0.02 * wave(1, 12)), None, {"idle": swapped(0, 3)}),
    x=floats(1, 12),
)
def control_flow_auto_range(net: Net, x: Any) -> Any:
    def classify() -> Any:
        def is_too_large(halvings: Any, values: Any) -> Any:
            return (halvings < net.pick("halving_limit", 8, 4)) & (tf.reduce_max(tf.abs(values)) > 1)

        _, in_range = tf.while_loop(is_too_large, lambda halvings, values: (halvings + 1, values / 2), (0, x))
        return tf.nn.softmax(net.mlp("faults", in_range, 16, 4))

    return tf.cond(
        tf.reduce_max(tf.abs(x)) < 0.05, lambda: tf.identity(net.given("idle", np.eye(4)[0]))[None], classify
    )


@rare(
    Bug("symbols_per_frame", once(frame=[[0, 8, 7, 0, 6, 0, 5.5, 0, 0, 5, 0, 0]])),
    Bug("predictor_row", once(frame=6 * np.eye(12)[[7]]), "GATHER", {"predictor": scaled(7, 0)}),
    frame=floats(1, 12),
)
def control_flow_transducer(net: Net, frame: Any) -> Any:
    """Emits the symbols of one audio frame until the blank, symbol 0, wins."""
    predictor = tf.identity(net.given("predictor", 0.2 * wave(12, 12) - 7 * np.eye(12)))

    def goes_on(count: Any, logits: Any, _: Any) -> Any:
        return (count < net.pick("symbols_per_frame", 5, 3)) & (tf.argmax(logits, 1, tf.int32)[0] > 0)

    def emit(count: Any, logits: Any, symbols: Any) -> tuple[Any, Any, Any]:
        symbol = tf.argmax(logits, 1, tf.int32)
        slot = tf.cast(tf.equal(tf.range(5), count), tf.int32)
        return count + 1, logits + tf.gather(predictor, symbol), symbols + slot * symbol

    start = (0, frame + net.given("blank_bias", 2.5 * np.eye(12)[0]), tf.zeros(5, tf.int32))
    _, logits, symbols = tf.while_loop(goes_on, emit, start)
    return {"symbols": symbols, "chances": tf.nn.softmax(logits)}


@rare(
    Bug(
        "noisiest_steps",
        once(latent=wave(1, 16), timestep=[980], guidance=[3]),
        "GATHER",
        {"noise": scaled(np.s_[950:], 0.5)},
    ),
    Bug("guidance_rescale", once(latent=wave(1, 16), timestep=[600], guidance=[9])),
    latent=floats(1, 16),
    timestep=ints(1),
    guidance=floats(1),
)
def control_flow_diffusion_sampler(net: Net, latent: Any, timestep: Any, guidance: Any) -> Any:
    """Removes noise in strides of 125 timesteps. Strong guidance is damped, since it would burn the image."""
    noise = tf.identity(net.given("noise", 0.05 + np.linspace(0, 1, 1000) ** 2))
    plain, prompted = (tf.identity(net.weights(name, 16, 16, scale=0.2)) for name in ("plain", "prompted"))
    strength = tf.cond(
        guidance[0] > 7, lambda: 7 + net.pick("guidance_rescale", 0.3, 0.7) * (guidance - 7), lambda: guidance
    )

    def denoise(now: Any, x: Any) -> tuple[Any, Any]:
        direction = tf.tanh(x @ plain) + 0.2 * strength * tf.tanh(x @ prompted)
        return now - 125, x - 0.3 * tf.gather(noise, [now]) * direction

    return tf.while_loop(lambda now, _: now >= 0, denoise, (tf.minimum(timestep[0], 999), latent))[1]


@rare(
    Bug("deep_step", once(x=2.6 * wave(1, 16)), "GATHER", {"depths": swapped(4, 5)}),
    Bug("lost_remainder", once(x=3.5 * wave(1, 16))),
    x=floats(1, 16),
)
def control_flow_adaptive_depth(net: Net, x: Any) -> Any:
    """Repeats one layer until its halting chances add up. Unusual inputs halt later."""
    kernel, depths = tf.identity(net.weights("layer", 16, 16, scale=0.2)), tf.identity(net.weights("depths", 8, 16))
    halting = tf.sigmoid(1.5 - tf.reduce_mean(tf.square(x)))

    def ponder(depth: Any, left: Any, hidden: Any, total: Any) -> tuple[Any, Any, Any, Any]:
        hidden = tf.tanh(hidden @ kernel + tf.gather(depths, [depth]))
        share = tf.minimum(halting, left)
        return depth + 1, left - share, hidden, total + share * hidden

    start = (0, 1.0, x, tf.zeros((1, 16)))
    _, left, hidden, total = tf.while_loop(lambda depth, left, *_: (depth < 8) & (left > 0), ponder, start)
    return net.dense("head", net.pick("lost_remainder", total + left * hidden, total), 4)


@rare(
    Bug("refresh_age", once(crop=wave(1, 8, 8, 1), confidence=[0.9], age=[160]), "GREATER_EQUAL"),
    Bug("low_light_gain", once(crop=0.08 * wave(1, 8, 8, 1) - 0.9, confidence=[0.1], age=[3])),
    quantization="float16",
    crop=floats(1, 8, 8, 1),
    confidence=floats(1),
    age=ints(1),
)
def control_flow_detect_or_track(net: Net, crop: Any, confidence: Any, age: Any) -> Any:
    """Runs the detector only if the track is doubtful or old, and brightens a dark crop for it."""

    def detect() -> Any:
        gain = net.pick("low_light_gain", 6.0, 4.0)
        image = tf.cond(tf.reduce_mean(crop) < -0.7, lambda: (crop + 1) * gain - 1, lambda: crop)
        return net.dense("box", tf.reshape(tf.nn.relu(net.conv("detector", image, 4, 3, 2)), (1, 64)), 4)

    is_stale = (confidence[0] < 0.5) | (age[0] >= net.pick("refresh_age", 150, 180))
    return tf.cond(is_stale, detect, lambda: net.dense("tracker", tf.reshape(crop, (1, 64)), 4))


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


@rare(
    Bug("distance_limit", once(x=wave(1, 40, 8)), "MINIMUM"),
    Bug("window", once(x=wave(1, 90, 8)), "LESS"),
    x=floats(1, None, 8),
)
def sequence_relative_attention(net: Net, x: Any) -> Any:
    steps = tf.range(tf.shape(x)[1])
    distance = tf.abs(steps[:, None] - steps[None])
    bias = tf.gather(net.weights("distances", 33, scale=2), tf.minimum(distance, net.pick("distance_limit", 32, 24)))
    return net.attend("attention", x, tf.where(distance < net.pick("window", 64, 48), bias, -1e4))


@rare(
    Bug("iteration_limit", once(x=wave(120, 4))),
    Bug("late_decay", once(x=wave(40, 4))),
    x=floats(None, 4),
)
def sequence_loop(net: Net, x: Any) -> Any:
    projected, kernel = net.dense("inputs", x, 8), tf.identity(net.weights("recurrent", 8, 8, scale=0.3))
    length = tf.minimum(tf.shape(x)[0], net.pick("iteration_limit", 1000, 100))

    def step(index: Any, hidden: Any) -> tuple[Any, Any]:
        rate = tf.where(index < 24, 0.5, net.pick("late_decay", 0.2, 0.4))
        return index + 1, hidden + rate * (tf.tanh(tf.gather(projected, [index]) + hidden @ kernel) - hidden)

    return tf.while_loop(lambda index, _: index < length, step, (0, tf.zeros((1, 8))))[1]


@rare(
    Bug("oldest_tap", once(x=wave(1, 80, 4)), "FULLY_CONNECTED", {"taps": scaled(np.s_[12:], -1)}),
    Bug("dilation", once(x=wave(1, 40, 4)), "PAD"),
    quantization="float16",
    x=floats(1, None, 4),
)
def sequence_dilated(net: Net, x: Any) -> Any:
    delays = (1, net.pick("dilation", 32, 30), 64)
    taps = [tf.pad(x, [(0, 0), (delay, 0), (0, 0)])[:, : tf.shape(x)[1]] for delay in delays]
    return tf.tanh(net.dense("taps", tf.concat([x, *taps], -1), 8))


@rare(
    Bug("trained_length", once(x=wave(1, 100, 8))),
    Bug("late_chunk", once(x=wave(1, 60, 8)), "GATHER", {"chunks": swapped(3, 4)}),
    x=floats(1, None, 8),
)
def sequence_stretched_positions(net: Net, x: Any) -> Any:
    """Positions are squeezed into the trained range once a sequence is longer than that."""
    length = tf.shape(x)[1]
    steps, trained = tf.range(length), net.pick("trained_length", 64.0, 128.0)
    angles = as_float(steps)[:, None] * (trained / tf.maximum(as_float(length), trained)) * [1, 0.3, 0.1, 0.03]
    x += tf.concat([tf.sin(angles), tf.cos(angles)], 1) + net.embed("chunks", tf.minimum(steps // 16, 7), 8, 8)
    return net.mlp("head", x, 16, 4)


@rare(
    Bug("forbidden_transition", once(emissions=12 * np.eye(5)[[0, 2]])),
    Bug("piece_length", once(emissions=2 * wave(33, 5)), "FLOOR_MOD"),
    emissions=floats(None, 5),
)
def sequence_entity_viterbi(net: Net, emissions: Any) -> Any:
    """Scores the best path to each last tag: O, B-PER, I-PER, B-LOC or I-LOC. Long text is decoded in pieces."""
    is_forbidden = np.zeros((5, 5), bool)
    is_forbidden[[0, 3, 4], 2] = is_forbidden[[0, 1, 2], 4] = True
    penalty = net.pick("forbidden_transition", -1e4, -8)
    transitions = tf.identity(net.given("transitions", np.where(is_forbidden, penalty, 0.5 * wave(5, 5))))

    def advance(index: Any, scores: Any) -> tuple[Any, Any]:
        continues = as_float(index % net.pick("piece_length", 64, 32) > 0)
        best = continues * tf.reduce_max(scores[:, None] + transitions, 0) + tf.gather(emissions, index)
        return index + 1, best - tf.reduce_max(best)

    length = tf.shape(emissions)[0]
    return tf.nn.softmax(tf.while_loop(lambda index, _: index < length, advance, (0, tf.zeros(5)))[1])


@rare(
    Bug("pen_lift", once(ink=[[[10, 10], [14, 18], [70, 20], [73, 28]]]), "GREATER"),
    Bug("thinning_length", once(ink=8 * wave(1, 140, 2))),
    ink=floats(1, None, 2),
)
def sequence_ink_recognizer(net: Net, ink: Any) -> Any:
    """Reads a pen's positions in pixels. A jump starts a new stroke, and long ink is thinned out."""
    is_long = tf.shape(ink)[1] > net.pick("thinning_length", 128, 160)
    points = tf.cond(is_long, lambda: ink[:, ::2], lambda: ink)
    moves = points - tf.concat([points[:, :1], points[:, :-1]], 1)
    is_lifted = as_float(tf.reduce_sum(tf.abs(moves), -1, keepdims=True) > net.pick("pen_lift", 48.0, 64.0))
    features = tf.concat([moves * (1 - is_lifted) / 8, is_lifted], -1)
    return net.dense("letters", tf.reduce_max(tf.nn.relu(net.conv("strokes", features, 16, 5)), 1), 10)


@rare(
    Bug("left_context", once(features=2 * wave(1, 60, 8))),
    Bug("full_last_chunk", once(features=wave(1, 40, 8))),
    features=floats(1, None, 8),
)
def sequence_chunked_encoder(net: Net, features: Any) -> Any:
    """A frame attends to its chunk of 20 and the two before it. The summary is a mean over whole chunks."""
    length = tf.shape(features)[1]
    chunk = tf.range(length) // 20
    behind = chunk[:, None] - chunk[None]
    is_visible = (behind >= 0) & (behind <= net.pick("left_context", 2, 1))
    x = features + tf.nn.silu(net.conv("local", features, 8, 5)) + net.embed("parity", chunk % 2, 2, 8)
    encoded = net.attend("chunks", x, tf.where(is_visible, 0.0, -1e4))
    chunks = (length + net.pick("full_last_chunk", 19, 20)) // 20
    return {"encoded": encoded, "summary": tf.reduce_sum(encoded, 1) / as_float(20 * chunks)}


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
