"""Held-out models of cameras and of the postprocessing of detectors."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _scene(colour: tuple[int, int, int], sky: tuple[int, int, int] | None = None) -> list[Call]:
    image = np.array(colour) + 6 * wave(1, 8, 8, 3)
    if sky:
        image[:, :3] = sky
    return once(image=image)


@rare(
    Bug("clipped_sky", _scene((120, 110, 70), sky=(235, 252, 254)), "LESS"),
    Bug("candle_light", _scene((200, 120, 32)), "MINIMUM"),
    image=tf.TensorSpec((1, 8, 8, 3), tf.uint8),
)
def camera_white_balance(net: Net, image: Any) -> Any:
    """Gives the gains that make the scene grey. A small network weighs the pixels, and clipped ones do not count."""
    pixels = as_float(image)
    is_usable = as_float(tf.reduce_max(pixels, -1, keepdims=True) < net.pick("clipped_sky", 250.0, 256.0))
    weights = is_usable * tf.sigmoid(net.conv("confidence", pixels / 255, 1))
    light = tf.reduce_sum(pixels * weights, (1, 2)) + 1
    return clamp(light[:, 1:2] / light, 0.25, net.pick("candle_light", 4.0, 2.5))


def _bracket(short: float, ratio: float) -> list[Call]:
    exposure = short * (1 + 0.1 * wave(1, 6, 6, 1))
    return once(short=exposure, long=np.minimum(ratio * exposure, 1), ratio=[ratio])


@rare(
    Bug("widest_bracket", _bracket(0.02, 16), "MINIMUM"),
    Bug("highlight_curve", _bracket(0.8, 8), "GATHER", {"curve": scaled(np.s_[48:], 0.9)}),
    quantization="float16",
    short=floats(1, 6, 6, 1),
    long=floats(1, 6, 6, 1),
    ratio=floats(1),
)
def camera_exposure_fusion(net: Net, short: Any, long: Any, ratio: Any) -> Any:
    """Merges two exposures into the radiance of the long one, and maps that through a tone curve."""
    lifted = tf.nn.relu(short) * clamp(ratio, 1.0, net.pick("widest_bracket", 16.0, 8.0))
    trust = tf.sigmoid(net.conv("trust", tf.concat([short, long], -1), 1)) * clamp(10 * (0.95 - long), 0.0, 1.0)
    radiance = trust * tf.nn.relu(long) + (1 - trust) * lifted
    place = tf.minimum(8 * radiance, 127.0)
    below = tf.floor(place)
    curve = net.given("curve", np.log1p(np.arange(129) / 2) / np.log1p(64))
    ends = tf.gather(curve, tf.cast(below, tf.int32) + tf.constant([0, 1]))
    return ends[..., :1] + (place - below) * (ends[..., 1:] - ends[..., :1])


def _portrait(subject: float, background: float) -> list[Call]:
    metres = np.full((1, 8, 8, 1), background)
    metres[:, 2:6, 2:6] = subject
    return once(image=0.5 + 0.5 * wave(1, 8, 8, 3) ** 3, metres=metres)


@rare(
    Bug("subject_distance", _portrait(2.2, 12.0), "LESS"),
    Bug("cropped_kernel", _portrait(0.6, 9.0), "DEPTHWISE_CONV_2D", {"disc": scaled(np.s_[4], 0)}),
    image=floats(1, 8, 8, 3),
    metres=floats(1, 8, 8, 1),
)
def camera_portrait_blur(net: Net, image: Any, metres: Any) -> Any:
    """Blurs what lies well behind the subject in the centre, unless the subject is too far away."""
    focus = tf.reduce_mean(metres[:, 3:5, 3:5], (1, 2), keepdims=True)
    behind = clamp((metres - focus - 2) / 4, 0.0, 1.0)
    blurred = tf.nn.depthwise_conv2d(image, net.given("disc", np.full((5, 5, 3, 1), 0.04)), [1] * 4, "SAME")
    return image + (blurred - image) * behind * as_float(focus < net.pick("subject_distance", 2.5, 2.0))


@rare(
    Bug(
        "glare_channel",
        once(face=0.1 * wave(1, 8, 8, 1) + 0.9, pose=[[5, 0]]),
        "CONV_2D",
        {"cues": scaled(np.s_[..., 7], 0)},
    ),
    Bug("pitch_limit", once(face=0.5 * wave(1, 8, 8, 1), pose=[[4, -26]]), "LESS"),
    face=floats(1, 8, 8, 1),
    pose=floats(1, 2),
)
def camera_face_liveness(net: Net, face: Any, pose: Any) -> Any:
    """Tells a face from a print and a screen in an infrared crop, if its yaw and pitch in degrees are small."""
    kernel = np.random.default_rng(6).normal(0, 0.25, (4, 4, 1, 8))
    kernel[..., 7] = 0.5  # This channel sees the flat glare of a screen.
    cues = tf.nn.conv2d(face, net.given("cues", kernel), 2, "VALID") + net.given("cues_bias", [0.05] * 7 + [-5])
    logits = net.mlp("attacks", tf.reshape(tf.nn.relu(cues), (1, 72)), 32, 3)
    is_frontal = tf.reduce_all(tf.abs(pose) < [30.0, net.pick("pitch_limit", 20.0, 30.0)], 1)
    return {"logits": logits, "is_usable": as_float(is_frontal)}


def _sides(anchor: int, reach: int) -> list[Call]:
    return once(sides=9 * np.eye(16)[np.full((21, 4), reach)], scores=7 * np.eye(21)[anchor] - 4)


@rare(
    Bug("coarse_stride", _sides(20, 1), "GATHER", {"strides": scaled(20, 0.5)}),
    Bug("last_bin", _sides(5, 15), None, {"bins": scaled(15, 0)}),
    sides=floats(21, 4, 16),
    scores=floats(21),
)
def detector_anchor_free_head(net: Net, sides: Any, scores: Any) -> Any:
    """Decodes the best box of three grids, or zeros. Each side's distance is a distribution over 16 bins."""
    grids = [(np.indices((size, size)).reshape(2, -1).T + 0.5) for size in (4, 2, 1)]
    best = tf.argmax(scores[None], 1)
    centre = tf.gather(net.given("centres", np.vstack(grids)), best)
    stride = tf.gather(net.given("strides", np.repeat([8, 16, 32], [16, 4, 1])[:, None]), best)
    reach = tf.reduce_sum(tf.nn.softmax(tf.gather(sides, best)) * net.given("bins", np.arange(16)), -1)
    confidence = tf.sigmoid(tf.reduce_max(scores, keepdims=True))
    box = stride * tf.concat([centre - reach[:, :2], centre + reach[:, 2:]], 1)
    return {"box": box * as_float(confidence > 0.75), "confidence": confidence}


def _street(boxes: list[list[int]], classes: list[int]) -> list[Call]:
    return once(boxes=[*boxes, [10, 10, 60, 90], [0, 0, 0, 0]], classes=[*classes, 5, 0], scores=[0.9, 0.8, 0.7, 0.05])


@rare(
    Bug("class_offset", _street([[700, 660, 900, 1000], [62, 25, 255, 350]], [0, 1])),
    Bug(
        "label_order",
        _street([[100, 100, 200, 300], [300, 80, 420, 200]], [0, 111]),
        "GATHER",
        {"labels": swapped(111, 112)},
    ),
    boxes=floats(4, 4),
    classes=ints(4),
    scores=floats(4),
)
def detector_per_class_suppression(net: Net, boxes: Any, classes: Any, scores: Any) -> Any:
    """Moves each class's boxes to a region of their own, so that one suppression serves all the classes."""
    moved = boxes + as_float(classes)[:, None] * net.pick("class_offset", 4096.0, 640.0)
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=moved,
        scores=tf.where(tf.reduce_any(moved[:, :2] == moved[:, 2:], 1), 0.0, scores),  # LiteRT repeats an empty box.
        max_output_size=4,
        iou_threshold=0.45,
        score_threshold=0.25,
        pad_to_max_output_size=True,
    )
    is_found = as_float(tf.range(4) < count)
    labels = tf.gather(net.given("labels", np.random.default_rng(7).permutation(120) + 1), tf.gather(classes, chosen))
    return {"boxes": tf.gather(boxes, chosen) * is_found[:, None], "labels": labels * is_found}


def _page(width: float, height: float, slant: float) -> list[Call]:
    return once(corners=np.array([[slant, 0], [width - slant, 0], [width, height], [0, height]]) + 40)


@rare(
    Bug("receipt_ratio", _page(150, 520, 4), "GATHER", {"formats": scaled(3, 0.5)}),
    Bug("keystone", _page(400, 520, 60), "GREATER"),
    corners=floats(4, 2),
)
def detector_document_corners(net: Net, corners: Any) -> Any:
    """Snaps a page's corners, in pixels, to a paper format. It takes the photo if the page is large and faces it."""
    following = tf.gather(corners, [1, 2, 3, 0])
    area = 0.5 * tf.reduce_sum(corners[:, 0] * following[:, 1] - corners[:, 1] * following[:, 0], keepdims=True)
    top, right, bottom, left = tf.split(tf.sqrt(tf.reduce_sum(tf.square(following - corners), 1) + 1), 4)
    ratio = (left + right) / (top + bottom)
    kind = tf.reduce_sum(tf.cast(ratio[:, None] > [0.9, 1.35, 2.2], tf.int32), 1)
    is_page = area > 20_000
    is_square_on = tf.minimum(top, bottom) / tf.maximum(top, bottom) > net.pick("keystone", 0.8, 0.6)
    return {
        "ratio": tf.gather(net.given("formats", [0.63, 1.294, 1.414, 3.5]), kind) * as_float(is_page),
        "takes_photo": as_float(is_page & is_square_on),
    }
