"""The options of a conversion, and the conversion modes and delegates of the test matrix."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tflite_testing._core.errors import RequestError
from tflite_testing._options.parsing import parse_choice

QUANTIZATIONS = ("dynamic", "float16", "int8", "int16x8")

BUILTIN_OPS = "TFLITE_BUILTINS"
FLEX_OPS = "SELECT_TF_OPS"
INTEGER_OPS = {"int8": "TFLITE_BUILTINS_INT8", "int16x8": "EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8"}
OP_SETS = (BUILTIN_OPS, FLEX_OPS, *INTEGER_OPS.values(), "EXPERIMENTAL_STABLEHLO_OPS")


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
DELEGATES = ("", XNNPACK)  # As they are spelled in the names of targets and archives.

_MODE_ALIASES = {"flex": "with-flex", "default": "", "none": ""}


def parse_mode(text: str) -> Mode:
    """Returns the conversion mode with the given name or alias, or raises RequestError."""
    name = text.strip().lower().replace("_", "-")
    name = _MODE_ALIASES.get(name, name)
    if name == XNNPACK:
        raise RequestError("xnnpack is a delegate, not a conversion mode. Give it as a delegate.")
    modes = {mode.label: mode for mode in MODES}
    return modes[parse_choice(name or DEFAULT_MODE.label, modes, "There is no conversion mode")]


@dataclass(frozen=True)
class StatedRanges:
    """TensorFlow 1 style quantization, in which the user or FakeQuant nodes give the ranges, without calibration."""

    inference_type: str
    input_stats: tuple[tuple[float, float], ...]  # The mean and standard deviation of each input.
    default_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Recipe:
    """An ai-edge-quantizer recipe: either the name of a built-in one, or a file's name and `content`."""

    name: str
    content: bytes | None = None


@dataclass(frozen=True)
class ConversionOptions:
    """How to convert a model. At most one of `quantization`, `recipe` and `stated_ranges` is set."""

    mode: Mode = DEFAULT_MODE
    quantization: str | None = None
    recipe: Recipe | None = None
    stated_ranges: StatedRanges | None = None
    input_type: str = "float32"  # A NumPy type name, like output_type.
    output_type: str = "float32"
    float_layers: tuple[str, ...] = ()
    mlir_quantizer: bool = True
    target_ops: tuple[str, ...] = (BUILTIN_OPS,)
    select_user_tf_ops: tuple[str, ...] = ()
    allow_custom_ops: bool = False
    custom_opdefs: tuple[str, ...] = ()
    synthetic_calibration: bool = False  # Allows writing a model that was calibrated on synthetic samples.
    channels_last: tuple[str, ...] | None = None  # Exactly these get that layout, whatever the source's options say.
    for_audit: bool = False  # Converts so that FakeQuant nodes do not round activations.
    notes: tuple[str, ...] = ()  # Notes about flags that have no effect.

    @property
    def quantizes(self) -> bool:
        return bool(self.quantization or self.recipe or self.stated_ranges)

    @property
    def calibrates(self) -> bool:
        """Whether `quantization` is a full-integer one, which needs a representative dataset."""
        return self.quantization in INTEGER_OPS

    @property
    def is_quantized_by_mode(self) -> bool:
        """Whether the model is quantized only because of the mode, and not because of the user's flags."""
        return self.with_mode_applied().quantization != self.quantization

    @property
    def allows_flex(self) -> bool:
        return FLEX_OPS in self.target_ops

    @property
    def takes_float_layers(self) -> bool:
        """Whether the chosen quantizer supports `float_layers`."""
        return bool(self.recipe) or (self.quantization == "int8" and self.mlir_quantizer)

    def without_quantization(self) -> "ConversionOptions":
        """Returns a copy with the quantization settings removed. The mode stays, even if it quantizes."""
        ops = tuple(name for name in self.target_ops if name not in INTEGER_OPS.values()) or (BUILTIN_OPS,)
        cleared: dict[str, Any] = {"quantization": None, "recipe": None, "stated_ranges": None, "float_layers": ()}
        return dataclasses.replace(self, target_ops=ops, input_type="float32", output_type="float32", **cleared)

    def in_float(self) -> "ConversionOptions":
        """Returns the options that produce the float model with which the audit compares this conversion."""
        kept = {name: getattr(self, name) for name in ("select_user_tf_ops", "custom_opdefs")}
        return ConversionOptions(target_ops=(BUILTIN_OPS, FLEX_OPS), allow_custom_ops=True, for_audit=True, **kept)

    def with_mode_applied(self) -> "ConversionOptions":
        """Returns a copy with the mode's changes applied: Flex ops for with-flex, and int8 for mlir-quant."""
        options = self
        if self.mode.allows_flex and not self.allows_flex:
            options = dataclasses.replace(options, target_ops=(*self.target_ops, FLEX_OPS))
        if self.mode.quantizes and not self.quantizes:
            options = dataclasses.replace(options, quantization="int8", mlir_quantizer=True)
        return options
