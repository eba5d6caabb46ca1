"""A random graph with its samples, as plain data that can be shrunk. This module does not import TensorFlow."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tflite_testing._core.tensors import format_shape
from tflite_testing._frameworks.candidate import MAX_SETTING_SIZE, TensorValues
from tflite_testing._frameworks.random_candidate import RandomCandidate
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
class RandomGraph(RandomCandidate, GraphCandidate):
    """A generated graph, with its constants and its samples."""

    nodes: tuple[RandomNode, ...]

    def listing(self) -> Iterator[str]:
        names = dict(zip(self.inputs, self.input_specs(), strict=True))
        yield from (f"{name} = {spec.describe()}" for name, spec in self.input_specs().items())
        names |= {key: _describe_constant(value) for key, value in self.values.items()}
        for node in self.nodes:
            for key in node.results:
                number = sum(name.startswith("t") for name in names.values())
                names[key] = f"y{self.outputs.index(key)}" if key in self.outputs else f"t{number}"
            arguments = ", ".join([*map(names.__getitem__, node.inputs), *node.keywords])
            yield f"{', '.join(map(names.__getitem__, node.results))} = {node.op}({arguments})"

    def evaluated(self, keys: list[str], worker: Worker) -> TensorValues | None:
        """Computes the tensors `keys` on every sample, or returns None if TensorFlow rejects the graph.

        Running the ops eagerly is far cheaper than building a graph, but only a graph knows which axes are dynamic.
        """
        return super().evaluated(keys, worker) if self.is_dynamic else worker.call(_evaluate_eagerly, self, keys)


def _describe_constant(constant: np.ndarray) -> str:
    if constant.size <= MAX_SETTING_SIZE:
        return " ".join(np.array2string(constant, precision=4, separator=",").split()).replace(", ", ",")
    fill = f" of {constant.flat[0]:g}" if len(np.unique(constant)) == 1 else ""
    return f"constant{format_shape(constant.shape)}{fill}"


def _evaluate_eagerly(graph: RandomGraph, keys: list[str]) -> TensorValues | None:
    from tflite_testing._frameworks.tensorflow.random_graphs.replay import replayed

    values = replayed(graph)
    return {key: (values[key], ()) for key in keys} if values else None
