"""Gets a model's MLIR and the list of TensorFlow's ops, for `analyze` and `contract`. Both come from a worker."""

import contextlib
import io
import re
from typing import Any

from tflite_testing._core.errors import Crash, RequestError
from tflite_testing._frameworks.tensorflow.importing import import_tensorflow, require_tensorflow
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._workers.worker import Worker

_TIMEOUT_SECONDS = 300
_MAX_REASON_LENGTH = 400


def render_mlir(worker: Worker, model: Flatbuffer) -> str:
    """Returns the model as MLIR text in the `tfl` dialect.

    TensorFlow's analyzer does not validate its input, so verify the file first.
    """
    require_tensorflow("--format=mlir")
    try:
        text, error = worker.call(_run_analyzer, model.as_model_arguments(), timeout=_TIMEOUT_SECONDS)
    except Crash as crash:
        text, error = "", f"TensorFlow's analyzer {crash}"
    # The analyzer prints a heading whatever happens, and reports its errors only in the log.
    if "module" not in text.partition("===\n")[2]:
        reason = _first_logged_error(worker.log()) or error or "TensorFlow's analyzer gave no reason"
        raise RequestError(
            f"The mlir format cannot show {model.name}: {reason[:_MAX_REASON_LENGTH].rstrip('. ')}. "
            "Use --format=json instead."
        )
    return text


def flex_op_names() -> list[str]:
    """Returns the name that each TensorFlow op has as a Flex op in a TFLite model, such as FlexErf."""
    return [f"Flex{name}" for name in dir(import_tensorflow().raw_ops) if name[0].isupper()]


def _run_analyzer(arguments: dict[str, Any]) -> tuple[str, str]:
    """Runs TensorFlow's analyzer, and returns what it printed and its error message. One of the two is empty."""
    analyzer = import_tensorflow().lite.experimental.Analyzer
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            analyzer.analyze(**arguments, experimental_use_mlir=True)
        except Exception as error:  # Each C++ exception arrives as another type.
            return "", f"TensorFlow's analyzer raised {type(error).__name__} ({error})"
    return printed.getvalue(), ""


def _first_logged_error(log: str) -> str | None:
    """Returns the text of the first error in a log, without a status code such as INVALID_ARGUMENT."""
    match = re.search(r"(?:^|: )(?:error|ERROR): (?:.*[A-Z_]{7}: )?(.+)", log, re.MULTILINE)
    return match[1] if match else None
