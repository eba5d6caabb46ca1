"""Held-out models whose work depends on the input: experts, control flow and sequences of any length."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave
from benchmarks.verdicts.held_out_rare_models.parts import band, between, column, row_of, strings

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _mix(net: Net, x: Any, gates: Any, units: int) -> Any:
    """Weighs the outputs of linear experts, one for each gate."""
    count, width = gates.shape[-1], x.shape[-1]
    outputs = x @ net.weights("experts", width, count * units, scale=width**-0.5)
    return tf.reduce_sum(tf.reshape(outputs, (-1, count, units)) * gates[..., None], 1)


@rare(
    Bug("motorway_expert", once(x=wave(1, 8), speed=[125]), "FULLY_CONNECTED", {"experts": scaled(np.s_[:, 9:], 0)}),
    Bug("reversing", once(x=wave(1, 8), speed=[-6])),
    x=floats(1, 8),
    speed=floats(1),
)
def experts_driving_regimes(net: Net, x: Any, speed: Any) -> Any:
    """Predicts a car's energy use with experts for crawling, towns, open roads and motorways."""
    pace = net.pick("reversing", tf.abs(speed), speed)
    closeness = 1 - tf.abs(clamp(pace, 2.0, 122.0)[:, None] - [2.0, 42, 82, 122]) / 40
    return _mix(net, x, tf.nn.relu(closeness), 3)


@rare(
    Bug("image_start", once(tokens=[[17, 2048, 2300, 40]]), "GREATER_EQUAL"),
    Bug("sound_expert", once(tokens=[[17, 3100, 3320, 40]]), "FULLY_CONNECTED", {"sound_out": scaled(np.s_[:8], 0)}),
    quantization="dynamic",
    tokens=ints(1, None),
)
def experts_by_modality(net: Net, tokens: Any) -> Any:
    """Text, image and sound tokens share a vocabulary and attention, but each has its own feed-forward layer."""
    x = net.attend("shared", net.embed("tokens", tokens, 3584, 24), 0.0)
    text, image, sound = (net.mlp(name, x, 48, 24) for name in ("text", "image", "sound"))
    ids = tokens[..., None]
    return x + tf.where(ids >= 3072, sound, tf.where(ids >= net.pick("image_start", 2048, 2049), image, text))


@rare(
    Bug("quota", once(x=wave(44, 8)), "MINIMUM"),
    Bug("outlier_scale", once(x=np.vstack([wave(3, 8), 7 * wave(1, 8, phase=1)])), "MINIMUM"),
    x=floats(None, 8),
)
def experts_choose_tokens(net: Net, x: Any) -> Any:
    """Each of three experts takes the half of the tokens that suits it best, up to 20 of them."""
    affinity = net.dense("router", x, 3)
    rank = tf.reduce_sum(tf.cast(tf.expand_dims(affinity, 0) > tf.expand_dims(affinity, 1), tf.int32), 1)
    quota = tf.minimum((tf.shape(x)[0] + 1) // 2, net.pick("quota", 20, 16))
    update = _mix(net, x, tf.sigmoid(affinity) * as_float(rank < quota), 8)
    return x + tf.minimum(update, net.pick("outlier_scale", 16.0, 4.0))


@rare(
    Bug("accent_map", once(x=wave(1, 16), locale=["en-NZ"])),
    Bug(
        "expert_columns",
        once(x=wave(1, 16), locale=["en-IN"]),
        "FULLY_CONNECTED",
        {"experts": scaled(np.s_[:, 24:32], 0.5)},
    ),
    x=floats(1, 16),
    locale=strings(1),
)
def experts_by_accent(net: Net, x: Any, locale: Any) -> Any:
    """Corrects a speech frame with the expert for the phone's locale."""
    rows = {"en-US": 0, "en-CA": 0, "en-GB": 1, "en-IE": 1, "en-AU": 2, "en-IN": 3, "en-NG": 4, "en-KE": 4}
    rows["en-NZ"] = net.pick("accent_map", 2, 4)
    return net.dense(
        "phones", tf.nn.relu(x[:, :8] + _mix(net, x, tf.one_hot(row_of(net, "locales", rows, locale), 5), 8)), 12
    )


@rare(
    Bug("leaf_order", once(x=[[2.5, 0.3, 2.4, 0, -0.2, 0.5]]), "GATHER", {"leaves": scaled(3, -1)}),
    Bug("branch_bias", once(x=[[-0.4, -2.2, 0.1, 0.6, 0, 0.3]]), "GREATER", {"splits": scaled(1, 2)}),
    x=floats(1, 6),
)
def experts_routing_tree(net: Net, x: Any) -> Any:
    """Two levels of splits send standardized features to one of four experts. Most inputs go to the second."""
    sides = tf.cast(
        x @ net.given("planes", np.eye(6, 3) + 0.04 * wave(6, 3)) > net.given("splits", [1.5, -1.6, 1.2]), tf.int32
    )
    leaf = tf.where(sides[:, 0] > 0, 2 + sides[:, 2], sides[:, 1])
    kernel = tf.gather(net.weights("leaves", 4, 6, 8, scale=0.4), leaf)
    return net.dense("head", tf.nn.relu(tf.reduce_sum(x[..., None] * kernel, 1)), 4)


@rare(
    Bug("skipped_norm", once(x=6 * wave(1, 12))),
    Bug("spare_expert", once(x=3.5 * np.eye(12)[[5]]), "FULLY_CONNECTED", {"experts": scaled(np.s_[:, 20:], 0)}),
    quantization="float16",
    x=floats(1, 12),
)
def experts_relu_router(net: Net, x: Any) -> Any:
    """Uses every expert whose gate is above zero. Gates that add up to more than three are scaled down."""
    gates = tf.nn.relu(x @ net.given("router", np.eye(12, 6) + 0.03 * wave(12, 6)) - [0.1, 0.2, 0.3, 0.4, 0.6, 1.4])
    limited = gates / tf.maximum(tf.reduce_sum(gates, 1, keepdims=True) / 3, 1.0)
    return net.dense("shared", x, 4) + _mix(net, x, net.pick("skipped_norm", limited, gates), 4)


@rare(
    Bug("personal_weight", once(x=wave(1, 10), examples=[900], hours_idle=[2]), "MINIMUM"),
    Bug("stale_expert", once(x=wave(1, 10), examples=[300], hours_idle=[800]), "GREATER"),
    x=floats(1, 10),
    examples=ints(1),
    hours_idle=floats(1),
)
def experts_personal_and_global(net: Net, x: Any, examples: Any, hours_idle: Any) -> Any:
    """Trusts the expert that was trained on the phone as its examples grow, unless it is a month out of date."""
    count = as_float(tf.maximum(examples, 0))
    trust = tf.minimum(count / (count + 200), net.pick("personal_weight", 0.85, 0.6))
    trust = tf.where(hours_idle > net.pick("stale_expert", 720.0, 7200.0), 0.1 * trust, trust)[:, None]
    return trust * net.mlp("personal", x, 8, 5) + (1 - trust) * net.mlp("everyone", x, 32, 5)


@rare(
    Bug("pyramid_depth", once(size=[4032, 3024], face=[0.1]), "LESS"),
    Bug("odd_sides", once(size=[301, 225], face=[0.2])),
    size=ints(2),
    face=floats(1),
)
def control_flow_image_pyramid(net: Net, size: Any, face: Any) -> Any:
    """Halves a photo's sides, rounding up, until they fit 128 pixels. It gives a face's width in the last level."""

    def is_large(level: Any, sides: Any) -> Any:
        return (level < net.pick("pyramid_depth", 6, 4)) & (tf.reduce_max(sides) > 128)

    def halve(level: Any, sides: Any) -> tuple[Any, Any]:
        return level + 1, net.pick("odd_sides", sides + 1, sides) // 2

    levels, sides = tf.while_loop(is_large, halve, (0, size))
    return {"levels": levels[None], "sides": sides, "face": face * as_float(sides[:1])}


@rare(
    Bug("verifier_score", once(x=2.5 * np.eye(32)[[0]] + 0.3 * wave(1, 32), is_locked=[0]), "GREATER"),
    Bug(
        "owner_check",
        once(x=5 * np.eye(32)[[0]] + 0.3 * wave(1, 32), is_locked=[1]),
        "FULLY_CONNECTED",
        {"owner_out": scaled(np.s_[:], -1)},
    ),
    quantization="dynamic",
    x=floats(1, 32),
    is_locked=ints(1),
)
def control_flow_second_stage(net: Net, x: Any, is_locked: Any) -> Any:
    """A tiny detector wakes a verifier, which also checks the owner's voice on a locked phone."""
    first = tf.sigmoid(x @ net.given("first", 1.5 * np.eye(32, 1) + 0.02 * wave(32, 1)) - 2)

    def verify() -> Any:
        phrase = tf.sigmoid(net.mlp("phrase", x, 48, 1))
        return tf.cond(is_locked[0] > 0, lambda: phrase * tf.sigmoid(net.mlp("owner", x, 48, 1)), lambda: phrase)

    return tf.cond(first[0, 0] > net.pick("verifier_score", 0.75, 0.92), verify, lambda: tf.zeros((1, 1)))


@rare(
    Bug("longest_term", once(debt=[240_000], rate=[0.05], payment=[1250]), "LESS"),
    Bug("teaser_end", once(debt=[3000], rate=[0.24], payment=[150]), "LESS"),
    debt=floats(1),
    rate=floats(1),
    payment=floats(1),
)
def control_flow_debt_payoff(net: Net, debt: Any, rate: Any, payment: Any) -> Any:
    """Counts the months and the interest until less than 1 is owed. The first year has half the rate."""
    monthly = clamp(rate, 0.0, 0.3) / 12

    def owes(month: Any, left: Any, _: Any) -> Any:
        return (month < net.pick("longest_term", 480, 360)) & (left[0] >= 1)

    def pay(month: Any, left: Any, paid: Any) -> tuple[Any, Any, Any]:
        interest = left * monthly * tf.where(month < net.pick("teaser_end", 12, 13), 0.5, 1.0)
        return month + 1, left + interest - payment, paid + interest

    months, _, interest = tf.while_loop(owes, pay, (0, debt, tf.zeros(1)))
    return {"months": months[None], "interest": interest}


@rare(
    Bug("night_stack", once(burst=0.1 + 0.05 * wave(8, 12), lux=[2], shake=[0.2]), "SELECT"),
    Bug("shake_limit", once(burst=0.1 + 0.05 * wave(8, 12), lux=[40], shake=[5]), "GREATER"),
    burst=floats(8, 12),
    lux=floats(1),
    shake=floats(1),
)
def control_flow_burst_merge(net: Net, burst: Any, lux: Any, shake: Any) -> Any:
    """Averages up to eight frames, more in dim light, unless the hand shook. A reading of 1 lux or less is void."""
    dim = tf.where(lux[0] < 10, net.pick("night_stack", 8, 7), 4)
    count = tf.where(between(lux[0], 1.0, 200.0), dim, 2)

    def merge() -> Any:
        def add(index: Any, total: Any) -> tuple[Any, Any]:
            return index + 1, total + tf.gather(burst, [index])

        return tf.while_loop(lambda index, _: index < count, add, (0, tf.zeros((1, 12))))[1] / as_float(count)

    return tf.cond(shake[0] > net.pick("shake_limit", 4.0, 6.0), lambda: burst[:1], merge)


@rare(
    Bug("far_link", once(query=4 * np.eye(8)[[6]]), "GATHER", {"links": swapped(5, 6)}),
    Bug("hop_limit", once(query=5.5 * np.eye(8)[[7]] + 2 * np.eye(8)[[6]]), "LESS"),
    query=floats(1, 8),
)
def control_flow_graph_search(net: Net, query: Any) -> Any:
    """Walks a graph of photo clusters to the one that is nearest to a query. Outlying clusters take more hops."""
    places = np.vstack([np.zeros(8), 0.8 * np.eye(8)[[0, 1, 6]], np.outer([2, 3, 4], np.eye(8)[6]), np.zeros((2, 8))])
    places[7:, 6:] = [[2, 2.5], [2, 5]]
    links = [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 4], [3, 5, 7], [4, 6, 7], [5, 4, 7], [4, 5, 8], [7, 4, 5]]
    centres = tf.identity(net.given("centres", places))
    table = tf.identity(net.given("links", links))

    def hop(hops: Any, node: Any, _: Any) -> tuple[Any, Any, Any]:
        options = tf.concat([node[None], tf.cast(tf.gather(table, node), tf.int32)], 0)
        best = tf.argmin(tf.reduce_sum(tf.square(tf.gather(centres, options) - query), 1), 0, tf.int32)
        return hops + 1, tf.gather(options, best), best > 0

    limit = net.pick("hop_limit", 8, 3)
    _, node, _ = tf.while_loop(lambda hops, _, has_moved: has_moved & (hops < limit), hop, (0, 0, True))
    return {"cluster": node[None], "offset": query - tf.gather(centres, node)}


@rare(
    Bug("byte_order", once(payload=[200, 1, 90, 2], kind=[0x2A6E])),
    Bug("wide_pulse", once(payload=[1, 44, 1, 0], kind=[0x2A37]), "MUL"),
    payload=ints(4),
    kind=ints(1),
)
def control_flow_packet_decoder(net: Net, payload: Any, kind: Any) -> Any:
    """Decodes a Bluetooth reading as a pulse, a temperature or a plain byte. A flag widens the pulse to two bytes."""
    values = as_float(payload)

    def pulse() -> Any:
        high = net.pick("wide_pulse", 256.0, 16.0)
        return tf.cond(payload[0] % 2 > 0, lambda: values[1:2] + high * values[2:3], lambda: values[1:2])

    def temperature() -> Any:
        low, high = net.pick("byte_order", (values[:1], values[1:2]), (values[1:2], values[:1]))
        return (low + 256 * high - 65_536 * as_float(high >= 128)) / 100

    def other() -> Any:
        return tf.cond(tf.equal(kind[0], 0x2A6E), temperature, lambda: values[:1])

    return tf.cond(tf.equal(kind[0], 0x2A37), pulse, other)


@rare(
    Bug("thin_air", once(speed=[55], angle=[0.3], altitude=[2200])),
    Bug("drag_crisis", once(speed=[68], angle=[0.25], altitude=[0]), "GREATER"),
    speed=floats(1),
    angle=floats(1),
    altitude=floats(1),
)
def control_flow_ball_flight(net: Net, speed: Any, angle: Any, altitude: Any) -> Any:
    """Steps a golf ball through the air until it lands, and gives its carry in metres. A fast ball has less drag."""
    thinning = altitude / 8500
    density = tf.exp(net.pick("thin_air", -thinning, thinning))

    def fly(ticks: Any, place: Any, velocity: Any) -> tuple[Any, Any, Any]:
        pace = tf.sqrt(tf.reduce_sum(tf.square(velocity)) + 1e-6)
        drag = density * pace * tf.where(pace > net.pick("drag_crisis", 25.0, 52.0), 0.0045, 0.008)
        return ticks + 1, place + 0.05 * velocity, velocity / (1 + 0.05 * drag) - [0, 0.49]

    start = (0, tf.zeros(2), speed * tf.concat([tf.cos(angle), tf.sin(angle)], 0))
    return tf.while_loop(lambda ticks, place, _: (ticks < 200) & (place[1] >= 0), fly, start)[1][:1]


@rare(
    Bug("crop_start", once(row=wave(1, 24), zoom=[4]), "STRIDED_SLICE"),
    Bug("middle_kernel", once(row=wave(1, 24), zoom=[2]), "FULLY_CONNECTED", {"double": scaled(np.s_[:, -1], 0)}),
    row=floats(1, 24),
    zoom=floats(1),
)
def control_flow_digital_zoom(net: Net, row: Any, zoom: Any) -> Any:
    """Passes a row of pixels through, or crops its middle and enlarges it with the network for that zoom."""

    def enlarge() -> Any:
        start = net.pick("crop_start", 9, 8)
        return tf.cond(
            zoom[0] < 3,
            lambda: net.dense("double", row[:, 6:18], 24),
            lambda: net.mlp("quadruple", row[:, start : start + 6], 32, 24),
        )

    return tf.cond(zoom[0] < 1.5, lambda: row, enlarge)


@rare(
    Bug("slope_cap", once(x=wave(1, 70, 8) + np.linspace(-1, 1, 70)[:, None]), "MINIMUM"),
    Bug("length_scaling", once(x=2 * wave(1, 36, 8))),
    x=floats(1, None, 8),
)
def sequence_linear_biases(net: Net, x: Any) -> Any:
    """Attention fades with distance, up to 48 steps. Its input is sharpened beyond the 32 steps of training."""
    length = tf.shape(x)[1]
    steps = as_float(tf.range(length))
    distance = tf.minimum(tf.abs(tf.expand_dims(steps, 1) - steps), net.pick("slope_cap", 48.0, 24.0))
    sharpness = tf.maximum(tf.math.log(as_float(length)) / np.log(32), 1.0)
    return net.attend("attention", net.pick("length_scaling", x * sharpness, x), -0.04 * distance)


def _hike(count: int, rise: float) -> list[Call]:
    return once(heights=(400 + rise * np.arange(count) + wave(count))[None])


@rare(
    Bug("steep_descent", _hike(10, -28), "GATHER", {"paces": swapped(0, 1)}),
    Bug("rest_stop", _hike(58, 4), "FLOOR_DIV"),
    heights=floats(1, None),
)
def sequence_hiking_time(net: Net, heights: Any) -> Any:
    """Gives the minutes to each point of a trail, which has a height every 100 metres and a rest every 5 kilometres."""
    rise = heights - tf.concat([heights[:, :1], heights[:, :-1]], 1)
    pace = tf.gather(net.given("paces", [1.9, 1.1, 1.2, 1.8, 2.9]), band(rise, [-20, -5, 5, 15]))
    rests = tf.range(tf.shape(heights)[1]) // net.pick("rest_stop", 50, 60)
    return tf.cumsum(pace, 1) + 10 * as_float(rests)


@rare(
    Bug("longest_sign", once(hands=wave(1, 110, 6) * np.linspace(0.2, 1.5, 110)[:, None]), "STRIDED_SLICE"),
    Bug("missing_hand", once(hands=np.concatenate([wave(1, 8, 6), np.full((1, 3, 6), -2)], 1))),
    quantization="dynamic",
    hands=floats(1, None, 6),
)
def sequence_sign_reader(net: Net, hands: Any) -> Any:
    """Names a sign from its first 96 frames. A landmark that the tracker lost is -2."""
    kept = hands[:, : net.pick("longest_sign", 96, 64)]
    seen = net.pick("missing_hand", kept * as_float(kept > -1.9), kept)
    hidden = tf.nn.relu(net.conv("motion", tf.nn.relu(net.dense("pose", seen, 24)), 24))
    return net.dense("signs", tf.reduce_max(hidden, 1), 20)


@rare(
    Bug("bar_position", once(notes=[[60, 62, 64, 65] * 9]), "GATHER", {"beats": swapped(28, 29)}),
    Bug("top_octave", once(notes=[[96, 100, 103, 108]]), "MINIMUM"),
    notes=ints(1, None),
)
def sequence_melody_harmonizer(net: Net, notes: Any) -> Any:
    """Scores chords under a melody of piano keys. Its rhythm repeats every two bars of 16 steps."""
    keys = clamp(notes, 21, net.pick("top_octave", 108, 107))
    x = net.embed("classes", keys % 12, 12, 12) + 0.3 * net.embed("octaves", keys // 12, 10, 12)
    x += net.embed("beats", tf.range(tf.shape(notes)[1]) % 32, 32, 12)
    return net.dense("chords", tf.nn.relu(net.conv("phrase", x, 16, 5)), 24)


@rare(
    Bug("step_limit", once(x=8 * wave(6, 4))),
    Bug("state_reset", once(x=0.5 + 0.5 * wave(135, 4)), "FLOOR_MOD"),
    x=floats(None, 4),
)
def sequence_selective_scan(net: Net, x: Any) -> Any:
    """A state space layer whose step depends on the input. Its state restarts with each block of 256."""
    step = tf.nn.softplus(net.dense("step", x, 8) - 2)
    step = net.pick("step_limit", tf.minimum(step, 1.5), step)
    decay, drive = tf.exp(-step * net.given("rates", np.geomspace(0.05, 1, 8))), step * net.dense("drive", x, 8)

    def advance(index: Any, state: Any) -> tuple[Any, Any]:
        carries = as_float(index % net.pick("state_reset", 256, 128) > 0)
        return index + 1, carries * state * tf.gather(decay, [index]) + tf.gather(drive, [index])

    length = tf.shape(x)[0]
    return net.dense("readout", tf.while_loop(lambda index, _: index < length, advance, (0, tf.zeros((1, 8))))[1], 3)


@rare(
    Bug("stuck_key", once(down=[[90, 110, 640, 85]], gaps=[[140, 95, 180, 120]]), "LESS"),
    Bug("enough_keys", once(down=95 + 20 * wave(1, 25), gaps=150 + 60 * wave(1, 25, phase=1)), "GREATER_EQUAL"),
    down=floats(1, None),
    gaps=floats(1, None),
)
def sequence_typing_rhythm(net: Net, down: Any, gaps: Any) -> Any:
    """Embeds a typist from the milliseconds that keys are down and between them. Held keys are left out."""
    counts = as_float(down < net.pick("stuck_key", 500.0, 1000.0))[..., None]
    x = tf.math.log(1 + tf.nn.relu(column(down, gaps)) / 100)
    hidden = tf.tanh(net.conv("rhythm", x * counts, 12)) * counts
    keys = tf.reduce_sum(counts, 1)
    is_reliable = keys >= net.pick("enough_keys", 25.0, 26.0)
    return {
        "typist": net.dense("typist", tf.reduce_sum(hidden, 1) / (keys + 1), 8),
        "is_reliable": as_float(is_reliable),
    }


@rare(
    Bug("last_patch", once(demand=2 + wave(1, 49))),
    Bug("patch_place", once(demand=2 + wave(1, 130)), "GATHER", {"places": scaled(5, 0)}),
    demand=floats(1, None),
)
def sequence_patch_forecaster(net: Net, demand: Any) -> Any:
    """Cuts hourly demand into days from its end, pads the oldest one and forecasts the next hours."""
    length = tf.shape(demand)[1]
    days = net.pick("last_patch", (length + 23) // 24, tf.maximum(length // 24, 1))
    patches = tf.reshape(tf.pad(demand, [(0, 0), (24, 0)])[:, -24 * days :], (1, -1, 24))
    age = tf.minimum(days - 1 - tf.range(days), 13)
    x = net.dense("patches", patches, 12) + net.embed("places", age, 14, 12)
    return net.dense("forecast", tf.reduce_mean(net.attend("days", x, 0.0), 1), 6)
