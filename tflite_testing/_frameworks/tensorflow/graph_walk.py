"""Questions about a GraphDef that its protobuf answers: what a tensor needs, and what that does.

Which of a source's nodes each op of its conversion computes.

The converter names an op's result after some of the nodes that it fused, adds digits to make names unique, and gives
the result that is an output the name of that output instead.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tflite_testing._core.runner import Traits
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import FusedLayers, layer_name, layers_in_name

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
# TensorFlow marks these as stateful, but they leave nothing behind for the next call.
_READING_OPS = {
    *CALL_OPS,
    *_LOOKUP_OPS,
    *("If", "While", "Case", "Assert", "Print", "PrintV2", "CheckNumerics", "CheckNumericsV2"),
    *("Empty", "XlaCallModule"),
    *("VarHandleOp", "Variable", "VariableV2", "VarIsInitializedOp", "VariableShape"),
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "DisableCopyOnRead"),
    *("HashTable", "HashTableV2", "MutableHashTableV2", "LookupTableSizeV2"),
}


def node_name(tensor: str) -> str:
    """The node behind `x`, `x:1` or the control input `^x`."""
    return tensor.lstrip("^").partition(":")[0]


def with_output_index(name: str) -> str:
    """`x` as `x:0`; `x:1` as it is."""
    return name if ":" in name else f"{name}:0"


def all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def needed_nodes(graph_def: Any, wanted: Iterable[str], fed: Collection[str] = ()) -> list[Any]:
    """The nodes that run to give the `wanted` tensors or nodes, when the tensors `fed` are given."""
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
    """The functions that `nodes` call, directly or not, by name."""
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
    """The ops of `nodes`, and of the functions that they call."""
    functions = called_functions(graph_def, nodes)
    inner = [node for function in functions.values() for node in function.node_def]
    return {node.op for node in [*nodes, *inner]} - set(functions)


def spread_arguments(arguments: Any, node: Any) -> Iterator[tuple[str, int]]:
    """An OpDef's inputs or outputs with their lists spread out: each tensor's name within the node, and its type.

    The type is 0 where the node leaves it to an attribute's default.
    """
    for argument in arguments:
        if argument.type_list_attr in node.attr:
            types = list(node.attr[argument.type_list_attr].list.type)
        else:
            dtype = node.attr[argument.type_attr].type if argument.type_attr in node.attr else argument.type
            types = [dtype] * (node.attr[argument.number_attr].i if argument.number_attr in node.attr else 1)
        yield from ((f"{argument.name}:{position}", dtype) for position, dtype in enumerate(types))


def traits_of(op_defs: Iterable[Any]) -> Traits:
    """What a computation made of these OpDefs does besides giving outputs."""
    by_name = {op.name: op for op in op_defs}
    acting = {
        name
        for name, op in by_name.items()
        if (op.is_stateful or any(argument.is_ref for argument in op.input_arg))
        and name not in _READING_OPS
        and not name.startswith(("TensorArray", "Stack"))  # These live for one call.
    }
    random = {name for name in acting if name in _RANDOM_OPS or name.startswith(_RANDOM_PREFIXES)}
    return Traits(
        stateful=bool(acting),
        random_ops=tuple(sorted(random)),
        file_ops=tuple(sorted(_FILE_OPS & set(by_name))),
        lookup_ops=tuple(sorted(_LOOKUP_OPS & set(by_name))),
        rounds=any(name.startswith(FAKE_QUANT_PREFIXES) for name in by_name),
    )


_ELEMENTWISE = ("AddV2", "Mul")  # An op may take in several of these: a batch norm before it, and one after it.


def source_layers(source: Any, model: Flatbuffer) -> FusedLayers:
    """Maps each op to the nodes that it computes. An op that bears no node's name is left out."""
    found: FusedLayers = {}
    for key, endpoint in source.flat.endpoints.items():
        entry = model.entries.get(key) or next(iter(model.entries.values()))
        nodes = {node.name: node for node in source.flat.nodes(key) if node.input and node.op != "Const"}
        by_layer = {layer_name(name): name for name, node in nodes.items() if node.op not in ALIAS_OPS}
        producers = {index: op for op in model.ops(entry.subgraph) for index in op.outputs}
        named = {
            op: layers_in_name(model.tensor(op.subgraph, op.outputs[0]).name, by_layer) for op in producers.values()
        }
        firsts = {names[0] for names in named.values() if names}
        layers = {op: _fused(op, names, firsts, nodes) for op, names in named.items()}
        for name, tensor in endpoint.outputs.items():
            op = producers.get(entry.outputs.get(name, entry.outputs.get(tensor.removesuffix(":0"), -1)))
            while op and op.code.name in ("QUANTIZE", "DEQUANTIZE") and op.inputs[0] in producers:
                op = producers[op.inputs[0]]
            if op:
                layers[op] = _behind(tensor, nodes)
        taken = {name for names in layers.values() for name in names}
        for op, names in layers.items():
            for name in names:  # It grows by the nodes that were fused into the op.
                names += [one for one in _operands(nodes[name], nodes) if one not in taken and one not in names]
            found |= {op: {layer_name(name): nodes[name].op for name in names}} if names else {}
    return found


def _fused(op: Op, names: list[str], firsts: set[str], nodes: dict[str, Any]) -> list[str]:
    """Returns the first name, and those that follow from it. Others may be of a layer that shares a constant."""
    chain = names[:1]
    while chain and "CONV" not in op.code.name:  # A convolution's first name is its result.
        used = {nodes[name].op for name in chain}.difference(_ELEMENTWISE)
        free = (name for name in names if name not in firsts and nodes[name].op not in used)
        if (later := next((name for name in free if chain[0] in _outer_operands(name, nodes)), None)) is None:
            break
        chain.insert(0, later)
    return chain


def _outer_operands(name: str, nodes: dict[str, Any]) -> set[str]:
    """Returns the operands of a node and of the nodes in its scope, as `Tensordot/MatMul` is in `Tensordot`."""
    found, pending = set[str](), [name]
    while pending:
        operands = set(_operands(nodes[pending.pop()], nodes)) - found
        found |= operands
        pending += [operand for operand in operands if operand.startswith(f"{name}/")]
    return found


def _behind(tensor: str, nodes: dict[str, Any]) -> list[str]:
    """The node that computes an output, and then the aliases that pass it on."""
    names: list[str] = []
    while node := nodes.get(node_name(tensor)):
        names.insert(0, node.name)
        if node.op not in ALIAS_OPS:
            break
        tensor = node.input[int(tensor.partition(":")[2] or 0)]
    return names


def _operands(node: Any, nodes: dict[str, Any]) -> list[str]:
    names = (node_name(edge) for edge in node.input if not edge.startswith("^"))
    return [name for name in dict.fromkeys(names) if name in nodes and nodes[name].op not in ALIAS_OPS]
