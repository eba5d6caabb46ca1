"""What a set in the declarative form states: its inputs, its kernels and how it is judged."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tflite_testing._optests.define.grids import Grid, Parameters

FOLDED = "folded"
QUANTIZED_FORMS = ("int8", "int16x8", "dynamic", "float16")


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
