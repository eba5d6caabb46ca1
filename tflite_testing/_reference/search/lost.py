"""Finds the thresholds and words of the reference that the model lacks, since its conversion dropped or changed them.

Nothing in the model would lead a search to those. Only the outputs for them decide whether the model is wrong.
"""

import math

from tflite_testing._core.runner import SpecialValues
from tflite_testing._inputs.learning import special_values
from tflite_testing._tflite.dataflow import Dataflow

_SAME = 1e-3  # Two thresholds are the same one within the rounding of float16.
# Smaller thresholds keep a divisor from being 0, which the all-zero sample tests. Larger ones stand for infinity.
_SMALLEST, _LARGEST = 1e-4, 1e8
_MAX_THRESHOLDS, _MAX_WORDS = 8, 1024


def lost_values(reference: SpecialValues, flow: Dataflow) -> SpecialValues:
    """Returns the reference's special values that the model does not have, or some of them if they are many."""
    if reference == SpecialValues():
        return reference
    own = special_values(flow)
    magnitudes, entries = {abs(threshold) for threshold in own.thresholds}, set(own.vocabulary)
    thresholds = [
        threshold
        for threshold in dict.fromkeys(reference.thresholds)
        if _SMALLEST <= abs(threshold) < _LARGEST and not _is_among(threshold, magnitudes)
    ]
    vocabulary = [entry for entry in reference.vocabulary if entry not in entries]
    return SpecialValues(tuple(thresholds[:_MAX_THRESHOLDS]), tuple(vocabulary[:_MAX_WORDS]))


def _is_among(threshold: float, magnitudes: set[float]) -> bool:
    tolerance = 0 if isinstance(threshold, int) else _SAME
    return any(math.isclose(abs(threshold), magnitude, rel_tol=tolerance) for magnitude in magnitudes)
