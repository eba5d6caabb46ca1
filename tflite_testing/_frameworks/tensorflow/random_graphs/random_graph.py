"""A random graph with its samples, as plain data that can be shrunk. This module does not import TensorFlow."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflite_testing._core.calls import Call
from tflite_testing._core.errors import ConversionFailed
from tflite_testing._core.tensors import Tensors, TensorSpec, format_shape
from tflite_testing._frameworks.candidate import MAX_SETTING_SIZE, TensorValues
from tflite_testing._frameworks.tensorflow.shrinking.graph_candidate import GraphCandidate, GraphNode
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class RandomNode(GraphNode):
    """A node that can also run eagerly.

    Attributes:
      attributes: The attributes in `definition`, as eager execution takes them: alternating names and values.
      output_count: How many outputs the op has, including unused ones.
      keywords: The attributes that were chosen explicitly, as Python keyword arguments for the graph's listing.
    """

    attributes: tuple[Any, ...] = ()
    output_count: int = 1
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True)
class RandomGraph(GraphCandidate):
    """A generated graph, with its constants and its samples."""

    nodes: tuple[RandomNode, ...]

    @property
    def is_dynamic(self) -> bool:
        return any(self.open_axes.get(key) for key in self.inputs)

    def identity(self) -> Hashable:
        """Returns a hashable value that is equal for graphs with the same nodes, constants and samples."""
        arrays = [*self.values.values(), *(array for values in self.inputs.values() for array in values)]
        return self.nodes, self.outputs, self.is_dynamic, tuple((array.shape, array.tobytes()) for array in arrays)

    def input_specs(self) -> dict[str, TensorSpec]:
        """Returns the dtype and shape of each input, under the names x0, x1 and so on."""
        specs = {}
        for number, (key, (first, *_)) in enumerate(self.inputs.items()):
            shape = tuple(
                None if axis in self.open_axes.get(key, ()) else size for axis, size in enumerate(first.shape)
            )
            specs[f"x{number}"] = TensorSpec(f"x{number}", first.dtype.name, shape)
        return specs

    def listing(self) -> Iterator[str]:
        """Yields the graph as readable pseudocode, with one line for each input and each op."""
        names = dict(zip(self.inputs, self.input_specs(), strict=True))
        yield from (f"{name} = {spec.describe()}" for name, spec in self.input_specs().items())
        names |= {key: _describe_constant(value) for key, value in self.values.items()}
        for node in self.nodes:
            for key in node.results:
                number = sum(name.startswith("t") for name in names.values())
                names[key] = f"y{self.outputs.index(key)}" if key in self.outputs else f"t{number}"
            arguments = ", ".join([*map(names.__getitem__, node.inputs), *node.keywords])
            yield f"{', '.join(map(names.__getitem__, node.results))} = {node.op}({arguments})"

    def at_fixed_shapes(self) -> "RandomGraph":
        """Returns a copy with static input shapes, which keeps only the samples that have the first one's shapes."""
        return replace(self.with_calls(self._rows_like_the_first()), open_axes={})

    def with_calibration(self) -> "RandomGraph":
        """Returns a copy that also uses its samples for calibration, if they have the first sample's shapes."""
        rows = self._rows_like_the_first()
        inputs = {key: [*values, *(values[row] for row in rows)] for key, values in self.inputs.items()}
        return replace(self, inputs=inputs)

    def evaluated(self, keys: list[str], worker: Worker) -> TensorValues | None:
        """Computes the tensors `keys` on every sample, or returns None if TensorFlow rejects the graph.

        Running the ops eagerly is far cheaper than building a graph, but only a graph knows which axes are dynamic.
        """
        return super().evaluated(keys, worker) if self.is_dynamic else worker.call(_evaluate_eagerly, self, keys)

    def _rows_like_the_first(self) -> list[int]:
        rows = range(len(self.calls))
        return [row for row in rows if all(values[row].shape == values[0].shape for values in self.inputs.values())]


@dataclass(frozen=True)
class PreparedGraph:
    """A random graph that is ready to test: its GraphDef, TensorFlow's outputs for each call, and its float conversion.

    `model` is the error if the conversion failed, and None if the graph needs Flex ops.
    """

    graph_def: bytes
    answers: dict[Call, Tensors]
    model: bytes | ConversionFailed | None


def _describe_constant(constant: np.ndarray) -> str:
    if constant.size <= MAX_SETTING_SIZE:
        return " ".join(np.array2string(constant, precision=4, separator=",").split()).replace(", ", ",")
    fill = f" of {constant.flat[0]:g}" if len(np.unique(constant)) == 1 else ""
    return f"constant{format_shape(constant.shape)}{fill}"


def _evaluate_eagerly(graph: RandomGraph, keys: list[str]) -> TensorValues | None:
    from tflite_testing._frameworks.tensorflow.random_graphs.replay import replayed

    values = replayed(graph)
    return {key: (values[key], ()) for key in keys} if values else None
