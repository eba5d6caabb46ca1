"""ONNX's row of the table of frameworks."""

from pathlib import Path

from tflite_testing._frameworks.external.framework import ExternalFramework
from tflite_testing._frameworks.external.program import Toolchain
from tflite_testing._frameworks.onnx import model_file
from tflite_testing._options.table import SourceOptions


class Onnx(ExternalFramework):
    """Loads .onnx files. It also recognizes ONNX Runtime's own format, in order to say that it does not convert."""

    tools = Toolchain(
        title="ONNX",
        runtime="onnx",
        suffix=".onnx",
        modules=("onnx", "onnxruntime", "onnx2tf"),
        requirements="onnx2tf",
        opener="tflite_testing._frameworks.onnx.program",
    )

    def recognizes(self, model: Path | bytes) -> bool:
        return model_file.is_onnx(model)

    def check_file(self, path: Path, options: SourceOptions) -> None:
        model_file.check(path)
