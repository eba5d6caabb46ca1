"""Loads an .onnx file, and runs it with ONNX Runtime. This runs in the framework's Python."""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._frameworks.external.piece import Piece
from tflite_testing._frameworks.external.program import Description, Program, Steps
from tflite_testing._frameworks.onnx import conversion, effects, graphs, interface
from tflite_testing._frameworks.onnx.loading import read_model
from tflite_testing._frameworks.onnx.pieces import whole_piece
from tflite_testing._frameworks.onnx.runtime import OnnxSession
from tflite_testing._frameworks.onnx.steps import OnnxStepRunner
from tflite_testing._options.table import SourceOptions

_RESIZES = ("Resize", "Upsample")
_THRESHOLD_OPS = ("Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min")
_NEWER_PYTHON = "Or give --framework_python (environment in a BUILD file) a Python with newer onnx2tf and onnxruntime."


def load(options: SourceOptions) -> "OnnxProgram":
    """Loads the .onnx file of the options. Raises RequestError if ONNX Runtime cannot."""
    assert isinstance(options.model, Path)
    model = read_model(options.model)
    graphs.replace_all(model.graph.output, interface.tensor_outputs(model.graph, options.output_layer))
    try:
        return OnnxProgram(model)
    except InputsRejected as error:
        raise RequestError(_why_not_loaded(options.model, model, str(error))) from None


def _why_not_loaded(path: Path, model: onnx.ModelProto, said: str) -> str:
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if newest := re.search(r"max supported IR version: (\d+)", said):
        return (
            f"{path} has IR version {model.ir_version}, and {runtime} reads up to {newest[1]}. Save it with that one:\n"
            f'  model.ir_version = {newest[1]}; onnx.save(model, "model.onnx")\n{_NEWER_PYTHON}'
        )
    if opset > onnx.defs.onnx_opset_version():
        newest_opset = onnx.defs.onnx_opset_version()
        return (
            f"{path} uses opset {opset}, which is too new for {runtime}. Export it with opset {newest_opset} or an "
            f'older one:\n  torch.onnx.export(module, example_inputs, "model.onnx", opset_version={newest_opset})\n'
            f"{_NEWER_PYTHON}"
        )
    return (
        f"{runtime} cannot load {path}: {said}\n"
        "Export it again, with standard ops only. onnx.checker.check_model(path, full_check=True) may say more."
    )


class OnnxProgram(Program):
    """An ONNX model as `read_model` returns it, whose outputs are all tensors.

    A reset does not restart its random numbers. LiteRT never draws the same ones, so they must show as random.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self._session = model, OnnxSession(model)
        self._outputs = [value.name for value in model.graph.output]

    def describe(self) -> Description:
        graph, versions = self.model.graph, {"onnxruntime": onnxruntime.__version__}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["onnx2tf"] = importlib.metadata.version("onnx2tf")
        random_nodes = effects.random_nodes(graph)
        return Description(
            interface.signature_of(graph, self._session.output_shapes()),
            versions,
            effects.traits(graph, random_nodes),
            shapes=interface.tied_shapes(graph),
            random_nodes=random_nodes,
        )

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(inputs, self._outputs), strict=True))

    def convert(self, wanted: Signature, channels_last: Collection[str] | None) -> bytes:
        return conversion.convert(self.model, wanted, channels_last)

    def steps(self) -> Steps:
        return self._step_runner.steps

    def run_step(self, index: int, operands: list[np.ndarray]) -> list[np.ndarray]:
        return self._step_runner.run(index, operands)

    def thresholds(self) -> list[np.ndarray]:
        constants = graphs.constants(self.model.graph)
        nodes = (node for node in graphs.all_nodes(self.model.graph.node) if node.op_type in _THRESHOLD_OPS)
        return [
            onnx.numpy_helper.to_array(constants[name]) for node in nodes for name in node.input if name in constants
        ]

    def piece(self) -> Piece:
        return whole_piece(self.model)

    def weights(self) -> Tensors:
        """Returns the constant arrays. Scalars and the scales of a resize are left out, since they may set sizes."""
        graph = self.model.graph
        scales = [name for node in graphs.all_nodes(graph.node) if node.op_type in _RESIZES for name in node.input[1:]]
        shapes = {name for node in graph.node if node.op_type == "Shape" for name in node.output}
        sizing = set(scales).union(*(node.input for node in graphs.Producers(graph).needed_for(scales, shapes)))
        return {
            name: onnx.numpy_helper.to_array(tensor)
            for name, tensor in graphs.constants(graph).items()
            if name not in sizing and tensor.dims
        }

    def with_weights(self, weights: Tensors) -> "OnnxProgram":
        model = graphs.copy_of(self.model)
        for name, tensor in graphs.constants(model.graph).items():
            if name in weights:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                tensor.CopyFrom(onnx.numpy_helper.from_array(weights[name].astype(dtype), tensor.name))
        return OnnxProgram(model)

    @functools.cached_property
    def _step_runner(self) -> OnnxStepRunner:
        return OnnxStepRunner(self.model)
