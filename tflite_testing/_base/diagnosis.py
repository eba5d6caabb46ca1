"""What a diagnosis found, as plain data for the reports."""

from dataclasses import dataclass
from typing import Literal

from tflite_testing._base.errors import ModelError

Cause = Literal[
    "conversion",
    "builtin kernels",
    "xnnpack",
    "delegate",
    "state",
    "swapped outputs",
    "quantization",
    "unknown",
]


@dataclass(frozen=True)
class WrongOp:
    """An op of the TFLite model. Errors are relative: 0.01 is 1%, and may be infinite."""

    subgraph: int
    index: int
    kernel: str
    layer: str
    error_in: float
    error_out: float


@dataclass(frozen=True)
class LayerError:
    """How far an op's output is from the reference: relative, and perhaps 0 or infinite."""

    index: int
    kernel: str
    layer: str
    error: float


@dataclass(frozen=True)
class LayerNoise:
    """The signal-to-noise ratio that the outputs would have if only this op were quantized."""

    index: int
    kernel: str
    layer: str
    sqnr_db: float


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    lines: tuple[str, ...]
    """The whole finding in a few sentences, ready to print. The other fields repeat it as data."""
    op: WrongOp | None = None
    error_by_layer: tuple[LayerError, ...] = ()
    """In the order that the ops run; only those whose output the reference has too."""
    noisiest_layers: tuple[LayerNoise, ...] = ()
    """Of a quantized model, worst first."""
    float_layers: tuple[str, ...] = ()
    """The value for the converter's --float_layers."""


class CannotTell(ModelError):
    """Ends a diagnosis without blame. The message finishes the sentence "The first wrong op is unknown: ..."."""

    def __init__(self, reason: str) -> None:
        super().__init__("mismatch", reason)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CannotTell, (self.message,)
