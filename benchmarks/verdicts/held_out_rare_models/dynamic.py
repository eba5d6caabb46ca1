"""Held-out models with control flow, or with sequences of any length."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


# Control flow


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


# Sequences of any length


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
