"""A reference as a list of nodes, each of which can run by itself. Diagnosis sees every framework in this form."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tflite_testing._core.errors import RequestError
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.layer_names import layers_in_name


class NoGraph(RequestError):
    """The model cannot be run node by node. The message finishes the sentence "The first wrong op is unknown: ..."."""


class Edge(NamedTuple):
    """One output of one node. Edges sort in the order in which they are computed."""

    node: int
    output: int


@dataclass
class Node:
    """`run` raises InputsRejected. Without it, a node stands for a value from outside the graph."""

    name: str
    op: str
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    run: Callable[[list[Any]], list[Any]] | None = None
    reads_only_shapes: bool = False  # No change of its inputs' values reaches its outputs.


class Graph:
    """Nodes in running order, which take and return the framework's own tensors.

    `given` holds the values from outside the graph, other than the inputs. The defaults suit nodes on NumPy arrays.
    """

    title: str  # In the middle of a sentence.
    has_own_names = True  # The nodes' names are the user's, and not a converter's.
    nodes: list[Node]
    inputs: dict[str, Edge]
    outputs: dict[str, Edge]
    given: dict[Edge, Any]

    def hints(self, model: Flatbuffer, subgraph: int, inputs: dict[str, int]) -> dict[int, list[Edge]]:
        """Guesses, without values, which edges each result in a converted subgraph stands for. The latest is first.

        `inputs` gives the subgraph's tensor for each input of this graph. The default goes by the tensors' names.
        """
        by_name = {node.name: node.outputs for node in self.nodes}
        results = (tensor for op in model.ops(subgraph) for tensor in model.tensors_of(op, op.outputs))
        return {
            tensor.index: sorted(itertools.chain(*layers_in_name(tensor.name, by_name)), reverse=True)
            for tensor in results
        }

    def tensor(self, value: Any, like: Any = None) -> Any:
        """Turns an array into a tensor of the graph, with the type of the tensor `like`."""
        return value

    def array(self, tensor: Any) -> np.ndarray | None:
        """Turns a tensor of the graph into an array, or into None if it is a handle."""
        return tensor
