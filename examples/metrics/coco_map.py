"""COCO's mean average precision, from pycocotools, as the `metric` of a detector's test."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tflite_testing


@tflite_testing.dataset_metric
def mean_average_precision(labels: list[np.ndarray], outputs: list[dict[str, np.ndarray]]) -> float:
    """Returns the mAP at IoU 0.5 to 0.95.

    A label has a row (x, y, width, height, class) for each object, and is padded with rows of class -1. The outputs
    `boxes`, `classes` and `scores` have a batch of 1, and their boxes are in the same form.
    """
    truth = [_annotation(image, row[:4], row[4]) for image, rows in enumerate(labels) for row in rows if row[4] >= 0]
    found = [
        _annotation(image, box, kind) | {"score": float(score)}
        for image, output in enumerate(outputs)
        for box, kind, score in zip(output["boxes"][0], output["classes"][0], output["scores"][0], strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_dataset(truth, len(labels)), _dataset(found, len(labels)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def _annotation(image: int, box: np.ndarray, kind: float) -> dict[str, Any]:
    area = float(box[2] * box[3])
    return {"image_id": image, "category_id": round(float(kind)), "bbox": box.tolist(), "area": area, "iscrowd": 0}


def _dataset(annotations: list[dict[str, Any]], images: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": kind} for kind in {annotation["category_id"] for annotation in annotations}],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco
