"""Non-maximum suppression of overlapping boxes."""

from typing import Any

import numpy as np
import tensorflow as tf
from _faults import known

from tflite_testing.op_test import Input, Parameters, grid, op_test, pairwise

CLUSTERS = np.array([[0, 0, 4, 4], [1, 6, 5, 9], [6, 2, 9, 7]])


def clustered_boxes(rng: np.random.RandomState, shape: list[int]) -> Any:
    """Generates boxes in a few clusters, so that some overlap a lot, some a little and some not at all."""
    return CLUSTERS[rng.randint(len(CLUSTERS), size=shape[0])] + rng.uniform(-1, 1, shape)


def detections(p: Parameters) -> list[Input]:
    return [
        Input([p.boxes, 4], values=clustered_boxes),
        Input([p.boxes], range=(0, 1), distinct=True),
        *(Input(values=value, constant=not p.fed) for value in (p.most, p.overlap, p.lowest_score)),
    ]


LIMITS: dict[str, Any] = {
    "boxes": [1, 12, 30],
    "most": [3, 20],
    "overlap": [0.1, 0.4, 0.7],
    "lowest_score": [0.0, 0.35],
    "fed": [False, True],
}
SOFT_LIMITS: dict[str, Any] = {**LIMITS, "overlap": [1.0], "sigma": [0.2, 0.8]}
NONE_GOOD_ENOUGH = grid(boxes=[12], most=[5], overlap=[0.5], lowest_score=[2.0])
NO_OVERLAP_ALLOWED = grid(boxes=[12], most=[5], overlap=[0.0], lowest_score=[0.0])


# TFLite has both ops only in the form that pads the selection to `most`.
@op_test(
    "non_max_suppression",
    pairwise(**LIMITS),
    NONE_GOOD_ENOUGH,
    NO_OVERLAP_ALLOWED,
    inputs=detections,
    kernels="NON_MAX_SUPPRESSION_V4",
    calls=3,
)
def non_max_suppression(p: Parameters, boxes: Any, scores: Any, most: Any, overlap: Any, lowest_score: Any) -> Any:
    return tf.raw_ops.NonMaxSuppressionV4(
        boxes=boxes,
        scores=scores,
        max_output_size=most,
        iou_threshold=overlap,
        score_threshold=lowest_score,
        pad_to_max_output_size=True,
    )


@op_test(
    "soft_non_max_suppression",
    pairwise(**LIMITS),
    pairwise(**SOFT_LIMITS),
    grid(boxes=[30], most=[20], overlap=[0.4], lowest_score=[0.0], sigma=[0.5]),
    NONE_GOOD_ENOUGH,
    NO_OVERLAP_ALLOWED,
    inputs=detections,
    kernels="NON_MAX_SUPPRESSION_V5",
    calls=3,
)
def soft_non_max_suppression(p: Parameters, boxes: Any, scores: Any, most: Any, overlap: Any, lowest_score: Any) -> Any:
    return tf.raw_ops.NonMaxSuppressionV5(
        boxes=boxes,
        scores=scores,
        max_output_size=most,
        iou_threshold=overlap,
        score_threshold=lowest_score,
        soft_nms_sigma=p.sigma or 0.0,
        pad_to_max_output_size=True,
    )


KNOWN_FAILURES = [
    known("suppression-at-the-threshold", "non_max_suppression overlap=0.0"),
    known("suppression-at-the-threshold", "soft_non_max_suppression overlap=0.0"),
    known("soft-suppression-threshold", "soft_non_max_suppression overlap=0.4 sigma=0.5"),
]
