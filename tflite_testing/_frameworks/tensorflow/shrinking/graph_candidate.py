"""A part of a TensorFlow graph as a shrink candidate. It is plain data, which `graphs.py` turns into a GraphDef."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.candidate import (
    ShrinkCandidate,
    TensorValues,
    Windows,
    data_operands,
    has_trained_attributes,
)
from tflite_testing._workers.worker import Worker

Self = TypeVar("Self", bound="GraphCandidate")


@dataclass(frozen=True)
class GraphNode:
    """One op. `definition` is its serialized NodeDef without inputs, and `results` are the keys of its used outputs."""

    op: str
    definition: bytes
    inputs: tuple[str, ...]
    results: tuple[str, ...]

    def name_at(self, number: int) -> str:
        """Returns the name that the node gets as the `number`-th of a graph, such as `relu_3`."""
        return f"{self.op.lower().lstrip('_')}_{number}"


@dataclass(frozen=True)
class GraphCandidate(ShrinkCandidate):
    """A shrink candidate made of TensorFlow ops. A tensor's key has the form `node:index`.

    Attributes:
      nodes: The ops, in execution order.
      values: The constants.
      outputs: The keys of the outputs.
      open_axes: The dynamic axes of each input.
      varying: The keys of the tensors that depend on the inputs' values, not only on their shapes.
      library: A serialized GraphDef with no nodes, which holds the functions and the versions.
    """

    nodes: tuple[GraphNode, ...]
    values: Tensors
    outputs: tuple[str, ...]
    open_axes: dict[str, tuple[int, ...]]
    varying: frozenset[str]
    library: bytes

    @property
    def op_count(self) -> int:
        return len(self.nodes)

    def with_only_ops(self, ops: Collection[int], worker: Worker) -> "GraphCandidate | None":
        nodes = [self.nodes[index] for index in sorted(ops)]
        read = {key for node in nodes for key in node.inputs}
        computed = [key for node in nodes for key in node.results]
        outputs = [key for key in computed if key in self.outputs or (key not in read and key in self.varying)]
        smaller = replace(self, nodes=tuple(nodes), outputs=tuple(outputs)).pruned()
        still_read = {key for node in smaller.nodes for key in node.inputs}
        still_computed = {key for node in smaller.nodes for key in node.results}
        if missing := sorted(still_read.difference(still_computed, self.inputs, self.values)):
            found = self.evaluated(missing, worker)
            if found is None:
                return None
            inputs, constants, open_axes = {}, {}, {}
            for key in missing:
                values, dynamic_axes = found[key]
                if key in self.varying:
                    inputs[key], open_axes[key] = values, dynamic_axes
                else:
                    constants[key] = values[len(self.calls) - 1]
            smaller = replace(
                smaller,
                inputs=smaller.inputs | inputs,
                values=smaller.values | constants,
                open_axes=self.open_axes | open_axes,
            )
        return smaller if smaller.inputs and outputs else None

    def evaluated(self, keys: list[str], worker: Worker) -> TensorValues | None:
        """Computes the tensors `keys` on every sample, or returns None if TensorFlow rejects the graph."""
        return worker.call(_evaluate, self, keys)

    def pruned(self: Self) -> Self:
        """Returns a copy without the nodes, inputs and constants that the outputs do not need."""
        wanted, nodes = set(self.outputs), list[GraphNode]()
        for node in reversed(self.nodes):
            if wanted.intersection(node.results):
                wanted.update(node.inputs)
                nodes.append(node)
        return replace(
            self,
            nodes=tuple(reversed(nodes)),
            inputs={key: values for key, values in self.inputs.items() if key in wanted},
            values={key: values for key, values in self.values.items() if key in wanted},
        )

    def constants(self) -> Tensors:
        return self.values

    def with_constants(self, values: Tensors) -> "GraphCandidate":
        return replace(self, values=self.values | values)

    def sliced(self, windows: Windows) -> "GraphCandidate":
        values = {key: self.values[key][window] for key, window in windows.items() if key in self.values}
        return replace(self, inputs=self._sliced_inputs(windows), values=self.values | values)

    def hidden_weights(self) -> str | None:
        has_function = any(node.op.endswith(("While", "If", "Case", "Call", "CallModule")) for node in self.nodes)
        if has_function:
            return "the functions that its ops call"
        return "its ops' attributes" if any(has_trained_attributes(node.op) for node in self.nodes) else None

    def data_operands(self) -> set[str]:
        return data_operands((node.op, node.inputs) for node in self.nodes)

    def simpler(self) -> Sequence[ShrinkCandidate]:
        single_outputs = [replace(self, outputs=(key,)).pruned() for key in self.outputs if len(self.outputs) > 1]
        candidates = [candidate for candidate in single_outputs if candidate.inputs]
        is_dynamic = any(self.open_axes.get(key) for key in self.inputs)
        if is_dynamic and self.shapes().keys() >= self.inputs.keys():  # Each input has one shape in all samples.
            candidates.append(replace(self, open_axes={}))
        return candidates


def _evaluate(candidate: GraphCandidate, keys: list[str]) -> TensorValues | None:
    from tflite_testing._frameworks.tensorflow.shrinking.graphs import evaluate

    return evaluate(candidate, keys)
