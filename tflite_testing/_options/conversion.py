"""What the user asks of a conversion.

The conversion modes and delegates of the test matrix, as data.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._options.parsing import parse_choice


@dataclass(frozen=True)
class Mode:
    """What a conversion mode changes about a conversion."""

    name: str
    allows_flex: bool = False
    forward_compatible: bool = False
    quantizes: bool = False

    @property
    def label(self) -> str:
        return self.name or "default"


DEFAULT_MODE = Mode("")
MODES = (
    Mode("with-flex", allows_flex=True),
    Mode("forward-compat", forward_compatible=True),
    DEFAULT_MODE,
    Mode("mlir-quant", quantizes=True),
)
BUILTIN, XNNPACK = "none", "xnnpack"
DELEGATES = ("", XNNPACK)  # As the names of targets and archives have them.

_MODE_ALIASES = {"flex": "with-flex", "default": "", "none": ""}


def parse_mode(text: str) -> Mode:
    name = text.strip().lower().replace("_", "-")
    name = _MODE_ALIASES.get(name, name)
    if name == XNNPACK:
        raise RequestError("xnnpack is a delegate, not a conversion mode. Give it as a delegate.")
    modes = {mode.label: mode for mode in MODES}
    return modes[parse_choice(name or DEFAULT_MODE.label, modes, "There is no conversion mode")]


QUANTIZATIONS = ("dynamic", "float16", "int8", "int16x8")

BUILTIN_OPS = "TFLITE_BUILTINS"
FLEX_OPS = "SELECT_TF_OPS"
INTEGER_OPS = {"int8": "TFLITE_BUILTINS_INT8", "int16x8": "EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8"}
OP_SETS = (BUILTIN_OPS, FLEX_OPS, *INTEGER_OPS.values(), "EXPERIMENTAL_STABLEHLO_OPS")


@dataclass(frozen=True)
class StatedRanges:
    """Quantization by ranges that the user or FakeQuant nodes state, as TensorFlow 1 did it."""

    inference_type: str
    input_stats: tuple[tuple[float, float], ...]  # The mean and standard deviation of each input.
    default_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Recipe:
    """One of ai-edge-quantizer's: by its name, or a file with its `content`."""

    name: str
    content: bytes | None = None


@dataclass(frozen=True)
class ConversionOptions:
    """At most one of `quantization`, `recipe` and `stated_ranges` is set. Types have NumPy's names."""

    mode: Mode = DEFAULT_MODE
    quantization: str | None = None
    recipe: Recipe | None = None
    stated_ranges: StatedRanges | None = None
    input_type: str = "float32"
    output_type: str = "float32"
    float_layers: tuple[str, ...] = ()
    mlir_quantizer: bool = True
    target_ops: tuple[str, ...] = (BUILTIN_OPS,)
    select_user_tf_ops: tuple[str, ...] = ()
    allow_custom_ops: bool = False
    custom_opdefs: tuple[str, ...] = ()
    synthetic_calibration: bool = False  # A model that is calibrated on synthetic samples may be written.
    for_audit: bool = False  # FakeQuant nodes round no activation.
    notes: tuple[str, ...] = ()  # Of flags that have no effect.

    @property
    def quantizes(self) -> bool:
        return bool(self.quantization or self.recipe or self.stated_ranges)

    @property
    def calibrates(self) -> bool:
        return self.quantization in INTEGER_OPS

    @property
    def is_quantized_by_mode(self) -> bool:
        return self.under_mode().quantization != self.quantization

    @property
    def allows_flex(self) -> bool:
        return FLEX_OPS in self.target_ops

    @property
    def takes_float_layers(self) -> bool:
        return bool(self.recipe) or (self.quantization == "int8" and self.mlir_quantizer)

    def without_quantization(self) -> "ConversionOptions":
        ops = tuple(name for name in self.target_ops if name not in INTEGER_OPS.values()) or (BUILTIN_OPS,)
        plain: dict[str, Any] = {"quantization": None, "recipe": None, "stated_ranges": None, "float_layers": ()}
        return dataclasses.replace(self, target_ops=ops, input_type="float32", output_type="float32", **plain)

    def in_float(self) -> "ConversionOptions":
        """The same conversion without any quantization, which an audit holds this one to."""
        kept = {name: getattr(self, name) for name in ("select_user_tf_ops", "custom_opdefs")}
        return ConversionOptions(target_ops=(BUILTIN_OPS, FLEX_OPS), allow_custom_ops=True, for_audit=True, **kept)

    def under_mode(self) -> "ConversionOptions":
        """The options with the mode's changes written into them."""
        options = self
        if self.mode.allows_flex and not self.allows_flex:
            options = dataclasses.replace(options, target_ops=(*self.target_ops, FLEX_OPS))
        if self.mode.quantizes and not self.quantizes:
            options = dataclasses.replace(options, quantization="int8", mlir_quantizer=True)
        return options
