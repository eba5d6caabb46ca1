"""Development models of the heads and the postprocessing of vision models."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def peaks(row: int, column: int, height: float) -> np.ndarray:
    heatmaps = np.zeros((1, 24, 24, 3))
    heatmaps[0, row, column] = height
    return heatmaps


# Postprocessing of detectors


@rare(
    Bug("size_limit", once(deltas=np.tile([0, 0, 18, 18], (1, 16, 1))), "MINIMUM"),
    Bug("image_height", once(deltas=np.tile([0, 150, 8, 8], (1, 16, 1))), "MINIMUM"),
    deltas=floats(1, 16, 4),
)
def detector_box_decoder(net: Net, deltas: Any) -> Any:
    anchors = np.stack(np.meshgrid(np.linspace(200, 440, 4), np.linspace(150, 330, 4)), -1).reshape(16, 2)
    centres = net.given("anchors", anchors) + 1.6 * deltas[..., :2]
    half = 8 * tf.exp(tf.minimum(0.2 * deltas[..., 2:], net.pick("size_limit", 4.135, 3.0)))
    image = tf.constant([640.0, net.pick("image_height", 480.0, 640.0)] * 2)
    return tf.minimum(tf.nn.relu(tf.concat([centres - half, centres + half], -1)), image)


@rare(
    Bug("class_threshold", once(logits=np.eye(20, 5)[None] * 6.5 - 4), "GREATER"),
    Bug("detection_limit", once(logits=np.eye(5)[np.arange(20) % 5][None] * 9 - 4), "LESS_EQUAL"),
    logits=floats(1, 20, 5),
)
def detector_score_filter(net: Net, logits: Any) -> Any:
    scores = tf.sigmoid(logits)
    thresholds = tf.constant([0.6, 0.8, 0.85, net.pick("class_threshold", 0.9, 0.95), 0.8])
    best = tf.reduce_max(scores * as_float(scores > thresholds), -1)
    rank = tf.cumsum(tf.math.ceil(best), 1)
    return best * as_float(rank <= net.pick("detection_limit", 16.0, 15.0))


@rare(
    Bug("overlap_limit", once(boxes=[[0, 0, 40, 40], [0, 0, 40, 30], [50, 50, 70, 70]], scores=[0.9, 0.8, 0.7])),
    Bug("large_boxes", once(boxes=[[0, 0, 310, 310], [5, 5, 9, 9], [50, 50, 70, 70]], scores=[0.9, 0.8, 0.7]), "LESS"),
    boxes=floats(3, 4),
    scores=floats(3),
)
def detector_suppression(net: Net, boxes: Any, scores: Any) -> Any:
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = tf.nn.relu(tf.minimum(high[:, None], high[None]) - tf.maximum(low[:, None], low[None]))
    shared, areas = tf.reduce_prod(sides, -1), tf.reduce_prod(tf.nn.relu(high - low), -1)
    overlap = shared / (areas[:, None] + areas[None] - shared + 1e-6)
    worst = tf.reduce_max(overlap * as_float(scores[:, None] > scores[None]), 0)
    is_distinct = as_float(worst <= net.pick("overlap_limit", 0.7, 0.8))
    return scores * is_distinct * as_float(areas < net.pick("large_boxes", 102_400.0, 90_000.0))


@rare(
    Bug("corner_cell", once(heatmaps=peaks(23, 23, 0.9)), "GATHER", {"grid": scaled(575, 0)}),
    Bug("hidden_marker", once(heatmaps=peaks(4, 9, 0.1))),
    heatmaps=floats(1, 24, 24, 3),
)
def detector_keypoints(net: Net, heatmaps: Any) -> Any:
    cells = tf.reshape(heatmaps, (576, 3))
    points = tf.gather(net.given("grid", np.indices((24, 24)).reshape(2, -1).T / 23), tf.argmax(cells, 0))
    return tf.where(tf.reduce_max(cells, 0)[:, None] > 0.3, points, net.pick("hidden_marker", -1.0, 0.0))


# Heads of vision models


@rare(
    Bug("far_plane", once(features=20 * wave(1, 6, 6, 8)), "MINIMUM"),
    Bug("near_plane", once(features=20 * wave(1, 6, 6, 8, phase=1)), "MAXIMUM"),
    quantization="float16",
    features=floats(1, 6, 6, 8),
)
def vision_depth_head(net: Net, features: Any) -> Any:
    metres = 4 * tf.exp(0.6 * net.conv("log_depth", features, 1))
    metres = clamp(metres, net.pick("near_plane", 0.25, 0.5), net.pick("far_plane", 80.0, 50.0))
    return {"metres": metres, "disparity": 1 / metres}


@rare(
    Bug("rare_class", once(logits=6 * np.eye(21)[[[[0, 0], [0, 16]]]]), "GATHER", {"palette": swapped(16, 17)}),
    Bug("stale_prior", once(logits=6 * np.eye(21)[[[[0, 15], [0, 0]]]]), None, {"priors": scaled(15, 3)}),
    logits=floats(1, 2, 2, 21),
)
def vision_segment_colours(net: Net, logits: Any) -> Any:
    priors = net.given("priors", [0] + [-0.3] * 14 + [-2.2, -3] + [-2.5] * 4)
    return tf.gather(net.given("palette", 128 + 127 * wave(21, 3)), tf.argmax(logits + priors, -1))
