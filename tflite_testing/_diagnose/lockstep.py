"""Runs a subgraph of the model beside the reference's, round after round, to find the round in which they differ.

A *round* is one run of both: an iteration of a loop, a branch of a conditional, or one call of a stateful model. The
two sides may order their values differently, and each may have some that the other lacks, so values are matched by
being equal. The reference starts each round from the model's values, so that no error builds up.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._core.tensors import Tensors
from tflite_testing._diagnose.case import OpGraph
from tflite_testing._diagnose.distance import ROUND_OFF, UNRELATED, relative_error
from tflite_testing._diagnose.pairing import Pairing, Trace, can_be_counterparts
from tflite_testing._frameworks.protocol import Graph
from tflite_testing._frameworks.tflite.source import TfliteGraph
from tflite_testing._tflite.flatbuffer import EntryPoint

_NOTICEABLE = 3 * ROUND_OFF
_CLEARLY_WRONG = 0.01
_CLEARLY_WORSE = 10  # An earlier round's error may be round-off, if a later round's is this many times as large.
_RESEMBLANCE = 0.1

Candidates = dict[str, list[str]]
"""For each value of the model, the names of the reference's values that it may stand for, likeliest first."""


@dataclass(frozen=True)
class Round:
    """A round in which the two sides differ. `inputs` and `wrong` map the model's names to the reference's."""

    number: int
    model: Trace
    reference: Trace
    inputs: dict[str, str]
    wrong: dict[str, str]
    error: float

    def pairing(self, layers: Mapping[int, str] | None = None) -> Pairing:
        """Returns the pairing in which to search for the first wrong op of this round."""
        graph = self.model.graph
        assert isinstance(graph, TfliteGraph)
        inputs = {other: graph.entry.inputs[name] for name, other in self.inputs.items()}
        outputs = {other: graph.entry.outputs[name] for name, other in self.wrong.items()}
        ops = OpGraph(graph.model, EntryPoint(graph.entry.subgraph, inputs, outputs), layers or {})
        values = {tensor: ops.as_stored(tensor, self.model.value(edge)) for tensor, edge in graph.edges.items()}
        return Pairing(self.reference, ops, values)


class Lockstep:
    """Carries values from round to round on both sides, and keeps the first round that is clearly `wrong`.

    `actual` and `expected` are the values that the model and the reference start from, by the names of their graphs'
    inputs. The reference's are tensors of its framework, which `graph` converts.
    """

    def __init__(self, actual: Tensors, expected: Mapping[str, Any], graph: Graph, max_bytes: int) -> None:
        self._actual, self._expected, self._graph = dict(actual), dict(expected), graph
        self._max_bytes = max_bytes
        self._traces: dict[Graph, Trace] = {}
        self.wrong: Round | None = None
        arrays = {name: array for name, value in expected.items() if (array := graph.array(value)) is not None}
        self.candidates: Candidates = {
            name: sorted(
                (other for other, array in arrays.items() if _error(value, array) <= ROUND_OFF),
                key=name.__ne__,
            )
            for name, value in actual.items()
        }

    @property
    def is_settled(self) -> bool:
        """Whether a round is so wrong that later ones need not be run."""
        return self.wrong is not None and self.wrong.error >= _CLEARLY_WRONG

    def run(self, model: Graph, reference: Graph, inputs: Tensors | None = None) -> tuple[Trace, Trace]:
        """Runs both graphs on the carried values, and on `inputs`, which have the same names on both sides."""
        for name, others in self.candidates.items():
            for other in others:
                self._expected[other] = self._graph.tensor(self._actual[name], self._expected[other])
        for graph, values in ((model, self._actual), (reference, self._expected)):
            self._traces[graph] = Trace(graph, values | (inputs or {}), self._max_bytes, self._traces.get(graph))
        return self._traces[model], self._traces[reference]

    def compare(self, number: int, model: Trace, reference: Trace, results: Candidates, carries: bool = False) -> None:
        """Compares the outputs of a round, and keeps the round if it is the first clearly wrong one.

        `results` are the outputs to compare. With `carries`, the carried values are compared too, and are replaced by
        the outputs of the same names.
        """
        actual, expected = model.outputs(), reference.outputs()
        errors = {
            name: {other: _error(actual[name], expected[other]) for other in others}
            for name, others in (results | self.candidates if carries else results).items()
        }
        narrowed, wrong = _narrow(errors)
        inputs = self.candidates | {name: narrowed[name] for name in self.candidates if carries and narrowed[name]}
        error = max((errors[name][other] for name, other in wrong.items()), default=0.0)
        if error > (_CLEARLY_WORSE * self.wrong.error if self.wrong else _NOTICEABLE):
            shared = {name: name for name in model.graph.inputs if name not in self._actual}
            self.wrong = Round(number, model, reference, shared | _one_to_one(inputs), wrong, error)
        if carries:
            self.candidates = {name: narrowed[name] for name in self.candidates}
            self._actual = {name: actual[name] for name in self._actual}
            self._expected = {name: reference.value(reference.graph.outputs[name]) for name in self._expected}


def _narrow(errors: dict[str, dict[str, float]]) -> tuple[Candidates, dict[str, str]]:
    """Returns the candidates that remain after a round with these errors, and the counterpart of each wrong value.

    A value that equals none of its candidates is wrong. It stands for the likeliest one that no other value needs.
    """
    narrowed = {name: [other for other in found if found[other] <= ROUND_OFF] for name, found in errors.items()}
    taken, wrong = set(_one_to_one(narrowed).values()), {}
    pairs = (
        (min(error, _RESEMBLANCE), name != other, error, name, other)
        for name, found in errors.items()
        if not narrowed[name]
        for other, error in found.items()
    )
    for *_, name, other in sorted(pairs):
        if name not in wrong and other not in taken:
            wrong[name], narrowed[name] = other, [other]
            taken.add(other)
    return narrowed, wrong


def _one_to_one(candidates: Candidates) -> dict[str, str]:
    """Gives each value its first candidate that is still free, starting with the values that have the fewest."""
    chosen: dict[str, str] = {}
    for name in sorted(candidates, key=lambda name: len(candidates[name])):
        if free := [other for other in candidates[name] if other not in chosen.values()]:
            chosen[name] = free[0]
    return chosen


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    is_alike = actual.shape == expected.shape and can_be_counterparts(actual, expected)
    return relative_error(actual, expected) if is_alike else 2 * UNRELATED
