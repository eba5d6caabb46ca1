"""What a set in the declarative form states: its parameter grids, its inputs, its kernels and its tolerance."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

Grid = list[dict[str, Any]]
Condition = Callable[["Parameters"], Any]

FOLDED = "folded"
QUANTIZED_FORMS = ("int8", "int16x8", "dynamic", "float16")


class Parameters:
    """One point of a grid, by attribute. A parameter that only another grid of the set has is None."""

    def __init__(self, values: Mapping[str, Any], seed_text: str = "") -> None:
        self.__dict__.update(values)
        self._seed_text = seed_text
        self._rng: np.random.RandomState | None = None

    @property
    def rng(self) -> np.random.RandomState:
        """The case's own generator. Its stream is the same in every NumPy release."""
        if self._rng is None:
            self._rng = np.random.RandomState(zlib.crc32(self._seed_text.encode()))
        return self._rng

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(key for key in self.__dict__ if not key.startswith("_"))
        raise AttributeError(f"no grid of the set has the parameter {name!r} (they have: {known})")


def grid(where: Condition | None = None, **axes: Sequence[Any]) -> Grid:
    """Every combination of the axes' values for which `where(p)` holds."""
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise TypeError(f"the axis {name} must be a list of at least one value, such as {name}=[{values!r}]")
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [point for point in points if where is None or where(Parameters(point))]


def pairwise(where: Condition | None = None, **axes: Sequence[Any]) -> Grid:
    """A small part of `grid(...)` in which each two values of different axes still meet."""
    points = grid(where, **axes)
    if len(axes) < 3:
        return points
    positions = [{id(value): position for position, value in enumerate(values)} for values in axes.values()]
    sizes = [len(values) for values in axes.values()]
    rows = np.array([[seen[id(v)] for seen, v in zip(positions, point.values(), strict=True)] for point in points])
    # Each pair of values gets a number, and each point a row of the pairs that it holds.
    span = max(sizes)
    pairs = np.stack(
        [
            (number * span + rows[:, first]) * span + rows[:, second]
            for number, (first, second) in enumerate(itertools.combinations(range(len(sizes)), 2))
        ],
        axis=1,
    )
    missing = np.ones(pairs.max() + 1, bool)
    chosen = []
    while (gains := missing[pairs].sum(axis=1)).any():
        chosen.append(int(gains.argmax()))
        missing[pairs[chosen[-1]]] = False
    return [points[index] for index in sorted(chosen)]


def spell(value: Any) -> str:
    """A value as a label has it: its repr without spaces, and without an address, which differs between runs."""
    return re.sub(r"\s+", "", re.sub(r" at 0x[0-9a-f]+", "", repr(value)))


def spell_point(point: Mapping[str, Any]) -> str:
    return ",".join(f"{name}={spell(point[name])}" for name in sorted(point))


@dataclass(frozen=True)
class Input:
    """One tensor argument of a set's function.

    Attributes:
      shape: Its sizes. May be left out when `values` is an array.
      dtype: A TensorFlow or NumPy type. Default: that of `values`, with float32 and int32 for plain numbers.
      range: The bounds of drawn values, inclusive for integers. Default: -4 to 4, or -100 to 100 for integers.
      values: An array, or a function of (rng, shape) that draws one.
      nonzero: Draws nothing near zero, as a divisor needs.
      distinct: Draws no value twice, so that no result depends on how ties are broken.
      constant: The graph holds the values, and the model has no such input.
      dynamic: The axes whose size the graph does not know, or True for all.
      resized: The shape in a second call. Axes in which it differs are dynamic.
      state: For a `Builtin` only: a variable tensor that starts at zero.
    """

    shape: Sequence[int] | None = None
    dtype: Any = None
    _: KW_ONLY
    range: tuple[float, float] | None = None
    values: Any = None
    nonzero: bool = False
    distinct: bool = False
    constant: bool = False
    dynamic: Sequence[int] | bool = False
    resized: Sequence[int] | None = None
    state: bool = False


@dataclass(frozen=True)
class Tolerance:
    """Replaces the default rule with atol + rtol * |expected|. `reason` says why the op cannot be more exact."""

    reason: str
    _: KW_ONLY
    rtol: float = 0.0
    atol: float = 0.0


class Builtin:
    """A model of one builtin op, written without the converter: `Builtin("SVDF", "SVDFOptions", rank=1)`.

    The options' table and its fields are named as in LiteRT's Python schema.
    """

    def __init__(self, name: str, options_table: str | None = None, /, *, version: int = 1, **fields: Any) -> None:
        self.name = name
        self.options_table = options_table
        self.version = version
        self.fields = fields


@dataclass(frozen=True, eq=False)
class Declaration:
    """The arguments of `op_test`. From `inputs` on, each may be a function of the parameters until `at` is called."""

    name: str
    function: Callable[..., Any]
    grids: Sequence[Grid]
    inputs: Any
    kernels: Any
    _: KW_ONLY
    absent: Any = ()
    elementwise: Any = False
    tolerance: Any = None
    random: Any = False
    calls: Any = None
    custom_ops: Any = ()
    flex_only: Any = False
    converter: Any = field(default_factory=dict)
    saved_model: Any = False
    builtin: Any = None

    def at(self, parameters: Parameters) -> "Declaration":
        """This declaration with the values of one case."""
        values = {option.name: getattr(self, option.name) for option in dataclasses.fields(self)[3:]}
        return dataclasses.replace(
            self, **{name: value(parameters) for name, value in values.items() if callable(value)}
        )
