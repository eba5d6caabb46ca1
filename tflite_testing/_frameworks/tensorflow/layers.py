"""Which of a source's nodes each op of its conversion computes.

The converter names an op's result after some of the nodes that it fused, adds digits to make names unique, and gives
the result that is an output the name of that output instead.
"""

from typing import Any

from tflite_testing._frameworks.tensorflow.graph_walk import ALIAS_OPS, node_name
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.layer_names import FusedLayers, layer_name, layers_in_name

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
