"""Reads and writes an archive's zip file, and also reads the archives that TensorFlow generates.

Writing the same cases always gives the same bytes.
"""

import contextlib
import html
import json
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import atomic_write, check_model_file
from tflite_testing._core.prose import writable
from tflite_testing._optests.archive import grammar
from tflite_testing._optests.archive.cases import BuiltCase, Checks, KnownFailure

MANIFEST = "manifest.txt"
METADATA = "tflite_testing.json"
FORMAT_VERSION = 1
MAX_MEMBER_BYTES = 256 << 20
RULES = ("strict", "elementwise", "explicit", "quantized", "distribution", "distribution_by_row", "upstream")

_TENSORFLOW = "TensorFlow"
_SCRIPT = "_tests.txt"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)

_MAX_NAME_BYTES = 245
_UNSAFE_IN_FILE_NAME = re.compile(r'[/\\"\x00-\x1f]')
_UNIX = 3
_DEFAULT_CHECKS = vars(Checks())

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
<tr><th>Parameters</th><th>{framework}</th><th>Converter</th></tr>
{rows}</table>
</html>
"""


@dataclass(frozen=True)
class ListedCase:
    """A case as listed in the manifest, with its checks and known failures from the metadata."""

    path: str
    label: str
    checks: Checks
    known_failures: tuple[KnownFailure, ...] = ()

    @property
    def has_metadata(self) -> bool:
        """Whether tflite-testing generated this case, rather than TensorFlow's generator."""
        return bool(self.checks.output_dtypes)


@dataclass(frozen=True)
class Contents:
    """The cases of an archive, and the known failures of those that failed to convert."""

    entries: list[ListedCase]
    converter: str  # Empty for upstream's archives.
    unconverted: dict[str, tuple[KnownFailure, ...]]  # By label.
    reasons: dict[str, str] = field(default_factory=dict)  # From PyTorch only: why each case without a model has none.


class Archive(contextlib.AbstractContextManager["Archive"]):
    """An archive that is open for reading. Its methods raise RequestError if it is malformed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        check_model_file(path, "archive")
        try:
            self._zip = zipfile.ZipFile(path)
        except _ZIP_ERRORS as error:
            raise self.malformed(f"it cannot be read as a zip file ({error})") from None
        self._members = {posixpath.normpath(member.filename): member for member in self._zip.infolist()}
        if len(self._members) != len(self._zip.infolist()):
            raise self.malformed("two of its members have the same name")

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    def contents(self) -> Contents:
        lines = [line for line in self._text(MANIFEST).replace("\r", "").split("\n") if line.strip()]
        contents = self._contents([self._split_line(line.strip()) for line in lines])
        if not contents.entries and not contents.reasons:
            raise RequestError(f"The archive {self.path} is empty: its {MANIFEST} lists no case. Generate it again.")
        return contents

    def _contents(self, listed: list[tuple[str, str]]) -> Contents:
        if not self._has(METADATA):
            return Contents([ListedCase(path, label, Checks(rule="upstream")) for path, label in listed], "", {})
        try:
            metadata = json.loads(self._text(METADATA))
            if metadata["version"] != FORMAT_VERSION:
                raise RequestError(
                    f"The archive {self.path} has the format version {metadata['version']}, and this release reads "
                    f"version {FORMAT_VERSION}. Generate it again, or upgrade."
                )
            entries = [_entry(path, label, metadata["cases"].get(path, {})) for path, label in listed]
            unconverted = {record["label"]: _known_failures(record) for record in metadata["unconverted"]}
            return Contents(entries, str(metadata["converter"]), unconverted, dict(metadata.get("reasons", {})))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.malformed(f"its {METADATA} is invalid ({error!r})") from None

    def read_case(self, entry: ListedCase) -> tuple[bytes, list[grammar.Invocation]]:
        """Returns a case's model, and the calls to make with their expected outputs."""
        name = entry.path + _SCRIPT
        try:
            script = grammar.parse_script(self._text(name))
        except ValueError as error:
            raise self.malformed(f"in {name}, {error}") from None
        return self._read(posixpath.join(posixpath.dirname(entry.path), script.model)), script.invocations

    def read_model(self, entry: ListedCase) -> bytes:
        """Returns a case's model, without parsing its `_tests.txt`."""
        return self._read(f"{entry.path}.bin")

    def _split_line(self, line: str) -> tuple[str, str]:
        """Splits a manifest line, `path` or `path label`, into the path and the label.

        Upstream writes its output directory into both, and that directory may contain spaces.
        """
        for end in [len(line), *(index for index, letter in enumerate(line) if letter == " ")]:
            path, label = line[:end], line[end + 1 :] or line
            if self._has(path + _SCRIPT):
                stem, equals, parameters = label.partition("=")
                return path, posixpath.basename(stem) + equals + parameters
        raise self.malformed(f"its {MANIFEST} lists {line[:300]}, which has no {_SCRIPT}")

    def _has(self, name: str) -> bool:
        return posixpath.normpath(name) in self._members

    def _read(self, name: str) -> bytes:
        if not self._has(name):
            raise self.malformed(f"it has no member {name}")
        member = self._members[posixpath.normpath(name)]
        if member.file_size > MAX_MEMBER_BYTES:
            raise RequestError(
                f"{name} in {self.path} unpacks to {member.file_size >> 20} MiB, and the limit is "
                f"{MAX_MEMBER_BYTES >> 20} MiB. Use smaller tensors, or test a large model with `diff`."
            )
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size + 1)  # Bounded, in case the stated size is false.
        except _ZIP_ERRORS as error:
            raise self.malformed(f"its member {name} cannot be read ({error})") from None

    def _text(self, name: str) -> str:
        return self._read(name).decode("utf-8-sig", errors="replace")

    def malformed(self, why: str) -> RequestError:
        """Returns the error to raise for a malformed archive."""
        return RequestError(f"The archive {self.path} is malformed: {why}. Generate or copy it again.")


def _entry(path: str, label: str, record: dict[str, Any]) -> ListedCase:
    checks = Checks(**{name: value for name, value in record.items() if name != "known_failures"})
    if checks.rule not in RULES:
        raise ValueError(f"there is no rule {checks.rule}")
    return ListedCase(path, label, checks, _known_failures(record))


def _known_failures(record: dict[str, Any]) -> tuple[KnownFailure, ...]:
    return tuple(KnownFailure(**fields) for fields in record.get("known_failures", ()))


class ArchiveWriter:
    """Writes cases to an open zip file, and collects them for the manifest, the metadata and the HTML report."""

    def __init__(
        self, archive: zipfile.ZipFile, manifest: list[str] | None = None, framework: str = _TENSORFLOW
    ) -> None:
        self.archive, self._framework = archive, framework
        self.manifest = [] if manifest is None else manifest
        self.has_failures = False
        self._records: dict[str, Any] = {}
        self._unconverted: list[dict[str, Any]] = []
        self._report_rows: list[str] = []
        self._reasons: dict[str, str] = {}

    def add(self, stem: str, case: BuiltCase) -> None:
        label = f"{stem}_{case.key}"
        is_valid_name = len(label.encode()) <= _MAX_NAME_BYTES and not _UNSAFE_IN_FILE_NAME.search(label)
        path = label if is_valid_name else f"{stem}_{case.number}"
        self._report_rows.append(_report_row(case))
        known_failures = [entry.record() for entry in case.known_failures]
        if case.graph_text is not None:
            self._write(f"{path}.pbtxt", case.graph_text)
        if case.model is None:
            self.has_failures = True
            self._reasons[label] = case.rejection or case.converter_log
            if case.rejection is None:
                self._unconverted.append({"label": label, "known_failures": known_failures})
            return
        self._write(f"{path}.bin", case.model)
        self._write(f"{path}.inputs", case.inputs_text)
        self._write(f"{path}_tests.txt", grammar.load_model_line(f"{path}.bin") + case.steps_text)
        # Upstream's runner takes a case's name from the last slash of its label, and aborts without one.
        self.manifest.append(f"{path}\n" if is_valid_name else f"{path} /{label}\n")
        record = {name: value for name, value in vars(case.checks).items() if value != _DEFAULT_CHECKS[name]}
        if known_failures:
            record["known_failures"] = known_failures
        self._records[path] = record

    def end_set(self, stem: str, report_name: str | None) -> None:
        """Writes the HTML report on the cases added since the last report, unless `report_name` is None."""
        rows, self._report_rows = self._report_rows, []
        if report_name:
            self._write(
                report_name, _REPORT.format(title=html.escape(stem), framework=self._framework, rows="".join(rows))
            )

    def finish(self, converter: str) -> None:
        """Writes the manifest and the metadata."""
        self._write(MANIFEST, "".join(self.manifest))
        metadata = {"version": FORMAT_VERSION, "converter": converter, "cases": self._records}
        if self._framework != _TENSORFLOW:
            metadata["reasons"] = self._reasons
        self._write(METADATA, json.dumps(metadata | {"unconverted": self._unconverted}) + "\n")

    def _write(self, name: str, content: str | bytes) -> None:
        member = zipfile.ZipInfo(name)  # Always dated 1980, so that the bytes are reproducible.
        member.create_system = _UNIX
        member.external_attr = 0o644 << 16
        # Digits hardly shrink further at the higher levels, which take four times as long.
        self.archive.writestr(member, content, zipfile.ZIP_DEFLATED, compresslevel=1)


def check_replaceable(path: Path) -> None:
    """Raises RequestError if `path` is a non-empty file that is not an archive written by this package."""
    if path.is_file() and path.stat().st_size:
        with contextlib.suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
            if METADATA in archive.namelist():
                return
        raise RequestError(f"{path} is not an archive that tflite-testing wrote. Move it, or write to another folder.")


@contextlib.contextmanager
def new_archive(path: Path, converter: str, framework: str = _TENSORFLOW) -> Iterator[ArchiveWriter]:
    """Yields a writer for a new archive, which appears at `path` only if the block ends without an error."""
    check_replaceable(path)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = ArchiveWriter(archive, framework=framework)
        yield writer
        writer.finish(converter)


def _report_row(case: BuiltCase) -> str:
    parameters = " ".join(f"{name}={value}" for name, value in sorted(case.parameters.items()))
    if case.rejection is None:
        traced, converted = "SUCCESS", "SUCCESS" if case.model else "FAILED"
    else:
        traced, converted = "FAILED", "NOTRUN"
    cells = _report_cell(traced, case.rejection) + _report_cell(converted, case.converter_log)
    return f"<tr><td>{html.escape(writable(parameters))}</td>{cells}</tr>\n"


def _report_cell(status: str, log: str | None) -> str:
    details = f"<pre>{html.escape(writable(log))}</pre>" if log else ""
    return f'<td class="{status}">{status}{details}</td>'
