"""The parts of a set that `op_test` declares: parameter grids, inputs, expected kernels and tolerance."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

Grid = list[dict[str, Any]]
PointFilter = Callable[["Parameters"], Any]

FOLDED = "folded"
QUANTIZED_FORMS = ("int8", "int16x8", "dynamic", "float16")


class Parameters:
    """The parameters of one case, as attributes. A parameter that only another grid of the set has is None."""

    def __init__(self, values: Mapping[str, Any], seed_text: str = "") -> None:
        self.__dict__.update(values)
        self._seed_text = seed_text
        self._rng: np.random.RandomState | None = None

    @property
    def rng(self) -> np.random.RandomState:
        """A random generator seeded for this case. It gives the same numbers in every NumPy release."""
        if self._rng is None:
            self._rng = np.random.RandomState(zlib.crc32(self._seed_text.encode()))
        return self._rng

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(key for key in self.__dict__ if not key.startswith("_"))
        raise AttributeError(f"no grid of the set has the parameter {name!r} (they have: {known})")


def grid(where: PointFilter | None = None, **axes: Sequence[Any]) -> Grid:
    """Returns every combination of the axes' values, or only those for which `where(p)` is true."""
    for name, values in axes.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise TypeError(f"the axis {name} must be a list of at least one value, such as {name}=[{values!r}]")
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [point for point in points if where is None or where(Parameters(point))]


def pairwise(where: PointFilter | None = None, **axes: Sequence[Any]) -> Grid:
    """Returns a small subset of `grid(...)` that still covers every pair of values from two different axes."""
    points = grid(where, **axes)
    if len(axes) < 3:
        return points
    positions = [{id(value): position for position, value in enumerate(values)} for values in axes.values()]
    sizes = [len(values) for values in axes.values()]
    rows = np.array(
        [[by_id[id(value)] for by_id, value in zip(positions, point.values(), strict=True)] for point in points]
    )
    # Number each pair of values, then greedily pick the point that covers the most pairs that are still missing.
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


def format_parameter(value: Any) -> str:
    """Returns a parameter's value as written in a label: its repr, without spaces or memory addresses."""
    return re.sub(r"\s+", "", re.sub(r" at 0x[0-9a-f]+", "", repr(value)))


def format_point(point: Mapping[str, Any]) -> str:
    """Returns a case's parameters as written in its label, such as `dtype=tf.int32,shape=[2,3]`."""
    return ",".join(f"{name}={format_parameter(point[name])}" for name in sorted(point))


@dataclass(frozen=True)
class Input:
    """One tensor argument of a set's function.

    Attributes:
      shape: The tensor's shape. May be omitted if `values` is an array.
      dtype: A TensorFlow or NumPy type. Default: that of `values`, with float32 and int32 for Python numbers.
      range: The bounds of random values, inclusive for integers. Default: -4 to 4, or -100 to 100 for integers.
      values: An array, or a function of (rng, shape) that generates one.
      nonzero: Generate no value near zero, for example for a divisor.
      distinct: Generate no value twice, so that no result depends on how ties are broken.
      constant: Store the values in the graph, instead of making the tensor an input of the model.
      dynamic: The axes whose size is unknown in the graph, or True for all axes.
      resized: The shape in a second call. Axes in which it differs from `shape` are dynamic.
      state: For a `Builtin` only: make it a variable tensor that starts at zero.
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
    """Replaces the default tolerance with atol + rtol * |expected|. `reason` says why the op cannot be more exact."""

    reason: str
    _: KW_ONLY
    rtol: float = 0.0
    atol: float = 0.0


class Builtin:
    """A model of one builtin op, written without the converter: `Builtin("SVDF", "SVDFOptions", rank=1)`.

    The options table and its fields are named as in LiteRT's Python schema.
    """

    def __init__(self, name: str, options_table: str | None = None, /, *, version: int = 1, **fields: Any) -> None:
        self.name = name
        self.options_table = options_table
        self.version = version
        self.fields = fields


@dataclass(frozen=True, eq=False)
class Declaration:
    """The arguments of `op_test`. Each field from `inputs` on may be a function of a case's parameters."""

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
        """Returns a copy in which each field that is a function of the parameters is replaced by its value."""
        values = {option.name: getattr(self, option.name) for option in dataclasses.fields(self)[3:]}
        return dataclasses.replace(
            self, **{name: value(parameters) for name, value in values.items() if callable(value)}
        )
