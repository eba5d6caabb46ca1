"""Detects the format of a TensorFlow model from its content, without importing TensorFlow."""

import contextlib
import enum
import zipfile
from pathlib import Path
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_ROLE = "TensorFlow model"


class Format(enum.Enum):
    """A file format of TensorFlow models. The value of a Keras format is its file suffix."""

    GRAPH_DEF = "GraphDef"
    SAVED_MODEL = "SavedModel"
    KERAS = ".keras"
    HDF5 = ".h5"


def identify(path: Path | bytes | None) -> tuple[Format, Any]:
    """Returns a model's format, and the file, folder or bytes to load it from.

    Symbolic links are never resolved. In a Bazel sandbox, the files beside a link are the declared inputs, and the
    files beside its target are not.
    """
    assert path is not None
    if isinstance(path, bytes):
        return Format.GRAPH_DEF, path
    if path.is_dir():
        return _identify_folder(path), path
    check_model_file(path, _ROLE)
    with path.open("rb") as file:
        head = file.read(8)
    if framework := _other_framework(path, head):
        raise RequestError(
            f"{path} is a model of {framework}, not of TensorFlow. Convert it with that framework's tools, give the "
            "result as --tflite_model (tflite_model_file in a BUILD file), and the original as a reference_function."
        )
    if head.startswith(b"PK\x03\x04"):
        return Format.KERAS, path
    if head.startswith(b"\x89HDF"):
        return Format.HDF5, path
    if path.suffix.lower() in (".keras", ".h5", ".hdf5"):
        raise RequestError(f"{path} is not a Keras model, or is damaged. Save it again.")
    # A frozen GraphDef may have this name too. It starts with a node, whose protobuf tag is 0x0a.
    if path.name in _SAVED_MODEL_FILES and not head.startswith(b"\x0a"):
        return _identify_folder(path.parent), path.parent
    return Format.GRAPH_DEF, path


def _other_framework(path: Path, head: bytes) -> str | None:
    """Returns "ONNX" or "PyTorch" if the file is a model of that framework. `head` is its first bytes."""
    # An ONNX file starts with its IR version. A SavedModel has 1 there, and a GraphDef does not start with a number.
    if head[:1] == b"\x08" and head[1:2] >= b"\x03":
        return "ONNX"
    is_pickle = head[:1] == b"\x80" and head[2:4] == b"\x8a\x0a"  # PyTorch's older format pickles a magic number first.
    if is_pickle or path.suffix.lower() in (".pt", ".pt2", ".pth", ".ptl"):
        return "PyTorch"
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "PyTorch" if any(name.endswith("/data.pkl") for name in archive.namelist()) else None
    return None


def _identify_folder(folder: Path) -> Format:
    protos = [folder / name for name in _SAVED_MODEL_FILES if (folder / name).exists()]
    if protos:
        for file in [protos[0], *sorted(folder.glob("variables/variables.index"))]:
            check_model_file(file, _ROLE)
        return Format.SAVED_MODEL
    inside = sorted(str(proto.parent) for proto in folder.glob("*/saved_model.pb"))
    advice = f"Did you mean {inside[-1]}?" if inside else "Name a SavedModel's folder, or a file."
    raise RequestError(f"{folder} is a folder without a saved_model.pb. {advice}")
