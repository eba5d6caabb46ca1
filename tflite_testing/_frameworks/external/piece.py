"""A part of a program as plain data, which `shrink` edits and the framework's Python turns back into a model."""

import importlib
import importlib.metadata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

from tflite_testing._core.tensors import Tensors


@dataclass(frozen=True)
class PieceOp:
    """One op. A tensor is named by a key, which never reaches a reproducer.

    Attributes:
      op: The op's type, as the framework names it.
      definition: All that the framework needs to build it again, in built-in types and without the user's names.
      inputs: The keys of its operands.
      results: The keys of those outputs that are used. An op without any writes to its first operand, a constant.
      sizes: The numbers in its definition that may have to change with the shapes of its operands.
      hidden: Where the definition may hold trained values, as a phrase, or "".
      layer: Its name in a diagnosis.
      origin: Its place in a diagnosis.
      settings: The keys of the operands that are shapes or axes, and not data.
    """

    op: str
    definition: Any
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    sizes: tuple[int, ...] = ()
    hidden: str = ""
    layer: str = ""
    origin: str = ""
    settings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Piece:
    """Ops in execution order, with their constants.

    Attributes:
      editor: The name of the module that builds it, which is an `Editor`.
      inputs: The key of each input, by name. The names are x0, x1 and so on, except in the piece of a whole program.
      outputs: Likewise, with y0, y1 and so on.
      open_axes: The dynamic axes of tensors.
      varying: The keys of the tensors that depend on the inputs' values or on the state.
      header: What all ops share, such as the version of an op set.
    """

    editor: str
    ops: tuple[PieceOp, ...]
    constants: Tensors
    inputs: dict[str, str]
    outputs: dict[str, str]
    open_axes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    varying: frozenset[str] = frozenset()
    header: bytes = b""


@dataclass(frozen=True)
class Written:
    """What a reproducer needs to show a piece.

    Attributes:
      listing: The model as text, for the README.
      code: Python that defines `run_source`, from a list of samples to a list of outputs for each, and `convert`, which
        returns the TFLite model. It may use `np`, `HERE` and `samples`, which the script has.
      files: The files that the code reads, by name.
      versions: The releases of the framework and its converter.
    """

    listing: str
    code: str
    files: dict[str, bytes]
    versions: dict[str, str]


class Editor(Protocol):
    """A module that builds the pieces of one framework. Its functions may raise anything for an invalid piece."""

    def run(self, piece: Piece, samples: list[Tensors]) -> list[Tensors]:
        """Returns the outputs for each sample, from calls on one instance."""

    def write(self, piece: Piece, samples: list[Tensors], path: Path) -> Written:
        """Saves a piece that runs on the samples as a model file."""


def installed_versions(*packages: str) -> dict[str, str]:
    return {name: found.version for name in packages for found in importlib.metadata.distributions(name=name)}


# What a candidate calls in the framework's Python. Both return None for a piece that is not a valid model.


def run_piece(piece: Piece, samples: list[Tensors]) -> list[Tensors] | None:
    editor = cast(Editor, importlib.import_module(piece.editor))
    try:
        return editor.run(piece, samples)
    except Exception:  # A framework raises many exception types.
        return None


def write_piece(piece: Piece, samples: list[Tensors], path: Path) -> Written | None:
    editor = cast(Editor, importlib.import_module(piece.editor))
    try:
        editor.run(piece, samples)
        return editor.write(piece, samples, path)
    except Exception:
        return None
