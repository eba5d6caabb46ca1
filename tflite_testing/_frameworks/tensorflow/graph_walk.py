"""Analyzes a GraphDef from its protobuf alone, without importing TensorFlow.

It finds which nodes a tensor depends on, what side effects they have, and which nodes each converted op computes.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tflite_testing._core.runner import Traits
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import WEIGHTED_OPS, FusedLayers, is_main_op, layer_name, layers_in_name

_FILE_OPS = {
    *("Save", "SaveSlices", "SaveV2", "MergeV2Checkpoints"),
    *("Restore", "RestoreSlice", "RestoreV2"),
    *("ReadFile", "WriteFile", "MatchingFiles"),
}
_LOOKUP_OPS = {"LookupTableFind", "LookupTableFindV2"}
_RANDOM_OPS = {"Multinomial", "TruncatedNormal", "ParameterizedTruncatedNormal"}
_RANDOM_PREFIXES = ("Random", "Stateful")
FAKE_QUANT_PREFIXES = ("FakeQuantWithMinMax", "QuantizeAndDequantize")
ALIAS_OPS = ("Identity", "IdentityN", "StopGradient", "Snapshot", "PlaceholderWithDefault")
SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall"}
# TensorFlow marks these as stateful, but they change no state that the next call could see.
_READING_OPS = {
    *CALL_OPS,
    *_LOOKUP_OPS,
    *("If", "While", "Case", "Assert", "Print", "PrintV2", "CheckNumerics", "CheckNumericsV2"),
    *("Empty", "XlaCallModule"),
    *("VarHandleOp", "Variable", "VariableV2", "VarIsInitializedOp", "VariableShape"),
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "DisableCopyOnRead"),
    *("HashTable", "HashTableV2", "MutableHashTableV2", "LookupTableSizeV2"),
}
WRITING_OP = re.compile(r"Assign\w*VariableOp|Resource(Scatter|StridedSliceAssign|Apply|SparseApply|CountUpTo)")
# The converter may fuse several of these into one op, as with a batch norm before the op and another after it.
_ELEMENTWISE = ("AddV2", "Mul")
_MAX_FOLDED_NODES = 8


def node_name(tensor: str) -> str:
    """Returns the node name in a tensor name such as `x` or `x:1`, or in a control input such as `^x`."""
    return tensor.lstrip("^").partition(":")[0]


def with_output_index(name: str) -> str:
    """Returns a tensor name with its output index spelled out: `x` becomes `x:0`, and `x:1` stays as it is."""
    return name if ":" in name else f"{name}:0"


def output_index(tensor: str) -> int:
    """Returns which output of its node a tensor name refers to: 1 for `x:1`, and 0 for `x`."""
    return int(tensor.partition(":")[2] or 0)


def data_inputs(node: Any) -> list[str]:
    """Returns the names of a NodeDef's input tensors, without its control inputs."""
    return [name for name in node.input if not name.startswith("^")]


def shape_tuple(shape: Any) -> tuple[int | None, ...] | None:
    """Converts a TensorShape to a tuple, or to None if its rank is unknown."""
    return None if shape.rank is None else tuple(shape.as_list())


def all_nodes(graph_def: Any) -> Iterator[Any]:
    """Yields every NodeDef of a GraphDef, including those inside its functions."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def needed_nodes(graph_def: Any, wanted: Iterable[str], fed: Collection[str] = ()) -> list[Any]:
    """Returns the NodeDefs that must run to compute the `wanted` tensors or nodes, if the tensors `fed` are given."""
    nodes = {node.name: node for node in graph_def.node}
    needed: set[str] = set()
    pending = list(wanted)
    while pending:
        edge = pending.pop()
        name = node_name(edge)
        if name not in needed and name in nodes and with_output_index(edge.lstrip("^")) not in fed:
            needed.add(name)
            pending.extend(nodes[name].input)
    return [node for node in graph_def.node if node.name in needed]


def called_functions(graph_def: Any, nodes: Iterable[Any]) -> dict[str, Any]:
    """Returns the FunctionDefs that `nodes` call, directly or indirectly, by name."""
    library = {function.signature.name: function for function in graph_def.library.function}
    called: dict[str, Any] = {}
    pending = list(nodes)
    while pending:
        for name in _function_names(pending.pop()):
            if name in library and name not in called:
                called[name] = library[name]
                pending.extend(library[name].node_def)
    return called


def _function_names(node: Any) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        yield value.func.name
        yield from (function.name for function in value.list.func)


def op_types(graph_def: Any, nodes: list[Any]) -> set[str]:
    """Returns the op types that `nodes` use, including those in the functions that they call."""
    functions = called_functions(graph_def, nodes)
    inner = [node for function in functions.values() for node in function.node_def]
    return {node.op for node in [*nodes, *inner]} - set(functions)


def spread_arguments(arguments: Any, node: Any) -> Iterator[tuple[str, int]]:
    """Yields the name and dtype of each input or output tensor of a node, with list arguments expanded.

    `arguments` is the `input_arg` or `output_arg` of the node's OpDef. A name has the form `argument:position`. The
    dtype is 0 where the node relies on an attribute's default.
    """
    for argument in arguments:
        if argument.type_list_attr in node.attr:
            types = list(node.attr[argument.type_list_attr].list.type)
        else:
            dtype = node.attr[argument.type_attr].type if argument.type_attr in node.attr else argument.type
            types = [dtype] * (node.attr[argument.number_attr].i if argument.number_attr in node.attr else 1)
        yield from ((f"{argument.name}:{position}", dtype) for position, dtype in enumerate(types))


def traits_of(op_defs: Iterable[Any]) -> Traits:
    """Returns the traits (state, randomness, file access and so on) of a computation that uses these OpDefs."""
    by_name = {op.name: op for op in op_defs}
    stateful = {
        name
        for name, op in by_name.items()
        if (op.is_stateful or any(argument.is_ref for argument in op.input_arg))
        and name not in _READING_OPS
        and not name.startswith(("TensorArray", "Stack"))  # Their state lasts for only one call.
    }
    random = {name for name in stateful if name in _RANDOM_OPS or name.startswith(_RANDOM_PREFIXES)}
    return Traits(
        stateful=bool(stateful),
        random_ops=tuple(sorted(random)),
        file_ops=tuple(sorted(_FILE_OPS & set(by_name))),
        lookup_ops=tuple(sorted(_LOOKUP_OPS & set(by_name))),
        rounds=any(name.startswith(FAKE_QUANT_PREFIXES) for name in by_name),
    )


def changed_variables(graph_def: Any, nodes: list[Any]) -> list[Any]:
    """Returns the VarHandleOps among `nodes` whose variables the other nodes may change."""
    by_name, changed = {node.name: node for node in nodes}, {}
    for node in by_name.values():
        operands = (by_name.get(_origin(tensor, by_name)) for tensor in data_inputs(node))
        handles = [operand for operand in operands if operand and operand.op == "VarHandleOp"]
        if handles and any(map(WRITING_OP.match, op_types(graph_def, [node]))):
            changed.update({handle.name: handle for handle in handles})
    return list(changed.values())


def _origin(tensor: str, nodes: dict[str, Any]) -> str:
    """Returns the name of the node that a tensor comes from, through any Identity-like nodes."""
    while (node := nodes.get(node_name(tensor))) and node.op in ALIAS_OPS:
        tensor = node.input[output_index(tensor)]
    return node_name(tensor)


def source_layers(source: Any, model: Flatbuffer) -> FusedLayers:
    """Maps each op of a converted model to the source nodes that it computes.

    The converter names an op's output after some of the nodes that it fused, and appends digits to make names unique.
    An output of the model gets that output's name instead. An op that cannot be traced to any node is left out.
    """
    found: FusedLayers = {}
    for key, endpoint in source.flat.endpoints.items():
        entry = model.entries.get(key) or next(iter(model.entries.values()))
        nodes = {node.name: node for node in source.flat.nodes(key) if node.input and node.op != "Const"}
        by_layer = {layer_name(name): name for name, node in nodes.items() if node.op not in ALIAS_OPS}
        producers = {index: op for op in model.ops(entry.subgraph) for index in op.outputs}
        named_after = {
            op: layers_in_name(model.tensor(op.subgraph, op.outputs[0]).name, by_layer) for op in producers.values()
        }
        first_names = {names[0] for names in named_after.values() if names}
        layers = {op: _fused_chain(op, names, first_names, nodes) for op, names in named_after.items()}
        for name, tensor in endpoint.outputs.items():
            op = producers.get(entry.outputs.get(name, entry.outputs.get(tensor.removesuffix(":0"), -1)))
            while op and op.code.name in ("QUANTIZE", "DEQUANTIZE") and op.inputs[0] in producers:
                op = producers[op.inputs[0]]
            if op:
                layers[op] = _producer_and_aliases(tensor, nodes)
        assigned = {name for names in layers.values() for name in names}
        for op, names in layers.items():
            for name in names:  # The list grows: an operand that no op is named after was fused into this op.
                operands = _operands(nodes[name], nodes)
                names += [operand for operand in operands if operand not in assigned and operand not in names]
            if names:
                found[op] = {layer_name(name): nodes[name].op for name in names}
    return found


def _fused_chain(op: Op, names: list[str], first_names: set[str], nodes: dict[str, Any]) -> list[str]:
    """Returns the first node that an op is named after, and the named nodes that follow it in a chain, last first.

    The other names may belong to a layer that only shares a constant. `first_names` holds every op's first name. If the
    first nodes were only folded into the weights of a later one, as a normalization's scale is, the chain starts there.
    """
    main = [name for name in names if op.code.name in WEIGHTED_OPS and is_main_op(nodes[name].op, op.code.name)][:1]
    is_folded = bool(main) and names[0] in _nodes_just_before(main[0], nodes)
    chain = main if is_folded else names[:1]
    # Otherwise a convolution's first name is the node that gives its output.
    while chain and (is_folded or "CONV" not in op.code.name):
        fused_types = {nodes[name].op for name in chain}.difference(_ELEMENTWISE)
        candidates = (name for name in names if name not in first_names and nodes[name].op not in fused_types)
        consumer = next((name for name in candidates if chain[0] in _outer_operands(name, nodes)), None)
        if consumer is None:
            break
        chain.insert(0, consumer)
    return chain


def _nodes_just_before(name: str, nodes: dict[str, Any]) -> set[str]:
    """Returns the nodes upstream of a node, as far as the converter might fold them into it."""
    found, level = set[str](), {name}
    for _ in range(_MAX_FOLDED_NODES):
        level = {node_name(edge) for reader in level for edge in data_inputs(nodes[reader])} & nodes.keys() - found
        found |= level
    return found


def _outer_operands(name: str, nodes: dict[str, Any]) -> set[str]:
    """Returns the operands of a node and of the nodes in its scope, as `Tensordot/MatMul` is in `Tensordot`."""
    found, pending = set[str](), [name]
    while pending:
        operands = set(_operands(nodes[pending.pop()], nodes)) - found
        found |= operands
        pending += [operand for operand in operands if operand.startswith(f"{name}/")]
    return found


def _producer_and_aliases(tensor: str, nodes: dict[str, Any]) -> list[str]:
    """Returns the node that computes a tensor, followed by the Identity-like nodes that pass it on."""
    names: list[str] = []
    while node := nodes.get(node_name(tensor)):
        names.insert(0, node.name)
        if node.op not in ALIAS_OPS:
            break
        tensor = node.input[output_index(tensor)]
    return names


def _operands(node: Any, nodes: dict[str, Any]) -> list[str]:
    """Returns the names of the `nodes` that a node reads, except for Identity-like ones."""
    names = map(node_name, data_inputs(node))
    return [name for name in dict.fromkeys(names) if name in nodes and nodes[name].op not in ALIAS_OPS]
