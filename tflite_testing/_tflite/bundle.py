"""Reads and rewrites a .litertlm file: LiteRT-LM's bundle of TFLite models, a tokenizer and the settings for chat.

The file starts with a header, which is a flatbuffer that lists the sections. Each section starts on a block boundary.
"""

import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flatbuffers.table import Table

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import atomic_write

SUFFIX = ".litertlm"
MAGIC = b"LITERTLM"
DECODER, EMBEDDER = "prefill_decode", "embedder"  # The roles of the models that turn tokens into logits.
_MAJOR_VERSION = 1
_BLOCK = 16 * 1024
_HEADER_END_AT, _HEADER_AT = 24, 32
_MODEL, _SETTINGS, _WEIGHTS = 3, 5, 7  # Types of sections.
_STRING = 9  # The type of a value in the header.
_MAX_ITEMS = 10_000
# The builder records a random id and the time. Each is replaced by as much of this text as it has characters.
_FIXED_VALUES = {
    "uuid": b"00000000-0000-0000-0000-000000000000",
    "creation_timestamp": b"1970-01-01T00:00:00.000000+00:00",
}


@dataclass(frozen=True)
class Section:
    """The bytes from `begin` to `end` of a bundle. `role` says what a model is for. The header has its entry `at`."""

    kind: int
    role: str
    begin: int
    end: int
    at: int


def is_bundle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class Bundle:
    """A read-only view of a .litertlm file. Opening it raises RequestError if its header is corrupt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.size = len(self._content)
        try:
            if (version := self._number("I", len(MAGIC))) != _MAJOR_VERSION:
                raise RequestError(f"{path} has version {version} of its format, and only version 1 can be read.")
            root = _HEADER_AT + self._number("I", _HEADER_AT)
            self._header_end = self._number("Q", _HEADER_END_AT)
            self._system_values = self._strings(self._child(root, 0)) if self._field(root, 0) else {}
            self.sections = [self._section(at) for at in self._children(self._child(root, 1), 0)]
        except (struct.error, TypeError, ValueError):
            raise RequestError(f"{path} is a truncated or corrupt .litertlm file. Export or copy it again.") from None

    @property
    def models(self) -> dict[str, Section]:
        """The TFLite models, by role."""
        return {section.role: section for section in self.sections if section.kind == _MODEL}

    @property
    def settings(self) -> Section | None:
        """The section with the chat template and the special tokens, which is an LlmMetadata protocol buffer."""
        return next((section for section in self.sections if section.kind == _SETTINGS), None)

    def read(self, section: Section) -> memoryview:
        return memoryview(self._content)[section.begin : section.end]

    def model(self, role: str = DECODER) -> memoryview:
        """Returns the bytes of the TFLite model with a role. Raises RequestError if it is missing or incomplete."""
        if role not in self.models:
            others = ", ".join(self.models) or "none"
            raise RequestError(f"{self.path} has no {role} model. Its TFLite models are: {others}.")
        if any(section.kind == _WEIGHTS and section.role == role for section in self.sections):
            raise RequestError(
                f"{self.path} keeps its weights apart from its model, which only LiteRT-LM can load. "
                "Export it with the weights inside the model."
            )
        return self.read(self.models[role])

    def write(self, path: Path, replaced: Mapping[Section, bytes]) -> None:
        """Writes a copy with other contents in some sections, and without the time and the random id of its build."""
        header = bytearray(self._content[: self._header_end])
        for key, (begin, end) in self._system_values.items():
            if len(fixed := _FIXED_VALUES.get(key, b"")) >= end - begin:
                header[begin:end] = fixed[: end - begin]
        with atomic_write(path) as file:
            end = len(header)
            for section in self.sections:
                begin = file.seek(end + -end % _BLOCK)
                end = begin + file.write(replaced[section] if section in replaced else self.read(section))
                struct.pack_into("<Q", header, self._field(section.at, 1), begin)
                struct.pack_into("<Q", header, self._field(section.at, 2), end)
            file.seek(0)
            file.write(header)

    def _section(self, at: int) -> Section:
        begin, end = (self._number("Q", self._field(at, field)) for field in (1, 2))
        if not self._header_end <= begin <= end <= self.size:
            raise ValueError
        kind = self._number("B", self._field(at, 3)) if self._field(at, 3) else 0
        place = self._strings(at).get("model_type")
        role = self._content[slice(*place)].decode(errors="replace") if place else DECODER
        return Section(kind, role.lower().removeprefix("tf_lite_"), begin, end, at)

    def _strings(self, table: int) -> dict[str, tuple[int, int]]:
        """Returns where each string value begins and ends, for a table whose first field lists keys with values."""

        def place(at: int) -> tuple[int, int]:
            return at + 4, at + 4 + self._number("I", at)

        pairs = (pair for pair in self._children(table, 0) if self._number("B", self._field(pair, 1)) == _STRING)
        places = {place(self._child(pair, 0)): place(self._child(self._child(pair, 2), 0)) for pair in pairs}
        return {self._content[slice(*key)].decode(errors="replace"): value for key, value in places.items()}

    def _number(self, code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", self._content, at)[0]

    def _field(self, table: int, number: int) -> int:
        """Returns the position of a table's field, or 0 if the field is absent."""
        offset = Table(self._content, table).Offset(4 + 2 * number)
        return offset and table + offset

    def _child(self, table: int, number: int) -> int:
        if not (at := self._field(table, number)):
            raise ValueError
        return at + self._number("I", at)

    def _children(self, table: int, number: int) -> list[int]:
        if not self._field(table, number):
            return []
        vector = self._child(table, number)
        if (count := self._number("I", vector)) > _MAX_ITEMS:
            raise ValueError
        return [at + self._number("I", at) for at in range(vector + 4, vector + 4 + 4 * count, 4)]
