"""Recognizes an ONNX file, and checks that it is whole, from its outermost protobuf fields and without ONNX."""

import os
from pathlib import Path
from typing import BinaryIO

from tflite_testing._core.errors import RequestError

SAVE = 'onnx.save(model, "model.onnx")'

_IR_VERSION_TAG = b"\x08"
_GRAPH, _OPSETS = 7, 8
_VARINT, _SIZED = 0, 2
# How a GraphDef, a zip file and an HDF5 file start.
_OTHER_FORMATS = (b"\x0a", b"PK", b"\x89HDF")


def is_onnx(model: Path | bytes) -> bool:
    """Says whether a model is in a format of ONNX, or is named so and in no other known format."""
    if isinstance(model, Path) and model.is_dir():
        return False
    head = model[:8] if isinstance(model, bytes) else _head(model)
    # A SavedModel starts with a version in the same field, which is always 1. ONNX's first release had 3.
    if _is_ort(head) or (head[:1] == _IR_VERSION_TAG and b"\x01" < head[1:2] < b"\x80"):
        return True
    return isinstance(model, Path) and model.suffix.lower() in (".onnx", ".ort") and not head.startswith(_OTHER_FORMATS)


def check(path: Path) -> None:
    """Raises RequestError unless the file is a whole ONNX model."""
    if _is_ort(_head(path)):
        raise RequestError(
            f"{path} is in ONNX Runtime's own format (.ort), which onnx2tf does not convert. "
            "Give the .onnx file that it was made from."
        )
    try:
        with path.open("rb") as file:
            fields = _field_numbers(file, path.stat().st_size)
    except EOFError:
        raise RequestError(f"{path} is cut short. Copy or download it again, or save it again:\n  {SAVE}") from None
    if _GRAPH not in fields:
        raise damaged(path, "it has no graph")
    if _OPSETS not in fields:
        raise damaged(path, "it states no opset")


def damaged(path: Path, reason: str) -> RequestError:
    """Returns the error for a file that is not a valid model. `reason` is a lower-case clause."""
    return RequestError(f"{path} is not an ONNX model, or is damaged: {reason}. Save it again:\n  {SAVE}")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _is_ort(head: bytes) -> bool:
    return head[4:8] == b"ORTM"


def _field_numbers(file: BinaryIO, size: int) -> set[int]:
    """Returns the numbers of the fields before any that a model cannot have. Raises EOFError if one is not whole."""
    numbers: set[int] = set()
    while file.tell() < size:
        number, kind = divmod(_varint(file), 8)
        if not number or kind not in (_VARINT, _SIZED) or (not numbers and (number, kind) != (1, _VARINT)):
            break
        value = _varint(file)
        if kind == _SIZED:
            if value > size - file.tell():
                raise EOFError
            file.seek(value, os.SEEK_CUR)
        numbers.add(number)
    return numbers


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise EOFError
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
    return value
