"""Held-out models of recommenders and tabular data."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _places(minute: int, metres: int) -> list[Call]:
    hours = [[540, 1080], [1140, 120], [420, 1320]]
    return once(kinds=[3, 41, 17], metres=[250, 600, metres], hours=hours, minute=[minute])


@rare(
    Bug("past_midnight", _places(1380, 900)),
    Bug("search_radius", _places(720, 6500), "LESS"),
    kinds=ints(3),
    metres=floats(3),
    hours=ints(3, 2),
    minute=ints(1),
)
def recommender_nearby_places(net: Net, kinds: Any, metres: Any, hours: Any, minute: Any) -> Any:
    """Ranks the places that are open and near. Times are minutes of the day, and a bar may close after midnight."""
    opens, closes = hours[:, 0], hours[:, 1]
    is_overnight = (opens >= 720) & (closes < opens)
    by_day = (minute >= opens) & (minute < closes)
    by_night = net.pick("past_midnight", minute >= opens, by_day) | (minute < closes)
    is_open = (is_overnight & by_night) | by_day
    taste = tf.sigmoid(net.mlp("taste", net.embed("kinds", kinds, 160, 8), 16, 1))[:, 0]
    is_near = metres < net.pick("search_radius", 8000.0, 5000.0)
    return taste * as_float(is_open & is_near) / (1 + tf.nn.relu(metres) / 4000)


@rare(
    Bug(
        "last_shard",
        once(tracks=[[11_850, 7, 412, 90]], bpm=[[120, 96, 140, 104]]),
        "GATHER",
        {"tracks": scaled(np.s_[11_776:], 0)},
    ),
    Bug("double_time", once(tracks=[[51, 7, 412, 90]], bpm=[[85, 170, 120, 104]])),
    quantization="dynamic",
    tracks=ints(1, 4),
    bpm=floats(1, 4),
)
def recommender_next_track(net: Net, tracks: Any, bpm: Any) -> Any:
    """Scores three tracks to follow the first. A tempo matches if it is about the same, or twice as fast."""
    vectors = net.embed("tracks", tracks, 12_000, 16)
    taste = tf.reduce_mean(net.mlp("follows", vectors[:, 0], 64, 16)[:, None] * vectors[:, 1:], -1)
    tempo = clamp(bpm, 40.0, 240.0)
    ratios = (tempo[:, 1:] / tempo[:, :1])[..., None] / [1.0, net.pick("double_time", 2.0, 0.5)]
    return taste + 0.5 * as_float(tf.reduce_min(tf.abs(ratios - 1), -1) < 0.04)


@rare(
    Bug(
        "restricted_aisle",
        once(basket=[[12, 340, 77]], birth_year=[2011], year=[2024]),
        None,
        {"adults_only": swapped(236, 263)},
    ),
    Bug("bulk_order", once(basket=[range(20, 280, 8)], birth_year=[1980], year=[2024]), "MINIMUM"),
    basket=ints(1, None),
    birth_year=ints(1),
    year=ints(1),
)
def recommender_basket_completion(net: Net, basket: Any, birth_year: Any, year: Any) -> Any:
    """Suggests products that are not yet in the basket. A birth year of 0 is unknown, and minors see no alcohol."""
    size = tf.minimum(tf.shape(basket)[1:], net.pick("bulk_order", 40, 24))
    x = tf.reduce_mean(net.embed("products", basket, 400, 8), 1) + 0.5 * net.embed("sizes", size // 8, 6, 8)
    is_new = 1 - tf.reduce_max(tf.one_hot(basket, 400), 1)
    is_minor = as_float((birth_year > 1900) & (year - birth_year < 18))[:, None]
    adults_only = net.given("adults_only", np.isin(np.arange(400), range(220, 240)))
    return tf.sigmoid(net.mlp("suggestions", x, 16, 400)) * is_new * (1 - is_minor * adults_only)


@rare(
    Bug("longest_interval", once(stability=[300], days=[320], difficulty=[3], grade=[3]), "MINIMUM"),
    Bug("mature_lapse", once(stability=[45], days=[50], difficulty=[6], grade=[1]), "GREATER"),
    stability=floats(1),
    days=floats(1),
    difficulty=floats(1),
    grade=ints(1),
)
def recommender_flashcard_review(net: Net, stability: Any, days: Any, difficulty: Any, grade: Any) -> Any:
    """Gives the days until a card is due again. Grade 1 is a lapse, after which a mature card keeps some credit."""
    strength = tf.maximum(stability, 0.1)
    recall = tf.math.rsqrt(1 + 0.235 * tf.nn.relu(days) / strength)
    ease = tf.gather(net.given("ease", [0, 0, 0.4, 1, 2.2]), clamp(grade, 1, 4))
    grown = strength * (1 + 3 * ease * (11 - clamp(difficulty, 1.0, 10.0)) * (1 - recall) / strength**0.15)
    relearned = tf.where(strength > net.pick("mature_lapse", 21.0, 60.0), tf.sqrt(strength), 1.0)
    return clamp(tf.where(grade <= 1, relearned, grown), 1.0, net.pick("longest_interval", 3650.0, 365.0))


@rare(
    Bug("guest_row", once(reader=[-1], articles=[[5, 902, 77]], minutes_old=[[30, 200, 600]]), "SELECT_V2"),
    Bug("archive_penalty", once(reader=[812], articles=[[5, 902, 77]], minutes_old=[[30, 5000, 600]]), "GREATER"),
    reader=ints(1),
    articles=ints(1, 3),
    minutes_old=floats(1, 3),
)
def recommender_news_ranker(net: Net, reader: Any, articles: Any, minutes_old: Any) -> Any:
    """Ranks articles with a cross layer. A guest has the id -1, and uses the last row of the readers' table."""
    row = tf.where(reader < 0, net.pick("guest_row", 3000, 0), reader)
    x = net.embed("readers", row, 3001, 8)[:, None] + net.embed("articles", articles, 2500, 8)
    crossed = x + 0.3 * x * net.dense("cross", x, 8)
    freshness = tf.exp(tf.nn.relu(minutes_old) / -720)
    is_archived = as_float(minutes_old > net.pick("archive_penalty", 4320.0, 43_200.0))
    return net.mlp("clicks", crossed, 16, 1)[..., 0] + freshness - 2 * is_archived


@rare(
    Bug("merchant_group", once(cents=[42_000], merchant=[3256], kilometres=[12], hours=[20]), "GREATER_EQUAL"),
    Bug("impossible_travel", once(cents=[1800], merchant=[5411], kilometres=[2400], hours=[2]), "GREATER"),
    cents=ints(1),
    merchant=ints(1),
    kilometres=floats(1),
    hours=floats(1),
)
def tabular_payment_risk(net: Net, cents: Any, merchant: Any, kilometres: Any, hours: Any) -> Any:
    """Scores a payment from its merchant category code, and from the distance and the time since the last one."""
    firsts = [1500, 3000, net.pick("merchant_group", 3300, 3200), 3500, 4000, 4800, 5000, 5600, 5700, 7300, 8000, 9000]
    group = tf.reduce_sum(tf.cast(merchant[:, None] >= tf.constant(firsts), tf.int32), 1)
    amounts = tf.math.log(1 + tf.nn.relu(tf.stack([as_float(cents) / 100, kilometres, hours], 1))) / 4
    logits = net.mlp("risk", tf.concat([amounts, net.embed("groups", group, 13, 6)], 1), 24, 2)
    is_too_fast = kilometres / tf.maximum(hours, 0.25) > net.pick("impossible_travel", 900.0, 1448.0)
    return tf.sigmoid(logits - 1 + 3 * as_float(is_too_fast)[:, None])


@rare(
    Bug("model_row", once(model=[1187], year=[2018], kilometres=[80_000]), "GATHER", {"models": swapped(1187, 1188)}),
    Bug("odometer_cap", once(model=[240], year=[2009], kilometres=[290_000]), "MINIMUM"),
    model=ints(1),
    year=ints(1),
    kilometres=floats(1),
)
def tabular_used_car_price(net: Net, model: Any, year: Any, kilometres: Any) -> Any:
    """Gives the logarithms of a low, a fair and a high price, relative to those of a typical car."""
    age = as_float(2025 - clamp(year, 1990, 2025))
    driven = clamp(kilometres, 0.0, net.pick("odometer_cap", 400_000.0, 200_000.0))
    wear = tf.stack([age / 10 - 1, driven / 100_000 - 1], 1)
    return net.mlp("prices", net.embed("models", model, 1500, 16) + net.dense("wear", wear, 16), 96, 3)


@rare(
    Bug("fever_band", once(vitals=[[16, 97, 120, 72, 39.4]]), "GREATER"),
    Bug("racing_pulse", once(vitals=[[18, 97, 125, 138, 37]]), "GATHER", {"points": scaled(23, 2 / 3)}),
    vitals=floats(1, 5),
)
def tabular_early_warning(net: Net, vitals: Any) -> Any:
    """Adds up points for the bands of breathing rate, oxygen saturation, blood pressure, pulse and temperature."""
    edges = [[8, 11, 20, 24, 999], [91, 93, 95, 999, 999], [90, 100, 110, 219, 999], [40, 50, 90, 110, 130]]
    fever = [35, 36, 38, net.pick("fever_band", 39.0, 40.0), 999]
    points = [[3, 1, 0, 2, 3, 3], [3, 2, 1, 0, 0, 0], [3, 2, 1, 0, 3, 3], [3, 1, 0, 1, 2, 3], [3, 1, 0, 1, 2, 2]]
    bands = tf.reduce_sum(tf.cast(vitals[..., None] > tf.constant([*edges, fever], tf.float32), tf.int32), -1)
    earned = tf.gather(net.given("points", np.ravel(points)), bands + 6 * tf.range(5))
    total = tf.reduce_sum(earned, 1)
    return {"total": total, "is_urgent": as_float((total >= 5) | (tf.reduce_max(earned, 1) >= 3))}


@rare(
    Bug("swapped_children", once(field=[95, 6.4, 27, 230]), "GATHER", {"crops": swapped(6, 7)}),
    Bug("acid_split", once(field=[30, 5.2, 21, 180]), None, {"splits": scaled(5, 0.9)}),
    field=floats(4),
)
def tabular_crop_tree(net: Net, field: Any) -> Any:
    """Walks a decision tree over nitrogen, pH, temperature and rainfall. Its nodes are stored as a heap."""
    columns = tf.constant([3, 2, 0, 0, 1, 1, 2])
    splits = net.given("splits", [110, 18, 60, 40, 7.2, 5.5, 24])
    node = tf.zeros(1, tf.int32)
    for _ in range(3):
        goes_right = tf.gather(field, tf.gather(columns, node)) > tf.gather(splits, node)
        node = 2 * node + 1 + tf.cast(goes_right, tf.int32)
    return tf.nn.softmax(net.embed("crops", node - 7, 8, 6))


@rare(
    Bug("top_quantile", once(order=[[14, 3, 5]], zones=[[12, 40]]), None, {"widths": scaled((0, 4), 0.5)}),
    Bug("new_zone", once(order=[[3, 2, 4]], zones=[[117, 108]]), "GATHER", {"routes": scaled(117, 0)}),
    quantization="float16",
    order=floats(1, 3),
    zones=ints(1, 2),
)
def tabular_delivery_time(net: Net, order: Any, zones: Any) -> Any:
    """Maps kilometres, items and the kitchen's queue to their quantiles, and gives the delay in relative terms."""
    knots = np.array([[0, 1.2, 2.4, 4, 8, 25], [1, 2, 3, 5, 9, 40], [0, 2, 4, 7, 12, 30]], np.float32)
    within = clamp((order[..., None] - knots[:, :-1]) / net.given("widths", np.diff(knots)), 0.0, 1.0)
    quantiles = 0.8 * tf.reduce_sum(within, -1) - 2
    route = tf.reshape(net.embed("routes", zones, 128, 3), (1, 6))
    return net.mlp("delay", tf.concat([quantiles, route], 1), 32, 3)
