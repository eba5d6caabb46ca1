"""The `text` and `mlir` formats, from TensorFlow's analyzer. It trusts its input, so it runs in a child process."""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

from tflite_testing._base.errors import Crash, RequestError
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._model.flatbuffer import schema
from tflite_testing._model.writing import one_code_model, table
from tflite_testing._process.tensorflow import import_tensorflow
from tflite_testing._process.worker import Worker

_TIMEOUT_SECONDS = 300
_MAX_REASON_LENGTH = 400
# Recent TensorFlow releases have lost their GPU check, but still print its pass. We do not repeat that pass.
_CLAIM = re.compile(r"^Your model looks compatible with GPU delegate.*\n(?:This does not guarantee.*\n)?", re.MULTILINE)
_NOT_CHECKED = (
    'GPU compatibility was NOT checked: this TensorFlow says "Your model looks compatible with GPU delegate"\n'
    "of every model. TensorFlow 2.17 still has the check. To be sure, run the model on the device.\n"
)


def render(worker: Worker, path: Path, format_name: str, gpu_compatibility: bool) -> str:
    model = InspectedModel.read(path)
    keywords = {"gpu_compatibility": gpu_compatibility, "experimental_use_mlir": format_name == "mlir"}
    try:
        text, error = worker.call(_run_analyzer, keywords | {"model_path": str(path)}, timeout=_TIMEOUT_SECONDS)
    except Crash as crash:
        text, error = "", f"TensorFlow's analyzer {crash}"
    # The analyzer prints a heading whatever happens, and tells of its errors in the log alone.
    if ("module" if format_name == "mlir" else "Subgraph#0") not in text.partition("===\n")[2]:
        reason = _first_logged_error(worker.log()) or error or "TensorFlow's analyzer gave no reason"
        raise RequestError(
            f"The {format_name} format cannot show {path}: {reason[:_MAX_REASON_LENGTH].rstrip('. ')}. "
            "--format=json can."
        )
    if gpu_compatibility and _CLAIM.search(text):
        of_any_model, _ = worker.call(_run_analyzer, keywords | {"model_content": _incompatible_model()})
        return _without_claim(text, model) if _CLAIM.search(of_any_model) else text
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


def _without_claim(text: str, model: InspectedModel) -> str:
    flex = ", ".join(model.flex_ops())
    warning = f"GPU COMPATIBILITY WARNING: Flex ops never run on the GPU: {flex}\n" if flex else ""
    return _CLAIM.sub(lambda _: warning + _NOT_CHECKED, text)


def _incompatible_model() -> bytes:
    """One op that no delegate has, so that any real check must object to it."""
    tensors = [table("Tensor", shape=[1], name=name) for name in ("x", "y")]
    edges = {"inputs": [0], "outputs": [1]}
    operators = [table("Operator", **edges)]
    return one_code_model(schema.BuiltinOperator.CUSTOM, 1, "NoSuchOp", tensors=tensors, operators=operators, **edges)
