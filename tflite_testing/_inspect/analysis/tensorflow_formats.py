"""The `text` and `mlir` formats, from TensorFlow's analyzer. It trusts its input, so it runs in a child process."""

import contextlib
import io
import re
from typing import Any

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.worker import Worker

_TIMEOUT_SECONDS = 300
_MAX_REASON_LENGTH = 400


def render(worker: Worker, model: Flatbuffer, format_name: str) -> str:
    """Of a file that has been read and found sound."""
    keywords = {**model.as_keywords(), "experimental_use_mlir": format_name == "mlir"}
    try:
        text, error = worker.call(_run_analyzer, keywords, timeout=_TIMEOUT_SECONDS)
    except Crash as crash:
        text, error = "", f"TensorFlow's analyzer {crash}"
    # The analyzer prints a heading whatever happens, and tells of its errors in the log alone.
    if ("module" if format_name == "mlir" else "Subgraph#0") not in text.partition("===\n")[2]:
        reason = _first_logged_error(worker.log()) or error or "TensorFlow's analyzer gave no reason"
        raise RequestError(
            f"The {format_name} format cannot show {model.name}: {reason[:_MAX_REASON_LENGTH].rstrip('. ')}. "
            "--format=json can."
        )
    return text


def _run_analyzer(keywords: dict[str, Any]) -> tuple[str, str]:
    """What it printed, or why it could not."""
    analyzer = import_tensorflow().lite.experimental.Analyzer
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            analyzer.analyze(**keywords)
        except Exception as error:  # Each C++ exception arrives as another type.
            return "", f"TensorFlow's analyzer raised {type(error).__name__} ({error})"
    return printed.getvalue(), ""


def _first_logged_error(log: str) -> str | None:
    """Its words alone, without a status code such as INVALID_ARGUMENT."""
    match = re.search(r"(?:^|: )(?:error|ERROR): (?:.*[A-Z_]{7}: )?(.+)", log, re.MULTILINE)
    return match[1] if match else None
