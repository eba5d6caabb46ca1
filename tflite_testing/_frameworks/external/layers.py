"""Finds the nodes of a source that each op of a converted model computes, by comparing their values on one sample.

Tensor names cannot tell: litert-torch lists every module that shares a constant with an op, and onnx2tf renames most.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tflite_testing._core.binding import Link
from tflite_testing._core.errors import InputsRejected, ModelError
from tflite_testing._core.tensors import Tensors, as_real, moments
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._frameworks.protocol import Edge, Graph, Node
from tflite_testing._options.table import DeviceOptions
from tflite_testing._tflite.alignment import counterparts
from tflite_testing._tflite.cutting import can_pass
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import WEIGHTED_OPS, is_main_op
from tflite_testing._tflite.macs import op_options

OpSources = dict[Op, list[Node]]
"""For each op, the nodes that it computes. The one that does its main work is first."""

_Linked = tuple[Flatbuffer, Link]
_Summary = tuple[int, np.ndarray]  # A tensor's size and its moments.

_ROUND_OFF = 1e-4  # Of the largest moment.
_MAX_FUSED_NODES = 30


def trace_ops(tested: _Linked, fresh: _Linked, graph: Graph, sample: Tensors) -> OpSources:
    """Returns the nodes of the `tested` model's ops. Values come from `fresh`, a float conversion of the source."""
    entries = [model.entries[link.model_key] for model, link in (tested, fresh)]
    try:
        found = _Matching(fresh, graph, sample).sources()
    except (ModelError, InputsRejected):
        return {}
    inputs = {
        entries[0].inputs[spec.name]: entries[1].inputs[fresh[1].inputs[name].name]
        for name, spec in tested[1].inputs.items()
        if name in fresh[1].inputs
    }
    pairs = counterparts((tested[0], fresh[0]), (entries[0].subgraph, entries[1].subgraph), inputs)
    by_result = {index: nodes for op, nodes in found.items() for index in op.outputs}
    # An op that the fresh model lacks stands for the one that the tested model lacks, and that has the same operand.
    # So does a fused activation.
    paired = set(pairs.values())
    replaced = {index: nodes for op, nodes in found.items() if paired.isdisjoint(op.outputs) for index in op.inputs[:1]}
    sources = {}
    for op in (op for op in tested[0].ops(entries[0].subgraph) if op.outputs):
        if op.outputs[0] in pairs:
            result = pairs[op.outputs[0]]
            has_activation = getattr(op_options(tested[0], op), "fusedActivationFunction", 0)
            sources[op] = by_result.get(result, []) + (replaced.get(result, []) if has_activation else [])
        elif op.inputs and op.inputs[0] in pairs and op.code.name not in ("QUANTIZE", "DEQUANTIZE"):
            sources[op] = replaced.get(pairs[op.inputs[0]], [])
    return {op: nodes for op, nodes in sources.items() if nodes}


class _Matching:
    """Matches the tensors of a float model with those of its source, whatever their layouts."""

    def __init__(self, linked: _Linked, graph: Graph, sample: Tensors) -> None:
        model, link = linked
        self._graph, self._ops = graph, model.ops(model.entries[link.model_key].subgraph)
        self._producers = {index: op for op in self._ops for index in op.outputs}
        by_size: dict[int, list[tuple[Edge, np.ndarray]]] = {}
        for edge, (size, values) in _summaries_of_graph(graph, sample):
            by_size.setdefault(size, []).append((edge, values))
        self._equal: dict[Op, list[Edge]] = {}
        for op, (size, values) in _summaries_of_model(model, link, sample):
            limit = _ROUND_OFF * np.abs(values).max()
            if edges := [edge for edge, other in by_size.get(size, ()) if np.abs(other - values).max() <= limit]:
                self._equal.setdefault(op, edges)
        self._matched = set(itertools.chain(*self._equal.values(), graph.inputs.values()))

    def sources(self) -> OpSources:
        """Returns each op's nodes. An op without an equal tensor is a part of its first reader's main node."""
        fused: dict[int, list[Node]] = {}  # By tensor.
        found: OpSources = {}
        for op in reversed(self._ops):
            own = self._fused_into(op) if op in self._equal else None
            if nodes := own or next((fused[index] for index in op.outputs if index in fused), None):
                found[op] = sorted(nodes, key=lambda node: not is_main_op(node.op, op.code.name))
                if op.code.name != "SHAPE":  # Its result is right whatever its operand holds.
                    fused |= dict.fromkeys(op.inputs, found[op])
        return found

    def _fused_into(self, op: Op) -> list[Node]:
        """Returns the node that gives an op's values, and the nodes before it that no other op matches.

        A norm with several readers may be folded into the weights of one, while another op still computes it.
        """
        edges, nodes = self._equal[op], self._graph.nodes
        ends = self._matched_before(op) if op.code.name in WEIGHTED_OPS else self._matched
        pending = [next((edge for edge in edges if is_main_op(nodes[edge.node].op, op.code.name)), edges[0])]
        for edge in pending:
            operands = () if nodes[edge.node].reads_only_shapes else nodes[edge.node].inputs
            earlier = (other for other in operands if other not in ends)
            pending += [other for other in earlier if other not in pending][: _MAX_FUSED_NODES - len(pending)]
        return [nodes[edge.node] for edge in pending]

    def _matched_before(self, op: Op) -> set[Edge]:
        """Returns the source's inputs, and its tensors that equal the nearest matched ones upstream of an op."""
        found, pending = set(self._graph.inputs.values()), [op]
        for reader in pending:
            for earlier in (self._producers[index] for index in reader.inputs if index in self._producers):
                if earlier in self._equal:
                    found.update(self._equal[earlier])
                elif earlier not in pending:
                    pending.append(earlier)
        return found


def _summaries_of_graph(graph: Graph, sample: Tensors) -> Iterator[tuple[Edge, _Summary]]:
    """Runs a graph, and yields a summary of each tensor. It keeps a tensor only until its last reader has run."""
    values = graph.given | {edge: sample[name] for name, edge in graph.inputs.items()}
    readers = Counter(edge for node in graph.nodes for edge in node.inputs)
    for node in (node for node in graph.nodes if node.run):
        assert node.run is not None
        for edge, result in zip(node.outputs, node.run([values[edge] for edge in node.inputs]), strict=True):
            values[edge] = result
            yield edge, (result.size, moments(result))
        readers.subtract(node.inputs)
        for edge in {*node.inputs, *node.outputs}:
            if not readers[edge]:
                del values[edge]


def _summaries_of_model(model: Flatbuffer, link: Link, sample: Tensors) -> Iterator[tuple[Op, _Summary]]:
    loaded = BuiltinKernels(DeviceOptions()).load(model, keep_tensors=True)
    link.invoke(loaded.invoke, sample)
    for op in model.ops(model.entries[link.model_key].subgraph):
        for tensor in filter(can_pass, model.tensors_of(op, op.outputs)):
            with contextlib.suppress(ModelError):  # An op need not fill an output that nothing reads.
                values = as_real(loaded.tensor(op.subgraph, tensor.index), tensor.spec())
                yield op, (values.size, moments(values))
