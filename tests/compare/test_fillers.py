"""A filler value in varying places hides no error in the other values."""

import numpy as np
import pytest
from test_rules import compare_outputs, normal, verdict

from tflite_testing._compare.values import without_masks
from tflite_testing._tflite.numerics import Numerics

DYNAMIC = Numerics("dynamic")
WHERE = normal(40, 32, seed=5) > 0.7


def filled(values, filler, where=WHERE):
    return np.where(where, np.float32(filler), values)


@pytest.mark.parametrize("filler", [1e6, 9999, 99999, 1000, -999, 2**31 - 1, 123456.7, np.finfo("float32").max])
def test_a_filler_widens_no_tolerance(filler):
    values = normal(40, 32)
    assert verdict(filled(values, filler), filled(values + 3e-6 * normal(40, 32, seed=1), filler)) == "match"
    assert verdict(filled(values, filler), filled(values * np.float32(1.01), filler)) == "mismatch"
    assert verdict(filled(values, filler), filled(values, filler / 2)) == "mismatch"


@pytest.mark.parametrize("filler", [1e6, 9999])
def test_a_filler_is_no_signal(filler):
    values = normal(40, 32)
    assert verdict(filled(values, filler), filled(values + 0.02 * normal(40, 32, seed=1), filler), DYNAMIC) == "match"
    assert verdict(filled(values, filler), filled(-values, filler), DYNAMIC) == "mismatch"


def test_a_penalty_that_is_added_and_a_sample_of_fillers_alone():
    values, where = normal(40, 32), WHERE | (np.arange(40) == 3)[:, None]
    assert verdict(filled(values, 1e6, where), filled(-values, 1e6, where), DYNAMIC) == "mismatch"
    penalty = np.float32(1e6) * WHERE
    assert verdict(values + penalty, values * np.float32(1.01) + penalty) == "mismatch"


def test_rounding_may_move_a_few_fillers_but_not_many():
    values, scores = normal(40, 32), normal(40, 32, seed=5)
    assert 0 < np.count_nonzero((scores > 0.71) != WHERE) < 9
    assert verdict(filled(values, 1e6), filled(values, 1e6, scores > 0.71), DYNAMIC) == "match"
    for threshold in (0.4, 1.0):
        result = compare_outputs(filled(values, 1e6), filled(values, 1e6, scores > threshold), DYNAMIC)
        assert (result.verdict, result.summary.name) == ("mismatch", "misplaced_masks")


@pytest.mark.parametrize("values", [[53124.7, 2.0, 1.0, 53124.7], [1e6, 5e5, 1.0], [0.0, 1e4, 0.0], [255.0, 0.5]])
def test_large_real_values_are_no_fillers(values):
    assert not np.isnan(without_masks(np.float32(values))).any()
