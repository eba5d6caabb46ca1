"""Maps the tensors of a converted model to the layers of its source.

A converter names a tensor after the layers that it fused, joined by semicolons. It appends digits to a name that it
needs twice, and so does a quantizer.
"""

import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from tflite_testing._core.tensors import TensorSpec
from tflite_testing._tflite.flatbuffer import Flatbuffer, Op
from tflite_testing._tflite.module_names import module_of_tensor

T = TypeVar("T")

FusedLayers = dict[Op, dict[str, str]]
"""For each op, the source's layers that it computes, each with its type. The layer that gives its output is first."""

_OUTPUT_NAME = re.compile(r"((Stateful)?PartitionedCall|Identity)(_\d+)?(:\d+)?")
_CALL_PREFIX = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/")
# The TFLite ops whose names differ from those of the TensorFlow ops that they come from.
_SOURCE_OPS = {
    "AVERAGE_POOL_2D": "AvgPool",
    "CONCATENATION": "Concat",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2dNative",
    "DIV": "RealDiv",
    "FULLY_CONNECTED": "MatMul",
    "LOGISTIC": "Sigmoid",
    "MAX_POOL_2D": "MaxPool",
    "TRANSPOSE_CONV": "Conv2DBackpropInput",
}
_MATRIX_PRODUCTS = ("FULLY_CONNECTED", "BATCH_MATMUL")
_CONVOLUTIONS = ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
# The families of other source ops that do the main work of a TFLite op.
_OTHER_MAIN_OPS = {
    **dict.fromkeys(_MATRIX_PRODUCTS, ("einsum", "dotgeneral", "addmm", "mm", "bmm", "gemm", "matmul")),
    **dict.fromkeys(_CONVOLUTIONS, ("convolution", "conv", "convtranspose")),
    "TRANSPOSE": ("permute",),
}
WEIGHTED_OPS = (*_MATRIX_PRODUCTS, *_CONVOLUTIONS)
"""The ops into whose weights a converter folds the scales and offsets of the layers before and after them."""


def layer_name(node: str) -> str:
    """Removes from a node's name the `PartitionedCall/` prefixes that function inlining adds."""
    return _CALL_PREFIX.sub("", node)


def output_layer_name(output: TensorSpec) -> str:
    """Returns the name of the layer behind an output that the export called `output_<n>`, or else ""."""
    layers = (alias for alias in output.aliases if not _OUTPUT_NAME.fullmatch(alias))
    return next(layers, "") if re.fullmatch(r"output_\d+", output.name) and output.adaptation == "none" else ""


def original_names(name: str) -> Iterator[str]:
    """Yields what a name may have been before digits were appended: the name, then with one digit less each time."""
    yield name
    while name[-1:].isdigit():
        name = name[:-1]
        yield name


def layers_in_name(tensor: str, layers: Mapping[str, T]) -> list[T]:
    """Returns the entries of `layers` that a tensor is named after, in the order of its name."""
    parts = (part.partition(":")[0] for part in layer_name(tensor).split(";"))
    found = (next((name for name in original_names(part) if name in layers), None) for part in parts)
    return [layers[name] for name in found if name is not None]


def main_layers(fused: FusedLayers) -> dict[Op, str]:
    """Returns each op's main layer: the fused layer of the op's type, or else the one that gives its output."""
    return {
        op: next((name for name, kind in layers.items() if is_main_op(kind, op.code.name)), next(iter(layers)))
        for op, layers in fused.items()
    }


def layer_of_tensor(tensor: str, kernel: str) -> str:
    """Returns the layer in a tensor's fused name that matches the op type `kernel`, or else the first layer."""
    if module := module_of_tensor(tensor, kernel):
        return module
    nodes = layer_name(tensor).split(";")
    for node in nodes:
        if any(is_main_op(kind, kernel) for kind in original_names(re.sub(r".*/|_\d+$", "", node))):
            return node
    return nodes[0]


def layer_of_result(model: Flatbuffer, op: Op) -> str:
    """Returns the layer that the file's own names give for an op, or "" if the op has no output."""
    if model.is_from_onnx2tf or not op.outputs:
        return op.layer
    return layer_of_tensor(model.tensor(op.subgraph, op.outputs[0]).name, op.code.name)


def layer_of_op(model: Flatbuffer, op: Op) -> str:
    """Returns the layer in the name of an op's output, without any digits that only set it apart from a constant's."""
    name, constants = model.tensor(op.subgraph, op.outputs[0]).name, model.constants(op.subgraph)
    if model.is_from_onnx2tf or module_of_tensor(name, op.code.name):
        return op.layer
    stems = {constants[index].name for index in op.inputs if index in constants}
    return layer_of_tensor(next((stem for stem in original_names(name) if stem and stem in stems), name), op.code.name)


def label_with_layer(model: Flatbuffer, op: Op) -> str:
    """Returns an op's label with its source layer, such as "Op#4 CONV_2D (layer conv1/Conv2D)".

    The converter names a model output after the call that returns it, which loses the layer. The label of such an op
    names the output instead.
    """
    layer = layer_of_result(model, op)
    entries = (entry for entry in model.entries.values() if entry.subgraph == op.subgraph)
    casts = (
        other
        for other in model.ops(op.subgraph)
        if other.code.name.endswith("QUANTIZE") and {*other.inputs} & {*op.outputs}
    )
    results = {*op.outputs, *(index for other in casts for index in other.outputs)}
    outputs = [name for entry in entries for name, index in entry.outputs.items() if index in results]
    if outputs and _OUTPUT_NAME.fullmatch(layer):
        return f"{op.label} (the output {outputs[0]})"
    return f"{op.label} (layer {layer})" if layer else op.label


def op_types_correspond(tensorflow_op: str, kernel: str) -> bool:
    """Returns whether a TensorFlow op type corresponds to a TFLite op type, as MatMul does to FULLY_CONNECTED."""
    source_op = _SOURCE_OPS.get(kernel, kernel.removeprefix("Flex"))
    return tensorflow_op == kernel or _family(tensorflow_op) == _family(source_op)


def is_main_op(source_op: str, kernel: str) -> bool:
    """Returns whether a source op of this type does the main work of a fused TFLite op, and so holds its weights."""
    return _family(source_op) in _OTHER_MAIN_OPS.get(kernel, ()) or op_types_correspond(source_op, kernel)


def _family(op: str) -> str:
    """Normalizes an op type, so that CONV_2D equals Conv2D, AddV2 equals BiasAdd, and MatMul equals BatchMatMulV2."""
    return re.sub(r"^(batch|bias|reduce)|v\d$", "", op.replace("_", "").lower())
