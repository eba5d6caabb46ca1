"""A piece of the source as a specimen. It is plain data: `graphs.py` turns it into TensorFlow's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.candidate import (
    Evaluated,
    ShrinkCandidate,
    Windows,
    data_operands,
    has_trained_attributes,
)
from tflite_testing._workers.worker import Worker

Self = TypeVar("Self", bound="GraphCandidate")


@dataclass(frozen=True)
class GraphNode:
    """`definition` is its NodeDef, less its inputs. `results` are the keys of those outputs that anything used."""

    op: str
    definition: bytes
    inputs: tuple[str, ...]
    results: tuple[str, ...]

    def name_at(self, number: int) -> str:
        return f"{self.op.lower().lstrip('_')}_{number}"


@dataclass(frozen=True)
class GraphCandidate(ShrinkCandidate):
    """A tensor's key is `node:index`. `varying` are those that depend on the inputs' values, not just their shapes."""

    nodes: tuple[GraphNode, ...]
    values: Tensors
    outputs: tuple[str, ...]
    open_axes: dict[str, tuple[int, ...]]  # Of each input.
    varying: frozenset[str]
    rest: bytes  # A GraphDef with the functions and the versions.

    @property
    def op_count(self) -> int:
        return len(self.nodes)

    def keeping(self, ops: Collection[int], worker: Worker) -> "GraphCandidate | None":
        nodes = [self.nodes[index] for index in sorted(ops)]
        read, made = {key for node in nodes for key in node.inputs}, [key for node in nodes for key in node.results]
        outputs = [key for key in made if key in self.outputs or (key not in read and key in self.varying)]
        smaller = replace(self, nodes=tuple(nodes), outputs=tuple(outputs)).pruned()
        read, made = (
            {key for node in smaller.nodes for key in node.inputs},
            [key for node in smaller.nodes for key in node.results],
        )
        if cut := sorted(read.difference(made, self.inputs, self.values)):
            found = self.evaluated(cut, worker)
            if found is None:
                return None
            inputs = {key: found[key][0] for key in cut if key in self.varying}
            smaller = replace(
                smaller,
                inputs=smaller.inputs | inputs,
                values=smaller.values | {key: found[key][0][len(self.calls) - 1] for key in cut if key not in inputs},
                open_axes=self.open_axes | {key: found[key][1] for key in inputs},
            )
        return smaller if smaller.inputs and outputs else None

    def evaluated(self, keys: list[str], worker: Worker) -> Evaluated | None:
        return worker.call(_evaluate, self, keys)

    def pruned(self: Self) -> Self:
        """Without what the outputs do not need."""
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
        fewer = [replace(self, outputs=(key,)).pruned() for key in self.outputs if len(self.outputs) > 1]
        is_open = any(self.open_axes.get(key) for key in self.inputs) and self.shapes().keys() >= self.inputs.keys()
        return [*(one for one in fewer if one.inputs), *[replace(self, open_axes={})] * is_open]


def _evaluate(candidate: GraphCandidate, keys: list[str]) -> Evaluated | None:
    from tflite_testing._frameworks.tensorflow.shrinking.graphs import evaluate

    return evaluate(candidate, keys)
