"""A comparison function for object detectors that ignores the order of their detections.

Use it as `compare = "tflite_testing.detections:match_by_overlap"`, or wrap it in a function of your own to name the
outputs or change the limits.
"""

from collections.abc import Mapping

import numpy as np

__all__ = ["match_by_overlap"]

_NAME_HINTS = {
    "boxes": ("box",),
    "scores": ("score", "conf"),
    "classes": ("class", "label"),
    "count": ("num", "count", "valid"),
}


def match_by_overlap(
    expected: Mapping[str, np.ndarray],
    actual: Mapping[str, np.ndarray],
    *,
    boxes: str | None = None,
    scores: str | None = None,
    classes: str | None = None,
    count: str | None = None,
    min_overlap: float = 0.9,
    score_tolerance: float = 0.02,
    max_unmatched_fraction: float = 0.05,
) -> tuple[bool | None, str]:
    """Compares two sets of detections by matching those with the same class, a similar score and a similar box.

    Args:
      expected: The reference's outputs for one call, by name.
      actual: The TFLite model's outputs for the same call.
      boxes: The name of the output of shape [..., N, 4] that holds two opposite corners of each box.
      scores: The name of the [..., N] output of scores. Detections that score exactly 0 are ignored as padding.
      classes: The name of the [..., N] output of classes.
      count: The name of the [...] output that says how many detections are valid.
      min_overlap: The minimum intersection over union (IoU) of two matching boxes.
      score_tolerance: The maximum difference between the scores of two matching detections.
      max_unmatched_fraction: The fraction of either side's detections that may be unmatched. Round-off can push a
        detection across a threshold, so with five or more detections any fraction above 0 allows at least one.

    An output that you do not name is recognized if its name contains "box", "score", "class" or "num".

    Returns:
      Whether the detections agree (None if neither side has any), and a message.

    Raises:
      ValueError: There is no output of boxes, or there is an output whose role is unknown.
    """
    roles = _find_roles(expected, {"boxes": boxes, "scores": scores, "classes": classes, "count": count})
    if any(np.isfinite(expected[name]).all() and not np.isfinite(actual[name]).all() for name in roles.values()):
        return False, "the detections contain NaN or inf"
    expected_images, actual_images = _by_image(expected, roles), _by_image(actual, roles)
    if len(expected_images) != len(actual_images):
        return (
            False,
            f"there are detections for {len(actual_images)} images, but the reference has {len(expected_images)}",
        )
    totals = sum(map(len, expected_images)), sum(map(len, actual_images))
    if not any(totals):
        return None, "neither side has a detection"
    per_image = [
        _count_matches(*sides, min_overlap, score_tolerance)
        for sides in zip(expected_images, actual_images, strict=True)
    ]
    matched, strays = (sum(counts) for counts in zip(*per_image, strict=True))
    allowed = max_unmatched_fraction * max(totals)
    if max_unmatched_fraction and max(totals) >= 5:
        allowed = max(allowed, 1)
    message = (
        f"{matched} of {totals[0]} detections match one of the model's {totals[1]} at an overlap of {min_overlap:g}"
    )
    if strays:
        return False, f"{message}, and {strays} confident detections overlap nothing on the other side"
    return max(totals) - matched <= allowed, message


def _find_roles(outputs: Mapping[str, np.ndarray], given: dict[str, str | None]) -> dict[str, str]:
    """Returns the output name for each role (boxes, scores, classes, count), guessing those not in `given`."""
    roles = {role: name for role, name in given.items() if name is not None}
    for role, hints in _NAME_HINTS.items():
        candidates = [
            name for name in outputs if name not in roles.values() and any(hint in name.lower() for hint in hints)
        ]
        if role not in roles and len(candidates) == 1:
            roles[role] = candidates[0]
    unknown = [name for name in outputs if name not in roles.values()]
    if "boxes" not in roles or unknown or outputs[roles["boxes"]].shape[-1:] != (4,):
        raise ValueError(
            f"cannot tell the role of {', '.join(unknown or outputs)}. Call match_by_overlap from a function of your "
            "own, with boxes= (an output [..., N, 4]), scores=, classes= and count=, and check or drop other outputs."
        )
    return roles


def _by_image(outputs: Mapping[str, np.ndarray], roles: dict[str, str]) -> list[np.ndarray]:
    """Returns an array for each image, with a row for each valid detection: min corner, max corner, score, class."""
    boxes = outputs[roles["boxes"]].astype(np.float64)
    shape = (int(np.prod(boxes.shape[:-2])), boxes.shape[-2])
    corners = boxes.reshape(*shape, 2, 2)
    scores, classes = (
        outputs[roles[role]].reshape(shape) if role in roles else np.ones(shape) for role in ("scores", "classes")
    )
    rows = np.dstack([corners.min(axis=2), corners.max(axis=2), scores, classes])
    valid = (scores != 0) & corners.any(axis=(2, 3))
    if "count" in roles:
        valid = np.arange(shape[1]) < outputs[roles["count"]].reshape(-1, 1)
    return [image[keep] for image, keep in zip(rows, valid, strict=True)]


def _count_matches(
    expected: np.ndarray, actual: np.ndarray, min_overlap: float, score_tolerance: float
) -> tuple[int, int]:
    """Matches one image's detections greedily by overlap, and returns the numbers of matches and of strays.

    Round-off can drop a detection that was barely kept, or let its neighbour suppress it. A stray has neither
    explanation: it scores clearly above the lowest score, and overlaps no box on the other side.
    """
    overlaps = np.array([_iou(row, actual) for row in expected]).reshape(len(expected), len(actual))
    unmatched = np.ones(len(actual), bool)
    for row, overlap in zip(expected, overlaps, strict=True):
        eligible = overlap * (unmatched & (actual[:, 5] == row[5]) & (np.abs(actual[:, 4] - row[4]) <= score_tolerance))
        if eligible.max(initial=0) >= max(min_overlap, 1e-9):
            unmatched[eligible.argmax()] = False
    strays = 0
    for side, touches in ((expected, overlaps.any(axis=1)), (actual, overlaps.any(axis=0))):
        strays += int(np.count_nonzero(~touches & (side[:, 4] > side[:, 4].min(initial=np.inf) + score_tolerance)))
    return int(np.count_nonzero(~unmatched)), strays


def _iou(row: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the intersection over union of one detection's box with each of the `others`.

    Boxes without area overlap only if they are the same.
    """
    shared = np.prod(np.maximum(np.minimum(others[:, 2:4], row[2:4]) - np.maximum(others[:, :2], row[:2]), 0), axis=1)
    union = np.prod(others[:, 2:4] - others[:, :2], axis=1) + np.prod(row[2:4] - row[:2]) - shared
    same = np.isclose(others[:, :4], row[:4], rtol=1e-3).all(axis=1).astype(float)
    return np.divide(shared, union, out=same, where=union > 0)
