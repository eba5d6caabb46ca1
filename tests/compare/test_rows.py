"""Rows of a top-k may change places, but only as rounding moves them."""

import numpy as np
import pytest

from tflite_testing._compare.rows import RowMatcher
from tflite_testing._core.calls import Call
from tflite_testing._tflite.numerics import Ranking

K = 12


def detections(seed, noise=0.0):
    """The best rows of a batch of two, with the boxes' rows along their last axis."""
    random = np.random.default_rng(seed)
    scores, boxes = random.uniform(size=(2, 60)), random.uniform(0, 640, (2, 60, 4))
    classes = random.integers(80, size=(2, 60))
    scores = scores + noise * np.random.default_rng(seed + 99).normal(size=scores.shape)
    best = np.argsort(-scores)[:, :K]
    return {
        "scores": np.take_along_axis(scores, best, 1),
        "boxes": np.take_along_axis(boxes, best[..., None], 1).transpose(0, 2, 1),
        "classes": np.take_along_axis(classes, best, 1),
        "count": np.array([K, K]),
    }


def wrong_share(change=lambda outputs: {}, names=("scores", "boxes", "classes", "count"), suppresses=False):
    """The fraction of the box coordinates that are wrong after the rows are matched."""
    matcher = RowMatcher(Ranking(0, None if suppresses else K, 1, suppresses), names, ["classes"])
    pairs = [(Call(sample=seed), detections(seed), detections(seed, 0.01)) for seed in range(20)]
    pairs = [(call, expected, actual | change(actual)) for call, expected, actual in pairs]
    for pair in pairs:
        matcher.add(*pair)
    return np.mean([matcher.aligned(*pair)["boxes"] != pair[1]["boxes"] for pair in pairs])


def test_close_rows_change_places_and_drop_off_the_end():
    assert wrong_share(names=()) > 0.2
    assert wrong_share() < 0.01
    assert wrong_share(names=["boxes"]) < 0.01
    assert wrong_share(suppresses=True) == 0


@pytest.mark.parametrize(
    "changed", [["scores", "boxes", "classes"], ["boxes", "classes"], ["boxes"]], ids=lambda names: "+".join(names)
)
@pytest.mark.parametrize("names", [("scores", "boxes", "classes"), ("boxes",)], ids=["with scores", "without"])
def test_a_wrong_order_stays_wrong(changed, names):
    assert wrong_share(lambda outputs: {name: outputs[name][..., ::-1] for name in changed}, names) > 0.8


def test_a_box_must_move_with_its_score_and_class():
    order = [1, 0, *range(2, K)]
    matcher, expected = RowMatcher(Ranking(0, K, 1), ["scores", "boxes", "classes"]), detections(0)
    matcher.add(Call(), expected, actual := expected | {"boxes": expected["boxes"][..., order]})
    aligned = matcher.aligned(Call(), expected, actual)
    assert not all(np.array_equal(aligned[name], expected[name]) for name in expected)


def test_a_wrong_best_row_has_not_dropped_off_the_end():
    assert wrong_share(lambda outputs: {"boxes": outputs["boxes"] + 900 * (np.arange(K) == 0)}) >= 1 / K


@pytest.mark.parametrize("suppresses", [False, True])
def test_many_wrong_rows_stay_wrong(suppresses):
    assert (
        wrong_share(lambda outputs: {"boxes": outputs["boxes"] + 900 * (np.arange(K) > 6)}, suppresses=suppresses) > 0.4
    )
