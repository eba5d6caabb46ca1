"""The checked-in summary of a model, which turns a change of the model into a diff that a reviewer can read."""

import difflib
import re
from dataclasses import replace
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.prose import one_line
from tflite_testing._inspect.contract import CheckResult
from tflite_testing._inspect.model import InspectedModel, format_size, interface_facts
from tflite_testing._inspect.runtime_versions import RuntimeNeeds, runtime_needs
from tflite_testing._workers.pool import Workers

VERSION = 1

_MARK = "tflite-testing summary"
_HEADING = re.compile(rf"{_MARK}, version (\d{{1,9}})")
_CONFLICT_MARKER = re.compile(r"[<=>|]{7}")
_MAX_BYTES = 16_000_000


def summarize(model: InspectedModel, needs: RuntimeNeeds) -> str:
    """Returns the text of a model's summary: its size, runtime version, signatures, and counts of ops and tensors.

    It leaves out the weights and the names of intermediate tensors, which can change without affecting an app.
    """
    ops = {
        f"{name} version {version}": count
        for name, versions in model.op_counts().items()
        for version, count in versions.items()
    }
    lines = [
        f"{_MARK}, version {VERSION}",
        "",
        f"size: about {format_size(model.size, digits=2)}",
        f"min runtime version: {needs.release or ('unknown' if needs.unknown_reason else 'none')}",
        f"subgraphs: {model.subgraph_count}",
    ]
    for heading, facts in (("signatures", interface_facts(model)), ("ops", ops), ("tensors", model.dtype_counts())):
        lines += ["", f"{heading}:", *(f"  {name}: {value}" for name, value in facts.items())]
    return "".join(f"{one_line(line)}\n" for line in lines)


def summary(model: InspectedModel, path: Path, workers: Workers) -> CheckResult:
    """Checks that the model matches the summary stored at `path`. A failure shows the lines that differ."""
    if not path.exists():
        raise RequestError(f"There is no summary {path}. Check the path, or write it with --update_summary.")
    stored, needs = _read(path), runtime_needs(model, workers)
    needs.require_versions("summary")
    actual = summarize(model, needs)
    # A summary from an earlier release has a runtime version that ignores tensor types, and must still match.
    if _significant_lines(stored) in (
        _significant_lines(actual),
        _significant_lines(summarize(model, replace(needs, by_types={}))),
    ):
        return CheckResult(True, f"the model matches {path}")
    if not _significant_lines(stored):
        return CheckResult(False, f"{path} is still empty")
    diff = difflib.unified_diff(_significant_lines(stored), _significant_lines(actual), n=0)
    changes = [f"{line[0]} {line[1:]}" for line in list(diff)[2:] if not line.startswith("@@")]
    return CheckResult(False, f"the model (+) differs from {path} (-)", tuple(changes))


def update_summary(model: InspectedModel, path: Path, workers: Workers) -> bool:
    """Writes the model's summary to `path`, and returns whether the file changed.

    Raises RequestError instead of overwriting a file that contains anything but a summary.
    """
    needs = runtime_needs(model, workers)
    needs.require_versions("summary")
    text = summarize(model, needs)
    stored = _significant_lines(_read(path)) if path.exists() else []
    if stored == _significant_lines(text):
        return False
    for line in stored:
        if not (":" in line or _HEADING.fullmatch(line) or _CONFLICT_MARKER.match(line)):
            raise RequestError(
                f"{path} contains more than a summary, and an update would lose its line {line[:60]!r}. "
                "Name another file, or remove that line."
            )
    write_text(path, text)
    return True


def _read(path: Path) -> str:
    """Returns the text of a summary file, which may be empty. Raises RequestError for any other kind of file."""
    not_a_summary = RequestError(
        f"{path} is not a summary. A summary is UTF-8 text whose first line is '{_MARK}, version {VERSION}'. "
        "Name another file, or empty this one and update it."
    )
    if path.stat().st_size > _MAX_BYTES:
        raise not_a_summary
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = [
        line for line in _significant_lines(text) if not _CONFLICT_MARKER.match(line)
    ]  # So that an update can resolve a merge conflict.
    heading = _HEADING.fullmatch(lines[0]) if lines else None
    if text.strip() and (not heading or "\0" in text):
        raise not_a_summary
    if heading and int(heading[1]) != VERSION:
        raise RequestError(
            f"{path} is a summary of version {heading[1]}, and this release reads version {VERSION}. "
            "Use the release that wrote it, or empty the file and update it."
        )
    return text


def _significant_lines(text: str) -> list[str]:
    """Returns a summary's lines for comparison, ignoring line endings, indentation, blank lines and comments."""
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("# ")]
