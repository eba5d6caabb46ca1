"""Matches the patterns of a converter's known bugs against the saved nodes of a program."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tflite_testing._frameworks.external.layers import OpSources
from tflite_testing._frameworks.external.saved_node import SavedNode, SavedOperand
from tflite_testing._known_bugs.catalogue import bugs_in
from tflite_testing._known_bugs.known_bug import ObservedFailure, TensorNode
from tflite_testing._tflite.flatbuffer import Op


class ProgramNode(TensorNode):
    """A saved node. `option` gives any argument by its name, and a node if that argument is a tensor."""

    is_external = True

    def __init__(self, graph: dict[str, "ProgramNode"], saved: SavedNode) -> None:
        self.graph, self.saved = graph, saved
        self.op, self.dtype, self.shape, self.is_strided = saved.op, saved.dtype, saved.shape, saved.is_strided
        self.line = saved.layer, saved.origin
        self.consumers: list[ProgramNode] = []

    @functools.cached_property
    def operands(self) -> list[Any]:
        arguments = map(self._resolved, self.saved.arguments.values())
        items = (item for argument in arguments for item in (argument if isinstance(argument, list) else [argument]))
        return [item for item in items if isinstance(item, ProgramNode)]

    @property
    def value(self) -> np.ndarray | None:
        return self.saved.value

    @property
    def is_constant(self) -> bool:
        return self.saved.is_constant

    def option(self, name: str) -> Any:
        """Returns an argument, or None if this overload of the op has none of that name."""
        return self._resolved(self.saved.arguments.get(name))

    def _resolved(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self._resolved, argument))
        return self.graph[argument.name] if isinstance(argument, SavedOperand) else argument


def program_nodes(saved: Iterable[SavedNode]) -> list[ProgramNode]:
    """Links saved nodes, which come in execution order, with their operands and consumers."""
    graph: dict[str, ProgramNode] = {}
    for node in saved:
        graph[node.name] = linked = ProgramNode(graph, node)
        for operand in linked.operands:
            operand.consumers.append(linked)
    return list(graph.values())


def known_bugs_near(
    nodes: list[ProgramNode], failure: ObservedFailure, ops: Collection[Op], layers: Collection[str], traced: OpSources
) -> list[str]:
    """Returns the names of the known bugs whose pattern matches at or next to the place of a failure.

    The nodes next to it count because the converter may have dropped one, unless the failing ops were traced to their
    nodes. The pattern may be anywhere if no op was named, or if an error's message fits the bug.
    """
    suspects = _place(nodes, ops, layers, traced)
    if found := bugs_in(failure, suspects):
        return found
    if not ops or failure.symptom in ("convert", "run"):
        return bugs_in(failure, nodes)
    if all(op in traced for op in ops):
        return []
    return bugs_in(failure, [other for node in suspects for other in (*node.operands, *node.consumers)])


def _place(
    nodes: list[ProgramNode], ops: Collection[Op], layers: Collection[str], traced: OpSources
) -> list[ProgramNode]:
    """Returns the nodes that the failing ops, which end in `layers`, may have been converted from.

    A module's own code may be long, so only the lines that the ops were traced to count. Several ops reach back to the
    lines of the ops before them.
    """
    own = {(step.name, step.origin) for op in ops for step in traced.get(op, ())}
    others = {(step.name, step.origin) for steps in traced.values() for step in steps} - own
    in_layers = [node for node in nodes if node.saved.layer in (layers or dict(own))]
    place = [node for node in in_layers if node.line in own] or in_layers
    for node in place if len(ops) > 1 else ():  # The list grows.
        place += [operand for operand in node.operands if operand.line not in others and operand not in place]
    return place
