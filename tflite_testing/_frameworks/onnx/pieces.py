"""Turns an ONNX model into a Piece. A tensor's key is its name.

An op's definition is its serialized node, and the serialized constants that count as its settings. In the node, `i0` is
the first operand, `o0` the first used output, `s0` the first setting, and `l0` the first of any other names.
"""

import contextlib
from collections.abc import Callable

import onnx

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.external.piece import Piece, PieceOp
from tflite_testing._frameworks.onnx import graphs
from tflite_testing._frameworks.onnx.interface import sizes_of

_READS_SHAPES = ("Shape", "Size")
_RESIZES = ("Resize", "Upsample")  # Their scales are floats, but no weights.
# Only the first operand of these is data. The others are shapes and axes.
_WITH_SETTINGS = ("Reshape", "Expand", "Squeeze", "Unsqueeze", "Slice", "Split", "Tile", "TopK", "CumSum", "Reduce")
_PLAIN_ATTRIBUTES = tuple(getattr(onnx.AttributeProto, kind) for kind in ("FLOAT", "INT", "STRING", "INTS"))


def whole_piece(model: onnx.ModelProto) -> Piece:
    """Returns all ops of a model. Raises RequestError if it has a weight that cannot be an array."""
    graph = model.graph
    if graph.sparse_initializer:
        raise RequestError("the model has sparse weights")
    stored = graphs.constants(graph)
    nodes = [node for node in graph.node if not stored.keys() & set(node.output)]
    inputs, outputs = ({value.name: value.name for value in side} for side in (graph.input, graph.output))
    read, varying, ops = {*outputs, *(name for node in nodes for name in graphs.operands(node))}, set(inputs), []
    for node in nodes:
        if results := tuple(name for name in node.output if name in read):
            ops.append(_op(node, results, stored))
            if node.op_type not in _READS_SHAPES and varying.intersection(ops[-1].inputs):
                varying.update(results)
    header = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    return Piece(
        "tflite_testing._frameworks.onnx.editor",
        tuple(ops),
        {name: onnx.numpy_helper.to_array(tensor) for name, tensor in stored.items() if name in read},
        inputs,
        outputs,
        _open_axes(model),
        frozenset(varying),
        header.SerializeToString(),
    )


def rename(node: onnx.NodeProto, new_name: Callable[[str], str]) -> None:
    """Renames the tensors of a node and of the nodes inside it, and clears all other names and free text."""
    for part in graphs.all_nodes([node]):
        for names in (part.input, part.output):
            names[:] = [name and new_name(name) for name in names]
        texts = [part, *(attribute.t for attribute in part.attribute if attribute.HasField("t"))]
        for graph in graphs.subgraphs(part):
            del graph.value_info[:]
            for value in (*graph.input, *graph.output):
                for size in (size for size in value.type.tensor_type.shape.dim if size.dim_param):
                    size.Clear()
            for value in (*graph.input, *graph.output, *graph.initializer):
                name = new_name(value.name)
                _clear_text(value)
                value.name = name
            _clear_text(graph)
            graph.name = "body"
        for message in texts:
            _clear_text(message)
        for attribute in part.attribute:
            attribute.ClearField("doc_string")


def _clear_text(message: onnx.NodeProto | onnx.GraphProto | onnx.TensorProto | onnx.ValueInfoProto) -> None:
    for field in ("name", "doc_string", "metadata_props"):
        if field in message.DESCRIPTOR.fields_by_name:
            message.ClearField(field)


def _op(node: onnx.NodeProto, results: tuple[str, ...], stored: dict[str, onnx.TensorProto]) -> PieceOp:
    scales = node.input[1:] if node.op_type in _RESIZES else []
    settings = {name: onnx.numpy_helper.to_array(stored[name]) for name in scales if name in stored}
    settings = {name: values for name, values in settings.items() if values.dtype.kind == "f"}
    operands = tuple(name for name in graphs.operands(node) if name not in settings)
    kinds = {"i": operands, "o": results, "s": settings}
    names = {name: f"{kind}{number}" for kind, group in kinds.items() for number, name in enumerate(group)}
    bare = onnx.NodeProto()
    bare.CopyFrom(node)
    rename(bare, lambda name: names.setdefault(name, f"l{len(names)}"))
    tensors = tuple(onnx.numpy_helper.from_array(values).SerializeToString() for values in settings.values())
    has_values = node.domain == "ai.onnx.ml" or any(
        attribute.type not in _PLAIN_ATTRIBUTES or node.op_type == "Constant" for attribute in node.attribute
    )
    return PieceOp(
        node.op_type,
        (bare.SerializeToString(), tensors),
        operands,
        results,
        settings=operands[1:] if node.op_type.startswith((*_WITH_SETTINGS, *_RESIZES)) else (),
        hidden="its ops' attributes or subgraphs" if has_values else "",
        layer=node.name,
        origin=f"an ONNX {node.op_type} node",
    )


def _open_axes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    if all(isinstance(size, int) for value in model.graph.input for size in sizes_of(value) or ()):
        return {}
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return {
        value.name: tuple(axis for axis, size in enumerate(sizes_of(value) or ()) if not isinstance(size, int))
        for value in (*model.graph.value_info, *model.graph.output, *model.graph.input)
    }
