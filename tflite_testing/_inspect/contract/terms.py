"""A contract: what a model may hold. Each term stands alone, and one that is left out checks nothing."""

from dataclasses import dataclass, field
from pathlib import Path

from tflite_testing._base.parsing import Shape


@dataclass(frozen=True)
class ExpectedTensor:
    """None accepts anything."""

    dtype: str | None
    shape: Shape | None


ExpectedSignature = dict[str, dict[str, ExpectedTensor]]
"""By side ("inputs", "outputs"), then by name. A side that is left out is not checked."""


@dataclass(frozen=True)
class Contract:
    allowed_ops: tuple[str, ...] = ()
    denied_ops: tuple[str, ...] = ()
    max_op_versions: dict[str, int] = field(default_factory=dict)
    max_runtime_version: tuple[int, int, int] | None = None
    allow_flex: bool = True
    allow_custom_ops: bool = True
    max_size_bytes: int | None = None
    expected_signatures: dict[str, ExpectedSignature] = field(default_factory=dict)
    fully_quantized: bool = False
    min_delegated_fraction: float | None = None
    summary: Path | None = None

    def given(self) -> list[str]:
        """The names of the terms that limit anything."""
        unlimited = vars(Contract())
        return [name for name, value in vars(self).items() if value != unlimited[name]]


@dataclass(frozen=True)
class TermVerdict:
    """`headline` says what was found, whether or not the term holds."""

    holds: bool
    headline: str
    details: tuple[str, ...] = ()
