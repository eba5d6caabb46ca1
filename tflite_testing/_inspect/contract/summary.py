"""The checked-in summary of a model, which turns a change of the model into a diff that a reviewer can read."""

import difflib
import re
from pathlib import Path

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import write_text
from tflite_testing._base.markup import one_line
from tflite_testing._inspect.analysis.interface import interface_facts
from tflite_testing._inspect.analysis.model import InspectedModel
from tflite_testing._inspect.analysis.runtime_versions import runtime_needs
from tflite_testing._inspect.analysis.sizes import format_size
from tflite_testing._inspect.contract.listing import TermVerdict
from tflite_testing._process.pool import Workers

VERSION = 1

_MARK = "tflite-testing summary"
_MAX_BYTES = 16_000_000


def summarize(model: InspectedModel, workers: Workers) -> str:
    """Leaves out the weights and the names of inner tensors, which change without an app noticing."""
    needs = runtime_needs(model, workers)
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
    stored, actual = _read(path), summarize(model, workers)
    if _content(stored) == _content(actual):
        return TermVerdict(True, f"the model matches {path}")
    if not _content(stored):
        return TermVerdict(False, f"{path} is still empty")
    diff = difflib.unified_diff(_content(stored), _content(actual), n=0)
    changes = [f"{line[0]} {line[1:]}" for line in list(diff)[2:] if not line.startswith("@@")]
    return TermVerdict(False, f"the model (+) differs from {path} (-)", tuple(changes))


def update_summary(model: InspectedModel, path: Path, workers: Workers) -> bool:
    """Says whether the file changed. It never writes over a file that is something else."""
    text = summarize(model, workers)
    if path.exists() and _content(_read(path)) == _content(text):
        return False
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
    # A merge conflict's markers may stand before the heading, and an update is how one is settled.
    heading = re.search(rf"^\s*{_MARK}, version (\d{{1,9}})\s*$", text, re.MULTILINE)
    if not heading and text.strip():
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
