"""A reference as a list of nodes, each of which can run by itself: TensorFlow's graph, or another TFLite model's."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tflite_testing._diagnose.case import FailingGraph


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


class Graph(abc.ABC):
    """`given` holds the values from outside, but for the inputs. Nodes take and give the graph's own tensors."""

    title: str  # In the middle of a sentence.
    has_own_names = False
    nodes: list[Node]
    inputs: dict[str, Edge]
    outputs: dict[str, Edge]
    given: dict[Edge, Any]

    @abc.abstractmethod
    def hints(self, model: FailingGraph) -> dict[int, list[Edge]]:
        """For each tensor of the model, what it may stand for, whatever its value. The last step comes first."""

    def tensor(self, value: Any, like: Any = None) -> Any:
        return value

    def array(self, tensor: Any) -> np.ndarray | None:
        """None if it is a handle."""
        return tensor
