"""Builds a Piece as a small ONNX model with neutral names."""

import contextlib
from pathlib import Path

import numpy as np
import onnx

from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.external.piece import Piece, Written, installed_versions
from tflite_testing._frameworks.onnx import graphs
from tflite_testing._frameworks.onnx.conversion import write_copy
from tflite_testing._frameworks.onnx.interface import set_sizes, signature_of, sizes_of
from tflite_testing._frameworks.onnx.pieces import rename
from tflite_testing._frameworks.onnx.runtime import OnnxSession

_MAX_LISTED_VALUES = 16
_CODE = """
def run_source(calls):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(HERE / "model.onnx"), options, ["CPUExecutionProvider"])
    return [session.run(None, call) for call in calls]


def convert():
    import contextlib, io, shutil, tempfile
    import onnx2tf

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as log:
        onnx2tf.convert(
            shutil.copy(HERE / "model.onnx", folder),
            output_folder_path=folder,
            keep_shape_absolutely_input_names={kept},
            not_use_onnxsim=True,  # The model has been simplified already.
            verbosity="info",
        )
        if "Custom ops lowered" in log.getvalue():
            raise RuntimeError("onnx2tf wrote a custom op, for which LiteRT has no kernel.")
        return Path(folder, "model_float32.tflite").read_bytes()
"""


def run(piece: Piece, samples: list[Tensors]) -> list[Tensors]:
    session, names = OnnxSession(_model(piece, samples[0])), list(piece.outputs)
    return [dict(zip(names, session.run(sample, names), strict=True)) for sample in samples]


def write(piece: Piece, samples: list[Tensors], path: Path) -> Written:
    """Saves the piece. A reproducer gets the copy that onnx2tf is given, whose layouts are not in doubt."""
    model, (results,) = _model(piece, samples[0]), run(piece, samples[:1])
    for value in model.graph.output:
        value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(results[value.name].dtype)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for value in (value for value in model.graph.output if sizes_of(value) is None):
        set_sizes(value, [None] * results[value.name].ndim)
    kept = write_copy(model, signature_of(model.graph, OnnxSession(model).output_shapes()), None, path)
    given = path.read_bytes()
    path.write_bytes(model.SerializeToString())
    versions = installed_versions("onnx", "onnxruntime", "onnx2tf")
    return Written(_listing(given), _CODE.format(kept=kept or None), {"model.onnx": given}, versions)


def _model(piece: Piece, sample: Tensors) -> onnx.ModelProto:
    """Returns the piece as a model whose outputs have no types."""
    model = onnx.ModelProto.FromString(piece.header)
    graph, names = model.graph, {key: name for name, key in piece.inputs.items()}
    graph.name = "main"
    for name, key in piece.inputs.items():
        axes, value = piece.open_axes.get(key, ()), sample[name]
        sizes = [f"size_{size}" if axis in axes else size for axis, size in enumerate(value.shape)]
        graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), sizes)
        )
    for number, (key, value) in enumerate(piece.constants.items()):
        names[key] = f"constant_{number}"
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), names[key]))
    outputs = {key: name for name, key in piece.outputs.items()}
    for number, op in enumerate(piece.ops):
        node, (definition, settings) = graph.node.add(), op.definition
        node.ParseFromString(definition)
        prefix = f"{op.op.lower()}_{number}"
        names |= {key: outputs.get(key, f"{prefix}_o{index}") for index, key in enumerate(op.results)}
        kinds = {"i": op.inputs, "o": op.results}
        own = {f"{kind}{index}": names[key] for kind, keys in kinds.items() for index, key in enumerate(keys)}
        rename(node, (own | {name: f"{prefix}_{name}" for name in _names_in(node) - own.keys()}).__getitem__)
        node.name = prefix
        for index, setting in enumerate(settings):
            graph.initializer.append(onnx.TensorProto.FromString(setting))
            graph.initializer[-1].name = f"{prefix}_s{index}"
    for name, key in piece.outputs.items():
        if names[key] != name:
            graph.node.append(onnx.helper.make_node("Identity", [names[key]], [name]))
        graph.output.add(name=name)
    domains = {"", "ai.onnx", *(node.domain for node in graphs.all_nodes(graph.node))}
    graphs.replace_all(model.opset_import, (entry for entry in model.opset_import if entry.domain in domains))
    return model


def _names_in(node: onnx.NodeProto) -> set[str]:
    return graphs.tensor_names(onnx.GraphProto(node=[node])) | set(graphs.operands(node))


def _listing(content: bytes) -> str:
    """Returns a model in ONNX's text format, with only the types of its larger constants."""
    model = onnx.ModelProto.FromString(content)
    graph = model.graph
    small = [tensor for tensor in graph.initializer if np.prod(tensor.dims) <= _MAX_LISTED_VALUES]
    large = [tensor for tensor in graph.initializer if np.prod(tensor.dims) > _MAX_LISTED_VALUES]
    types = [onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
    graphs.replace_all(graph.value_info, types)
    graphs.replace_all(graph.initializer, small)
    return onnx.printer.to_text(model)
