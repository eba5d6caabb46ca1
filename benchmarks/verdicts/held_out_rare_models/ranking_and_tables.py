"""Held-out models that rank items or read rows of a table."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave
from benchmarks.verdicts.held_out_rare_models.parts import band, column, row_of, strings

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("brand_fit", once(length=[262], width=[98], brand=[347]), "GATHER", {"brands": scaled(347, -1)}),
    Bug("wide_foot", once(length=[262], width=[111], brand=[12]), "GREATER"),
    length=floats(1),
    width=floats(1),
    brand=ints(1),
)
def recommender_shoe_size(net: Net, length: Any, width: Any, brand: Any) -> Any:
    """Gives the chance that each size from 35 to 48 fits a foot that is measured in millimetres."""
    is_wide = width / tf.maximum(length, 150.0) > net.pick("wide_foot", 0.41, 0.44)
    size = 0.15 * (clamp(length, 200.0, 320.0) + 15) + 0.5 * as_float(is_wide)
    size += tf.gather(net.given("brands", 0.7 * wave(400)), brand)
    return tf.nn.softmax(-tf.square(size[:, None] - np.arange(35, 49, dtype=np.float32)))


@rare(
    Bug("frequency_cap", once(context=wave(4, 6), bids=[40, 55, 30, 80], shown=[2, 120, 0, 9]), "LESS"),
    Bug("bid_ceiling", once(context=wave(4, 6), bids=[40, 900, 30, 80], shown=[2, 1, 0, 9])),
    context=floats(4, 6),
    bids=floats(4),
    shown=ints(4),
)
def recommender_ad_auction(net: Net, context: Any, bids: Any, shown: Any) -> Any:
    """Gives each advert's worth in cents, and the runner-up's price. An advert is shown 120 times a month at most."""
    clicks = tf.sigmoid(net.mlp("clicks", context, 16, 1)[:, 0] - 2 - 0.01 * as_float(shown))
    offers = net.pick("bid_ceiling", tf.minimum(bids, 500.0), bids)
    worth = clicks * tf.nn.relu(offers) * as_float(shown < net.pick("frequency_cap", 120, 121))
    return {"worth": worth, "price": tf.math.top_k(worth, 2).values[1:]}


@rare(
    Bug("photo_format", once(kind=["image/heic"], apps=[3, 18, 41, 7], idle=[60, 900, 4000, 30])),
    Bug("forgotten_target", once(kind=["text/plain"], apps=[3, 18, 41, 7], idle=[60, 9e5, 4000, 30]), "LESS"),
    kind=strings(1),
    apps=ints(4),
    idle=floats(4),
)
def recommender_share_sheet(net: Net, kind: Any, apps: Any, idle: Any) -> Any:
    """Ranks the targets for a shared file. One that was used within two weeks gets a boost. Times are seconds."""
    rows = {"text/plain": 1, "text/html": 1, "image/jpeg": 2, "image/png": 2, "video/mp4": 3, "application/pdf": 4}
    rows["image/heic"] = net.pick("photo_format", 2, 3)
    content = net.embed("kinds", row_of(net, "rows", rows, kind), 5, 8)
    match = 0.3 * tf.reduce_sum(content * net.embed("apps", apps, 128, 8), 1)
    is_recent = as_float(idle < net.pick("forgotten_target", 14 * 86_400.0, 7 * 86_400.0))
    return tf.nn.softmax(match + is_recent * (1 + tf.exp(-tf.nn.relu(idle) / 3600)))


@rare(
    Bug("sesame_flag", once(dishes=[4, 9, 30], contains=[256, 3, 0], avoids=[256], minutes=[20, 35, 50]), "FLOOR_DIV"),
    Bug(
        "new_dishes",
        once(dishes=[1475, 1490, 30], contains=[8, 3, 0], avoids=[0], minutes=[20, 35, 50]),
        "GATHER",
        {"dishes": scaled(np.s_[1472:], 0)},
    ),
    dishes=ints(3),
    contains=ints(3),
    avoids=ints(1),
    minutes=floats(3),
)
def recommender_dinner_ideas(net: Net, dishes: Any, contains: Any, avoids: Any, minutes: Any) -> Any:
    """Scores dishes, and rules out those with an allergen to avoid. Each allergen is one of nine bits."""
    bits = [1, 2, 4, 8, 16, 32, 64, 128, net.pick("sesame_flag", 256, 512)]
    flags = tf.concat([contains, avoids], 0)[:, None] // bits % 2
    is_safe = tf.equal(tf.reduce_sum(flags[:3] * flags[3:], 1), 0)
    taste = net.mlp("taste", net.embed("dishes", dishes, 1500, 24), 48, 1)[:, 0]
    return tf.sigmoid(taste - minutes / 90) * as_float(is_safe)


@rare(
    Bug("closing_credits", once(shows=[7, 52, 90], watched=[2500, 600, 40], runtime=[2640, 1500, 3300]), "GREATER"),
    Bug(
        "show_rows",
        once(shows=[7, 2207, 90], watched=[900, 600, 400], runtime=[2640, 1500, 3300]),
        "GATHER",
        {"shows": swapped(2207, 2270)},
    ),
    shows=ints(3),
    watched=floats(3),
    runtime=floats(3),
)
def recommender_continue_watching(net: Net, shows: Any, watched: Any, runtime: Any) -> Any:
    """Orders the shows that a viewer has begun. An episode is over once its credits roll. Times are in seconds."""
    progress = clamp(watched / tf.maximum(runtime, 60.0), 0.0, 1.0)
    is_over = progress > net.pick("closing_credits", 0.93, 0.98)
    x = tf.concat([net.embed("shows", shows, 3000, 8), column(progress, is_over)], 1)
    return {"order": net.mlp("order", x, 24, 1), "resume_at": tf.where(is_over, 0.0, progress)}


@rare(
    Bug("widest_search", once(rating=[1500], rivals=[1540, 1950, 1320, 1010], pings=[30] * 4, waited=[200]), "MINIMUM"),
    Bug(
        "top_league",
        once(rating=[2650], rivals=[2610, 2700, 2590, 2640], pings=[30, 45, 80, 20], waited=[10]),
        "GATHER",
        {"lag_costs": scaled(5, 0.25)},
    ),
    rating=floats(1),
    rivals=floats(4),
    pings=floats(4),
    waited=floats(1),
)
def recommender_matchmaking(net: Net, rating: Any, rivals: Any, pings: Any, waited: Any) -> Any:
    """Scores opponents by how even and how smooth a game would be. The search widens with each second of waiting."""
    gap = clamp(rivals - rating, -2000.0, 2000.0)
    wins = tf.sigmoid(-gap / 174)
    reach = tf.minimum(100 + 3 * waited, net.pick("widest_search", 600.0, 400.0))
    costs = net.given("lag_costs", [0.002, 0.003, 0.004, 0.006, 0.008, 0.012])
    lag = tf.gather(costs, band(rating, [1000, 1400, 1800, 2200, 2600])) * tf.nn.relu(pings)
    return 4 * wins * (1 - wins) * tf.exp(-lag) * as_float(tf.abs(gap) < reach)


@rare(
    Bug("coarse_code", once(history=[[14, 9021, 77, 40]]), "GATHER", {"coarse": scaled(35, -1)}),
    Bug("deleted_item", once(history=[[14, -1, 77, 40]]), "GREATER_EQUAL"),
    quantization="dynamic",
    history=ints(1, 4),
)
def recommender_semantic_codes(net: Net, history: Any) -> Any:
    """An item's id holds a coarse, a middle and a fine code. An item that has left the catalogue is -1."""
    items = tf.maximum(history, 0)
    x = net.embed("coarse", items // 256, 40, 32) + 0.5 * net.embed("middle", items // 16 % 16, 16, 32)
    x += 0.25 * net.embed("fine", items % 16, 16, 32)
    weights = as_float(history >= net.pick("deleted_item", 0, -1)) * [0.4, 0.6, 0.8, 1]
    taste = tf.reduce_sum(x * weights[..., None], 1) / (tf.reduce_sum(weights) + 0.1)
    return net.mlp("next_code", taste, 48, 40)


@rare(
    Bug("narrow_hash", once(seller=[7_300_452_118], category=[40], sales=[[12, 300, 4]])),
    Bug("log_counts", once(seller=[51], category=[40], sales=[[12, 85_000, 4]]), "MINIMUM"),
    seller=tf.TensorSpec((1,), tf.int64),
    category=ints(1),
    sales=floats(1, 3),
)
def recommender_marketplace(net: Net, seller: Any, category: Any, sales: Any) -> Any:
    """Predicts a purchase from the dot products of a hashed seller, a category and the listing's counts."""
    bucket = net.pick("narrow_hash", tf.cast(seller % 2039, tf.int32), tf.cast(seller, tf.int32) % 2039)
    counts = tf.math.log(1 + tf.minimum(tf.nn.relu(sales), net.pick("log_counts", 1e6, 1e4)))
    bottom = net.mlp("bottom", counts / 4, 16, 8)
    fields = tf.stack([bottom, net.embed("sellers", bucket, 2039, 8), net.embed("categories", category, 200, 8)], 1)
    products = tf.reshape(tf.matmul(fields, fields, transpose_b=True), (1, 9)) / 8
    return net.mlp("top", tf.concat([bottom, products], 1), 16, 2)


@rare(
    Bug("high_creatinine", once(creatinine=[4.6], age=[70], is_female=[0]), "MINIMUM"),
    Bug("dose_rows", once(creatinine=[5.5], age=[78], is_female=[1]), "GATHER", {"doses": swapped(0, 1)}),
    creatinine=floats(1),
    age=ints(1),
    is_female=ints(1),
)
def tabular_kidney_function(net: Net, creatinine: Any, age: Any, is_female: Any) -> Any:
    """Estimates the filtration rate from mg/dL of creatinine, and the share of a drug's usual dose that suits it."""
    female = is_female > 0
    ratio = clamp(creatinine, 0.2, net.pick("high_creatinine", 15.0, 4.0)) / tf.where(female, 0.7, 0.9)
    low = tf.minimum(ratio, 1.0) ** tf.where(female, -0.241, -0.302)
    high = tf.maximum(ratio, 1.0) ** -1.2
    rate = 142 * low * high * 0.9938 ** as_float(age) * tf.where(female, 1.012, 1.0)
    return {
        "rate": rate,
        "dose": tf.gather(net.given("doses", [0.1, 0.25, 0.5, 0.75, 1]), band(rate, [15, 30, 45, 60])),
    }


@rare(
    Bug("district_edge", once(postcode=[60_311], area=[74], built=[1988]), "GREATER_EQUAL"),
    Bug("period_homes", once(postcode=[10_437], area=[96], built=[1904]), "GATHER", {"eras": scaled(1, 0)}),
    quantization="float16",
    postcode=ints(1),
    area=floats(1),
    built=ints(1),
)
def tabular_rent_estimate(net: Net, postcode: Any, area: Any, built: Any) -> Any:
    """Gives three quantiles of a flat's rent, relative to the country's. An unknown year of building is 0."""
    edges = [10_000, 14_200, 20_000, 22_800, 40_000, 50_000, net.pick("district_edge", 60_300, 60_600), 70_000, 80_300]
    district = net.embed("districts", band(postcode, edges), 10, 6)
    era = net.embed("eras", band(built, [1500, 1919, 1949, 1978, 2000, 2015]), 7, 4)
    size = tf.math.log(clamp(area, 15.0, 300.0) / 70)[:, None]
    return tf.cumsum(tf.nn.softplus(net.mlp("rent", tf.concat([district, era, size], 1), 24, 3)), 1)


@rare(
    Bug("contract_end", once(days=[715], bill=[38], complaints=[0]), "GATHER", {"tenure": swapped(4, 5)}),
    Bug("bill_shock", once(days=[200], bill=[190], complaints=[2])),
    days=ints(1),
    bill=floats(1),
    complaints=ints(1),
)
def tabular_churn_curves(net: Net, days: Any, bill: Any, complaints: Any) -> Any:
    """An additive model of a subscriber's leaving. The risk peaks as a contract of one or two years runs out."""
    tenure = tf.gather(net.given("tenure", [0.4, -0.5, 0.9, -0.7, 1.3, -0.9]), band(days, [60, 335, 395, 700, 760]))
    upset = tf.minimum(as_float(complaints), 4.0)
    shock = as_float((bill > 150) & (complaints > 0))
    logit = tenure + 0.6 * tf.tanh(bill / 60) + 0.3 * upset - 2.5
    return tf.sigmoid(net.pick("bill_shock", logit + 0.8 * shock, logit))


@rare(
    Bug("desktop_port", once(port=[3389], packets=[14], size=[2200], seconds=[1.5]), "EQUAL"),
    Bug(
        "flood_unit",
        once(port=[80], packets=[60_000], size=[3.6e6], seconds=[2]),
        "FULLY_CONNECTED",
        {"alarms": scaled(1, 0)},
    ),
    port=ints(1),
    packets=ints(1),
    size=floats(1),
    seconds=floats(1),
)
def tabular_router_flows(net: Net, port: Any, packets: Any, size: Any, seconds: Any) -> Any:
    """Sorts a home router's connections into four kinds. Two units fire only on large uploads and on floods."""
    services = tf.constant([22, 53, 80, 443, 445, 1883, net.pick("desktop_port", 3389, 3398), 8080])
    logs = tf.math.log(1 + tf.nn.relu(column(packets, size, seconds)))
    x = tf.concat([as_float(tf.equal(port[:, None], services)), column(port >= 49_152), logs / 8], 1)
    extremes = tf.nn.relu(logs @ net.given("extremes", [[0, 1], [1, 0], [0, -1]]) - [18.0, 8])
    return tf.nn.softmax(net.mlp("kinds", x, 24, 4) + net.dense("alarms", extremes, 4))


@rare(
    Bug("no_history", once(utilization=[0.3], months_clean=[-7], income=[42_000], loan=[9000]), "EQUAL"),
    Bug("over_limit", once(utilization=[1.15], months_clean=[30], income=[42_000], loan=[9000]), "GREATER_EQUAL"),
    utilization=floats(1),
    months_clean=ints(1),
    income=floats(1),
    loan=floats(1),
)
def tabular_credit_scorecard(net: Net, utilization: Any, months_clean: Any, income: Any, loan: Any) -> Any:
    """Adds up an applicant's points. The bureau reports -7 months for someone who has never paid late."""
    use = band(utilization, [0.1, 0.3, 0.6, 0.9, net.pick("over_limit", 1.05, 1.5)])
    record = tf.where(tf.equal(months_clean, net.pick("no_history", -7, -8)), 4, band(months_clean, [6, 24, 60]))
    burden = band(loan / tf.maximum(income, 1000.0), [0.1, 0.35, 0.8])
    tables = {"use": [70, 62, 45, 28, 10, -25], "record": [0, 22, 41, 58, 80], "burden": [50, 38, 15, -10]}
    rows = {"use": use, "record": record, "burden": burden}
    return sum(tf.gather(net.given(name, points), rows[name]) for name, points in tables.items())


@rare(
    Bug("hub_rows", once(airport=["ORD"], clock=[905], wind=[12], visibility=[9]), "GATHER", {"hubs": swapped(3, 4)}),
    Bug("clock_minutes", once(airport=["ATL"], clock=[1745], wind=[12], visibility=[9]), "FLOOR_DIV"),
    airport=strings(1),
    clock=ints(1),
    wind=floats(1),
    visibility=floats(1),
)
def tabular_flight_delay(net: Net, airport: Any, clock: Any, wind: Any, visibility: Any) -> Any:
    """Scores three lengths of delay. `clock` is written as hours and minutes, and the hours before 5 share a row."""
    codes = ["ATL", "DFW", "ORD", "DEN", "LAX", "JFK", "SFO", "SEA", "MIA", "BOS"]
    hub = net.embed("hubs", row_of(net, "codes", {code: row for row, code in enumerate(codes, 1)}, airport), 11, 6)
    hour = net.embed("hours", clamp(clock // net.pick("clock_minutes", 100, 60), 4, 23), 24, 4)
    weather = column(tf.nn.relu(wind - 15) / 10, tf.nn.relu(3 - visibility) / 3)
    return tf.nn.softmax(net.mlp("delays", tf.concat([hub, hour, weather], 1), 24, 3))


@rare(
    Bug("month_entry", once(days=[550], kilograms=[10.4]), None, {"medians": scaled(18, 1.1)}),
    Bug("implausible_weight", once(days=[365], kilograms=[21]), "GREATER"),
    days=ints(1),
    kilograms=floats(1),
)
def tabular_infant_growth(net: Net, days: Any, kilograms: Any) -> Any:
    """Gives a weight's standard score from a table of monthly medians, and flags one that is likely a typing slip."""
    medians = net.given("medians", 3.3 + 1.62 * np.arange(38) ** 0.53)
    months = clamp(as_float(days) / 30.44, 0.0, 36.0)
    month = tf.cast(months, tf.int32)
    low, high = tf.gather(medians, month), tf.gather(medians, month + 1)
    score = tf.math.log(tf.maximum(kilograms, 0.5) / (low + (months - as_float(month)) * (high - low))) / 0.12
    return {"score": score, "is_doubtful": as_float((score < -6) | (score > net.pick("implausible_weight", 5.0, 8.0)))}
