"""One number for how good a quantized model's wrong outputs are, taken where they are bad."""

from collections.abc import Mapping

import numpy as np

from tflite_testing._diagnose.case import CannotTell, Part
from tflite_testing._diagnose.distance import decibels
from tflite_testing._diagnose.graph import Edge
from tflite_testing._diagnose.pairing import Pairing


class OutputQuality:
    """An index, such as a class, is too coarse to rank by, so the scores that it was taken from stand for it."""

    def __init__(self, pairing: Pairing, parts: Mapping[str, Part]) -> None:
        self._trace = pairing.trace
        actual = {
            edge: pairing.values[one] for one, edge in pairing.edges.items() if pairing.values[one].dtype.kind == "f"
        }
        self._parts = {
            scores: parts.get(name, Part()) if scores == edge else Part()
            for name, tensor in pairing.model.outputs.items()
            for edge in [pairing.output_edges[tensor]]
            for scores in self._scores(edge, actual)
        }
        if not self._parts:
            raise CannotTell("the wrong outputs come from no float tensor that both models have")
        self.edges = list(self._parts)
        self.actual_db = self.decibels(actual)

    def decibels(self, values: Mapping[Edge, np.ndarray] | None) -> float:
        """None stands for noise that the reference rejects, as when it puts an index out of range."""
        if values is None:
            return -np.inf
        return min(
            decibels(part.noise_ratio(values[edge], self._trace.arrays[edge])) for edge, part in self._parts.items()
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
