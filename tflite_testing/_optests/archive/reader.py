"""Reads an archive of op tests, ours or upstream's. Members are read in place, and never unpacked."""

import contextlib
import json
import posixpath
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._optests.archive import grammar
from tflite_testing._optests.archive.cases import Checks
from tflite_testing._optests.archive.known_failures import KnownFailure

MANIFEST = "manifest.txt"
METADATA = "tflite_testing.json"
FORMAT_VERSION = 1
LARGEST_MEMBER = 256 << 20
RULES = ("strict", "elementwise", "explicit", "quantized", "distribution", "distribution_by_row", "upstream")

_SCRIPT = "_tests.txt"
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)


@dataclass(frozen=True)
class ListedCase:
    """A line of the manifest, with what the metadata says of it."""

    path: str
    label: str
    checks: Checks
    known_failures: tuple[KnownFailure, ...] = ()

    @property
    def is_ours(self) -> bool:
        return bool(self.checks.output_dtypes)


@dataclass(frozen=True)
class Contents:
    entries: list[ListedCase]
    converter: str  # Empty for upstream's archives.
    unconverted: dict[str, tuple[KnownFailure, ...]]  # By label.


class Archive(contextlib.AbstractContextManager["Archive"]):
    def __init__(self, path: Path) -> None:
        self.path = path
        check_model_file(path, "archive")
        try:
            self._zip = zipfile.ZipFile(path)
        except _ZIP_ERRORS as error:
            raise self.malformed(f"it cannot be read as a zip file ({error})") from None
        self._members = {posixpath.normpath(member.filename): member for member in self._zip.infolist()}
        if len(self._members) != len(self._zip.infolist()):
            raise self.malformed("two of its members have one name")

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    def contents(self) -> Contents:
        lines = [line for line in self._text(MANIFEST).replace("\r", "").split("\n") if line.strip()]
        if not lines:
            raise RequestError(f"The archive {self.path} is empty: its {MANIFEST} lists no case. Generate it again.")
        listed = [self._split_line(line.strip()) for line in lines]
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
            return Contents(entries, str(metadata["converter"]), unconverted)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.malformed(f"its {METADATA} makes no sense ({error!r})") from None

    def read_case(self, entry: ListedCase) -> tuple[bytes, list[grammar.Invocation]]:
        name = entry.path + _SCRIPT
        try:
            script = grammar.parse_script(self._text(name))
        except ValueError as error:
            raise self.malformed(f"in {name}, {error}") from None
        return self._read(posixpath.join(posixpath.dirname(entry.path), script.model)), script.invocations

    def read_model(self, entry: ListedCase) -> bytes:
        """Without parsing the case's text."""
        return self._read(f"{entry.path}.bin")

    def _split_line(self, line: str) -> tuple[str, str]:
        """A line is `path` or `path label`. Upstream lets its output directory, spaces and all, into both."""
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
        if member.file_size > LARGEST_MEMBER:
            raise RequestError(
                f"{name} in {self.path} unpacks to {member.file_size >> 20} MiB, and the limit is "
                f"{LARGEST_MEMBER >> 20} MiB. Use smaller tensors, or test a large model with `diff`."
            )
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size + 1)  # Bounded, in case the stated size is false.
        except _ZIP_ERRORS as error:
            raise self.malformed(f"its member {name} cannot be read ({error})") from None

    def _text(self, name: str) -> str:
        return self._read(name).decode("utf-8-sig", errors="replace")

    def malformed(self, why: str) -> RequestError:
        return RequestError(f"The archive {self.path} is malformed: {why}. Generate or copy it again.")


def _entry(path: str, label: str, record: dict[str, Any]) -> ListedCase:
    checks = Checks(**{name: value for name, value in record.items() if name != "known_failures"})
    if checks.rule not in RULES:
        raise ValueError(f"there is no rule {checks.rule}")
    return ListedCase(path, label, checks, _known_failures(record))


def _known_failures(record: dict[str, Any]) -> tuple[KnownFailure, ...]:
    return tuple(KnownFailure(**fields) for fields in record.get("known_failures", ()))
