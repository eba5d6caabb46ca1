"""Held-out models of cameras and detectors."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("corner_gain", once(raw=300 + 80 * wave(1, 6, 6, 3), kelvin=[2700]), None, {"warm": scaled(np.s_[5, 5], 0.6)}),
    Bug("black_level", once(raw=70 + 5 * wave(1, 6, 6, 3), kelvin=[6500]), "SUB"),
    raw=floats(1, 6, 6, 3),
    kelvin=floats(1),
)
def camera_lens_shading(net: Net, raw: Any, kelvin: Any) -> Any:
    """Brightens the corners of a 10-bit image with a blend of the maps for lamps and for daylight."""
    radius = np.add.outer(*[np.linspace(-1, 1, 6) ** 2] * 2)[..., None]
    warm, cool = net.given("warm", 1 + radius * [0.6, 0.45, 0.4]), net.given("cool", 1 + radius * [0.4, 0.4, 0.45])
    daylight = clamp((kelvin - 2800) / 2700, 0.0, 1.0)
    signal = tf.nn.relu(raw - net.pick("black_level", 64.0, 60.0))
    return tf.minimum(signal * (warm + daylight * (cool - warm)) / 959, 1.0)


@rare(
    Bug("macro_stop", once(phase=[[6, 6.5, 5.5, 6]], contrast=[[0.8] * 4], lens=[900]), "MINIMUM"),
    Bug("far_defocus", once(phase=[[-9, -8, -9.5, -9]], contrast=[[0.6] * 4], lens=[600]), "SELECT_V2"),
    phase=floats(1, 4),
    contrast=floats(1, 4),
    lens=ints(1),
)
def camera_phase_autofocus(net: Net, phase: Any, contrast: Any, lens: Any) -> Any:
    """Gives the lens's next position from four windows' disparities in pixels. It takes a long way in two moves."""
    trust = tf.nn.softmax(3 * contrast + net.given("centre", [0.5, 0.5, 0, 0]))
    disparity = tf.reduce_sum(trust * phase, 1)
    steps = tf.where(tf.abs(disparity) > 8, net.pick("far_defocus", 12.0, 6.0), 18.0) * disparity
    return clamp(as_float(lens) + steps, 0.0, net.pick("macro_stop", 1023.0, 960.0))


@rare(
    Bug("flat_scene", once(centikelvin=29_400 + 40 * wave(6, 8), emissivity=[0.95]), "MAXIMUM"),
    Bug("hot_spot", once(centikelvin=30_000 + 6000 * np.eye(6, 8), emissivity=[0.95]), "GREATER"),
    centikelvin=floats(6, 8),
    emissivity=floats(1),
)
def camera_thermal_view(net: Net, centikelvin: Any, emissivity: Any) -> Any:
    """Colours a thermal image over its own span, and marks what is too hot to touch in white."""
    celsius = 20 + (tf.maximum(centikelvin, 23_315.0) / 100 - 293.15) / clamp(emissivity, 0.1, 1.0)
    coldest = tf.reduce_min(celsius)
    level = (celsius - coldest) / tf.maximum(tf.reduce_max(celsius) - coldest, net.pick("flat_scene", 4.0, 0.4))
    colours = clamp(level[..., None] * [2.0, 2, -1] + [0, -1.0, 0.6], 0.0, 1.0)
    return tf.where(celsius[..., None] > net.pick("hot_spot", 70.0, 100.0), 1.0, colours)


@rare(
    Bug("mirrored_digit", once(bars=[[3.1, 9.2, 2.9, 6]]), "SUB", {"patterns": swapped(7, 8)}),
    Bug("smallest_module", once(bars=[[3.9, 2.6, 1.3, 1.3]]), "GREATER"),
    bars=floats(1, 4),
)
def vision_barcode_digit(net: Net, bars: Any) -> Any:
    """Reads a digit of a product code from the pixel widths of four bars, or gives -1."""
    codes = ["3211", "2221", "2122", "1411", "1132", "1231", "1114", "1312", "1213", "3112"]
    module = tf.reduce_sum(bars, 1) / 7
    patterns = net.given("patterns", [list(map(int, code)) for code in codes])
    misfit = tf.reduce_sum(tf.abs(bars / tf.maximum(module, 0.1) - patterns), 1)
    is_legible = (module > net.pick("smallest_module", 1.2, 1.5)) & (tf.reduce_min(misfit) < 1.4)
    return tf.where(is_legible, tf.argmin(misfit, 0, tf.int32), -1)


def _backdrop(*colour: float) -> list[Call]:
    return once(image=np.array(colour) + 6 * wave(1, 8, 8, 3))


@rare(
    Bug("green_channel", _backdrop(40, 220, 60), "CONV_2D", {"keys": scaled(np.s_[..., 0], 0)}),
    Bug("opaque_clip", _backdrop(245, 240, 238)),
    quantization="float16",
    image=floats(1, 8, 8, 3),
)
def vision_call_matting(net: Net, image: Any) -> Any:
    """Gives the caller's opacity in an image from 0 to 255. Two channels fire on a green or a blue screen."""
    x = image / 255
    keys = net.given("keys", np.reshape([[-1, -1], [2, -1], [-1, 2]], (1, 1, 3, 2)))
    screen = tf.reduce_sum(tf.nn.relu(tf.nn.conv2d(x, keys, 1, "SAME") - 0.6), -1, keepdims=True)
    edges = 0.1 * net.conv("refine", tf.nn.relu(net.conv("edges", x, 8)), 1)
    alpha = tf.nn.relu(0.4 + edges + 0.9 * tf.reduce_mean(x, -1, keepdims=True) - screen)
    return net.pick("opaque_clip", tf.minimum(alpha, 1.0), alpha)


@rare(
    Bug("upside_down", once(eyes=wave(1, 6, 6, 2), rotation=[180], distance=[35]), "GATHER", {"turns": scaled(2, -1)}),
    Bug("arm_length", once(eyes=wave(1, 6, 6, 2), rotation=[0], distance=[68]), "MINIMUM"),
    quantization="dynamic",
    eyes=floats(1, 6, 6, 2),
    rotation=ints(1),
    distance=floats(1),
)
def vision_gaze_point(net: Net, eyes: Any, rotation: Any, distance: Any) -> Any:
    """Gives the point that the eyes look at, in centimetres from the camera, for a screen that is turned by degrees."""
    hidden = tf.reshape(tf.nn.relu(net.conv("eyes", eyes, 8, 3, 2)), (1, 72))
    point = net.mlp("angles", hidden, 32, 2) * 0.3 * clamp(distance, 15.0, net.pick("arm_length", 80.0, 60.0))
    turns = net.given("turns", [np.linalg.matrix_power([[0, 1], [-1, 0]], quarter) for quarter in range(4)])
    return tf.reduce_sum(point[..., None] * tf.gather(turns, rotation // 90 % 4), 1)


@rare(
    Bug("angle_period", once(raw=[[0.1, 0.2, 0.8, 0.1, 1.9]] * 4, logits=[3, -4, -4, -4]), "SELECT_V2"),
    Bug(
        "long_anchor", once(raw=0.3 * wave(4, 5), logits=[-4, -4, -4, 3]), "MUL", {"anchors": scaled(np.s_[3, 0], 0.5)}
    ),
    raw=floats(4, 5),
    logits=floats(4),
)
def detector_rotated_text(net: Net, raw: Any, logits: Any) -> Any:
    """Decodes the confident boxes around lines of text. An angle is folded into a half turn."""
    anchors = net.given("anchors", [[24, 12], [48, 12], [96, 16], [192, 16]])
    angle = raw[:, 4:]
    wraps = tf.where(
        angle > np.pi / 2, net.pick("angle_period", -np.pi, -np.pi / 2), np.pi * as_float(angle < -np.pi / 2)
    )
    boxes = tf.concat([raw[:, :2], anchors * tf.exp(tf.minimum(raw[:, 2:4], 3.0)) / 320, angle + wraps], 1)
    return boxes * as_float(tf.sigmoid(logits) > 0.8)[:, None]


_BOXES = [[120, 40, 200, 160], [130, 150, 190, 300]]


@rare(
    Bug("portrait_padding", once(boxes=_BOXES, labels=[0, 2], size=[1080, 1920]), "MUL"),
    Bug("label_gap", once(boxes=_BOXES, labels=[0, 60], size=[640, 640]), "GATHER", {"labels": swapped(60, 61)}),
    boxes=floats(2, 4),
    labels=ints(2),
    size=ints(2),
)
def detector_letterbox_undo(net: Net, boxes: Any, labels: Any, size: Any) -> Any:
    """Maps boxes from a padded square of 320 pixels to a photo, and 80 classes to a list of ids that has gaps."""
    extent = as_float(tf.maximum(size, 320))
    scale = tf.reduce_max(extent) / 320
    padding = (320 - extent / scale) * net.pick("portrait_padding", [0.5, 0.5], [0.0, 0.5])
    corners = clamp((tf.reshape(boxes, (2, 2, 2)) - padding) * scale, 0.0, extent)
    ids = np.setdiff1d(np.arange(1, 91), [12, 26, 29, 30, 45, 66, 68, 69, 71, 83])
    return {"boxes": tf.reshape(corners, (2, 4)), "ids": tf.gather(net.given("labels", ids), labels)}


def _people(second: list[float]) -> list[Call]:
    return once(
        boxes=[[20, 20, 80, 200], second, [200, 30, 250, 190], [300, 40, 340, 180]], scores=[0.9, 0.8, 0.7, 0.4]
    )


@rare(
    Bug("decay_width", _people([35, 25, 95, 205]), "MUL"),
    Bug("distant_people", _people([120, 20, 128, 40]), "GREATER"),
    boxes=floats(4, 4),
    scores=floats(4),
)
def detector_crowd_counter(net: Net, boxes: Any, scores: Any) -> Any:
    """Fades the score of a box that overlaps a better one, drops specks and adds up the people."""
    sides = tf.nn.relu(boxes[:, 2:] - boxes[:, :2])
    areas = sides[:, 0] * sides[:, 1]
    shared = tf.nn.relu(tf.minimum(boxes[:, None, 2:], boxes[:, 2:]) - tf.maximum(boxes[:, None, :2], boxes[:, :2]))
    common = shared[..., 0] * shared[..., 1]
    overlap = tf.reduce_max(common / (areas[:, None] + areas - common + 1) * as_float(scores > scores[:, None]), 1)
    faded = scores * tf.exp(tf.square(overlap) * net.pick("decay_width", -2.0, -0.5))
    kept = faded * as_float(areas > net.pick("distant_people", 100.0, 256.0))
    return {"scores": kept, "people": tf.reduce_sum(kept, keepdims=True)}
