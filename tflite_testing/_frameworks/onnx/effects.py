"""Finds what an ONNX model does besides exact arithmetic: drawing random numbers, and quantizing."""

import re

import onnx

from tflite_testing._core.runner import Traits
from tflite_testing._frameworks.onnx import graphs

_RANDOM = re.compile(r"Random(Normal|Uniform)(Like)?|Multinomial|Bernoulli")
_QUANTIZED = re.compile(r".*(Quantize|Dequantize|Integer|NBits).*|Q(Linear|Gemm|Attention).*")


def random_nodes(graph: onnx.GraphProto) -> dict[str, list[str]]:
    """Returns, for each output, the random ops that it depends on, each with its node's name."""
    if not any(_is_random(node, graph) for node in graphs.all_nodes(graph.node)):
        return {}
    producers = graphs.Producers(graph)
    needed = {value.name: graphs.all_nodes(producers.needed_for([value.name])) for value in graph.output}
    return {
        name: [f"{node.op_type} (the node {node.name})" for node in nodes if _is_random(node, graph)]
        for name, nodes in needed.items()
    }


def traits(graph: onnx.GraphProto, random: dict[str, list[str]]) -> Traits:
    random_ops = {text.partition(" ")[0] for texts in random.values() for text in texts}
    rounds = any(_QUANTIZED.fullmatch(node.op_type) for node in graphs.all_nodes(graph.node))
    return Traits(random_ops=tuple(sorted(random_ops)), rounds=rounds)


def _is_random(node: onnx.NodeProto, graph: onnx.GraphProto) -> bool:
    if node.op_type == "Dropout" and any(node.input[2:]):  # Its third input switches it on.
        switch = graphs.constants(graph).get(node.input[2])
        return switch is None or bool(onnx.numpy_helper.to_array(switch).any())
    return bool(_RANDOM.fullmatch(node.op_type))
