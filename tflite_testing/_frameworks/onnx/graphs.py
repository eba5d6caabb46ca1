"""Walks and edits ONNX graphs, with the subgraphs of their If, Loop and Scan nodes."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes, each followed by those inside it at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]


def stored_names(graph: onnx.GraphProto) -> set[str]:
    """Returns the names of a graph's initializers."""
    return {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Returns the initializers and the tensors of Constant nodes, at any depth, by the names that nodes read."""
    found = {tensor.name: tensor for inner in all_graphs(graph) for tensor in inner.initializer}
    for node in (node for node in all_nodes(graph.node) if node.op_type == "Constant"):
        found.update((node.output[0], attribute.t) for attribute in node.attribute if attribute.HasField("t"))
    return found


def operands(node: onnx.NodeProto) -> list[str]:
    """Returns each tensor that a node reads, once: its inputs, and then the outer values that its subgraphs capture."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {name for inner in graph.node for name in inner.output}
        own |= stored_names(graph)
        read = itertools.chain(*map(operands, graph.node), (value.name for value in graph.output))
        names += [name for name in read if name not in own]
    return [name for name in dict.fromkeys(names) if name]


class Producers:
    """Finds the nodes of a graph that compute its tensors."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._nodes = list(graph.node)
        self._operands = [operands(node) for node in self._nodes]
        self._indices = {name: index for index, node in enumerate(self._nodes) for name in node.output if name}

    def get(self, name: str) -> onnx.NodeProto | None:
        return self._nodes[self._indices[name]] if name in self._indices else None

    def needed_for(self, names: Iterable[str], given: Collection[str] = ()) -> list[onnx.NodeProto]:
        """Returns the nodes that compute the named tensors from those that are `given`, in the graph's order."""
        found, pending = set(), list(names)
        while pending:
            name = pending.pop()
            if name not in given and (index := self._indices.get(name)) is not None and index not in found:
                found.add(index)
                pending += self._operands[index]
        return [self._nodes[index] for index in sorted(found)]

    def in_execution_order(self) -> list[onnx.NodeProto]:
        """Returns all nodes, each after those that it reads from. A graph that is in such an order keeps it."""
        order: dict[int, None] = {}
        started, pending = set(), list(reversed(range(len(self._nodes))))
        while pending:
            if (index := pending[-1]) in started:
                order[pending.pop()] = None
            else:
                started.add(index)
                earlier = (self._indices.get(name, index) for name in self._operands[index])
                pending += [other for other in earlier if other not in started]
        return [self._nodes[index] for index in order]


def name_nodes(graph: onnx.GraphProto) -> None:
    """Names each node without a name after its first output."""
    for inner in all_graphs(graph):
        taken = {node.name for node in inner.node}
        for node in (node for node in inner.node if not node.name):
            node.name = unused_name(next(filter(None, node.output), node.op_type), taken)


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    """Returns the names of all tensors, at any depth."""
    names = {name for node in all_nodes(graph.node) for name in node.output}
    for inner in all_graphs(graph):
        names |= stored_names(inner) | {value.name for value in inner.input}
    return names


def unused_name(name: str, taken: set[str]) -> str:
    """Returns the name, with a number if it is taken, and adds the result to `taken`."""
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    name = next(other for other in itertools.chain([name], numbered) if other not in taken)
    taken.add(name)
    return name


def rename_tensor(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Renames a tensor wherever a node reads or writes it. The graph's own inputs and outputs keep their names."""
    for node in all_nodes(graph.node):
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
    for inner in all_graphs(graph):
        for value in (*inner.value_info, *(() if inner is graph else (*inner.input, *inner.output))):
            if value.name == old:
                value.name = new
        for tensor in (tensor for tensor in inner.initializer if tensor.name == old):
            tensor.name = new


def replace_all(field: Any, messages: Iterable[Any]) -> None:
    """Sets a repeated field to messages that may be its own."""
    kept = list(messages)
    del field[:]
    field.extend(kept)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
