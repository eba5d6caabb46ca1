"""Writes cases into an archive. Equal cases give equal bytes."""

import contextlib
import html
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import atomic_write
from tflite_testing._core.markup import writable
from tflite_testing._optests.archive import grammar
from tflite_testing._optests.archive.cases import BuiltCase, Checks
from tflite_testing._optests.archive.reader import FORMAT_VERSION, MANIFEST, METADATA

_LONGEST_NAME = 245
_UNFIT_FOR_A_NAME = re.compile(r'[/\\"\x00-\x1f]')
_UNIX = 3
_DEFAULT_CHECKS = vars(Checks())


class ArchiveWriter:
    def __init__(self, archive: zipfile.ZipFile, manifest: list[str] | None = None) -> None:
        self.archive = archive
        self.manifest = [] if manifest is None else manifest
        self.has_failures = False
        self._records: dict[str, Any] = {}
        self._unconverted: list[dict[str, Any]] = []
        self._report_rows: list[str] = []

    def add(self, stem: str, case: BuiltCase) -> None:
        label = f"{stem}_{case.key}"
        fits = len(label.encode()) <= _LONGEST_NAME and not _UNFIT_FOR_A_NAME.search(label)
        path = label if fits else f"{stem}_{case.number}"
        self._report_rows.append(_report_row(case))
        known_failures = [entry.record() for entry in case.known_failures]
        if case.graph_text is not None:
            self._write(f"{path}.pbtxt", case.graph_text)
        if case.model is None:
            self.has_failures = True
            if case.rejection is None:
                self._unconverted.append({"label": label, "known_failures": known_failures})
            return
        self._write(f"{path}.bin", case.model)
        self._write(f"{path}.inputs", case.inputs_text)
        self._write(f"{path}_tests.txt", grammar.load_model_line(f"{path}.bin") + case.steps_text)
        # Upstream's runner takes a case's name from the last slash of its label, and aborts without one.
        self.manifest.append(f"{path}\n" if fits else f"{path} /{label}\n")
        record = {name: value for name, value in vars(case.checks).items() if value != _DEFAULT_CHECKS[name]}
        self._records[path] = record | ({"known_failures": known_failures} if known_failures else {})

    def end_set(self, stem: str, report_name: str | None) -> None:
        """Writes the report on the cases since the last one, if it has a name."""
        rows, self._report_rows = self._report_rows, []
        if report_name:
            self._write(report_name, _REPORT.format(title=html.escape(stem), rows="".join(rows)))

    def finish(self, converter: str) -> None:
        self._write(MANIFEST, "".join(self.manifest))
        metadata = {"version": FORMAT_VERSION, "converter": converter, "cases": self._records}
        self._write(METADATA, json.dumps(metadata | {"unconverted": self._unconverted}) + "\n")

    def _write(self, name: str, content: str | bytes) -> None:
        member = zipfile.ZipInfo(name)  # Dated 1980, whatever the clock says.
        member.create_system = _UNIX
        member.external_attr = 0o644 << 16
        # Digits hardly shrink further at the higher levels, which take four times as long.
        self.archive.writestr(member, content, zipfile.ZIP_DEFLATED, compresslevel=1)


def check_replaceable(path: Path) -> None:
    """Raises RequestError if a file is there that is not one of this package's archives."""
    if path.is_file() and path.stat().st_size:
        with contextlib.suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
            if METADATA in archive.namelist():
                return
        raise RequestError(f"{path} is not an archive that tflite-testing wrote. Move it, or write to another folder.")


@contextlib.contextmanager
def new_archive(path: Path, converter: str) -> Iterator[ArchiveWriter]:
    """The archive takes its name only once the block has ended without an error."""
    check_replaceable(path)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = ArchiveWriter(archive)
        yield writer
        writer.finish(converter)


def _report_row(case: BuiltCase) -> str:
    converted = "NOTRUN" if case.rejection is not None else "SUCCESS" if case.model else "FAILED"
    parameters = " ".join(f"{name}={value}" for name, value in sorted(case.parameters.items()))
    outcomes = [("SUCCESS" if case.rejection is None else "FAILED", case.rejection), (converted, case.converter_log)]
    cells = "".join(
        f'<td class="{status}">{status}{f"<pre>{html.escape(writable(log))}</pre>" if log else ""}</td>'
        for status, log in outcomes
    )
    return f"<tr><td>{html.escape(writable(parameters))}</td>{cells}</tr>\n"


_REPORT = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<title>{title}</title>
<style>
body {{ font-family: sans-serif }} td {{ border-top: 1px solid #ccc; padding: 4px; vertical-align: top }}
pre {{ white-space: pre-wrap }} .FAILED {{ background: #fdd }} .NOTRUN {{ color: #777 }}
</style>
<h1>{title}</h1>
<table>
<tr><th>Parameters</th><th>TensorFlow</th><th>Converter</th></tr>
{rows}</table>
</html>
"""
