"""The ops of a model as its file has them, as plain data for the patterns of known bugs. It needs only NumPy."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class SavedOperand:
    """An argument that is the result of another node."""

    name: str


@dataclass(frozen=True)
class SavedNode:
    """An op, an input or a stored tensor. The type and shape are those of its first result.

    Attributes:
      layer, origin: As in the steps that the op consists of.
      arguments: All of the op's arguments by name, with their defaults. Each is plain data, an SavedOperand or a list.
      is_constant: It depends on no input, state or random number.
      value: The value of a constant, unless that is large.
      is_strided: It is a stored tensor whose elements are not in row-major order in memory.
    """

    name: str
    op: str
    layer: str = ""
    origin: str = ""
    dtype: str = ""
    shape: tuple[int | None, ...] = ()
    arguments: dict[str, Any] = field(default_factory=dict)
    is_constant: bool = False
    value: np.ndarray | None = None
    is_strided: bool = False
