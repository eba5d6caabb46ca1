"""A random graph with its samples. It is plain data, and a specimen that can be shrunk."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.tensors import Tensors, TensorSpec, format_shape
from tflite_testing._frameworks.candidate import MOST_SETTINGS, Evaluated
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate, GraphNode
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class RandomNode(GraphNode):
    """`attributes` are those of its definition again, as eager execution takes them: names and values in turn.

    `keywords` are those that were chosen, as Python would spell them.
    """

    attributes: tuple[Any, ...] = ()
    output_count: int = 1
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True)
class RandomGraph(GraphCandidate):
    nodes: tuple[RandomNode, ...]

    @property
    def is_dynamic(self) -> bool:
        return any(self.open_axes.get(key) for key in self.inputs)

    def identity(self) -> Hashable:
        arrays = [*self.values.values(), *(one for values in self.inputs.values() for one in values)]
        return self.nodes, self.outputs, self.is_dynamic, tuple((one.shape, one.tobytes()) for one in arrays)

    def input_specs(self) -> dict[str, TensorSpec]:
        specs = {}
        for number, (key, (first, *_)) in enumerate(self.inputs.items()):
            shape = tuple(
                None if axis in self.open_axes.get(key, ()) else size for axis, size in enumerate(first.shape)
            )
            specs[f"x{number}"] = TensorSpec(f"x{number}", first.dtype.name, shape)
        return specs

    def listing(self) -> Iterator[str]:
        """A line for each input and op, for a reader."""
        names = dict(zip(self.inputs, self.input_specs(), strict=True))
        yield from (f"{name} = {spec.describe()}" for name, spec in self.input_specs().items())
        names |= {key: _spelled(value) for key, value in self.values.items()}
        for node in self.nodes:
            for key in node.results:
                number = sum(name.startswith("t") for name in names.values())
                names[key] = f"y{self.outputs.index(key)}" if key in self.outputs else f"t{number}"
            arguments = ", ".join([*map(names.__getitem__, node.inputs), *node.keywords])
            yield f"{', '.join(map(names.__getitem__, node.results))} = {node.op}({arguments})"

    def at_fixed_shapes(self) -> "RandomGraph":
        """With only the samples that have the first one's shapes."""
        return replace(self.with_calls(self._rows_like_the_first()), open_axes={})

    def with_calibration(self) -> "RandomGraph":
        """It calibrates on its own samples, as far as they have one shape."""
        rows = self._rows_like_the_first()
        return replace(self, inputs={key: [*one, *(one[row] for row in rows)] for key, one in self.inputs.items()})

    def evaluated(self, keys: list[str], worker: Worker) -> Evaluated | None:
        """Only a whole graph, which costs far more than its ops one by one, knows which axes stay open."""
        return super().evaluated(keys, worker) if self.is_dynamic else worker.call(_evaluated, self, keys)

    def _rows_like_the_first(self) -> list[int]:
        rows = range(len(self.calls))
        return [row for row in rows if all(one[row].shape == one[0].shape for one in self.inputs.values())]


@dataclass(frozen=True)
class Prepared:
    """A graph as a GraphDef, with TensorFlow's outputs. `model` is its float conversion, or None if it needs Flex."""

    graph_def: bytes
    answers: dict[Call, Tensors]
    model: bytes | ConversionFailed | None


def _spelled(constant: np.ndarray) -> str:
    if constant.size <= MOST_SETTINGS:
        return " ".join(np.array2string(constant, precision=4, separator=",").split()).replace(", ", ",")
    return f"constant{format_shape(constant.shape)}" + f" of {constant.flat[0]:g}" * (len(np.unique(constant)) == 1)


def _evaluated(graph: RandomGraph, keys: list[str]) -> Evaluated | None:
    from tflite_testing._frameworks.tensorflow.random_graphs.replay import replayed

    values = replayed(graph)
    return {key: (values[key], ()) for key in keys} if values else None
