"""The checked-in summary of a model, which turns a change of the model into a diff that a reviewer can read."""

import difflib
import re
from dataclasses import replace
from pathlib import Path

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.prose import one_line
from tflite_testing._inspect.contract import TermVerdict
from tflite_testing._inspect.model import InspectedModel, format_size, interface_facts
from tflite_testing._inspect.runtime_versions import RuntimeNeeds, runtime_needs
from tflite_testing._workers.pool import Workers

VERSION = 1

_MARK = "tflite-testing summary"
_HEADING = re.compile(rf"{_MARK}, version (\d{{1,9}})")
_CONFLICT_MARKER = re.compile(r"[<=>|]{7}")
_MAX_BYTES = 16_000_000


def summarize(model: InspectedModel, needs: RuntimeNeeds) -> str:
    """Leaves out the weights and the names of inner tensors, which change without an app noticing."""
    ops = {
        f"{name} version {version}": count
        for name, versions in model.op_counts().items()
        for version, count in versions.items()
    }
    lines = [
        f"{_MARK}, version {VERSION}",
        "",
        f"size: about {format_size(model.size, digits=2)}",
        f"min runtime version: {needs.release or ('unknown' if needs.doubt else 'none')}",
        f"subgraphs: {model.subgraph_count}",
    ]
    for heading, facts in (("signatures", interface_facts(model)), ("ops", ops), ("tensors", model.dtype_counts())):
        lines += ["", f"{heading}:", *(f"  {name}: {value}" for name, value in facts.items())]
    return "".join(f"{one_line(line)}\n" for line in lines)


def summary(model: InspectedModel, path: Path, workers: Workers) -> TermVerdict:
    if not path.exists():
        raise RequestError(f"There is no summary {path}. Check the path, or write it with --update_summary.")
    stored, needs = _read(path), runtime_needs(model, workers)
    needs.require_versions("summary")
    actual = summarize(model, needs)
    # Earlier releases wrote the runtime version without regard to tensor types. The model is the same even so.
    if _content(stored) in (_content(actual), _content(summarize(model, replace(needs, by_types={})))):
        return TermVerdict(True, f"the model matches {path}")
    if not _content(stored):
        return TermVerdict(False, f"{path} is still empty")
    diff = difflib.unified_diff(_content(stored), _content(actual), n=0)
    changes = [f"{line[0]} {line[1:]}" for line in list(diff)[2:] if not line.startswith("@@")]
    return TermVerdict(False, f"the model (+) differs from {path} (-)", tuple(changes))


def update_summary(model: InspectedModel, path: Path, workers: Workers) -> bool:
    """Says whether the file changed. It never writes over a file that is something else."""
    needs = runtime_needs(model, workers)
    needs.require_versions("summary")
    text = summarize(model, needs)
    stored = _content(_read(path)) if path.exists() else []
    if stored == _content(text):
        return False
    for line in stored:
        if not (":" in line or _HEADING.fullmatch(line) or _CONFLICT_MARKER.match(line)):
            raise RequestError(
                f"{path} is not a summary alone, and an update would lose its line {line[:60]!r}. "
                "Name another file, or remove that line."
            )
    write_text(path, text)
    return True


def _read(path: Path) -> str:
    not_a_summary = RequestError(
        f"{path} is not a summary of a model: that is UTF-8 text whose first line is '{_MARK}, version {VERSION}'. "
        "Name another file, or empty this one and update it."
    )
    if path.stat().st_size > _MAX_BYTES:
        raise not_a_summary
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = [line for line in _content(text) if not _CONFLICT_MARKER.match(line)]  # An update settles a conflict.
    heading = _HEADING.fullmatch(lines[0]) if lines else None
    if text.strip() and (not heading or "\0" in text):
        raise not_a_summary
    if heading and int(heading[1]) != VERSION:
        raise RequestError(
            f"{path} is a summary of version {heading[1]}, and this release reads version {VERSION}. "
            "Use the release that wrote it, or empty the file and update it."
        )
    return text


def _content(text: str) -> list[str]:
    """What an editor or a checkout cannot alter: line ends, indents, blank lines and comments do not count."""
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("# ")]
