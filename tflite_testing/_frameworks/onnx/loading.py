"""Reads an ONNX file and its external weights into one model, in the form that the package's docstring describes."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.onnx import graphs
from tflite_testing._frameworks.onnx.model_file import SAVE, damaged

_MAX_BYTES = 2**31 - 1  # Protobuf's limit for one message.
_WEIGHTS_NEED_NO_INPUT = 4  # The first IR version in which an initializer need not be listed as an input.
_MAX_CALL_DEPTH = 64
_IN_ONE_FILE = (
    f"Or save the model with its weights inside:\n  {SAVE}\n"
    '  torch.onnx.export(module, example_inputs, "model.onnx", external_data=False)  # From PyTorch.'
)


def read_model(path: Path) -> onnx.ModelProto:
    """Reads a model. Raises RequestError if it is damaged, or if its weights are not all there."""
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise damaged(path, "its protobuf does not parse") from None
    _read_external_weights(model, path)
    if model.functions:
        model = _inlined(model, path)
    graph, stored = model.graph, graphs.stored_names(model.graph)
    # An input with an initializer is a weight of an old exporter, or has a default. onnx2tf makes both constant.
    graphs.replace_all(graph.input, (value for value in graph.input if value.name not in stored))
    model.ir_version = max(model.ir_version, _WEIGHTS_NEED_NO_INPUT)
    graphs.replace_all(graph.node, graphs.Producers(graph).in_execution_order())
    graphs.name_nodes(graph)
    return model


def _read_external_weights(model: onnx.ModelProto, path: Path) -> None:
    """Moves the values of each external tensor into the model.

    A location is checked by its text, and links are followed but never resolved. In a Bazel sandbox and in Hugging
    Face's cache, the model and its weights are links to different folders.
    """
    tensors = [tensor for tensor in _tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    places = [_place_of(tensor, path) for tensor in tensors]
    if path.stat().st_size + sum(length for _, _, length in places) > _MAX_BYTES:
        raise RequestError(
            f"{path} has more than 2 GB of weights, which onnx2tf does not convert to one file. "
            "Split it with onnx.utils.extract_model and test each part, or test with a reference_function."
        )
    for tensor, (file, offset, length) in zip(tensors, places, strict=True):
        with file.open("rb") as weights:
            weights.seek(offset)
            tensor.raw_data = weights.read(length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _place_of(tensor: onnx.TensorProto, path: Path) -> tuple[Path, int, int]:
    """Returns the file, offset and length of an external tensor's values, or raises RequestError."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if not location or "\0" in location or not all(entries.get(key, "0").isdecimal() for key in ("offset", "length")):
        raise damaged(path, f"the weight {tensor.name!r} has no valid location")
    relative = PureWindowsPath(os.path.normpath(location))  # It takes either kind of slash.
    if relative.anchor or ".." in relative.parts:
        raise RequestError(
            f"{path} keeps the weight {tensor.name!r} in {location!r}, outside the model's folder, so it was not read. "
            f"Export it again with its weights beside it. {_IN_ONE_FILE}"
        )
    file = path.parent.joinpath(*relative.parts)
    if not os.path.isfile(file):
        raise RequestError(
            f"{path} keeps its weights in {location}, which is missing. Put that file beside the model, and under "
            f"Bazel list it in data. {_IN_ONE_FILE}"
        )
    offset, size = int(entries.get("offset", 0)), file.stat().st_size
    length = int(entries.get("length", 0)) or _size_of(tensor) or max(size - offset, 0)
    if offset + length > size:
        raise RequestError(
            f"{file} is cut short: it has {size:,} bytes, and the weight {tensor.name!r} ends at {offset + length:,}. "
            f"Copy or download it again. {_IN_ONE_FILE}"
        )
    return file, offset, length


def _size_of(tensor: onnx.TensorProto) -> int:
    """Returns the number of bytes of a tensor's values, or 0 if its type is unknown."""
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return 0
    packed = re.search(r"(?:INT|FLOAT)([24])(?!\d)", onnx.TensorProto.DataType.Name(tensor.data_type))
    bits = int(packed[1]) if packed else 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return max(math.prod(tensor.dims) * bits + 7, 0) // 8


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yields every tensor in a part of a model: initializers, attributes, and the parts of sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    yield from _tensors(part)


def _inlined(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Replaces each call of a local function by its nodes, which get names such as `call/inner`."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    copies: list[onnx.FunctionProto] = []

    def copy_for_each_call(nodes: Iterable[onnx.NodeProto], prefix: str, depth: int) -> None:
        if depth > _MAX_CALL_DEPTH:
            raise damaged(path, "one of its functions calls itself")
        for node in graphs.all_nodes(nodes):
            node.name = prefix + (node.name or next(filter(None, node.output), node.op_type))
            node.doc_string = node.name  # The inliner adds a number to a name, and keeps this.
            if function := functions.get((node.domain, node.op_type, node.overload)):
                copies.append(copy := onnx.FunctionProto.FromString(function.SerializeToString()))
                copy.name = node.op_type = f"{function.name}.{len(copies)}"
                copy_for_each_call(copy.node, f"{node.name}/", depth + 1)

    copy_for_each_call(model.graph.node, "", 0)
    graphs.replace_all(model.functions, copies)
    try:
        model = onnx.inliner.inline_local_functions(model, convert_version=False)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise damaged(path, f"its functions cannot be inlined ({first_errors(str(error))})") from None
    for graph in graphs.all_graphs(model.graph):
        taken: set[str] = set()
        for node in graph.node:
            node.name = graphs.unused_name(node.doc_string, taken)
    return model
