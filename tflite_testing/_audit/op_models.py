"""The two models with which ops are audited: one shows every op's tensors, and one holds each op alone, in float."""

import copy
from dataclasses import dataclass
from typing import Any

from tflite_testing._tflite.constants import rounded_constants
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op, listed
from tflite_testing._tflite.in_float import in_float, readers
from tflite_testing._tflite.numerics import state_ops
from tflite_testing._tflite.writing import editable, pack_used, signature_def, table

# For each op that calls subgraphs: the options that name them.
CALLEES = {
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "STABLEHLO_COMPOSITE": ("decompositionSubgraphIndex",),
}
_OPAQUE_TYPES = ("resource", "variant")


@dataclass(frozen=True)
class OpModels:
    """In both, a tensor's name is `tensor_key` of its index in `model`, but for the inputs of its own signatures.

    `shown` has the model's own signatures, with more outputs, and one for each subgraph that an op calls. `alone` has
    one for each op in `ops`, whose key is the op's position.
    """

    model: Flatbuffer
    shown: Flatbuffer
    alone: Flatbuffer
    ops: list[Op]
    callees: dict[Op, list[int]]
    omissions: dict[Op, str]


def tensor_key(index: int) -> str:
    return f"T#{index}"


def subgraph_key(index: int) -> str:
    return f"Subgraph#{index}"


def make_op_models(model: Flatbuffer) -> OpModels:
    """Raises Unauditable."""
    stateful, ops, omissions = set(state_ops(model)), [], {}
    for subgraph in range(model.subgraph_count):
        rounded = rounded_constants(model, subgraph)
        for op in readers(model, subgraph)[1:]:
            tensors = model.tensors_of(op, op.inputs + op.outputs)
            if op.code.name in CALLEES or not any(one.is_quantized or one.index in rounded for one in tensors):
                continue
            if op in stateful or any(one.dtype in _OPAQUE_TYPES for one in tensors):
                omissions[op] = "that works on state"
            elif op.code.custom:
                omissions[op] = "a custom op has no float form"
            elif any(one.is_quantized and not one.spec().quantization and one.index not in rounded for one in tensors):
                omissions[op] = "an activation has several scales"
            else:
                ops.append(op)
    tables = editable(model)
    callees = {op: _callees(model, tables, op) for op in model.all_ops() if op.code.name in CALLEES}
    callees = {op: called for op, called in callees.items() if called}
    return OpModels(
        model, _shown(model, tables, [*ops, *callees], callees), _alone(model, ops), ops, callees, omissions
    )


def _constants(model: Flatbuffer) -> list[set[int]]:
    """By subgraph, with the index of an input that is left out."""
    return [{-1, *model.constants(one), *rounded_constants(model, one)} for one in range(model.subgraph_count)]


def _callees(model: Flatbuffer, tables: Any, op: Op) -> list[int]:
    """None that take what cannot be handed from one call to another."""
    if any(one.dtype in _OPAQUE_TYPES for one in model.tensors_of(op, op.inputs + op.outputs)):
        return []
    operator = tables.subgraphs[op.subgraph].operators[op.index]
    return [getattr(operator.builtinOptions or operator.builtinOptions2, name) for name in CALLEES[op.code.name]]


def _shown(model: Flatbuffer, tables: Any, ops: list[Op], callees: dict[Op, list[int]]) -> Flatbuffer:
    def show(subgraph: int, graph: Any) -> dict[str, int]:
        wanted = tuple(index for op in ops if op.subgraph == subgraph for index in op.inputs + op.outputs)
        inputs = set(listed(graph.inputs))
        inner = [index for index in wanted if index not in inputs and index not in constants[subgraph]]
        graph.outputs = list(dict.fromkeys([*listed(graph.outputs), *inner]))
        return {tensor_key(index): index for index in graph.outputs}

    tables.signatureDefs, constants = [], _constants(model)
    # The caller keeps its own, since it counts the outputs.
    for subgraph in sorted({one for called in callees.values() for one in called}):
        tables.subgraphs.append(graph := copy.copy(tables.subgraphs[subgraph]))
        inputs = {tensor_key(index): index for index in listed(graph.inputs)}
        key, place = subgraph_key(subgraph), len(tables.subgraphs) - 1
        tables.signatureDefs.append(signature_def(key, inputs, show(subgraph, graph), place))
    for key, entry in model.entries.items():
        outputs = show(entry.subgraph, tables.subgraphs[entry.subgraph])
        tables.signatureDefs.append(signature_def(key, entry.inputs, outputs, entry.subgraph))
    return pack_used(tables)


def _alone(model: Flatbuffer, ops: list[Op]) -> Flatbuffer:
    tables, constants = in_float(model), _constants(model)
    whole, tables.subgraphs, tables.signatureDefs = tables.subgraphs, [], []
    for op in ops:
        operator = copy.copy(whole[op.subgraph].operators[op.index])
        used = [index for index in dict.fromkeys(op.inputs + op.outputs) if index >= 0]
        places = {index: place for place, index in enumerate(used)} | {-1: -1}
        operator.inputs, operator.outputs = ([places[index] for index in side] for side in (op.inputs, op.outputs))
        operator.intermediates = None
        inputs, outputs = (
            {tensor_key(index): places[index] for index in side if index not in constants[op.subgraph]}
            for side in (op.inputs, op.outputs)
        )
        tables.signatureDefs.append(signature_def(op.position, inputs, outputs, len(tables.subgraphs)))
        tensors = [whole[op.subgraph].tensors[index] for index in used]
        sides = {"inputs": list(inputs.values()), "outputs": list(outputs.values())}
        tables.subgraphs.append(table("SubGraph", tensors=tensors, operators=[operator], **sides))
    return pack_used(tables)
