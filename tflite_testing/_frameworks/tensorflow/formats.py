"""Detects the format of a TensorFlow model from its content, without importing TensorFlow."""

import enum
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


def _identify_folder(folder: Path) -> Format:
    protos = [folder / name for name in _SAVED_MODEL_FILES if (folder / name).exists()]
    if protos:
        for file in [protos[0], *sorted(folder.glob("variables/variables.index"))]:
            check_model_file(file, _ROLE)
        return Format.SAVED_MODEL
    inside = sorted(str(proto.parent) for proto in folder.glob("*/saved_model.pb"))
    advice = f"Did you mean {inside[-1]}?" if inside else "Name a SavedModel's folder, or a file."
    raise RequestError(f"{folder} is a folder without a saved_model.pb. {advice}")
