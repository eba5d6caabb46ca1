"""Presents the steps of a program as a Graph, whose inputs and outputs have the form of a converted model's."""

import copy
import functools
from collections.abc import Callable

import numpy as np

from tflite_testing._core.binding import Link
from tflite_testing._core.names import Side
from tflite_testing._core.tensors import Signature, numpy_dtype
from tflite_testing._frameworks.external.program import Step, StepOutput, Steps
from tflite_testing._frameworks.protocol import VARIABLE, Edge, Graph, Node
from tflite_testing._tflite.flatbuffer import Flatbuffer

RunStep = Callable[[int, list[np.ndarray]], list[np.ndarray]]


class ExternalGraph(Graph):
    """The steps of a program with the signature `own`. With a `link`, nodes at both ends change types and layouts."""

    has_other_layouts = True

    def __init__(self, title: str, steps: Steps, run_step: RunStep, own: Signature, link: Link | None = None) -> None:
        self.title, self._steps, self._run_step, self._own, self._link = title, steps, run_step, own, link
        self.nodes, self.inputs, self.outputs = [], {}, {}
        self._edges: dict[StepOutput, Edge] = {}
        for name, value in steps.inputs.items():
            (self.inputs[name],) = self._add(Step(name, "Input"), ())
            self._edges[value] = self._adapted(self.inputs[name], "inputs", name)
        given = steps.constants | dict(steps.state.values())
        for index, step in enumerate(steps.steps):
            if StepOutput(index) not in self._edges:
                run = None if StepOutput(index) in given else _StepRunner(step, functools.partial(run_step, index))
                edges = self._add(step, tuple(self._edges[value] for value in step.inputs), run)
                self._edges |= {StepOutput(index, edge.output): edge for edge in edges}
        self.given = {self._edges[value]: array for value, array in given.items()}
        self.outputs = {name: self._adapted(self._edges[steps.outputs[name]], "outputs", name) for name in own.outputs}

    def in_form_of(self, link: Link) -> "ExternalGraph":
        return ExternalGraph(self.title, self._steps, self._run_step, self._own, link)

    def with_explicit_state(self) -> "ExternalGraph":
        graph, state = copy.copy(self), self._steps.state
        graph.state = {VARIABLE + name: first for name, (_, first) in state.items()}
        graph.inputs = self.inputs | {VARIABLE + name: self._edges[value] for name, (value, _) in state.items()}
        graph.outputs = self.outputs | {VARIABLE + name: self._edges[self._steps.updates[name]] for name in state}
        graph.given = {edge: array for edge, array in self.given.items() if edge not in graph.inputs.values()}
        return graph

    def hints(self, model: Flatbuffer, subgraph: int, inputs: dict[str, int]) -> dict[int, list[Edge]]:
        return {}  # These converters name a tensor after layers that it only shares a constant with.

    def _add(self, step: Step, inputs: tuple[Edge, ...], run: Callable | None = None) -> tuple[Edge, ...]:
        outputs = tuple(Edge(len(self.nodes), position) for position in range(step.outputs))
        self.nodes.append(Node(step.layer, step.op, inputs, outputs, run, step.reads_only_shapes, origin=step.origin))
        return outputs

    def _adapted(self, edge: Edge, side: Side, name: str) -> Edge:
        """Adds a node that gives an input the program's form, or an output the converted model's, if those differ."""
        link, own = self._link, getattr(self._own, side)[name]
        is_linked = link is not None and name in getattr(link, side)
        if own.dtype != "float64" and not (link and is_linked and link.is_adapted(side, name, own)):
            return edge

        def adapt(values: list[np.ndarray]) -> list[np.ndarray]:
            if side == "outputs":
                return [link.to_model(side, {name: values[0]})[name] if link and is_linked else values[0]]
            value = link.from_model(side, {name: values[0]})[name] if link and is_linked else values[0]
            return [value.astype(numpy_dtype(own.dtype))]

        node = self.nodes[edge.node]
        return self._add(Step(node.name, node.op, origin=node.origin), (edge,), adapt)[0]


class _StepRunner:
    """Runs a step in the framework's Python. A result that only repeats an operand shares that operand's memory."""

    def __init__(self, step: Step, run: Callable[[list[np.ndarray]], list[np.ndarray]]) -> None:
        self._only_reshapes, self._run = step.only_reshapes, run
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}

    def __call__(self, operands: list[np.ndarray]) -> list[np.ndarray]:
        if self._only_reshapes and len(operands) == 1 and operands[0].shape in self._shapes:
            return [operands[0].reshape(self._shapes[operands[0].shape])]
        results = self._run(operands)
        if self._only_reshapes:
            self._shapes[operands[0].shape] = results[0].shape
        return [_shared(result, operands) for result in results]


def _shared(result: np.ndarray, operands: list[np.ndarray]) -> np.ndarray:
    for operand in operands:
        is_alike = operand.size == result.size and operand.dtype == result.dtype
        if is_alike and operand.flat[:16].tobytes() == result.flat[:16].tobytes():
            same = operand.reshape(result.shape)
            if np.array_equal(same, result):
                return same
    return result
