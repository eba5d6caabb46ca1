"""Saves a failing check's error at each op as an overlay for Model Explorer, which calls that custom node data.

Model Explorer names a graph after its subgraph, and numbers a node as the file numbers its op. It opens only a file
that ends in .tflite, so a model that exists only in memory or as a build's .fb file is saved too.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._core.files import not_saved, write_bytes, write_text
from tflite_testing._core.findings import Fact, Statement, WrongOp
from tflite_testing._core.results import LayerError
from tflite_testing._modeltest.replay import is_test_input
from tflite_testing._run.session import Check
from tflite_testing._tflite.flatbuffer import decode

_TITLE = "rules_tflite: relative error in percent"
_BEGINNING = re.compile(rf'\{{\s*".*": ?\{{\s*"name": ?"{_TITLE}"')
_MAX_ERROR = 10.0  # JSON has no infinity, and one huge value would make all others look the same.
_GRADIENT = [{"stop": 0, "bgColor": "#e8f5e9"}, {"stop": 0.5, "bgColor": "#ffe082"}, {"stop": 1, "bgColor": "#ff8a65"}]
_WRONG_OP_COLORS = {"bgColor": "#c22a2a", "textColor": "#ffffff"}


def remove_old_overlays(request: ModelTestRequest) -> None:
    """Removes the overlays and models that an earlier run saved in the report folder, unless this run reads them."""
    if folder := request.results.report_dir:
        for path in folder.glob("model_explorer_*.json"):
            if _is_overlay(path):
                path.unlink()
        for path in folder.glob("failing_model_*.tflite"):
            if path.name == _model_name(path.read_bytes()) and not is_test_input(request, path):
                path.unlink()


def save_overlay(
    request: ModelTestRequest, check: Check, errors: Sequence[LayerError], wrong_op: WrongOp | None
) -> Statement | None:
    """Writes the overlay to the report folder, and returns a note on how to open it, or None if there is none.

    `errors` are those of the ops of the failing signature. The `wrong_op` is marked in red.
    """
    folder, model = request.results.report_dir, check.model
    if folder is None or not (errors or (wrong_op and wrong_op.index >= 0)):
        return None
    path = folder / f"model_explorer_{Path(check.device.name).stem}.json"
    if path.exists() and not _is_overlay(path):
        return None
    call = check.audit_call or check.comparison.failing_call() or next(check.reference.schedule.calls())
    subgraph = model.entries[check.reference.binding.links[call.signature].model_key].subgraph
    nodes = {subgraph: {str(layer.index): {"value": _percent(layer.error)} for layer in errors}}
    if wrong_op and wrong_op.index >= 0:
        marked = {"value": _percent(wrong_op.error_out), **_WRONG_OP_COLORS}
        nodes.setdefault(wrong_op.subgraph, {})[str(wrong_op.index)] = marked  # type: ignore[assignment]
    overlay = {
        decode(model.root.Subgraphs(index).Name()): {"name": _TITLE, "results": results, "gradient": _GRADIENT}
        for index, results in nodes.items()
        if results
    }
    given, in_outputs = request.reference.models.tflite_model, bool(request.build.test_label)
    try:
        if not (isinstance(given, Path) and given.suffix == ".tflite") or in_outputs:
            write_bytes(given := folder / _model_name(model.content), model.content)
        write_text(path, json.dumps(overlay, indent=1) + "\n")
    except OSError as error:
        return not_saved("The overlay for Model Explorer", error)
    model_path, overlay_path = (file.name if in_outputs else str(file) for file in (given, path))
    command = shlex.join(["model-explorer", model_path, f"--node_data_paths={overlay_path}"])
    return Fact("overlay_saved", command=command, in_test_outputs=in_outputs)


def _percent(error: float) -> float:
    return float(f"{100 * (error if error < _MAX_ERROR else _MAX_ERROR):.3g}")


def _model_name(content: bytes) -> str:
    """Returns a file name that depends on the model's bytes, so that it never replaces a different file."""
    return f"failing_model_{hashlib.sha256(content).hexdigest()[:8]}.tflite"


def _is_overlay(path: Path) -> bool:
    return path.is_file() and bool(_BEGINNING.match(path.read_text(errors="replace")))
