"""Runs an ONNX model on ONNX Runtime, with each op as the file states it."""

import re
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime

from tflite_testing._core.converter_log import first_errors
from tflite_testing._core.errors import InputsRejected
from tflite_testing._core.tensors import Tensors, dtype_name, string_array

_FATAL_ONLY = 4  # Its log has times, and every error is also raised.
# An error's code, and the place in ONNX Runtime's C++ with the function's signature and the failed condition.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h|cpp):\d+ (?:.*? was false\. |[^(\n]*\(.*?\)(?: const)? |\w+ )?"
    r"(?:\[with .*?\] )?"
)


class OnnxSession:
    """A loaded model. The constructor raises InputsRejected, with ONNX Runtime's reason, if it cannot be loaded."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        # Fused kernels depend on the CPU, and replace a QDQ model's float ops by integer ones.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1  # Sums then have the same order on every machine.
        options.enable_cpu_mem_arena = False  # It would keep the memory of the largest run.
        options.log_severity_level = _FATAL_ONLY
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        onnxruntime.disable_telemetry_events()
        onnxruntime.set_seed(0)
        try:
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(),
                options,
                ["CPUExecutionProvider"],
                enable_fallback=False,
                read_config_from_model=False,  # A model's own settings can name a file to write.
            )
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            raise _rejection(error) from None

    def output_shapes(self) -> dict[str, list[int | str | None]]:
        """Returns the shapes that the file states or ONNX Runtime infers. That of unknown rank is empty."""
        return {output.name: output.shape for output in self._session.get_outputs()}

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> list[np.ndarray]:
        """Returns the named outputs, or raises InputsRejected."""
        try:
            results = self._session.run(outputs, {name: _as_text(value) for name, value in inputs.items()})
        except Exception as error:
            raise _rejection(error) from None
        if not all(isinstance(result, np.ndarray) for result in results):
            raise InputsRejected("An output is not a tensor.")
        return [string_array(result.flat, result.shape) if result.dtype == object else result for result in results]


def _as_text(value: np.ndarray) -> np.ndarray:
    if dtype_name(value) != "string":
        return np.asarray(value, order="C")
    return np.array([text.decode() for text in value.flat], object).reshape(value.shape)


def _rejection(error: Exception) -> InputsRejected:
    return InputsRejected(first_errors(_NOISE.sub("", str(error)).replace("error: ", "error, ")))
