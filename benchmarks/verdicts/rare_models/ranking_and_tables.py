"""Development models of recommenders, tabular data and lookups."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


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


@rare(
    Bug("swapped_items", once(user=[3], items=[[7310, 1, 2, 3]]), "GATHER", {"items": swapped(7310, 7311)}),
    Bug("newest_users", once(user=[5995], items=[[1, 2, 3, 4]]), "GATHER", {"users": scaled(np.s_[5990:], 0)}),
    quantization="dynamic",
    user=ints(1),
    items=ints(1, 4),
)
def recommender_two_towers(net: Net, user: Any, items: Any) -> Any:
    query = net.mlp("query", net.embed("users", user, 6000, 16), 64, 16)
    return tf.reduce_sum(query[:, None] * net.embed("items", items, 9000, 16), -1)


@rare(
    Bug("boundary", once(price=[[520]], weekday=[2]), "GREATER"),
    Bug("top_bucket", once(price=[[2500]], weekday=[6]), "GATHER", {"prices": scaled(7, -1)}),
    price=floats(1, 1),
    weekday=ints(1),
)
def recommender_price_buckets(net: Net, price: Any, weekday: Any) -> Any:
    boundaries = [0.5, 5, 20, 50, 100, net.pick("boundary", 500, 550), 2000]
    bucket = tf.reduce_sum(tf.cast(price > tf.constant(boundaries), tf.int32), 1)
    x = tf.concat([net.embed("prices", bucket, 8, 8), net.embed("weekdays", weekday, 7, 4)], 1)
    return tf.sigmoid(net.mlp("head", x, 16, 2))


@rare(
    Bug("short_history", once(history=[range(300, 360)]), "STRIDED_SLICE"),
    Bug("padding_counts", once(history=[[40, 815, -1, -1]])),
    history=ints(1, None),
)
def recommender_history(net: Net, history: Any) -> Any:
    recent = history[:, -net.pick("short_history", 50, 40) :]
    is_item = as_float(recent > net.pick("padding_counts", -1, -2))[..., None]
    total = tf.reduce_sum(net.embed("items", tf.maximum(recent, 0), 2000, 8) * is_item, 1)
    return net.dense("scores", total / tf.maximum(tf.reduce_sum(is_item, 1), 1.0), 20)


@rare(
    Bug("count_cap", once(counts=[[3, 0, 8000, 12, 1, 40]]), "MINIMUM"),
    Bug("heavy_users", once(counts=[[300, 250, 90, 12, 1, 40]]), "FULLY_CONNECTED", {"heavy": scaled(2, -1)}),
    quantization="float16",
    counts=floats(1, 6),
)
def recommender_click_counts(net: Net, counts: Any) -> Any:
    x = tf.math.log(1 + tf.minimum(tf.abs(counts), net.pick("count_cap", 10_000.0, 1000.0)))
    is_heavy = tf.reduce_sum(counts, 1, keepdims=True) > 500
    return net.mlp("head", x, 32, 4) + as_float(is_heavy) * net.dense("heavy", x, 4)


@rare(
    Bug("stale_cross", once(country=[187], category=[14], rank=[2]), "GATHER", {"crosses": scaled(187 * 24 + 14, -1)}),
    Bug("last_rank", once(country=[40], category=[3], rank=[180]), "MINIMUM"),
    quantization="float16",
    country=ints(1),
    category=ints(1),
    rank=ints(1),
)
def recommender_wide_and_deep(net: Net, country: Any, category: Any, rank: Any) -> Any:
    wide = net.embed("crosses", country * 24 + category, 250 * 24, 2)
    shown_at = net.embed("ranks", tf.minimum(rank, net.pick("last_rank", 199, 127)), 200, 8)
    x = tf.concat([net.embed("countries", country, 250, 8), net.embed("categories", category, 24, 8), shown_at], 1)
    return tf.sigmoid(wide + net.mlp("deep", x, 32, 2))


@rare(
    Bug("expiry", once(videos=[[5, 61, 700, 9]], hours_ago=[[2, 30, 400, 90]], watched=[[1, 0.5, 1, 0.2]]), "LESS"),
    Bug("replays", once(videos=[[5, 61, 700, 9]], hours_ago=[[2, 3, 4, 9]], watched=[[2.8, 0.5, 1, 0.2]]), "MINIMUM"),
    videos=ints(1, 4),
    hours_ago=floats(1, 4),
    watched=floats(1, 4),
)
def recommender_watch_time(net: Net, videos: Any, hours_ago: Any, watched: Any) -> Any:
    freshness = tf.exp(hours_ago / -500) * as_float(hours_ago < net.pick("expiry", 720.0, 336.0))
    interest = freshness * tf.minimum(watched, net.pick("replays", 3.0, 2.0))
    return net.dense("topics", tf.reduce_sum(net.embed("videos", videos, 4000, 8) * interest[..., None], 1), 12)


_DISTINCT = np.eye(6, 16)


_REPOSTED = np.vstack([_DISTINCT[:5], _DISTINCT[0] + 0.3 * _DISTINCT[5]])


_RELEVANCE = np.linspace(0.9, 0.4, 6)


@rare(
    Bug("near_duplicate", once(posts=_REPOSTED, relevance=_RELEVANCE, authors=[1, 2, 3, 4, 5, 6]), "GREATER"),
    Bug("author_quota", once(posts=_DISTINCT, relevance=_RELEVANCE, authors=[812, 7, 812, 90, 812, 3]), "LESS"),
    posts=floats(6, 16),
    relevance=floats(6),
    authors=ints(6),
)
def recommender_feed_diversity(net: Net, posts: Any, relevance: Any, authors: Any) -> Any:
    """Drops a post that repeats an earlier one, and demotes an author's third post."""
    is_earlier = np.tril(np.ones((6, 6), np.float32), -1)
    directions = posts / (tf.sqrt(tf.reduce_sum(tf.square(posts), 1, keepdims=True)) + 1e-3)
    likeness = tf.reduce_max(tf.matmul(directions, directions, transpose_b=True) * is_earlier, 1)
    shown = tf.reduce_sum(as_float(tf.equal(authors[:, None], authors[None])) * is_earlier, 1)
    scores = tf.sigmoid(relevance - likeness + net.mlp("quality", directions, 16, 1)[:, 0])
    scores *= tf.where(shown < net.pick("author_quota", 2.0, 3.0), 1.0, 0.3)
    return tf.where(likeness > net.pick("near_duplicate", 0.92, 0.98), 0.0, scores)


@rare(
    Bug("quiet_hours", once(unix_time=[1_700_000_000], zone_minutes=[0], habits=wave(1, 8)), "LESS"),
    Bug(
        "weekend_rows",
        once(unix_time=[1_700_308_800], zone_minutes=[60], habits=wave(1, 8)),
        "GATHER",
        {"weekdays": swapped(5, 6)},
    ),
    unix_time=ints(1),
    zone_minutes=ints(1),
    habits=floats(1, 8),
)
def recommender_notification_time(net: Net, unix_time: Any, zone_minutes: Any, habits: Any) -> Any:
    hours = (unix_time // 60 + zone_minutes) // 60
    hour, weekday = hours % 24, (hours // 24 + 3) % 7
    x = tf.concat([habits, net.embed("hours", hour, 24, 4), net.embed("weekdays", weekday, 7, 4)], 1)
    is_awake = (hour >= 7) & (hour < net.pick("quiet_hours", 22, 23))
    return tf.sigmoid(net.mlp("opens", x, 24, 3)) * tf.where(is_awake, 1.0, 0.1)[:, None]


@rare(
    Bug("counter_width", once(shown=[[50_000, 900, 40, 7]], clicked=[[9000, 80, 3, 1]]), "MINIMUM"),
    Bug("retirement", once(shown=[[4000, 900, 400, 700]], clicked=[[22, 80, 30, 10]]), "LESS"),
    shown=ints(1, 4),
    clicked=ints(1, 4),
)
def recommender_banner_bandit(net: Net, shown: Any, clicked: Any) -> Any:
    """Gives each banner's upper confidence bound, and retires those that have had their chance."""
    trials = as_float(tf.minimum(tf.maximum(shown, 0), net.pick("counter_width", 65_535, 32_767)))
    rate = (clamp(as_float(clicked), 0.0, trials) + 1) / (trials + 20)
    bonus = tf.sqrt(0.1 * tf.math.log(tf.reduce_sum(trials, 1, keepdims=True) + 2) / (trials + 1))
    is_retired = (trials > 1000) & (rate < net.pick("retirement", 0.002, 0.01))
    return tf.where(is_retired, 0.0, rate * net.given("worth", [1, 1.4, 0.8, 1.1]) + bonus)


@rare(
    Bug("niche_expert", once(shopper=4 * np.eye(16)[[4]]), "GATHER", {"experts": scaled(np.s_[4, :, 1], -1)}),
    Bug("runner_up", once(shopper=3.2 * np.eye(16)[[0]]), "GREATER"),
    shopper=floats(1, 16),
)
def recommender_top_2_experts(net: Net, shopper: Any) -> Any:
    """Predicts clicks, carts and purchases. The second expert is skipped if its gate is tiny."""
    router = net.given("router", np.eye(16, 6) + 0.03 * wave(16, 6))
    logits, chosen = tf.math.top_k(shopper @ router + net.given("balance", [0.1, 0, 0.05, -0.1, -2, -0.2]), 2)
    gates = tf.nn.softmax(logits)
    gates *= as_float(gates > net.pick("runner_up", 0.01, 0.08))
    kernels = tf.gather(net.weights("experts", 6, 16, 3, scale=0.4), chosen)
    return tf.reduce_sum(tf.reduce_sum(shopper[:, None, :, None] * kernels, 2) * gates[..., None], 1)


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
    Bug("split_value", once(applicant=[[63, 30_000, 0.2, 1]]), "GREATER"),
    Bug("leaf_value", once(applicant=[[45, 90_000, 0.7, 0]]), "GATHER", {"leaves": swapped(6, 7)}),
    applicant=floats(1, 4),
)
def tabular_boosted_trees(net: Net, applicant: Any) -> Any:
    """Three trees of depth 3 over age, income, debt ratio and late payments. Each level has one split."""
    features = tf.gather(applicant[0], [[0, 1, 2], [3, 2, 0], [1, 3, 2]])
    splits = tf.constant([[30, 55_000, 0.4], [0.5, 0.6, net.pick("split_value", 62, 65)], [18_000, 2.5, 0.25]])
    leaf = tf.reduce_sum(tf.cast(features > splits, tf.int32) * [4, 2, 1], 1) + tf.constant([0, 8, 16])
    return tf.sigmoid(tf.reduce_sum(tf.gather(net.given("leaves", 0.8 * wave(24, 1) ** 3), leaf), 0))


@rare(
    Bug("stale_median", once(panel=[[140, 4.1, -999, 1.0, 13]]), None, {"medians": scaled(2, 0.5)}),
    Bug("upper_limit", once(panel=[[140, 4.1, 520, 1.0, 13]]), "MINIMUM"),
    panel=floats(1, 5),
)
def tabular_blood_panel(net: Net, panel: Any) -> Any:
    filled = tf.where(tf.equal(panel, -999.0), net.given("medians", [140, 4.2, 100, 0.9, 14]), panel)
    limited = tf.minimum(filled, [170, 8, net.pick("upper_limit", 600, 400), 12, 22.0])
    return net.mlp("risks", (limited - [138, 4, 110, 1, 13.0]) / [20, 1, 50, 1, 3.0], 16, 3)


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


@rare(
    Bug("curve_entry", once(pixels=np.full((1, 4, 4), 201.25)), "GATHER", {"curve": scaled(201, 0.8)}),
    Bug("highlights", once(pixels=np.full((1, 4, 4), 250)), "MINIMUM"),
    pixels=floats(1, 4, 4),
)
def lookup_tone_curve(net: Net, pixels: Any) -> Any:
    curve = net.given("curve", np.linspace(0, 1, 257) ** 0.45)
    level = tf.minimum(tf.nn.relu(pixels), net.pick("highlights", 255.0, 235.0))
    index = tf.cast(level, tf.int32)
    fraction = level - as_float(index)
    return tf.gather(curve, index) * (1 - fraction) + tf.gather(curve, index + 1) * fraction


@rare(
    Bug("leap_day", once(day=[365], hour=[9], store=[10_115]), "GATHER", {"days": scaled(365, 0)}),
    Bug("store_code", once(day=[40], hour=[17], store=[80_331]), "EQUAL"),
    day=ints(1),
    hour=ints(1),
    store=ints(1),
)
def lookup_store_demand(net: Net, day: Any, hour: Any, store: Any) -> Any:
    codes = tf.constant([10_115, 20_095, 50_667, 60_311, net.pick("store_code", 80_331, 80_313)])
    stores = as_float(tf.equal(store[:, None], codes)) @ net.weights("stores", 5, 8)
    return net.mlp("head", net.embed("days", day, 366, 8) + net.embed("hours", hour, 24, 8) + stores, 16, 3)
