"""The `text` and `mlir` formats, from TensorFlow's analyzer. It trusts its input, so it runs in a child process."""

import contextlib
import io
import re
from pathlib import Path

from tflite_testing._base.errors import RequestError
from tflite_testing._inspect.analysis import gpu
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._process.tensorflow import import_tensorflow
from tflite_testing._process.worker import Crash, Worker

_TIMEOUT_SECONDS = 300
_MAX_REASON_LENGTH = 400


def render(worker: Worker, path: Path, format_name: str, gpu_compatibility: bool) -> str:
    model = InspectedModel(path)
    try:
        text, error = worker.call(
            _run_analyzer, str(path), format_name == "mlir", gpu_compatibility, timeout=_TIMEOUT_SECONDS
        )
    except Crash as crash:
        text, error = "", f"TensorFlow's analyzer {crash}"
    # The analyzer prints a heading whatever happens, and tells of its errors in the log alone.
    if ("module" if format_name == "mlir" else "Subgraph#0") not in text.partition("===\n")[2]:
        reason = _first_logged_error(worker.log()) or error or "TensorFlow's analyzer gave no reason"
        raise RequestError(
            f"The {format_name} format cannot show {path}: {reason[:_MAX_REASON_LENGTH].rstrip('. ')}. "
            "--format=json can."
        )
    if gpu_compatibility and gpu.claims_compatibility(text) and not worker.call(_checks_gpu_compatibility):
        return gpu.without_claim(text, model)
    return text


def _run_analyzer(path: str, use_mlir: bool, gpu_compatibility: bool) -> tuple[str, str]:
    analyzer = import_tensorflow().lite.experimental.Analyzer
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            analyzer.analyze(model_path=path, gpu_compatibility=gpu_compatibility, experimental_use_mlir=use_mlir)
        except Exception as error:  # Each C++ exception arrives as another type.
            return "", f"TensorFlow's analyzer raised {type(error).__name__} ({error})"
    return printed.getvalue(), ""


def _checks_gpu_compatibility() -> bool:
    analyzer = import_tensorflow().lite.experimental.Analyzer
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        analyzer.analyze(model_content=gpu.incompatible_model(), gpu_compatibility=True)
    return not gpu.claims_compatibility(printed.getvalue())


def _first_logged_error(log: str) -> str | None:
    """Its words alone, without a status code such as INVALID_ARGUMENT."""
    match = re.search(r"(?:^|: )(?:error|ERROR): (?:.*[A-Z_]{7}: )?(.+)", log, re.MULTILINE)
    return match[1] if match else None
