"""Removes the rounding from a program that PyTorch's own quantizer has rewritten, for the audit's run in float.

Such a program quantizes each tensor, and dequantizes it again. Its weights stay rounded, as in the converted model.
"""

import copy

import torch
from torch import fx
from torch.export import ExportedProgram

from tflite_testing._frameworks.torch import effects


def with_exact_activations(exported: ExportedProgram) -> ExportedProgram | None:
    """Returns a copy that does not round its activations, or None if it computes on their quantized values."""
    exported = copy.deepcopy(exported)
    graph, inputs = exported.graph, set(exported.graph_signature.user_inputs)
    varying = {node for node in graph.nodes if node.op == "placeholder" and node.name in inputs}
    for node in list(graph.nodes):
        if not varying.intersection(node.all_input_nodes):
            continue
        varying.add(node)
        if _is_a(node, "dequantize") and _is_a(node.args[0], "quantize"):
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (node.args[0].args[0],), {}
        elif _is_a(node, "fake_quantize"):
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
    for node in reversed([node for node in graph.nodes if node in varying and _is_a(node, "quantize")]):
        if node.users:
            return None
        graph.erase_node(node)
    exported.graph_module.recompile()
    return exported


def fold_weights(module: fx.GraphModule) -> None:
    """Replaces each dequantized weight with a constant, which a converter would otherwise compute in every call."""

    def value(node: fx.Node) -> torch.Tensor:
        if node.op == "get_attr":
            return fx.graph_module._get_attr(module, node.target)
        return node.target(*fx.node.map_arg(node.args, value), **fx.node.map_arg(node.kwargs, value))

    for node in list(module.graph.nodes):
        is_rounded = _is_a(node, "dequantize") or _is_a(node, "fake_quantize")
        if is_rounded and all(other.op != "placeholder" for other in effects.ancestors([node])):
            module.register_buffer(node.name, value(node).detach())
            node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}
    module.graph.eliminate_dead_code()
    module.recompile()


def _is_a(node: fx.Node, prefix: str) -> bool:
    return node.op == "call_function" and node.target.__name__.startswith(f"{prefix}_")
