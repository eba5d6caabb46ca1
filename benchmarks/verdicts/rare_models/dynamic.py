"""Development models whose work depends on the input: experts, control flow and sequences of any length."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, floats, ints, once, rare_in, scaled, swapped, wave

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
