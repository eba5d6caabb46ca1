"""One number for how good a quantized model's wrong outputs are, taken where they are bad."""

from collections.abc import Mapping

import numpy as np

from tflite_testing._debug.diagnosis.case import CannotTell
from tflite_testing._debug.diagnosis.distance import decibels, noise_ratio
from tflite_testing._debug.diagnosis.graph import Edge
from tflite_testing._debug.diagnosis.pairing import Pairing

_MAX_COLUMNS = 16
_OUTLIER_RATIO = 1000


class OutputQuality:
    """An index, such as a class, is too coarse to rank by, so the scores that it was taken from stand for it."""

    def __init__(self, pairing: Pairing, floor_db: float) -> None:
        self._trace = pairing.trace
        self._parts: dict[Edge, list[np.ndarray]] = {}
        actual = {}
        for tensor, edge in pairing.edges.items():
            if pairing.values[tensor].dtype.kind == "f":
                actual[edge] = pairing.values[tensor]
        for edge in pairing.output_edges.values():
            for scores in self._scores(edge, actual):
                self._parts[scores] = _failing_parts(actual[scores], self._trace.arrays[scores], floor_db)
        if not self._parts:
            raise CannotTell("the wrong outputs come from no float tensor that both models have")
        self.edges = list(self._parts)
        self.actual_db = self.decibels(actual)

    def decibels(self, values: Mapping[Edge, np.ndarray] | None) -> float:
        """None stands for noise that TensorFlow rejects, as when it puts an index out of range."""
        if values is None:
            return -np.inf
        return min(
            _decibels(values[edge], self._trace.arrays[edge], part)
            for edge in self._parts
            for part in self._parts[edge]
        )

    def _scores(self, edge: Edge, floats: Mapping[Edge, np.ndarray]) -> list[Edge]:
        found, pending = set(), {edge}
        while pending:
            edge = max(pending)
            pending.remove(edge)
            if edge in floats:
                found.add(edge)
            else:
                pending |= self._trace.arrays.keys() & self._trace.graph.nodes[edge.node].inputs
        return sorted(found)


def _failing_parts(actual: np.ndarray, expected: np.ndarray, floor_db: float) -> list[np.ndarray]:
    """The whole tensor if that fails, or else the parts of it that large values were hiding. Parts are flat masks."""
    whole = np.ones(expected.size, bool)
    sizes = np.abs(expected.ravel())
    parts = [sizes <= _OUTLIER_RATIO * np.median(sizes)]
    if expected.ndim > 1 and expected.shape[-1] <= _MAX_COLUMNS:
        parts += [np.arange(expected.size) % expected.shape[-1] == column for column in range(expected.shape[-1])]
    failing = [part for part in parts if sizes[part].any() and _decibels(actual, expected, part) < floor_db]
    return failing if failing and _decibels(actual, expected, whole) >= floor_db else [whole]


def _decibels(actual: np.ndarray, expected: np.ndarray, part: np.ndarray) -> float:
    if actual.size != expected.size:
        return -np.inf
    return decibels(noise_ratio(actual.ravel()[part], expected.ravel()[part]))
