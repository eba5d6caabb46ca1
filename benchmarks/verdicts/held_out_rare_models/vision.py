"""Held-out models of cameras and other imagers."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _frame(luma: int, blue: int, red: int) -> list[Call]:
    return once(luma=luma + 10 * wave(1, 8, 8, 1), chroma=np.tile([blue, red], (1, 4, 4, 1)))


@rare(
    Bug("signed_bytes", _frame(110, 100, 170)),
    Bug("gamut_clip", _frame(225, 60, 120), "MINIMUM"),
    luma=tf.TensorSpec((1, 8, 8, 1), tf.uint8),
    chroma=tf.TensorSpec((1, 4, 4, 2), tf.uint8),
)
def vision_yuv_classifier(net: Net, luma: Any, chroma: Any) -> Any:
    colour = as_float(chroma)
    colour = net.pick("signed_bytes", colour, colour - 256 * as_float(colour > 127))
    planes = tf.concat([as_float(luma) - 16, tf.image.resize(colour, (8, 8), "nearest") - 128], -1)
    to_rgb = net.given("to_rgb", [[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]])
    rgb = clamp(planes @ to_rgb, 0.0, net.pick("gamut_clip", 255.0, 511.0))
    return net.dense("scenes", tf.reduce_mean(tf.nn.relu(net.conv("stem", rgb / 127.5 - 1, 8, 3, 2)), (1, 2)), 5)


@rare(
    Bug("highlight_channel", once(image=240 + 5 * wave(1, 8, 8, 3)), "CONV_2D", {"detail": scaled(np.s_[:, :, 3], 0)}),
    Bug("ringing_limit", once(image=127 + 127 * wave(1, 8, 8, 3)), "MAXIMUM"),
    quantization="float16",
    image=floats(1, 8, 8, 3),
)
def vision_super_resolution(net: Net, image: Any) -> Any:
    kernel = np.random.default_rng(2).normal(0, 0.3, (3, 3, 3, 8))
    kernel[..., 3] = 0.15  # This channel fires only in highlights.
    features = tf.nn.conv2d(image / 255, net.given("features", kernel), 1, "SAME")
    features = tf.nn.relu(features + net.given("features_bias", [0.05, 0, -0.05, -3, 0.02, 0, 0.04, -0.02]))
    detail = tf.nn.conv2d(features, net.weights("detail", 3, 3, 8, 12, scale=6), 1, "SAME")
    detail = clamp(tf.nn.depth_to_space(detail, 2), net.pick("ringing_limit", -48.0, -24.0), 48.0)
    return clamp(tf.image.resize(image, (16, 16)) + detail, 0.0, 255.0)


@rare(
    Bug("hot_pixel", once(raw=120 + 500 * np.eye(64)[27].reshape(1, 8, 8, 1)), "GREATER"),
    Bug("white_level", once(raw=np.full((1, 8, 8, 1), 1010)), "MINIMUM"),
    raw=ints(1, 8, 8, 1),
)
def vision_raw_developer(net: Net, raw: Any) -> Any:
    """Repairs the hot pixels of a 10-bit Bayer mosaic, and gives linear RGB at half its size."""
    planes = tf.nn.space_to_depth(as_float(raw), 2)
    around = tf.nn.avg_pool2d(planes, 3, 1, "SAME")
    repaired = tf.where(planes - around > net.pick("hot_pixel", 350.0, 512.0), around, planes)
    linear = (clamp(repaired, 64.0, net.pick("white_level", 1023.0, 959.0)) - 64) / 959
    balanced = linear * net.given("white_balance", [1.9, 1, 1, 1.6])
    colours = [[1.5, -0.2, 0], [-0.2, 0.7, -0.25], [-0.2, 0.7, -0.25], [-0.1, -0.2, 1.5]]
    return balanced @ net.given("colours", colours)


def _hand(moved: dict[int, tuple[float, float]]) -> list[Call]:
    """Returns an open hand, with some of its joints moved."""
    fingers = [(0.06 * finger - 0.12, 0.2 + 0.06 * joint) for finger in range(5) for joint in range(4)]
    joints = np.array([(0, 0), *fingers])
    joints[list(moved)] = list(moved.values())
    return once(joints=np.pad(joints, [(0, 0), (0, 1)]))


@rare(
    Bug("pinch_gap", _hand({4: (-0.1, 0.38)}), "LESS"),
    Bug("little_finger", _hand({8: (-0.04, 0.1), 12: (0, 0.1), 16: (0.03, 0.1), 20: (0.06, 0.08)}), "GATHER"),
    joints=floats(21, 3),
)
def vision_hand_gestures(net: Net, joints: Any) -> Any:
    """Rules find a pinch and a fist, and a small network finds the other gestures."""
    from_wrist = joints - joints[:1]
    hand = from_wrist * tf.math.rsqrt(tf.reduce_sum(tf.square(from_wrist[9])) + 1e-4)
    gap = tf.sqrt(tf.reduce_sum(tf.square(hand[4:5] - hand[8:9]), 1))
    tips = tf.gather(hand, [8, 12, 16, net.pick("little_finger", 20, 19)])
    reach = tf.sqrt(tf.reduce_max(tf.reduce_sum(tf.square(tips), 1), keepdims=True))
    return {
        "is_pinch": as_float(gap < net.pick("pinch_gap", 0.25, 0.15)),
        "is_fist": as_float(reach <= 0.65),
        "others": tf.nn.softmax(net.mlp("others", tf.reshape(tf.tanh(hand), (1, 63)), 16, 4)),
    }


@rare(
    Bug("overhead_points", once(points=[[12, 3, 2.6, 0.4], [5, -8, 0.2, 0.1]]), "LESS"),
    Bug("far_pillar", once(points=[[34, -27, 0.5, 0.3], [2, 1, 0, 0.2]]), "GATHER", {"pillars": swapped(57, 58)}),
    points=floats(None, 4),
)
def vision_lidar_pillars(net: Net, points: Any) -> Any:
    """Pools points, given as metres and reflectance, into a bird's-eye grid of 8 by 8 pillars."""
    ground, height = points[:, :2], points[:, 2]
    is_kept = (tf.reduce_max(tf.abs(ground), 1) <= 40) & (height >= -3)
    is_kept &= height < net.pick("overhead_points", 3.0, 2.0)
    cells = tf.cast(clamp(ground / 10 + 4, 0.0, 7.0), tf.int32)
    pillar = 8 * cells[:, 0] + cells[:, 1]
    encoded = net.dense("encoder", points * [0.025, 0.025, 0.3, 1], 8) + net.embed("pillars", pillar, 64, 8)
    membership = tf.one_hot(pillar, 64) * as_float(is_kept)[:, None]
    return tf.reduce_max(membership[..., None] * tf.nn.relu(encoded)[:, None], 0)


@rare(
    Bug("panorama", once(photo=wave(1, 16, 56, 3))),
    Bug("size_row", once(photo=wave(1, 72, 100, 3)), "GATHER", {"sizes": scaled(3, -1)}),
    quantization="float16",
    photo=floats(1, None, None, 3),
)
def vision_photo_quality(net: Net, photo: Any) -> Any:
    """Rates a photo at its own size."""
    height, width = tf.shape(photo)[1:2], tf.shape(photo)[2:3]
    features = tf.reduce_mean(tf.nn.relu(net.conv("stem", photo, 8, 3, 2)), (1, 2))
    features += 0.5 * net.embed("sizes", tf.minimum(tf.maximum(height, width) // 32, 5), 6, 8)
    is_panorama = as_float(width > net.pick("panorama", 3, 4) * height)[:, None]
    return net.mlp("ratings", features + is_panorama * net.weights("panorama", 8), 16, 5)


@rare(
    Bug("range_map", once(features=wave(1, 32), region=[347]), "GATHER", {"ranges": scaled(347, 0)}),
    Bug("taxonomy", once(features=15 * np.eye(32)[[30]], region=[12]), "FULLY_CONNECTED", {"genera": swapped(29, 30)}),
    quantization="dynamic",
    features=floats(1, 32),
    region=ints(1),
)
def vision_species_head(net: Net, features: Any, region: Any) -> Any:
    """Weighs a photo's features by what lives in the region. The last four species are seldom seen anywhere."""
    logits = features @ net.given("species", np.eye(32) + 0.05 * wave(32, 32))
    logits += net.given("abundance", [0] * 28 + [-8] * 4) + net.embed("ranges", region, 420, 32)
    species = tf.nn.softmax(logits)
    return {"species": species, "genus": species @ net.given("genera", np.eye(8)[np.arange(32) % 8])}
