"""One case as the generator hands it to an archive, and as the runner takes it from one."""

from dataclasses import dataclass, field

from tflite_testing._core.tensors import Tensors
from tflite_testing._optests.archive.known_failures import KnownFailure


@dataclass(frozen=True)
class ExampleCall:
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Checks:
    """What the runner holds a case to. The archive's metadata stores it.

    `rule` is strict, elementwise, explicit (by `rtol` and `atol`), quantized, distribution, distribution_by_row or
    upstream. `kernels` of None leaves the ops free, and an empty list allows none. `spans` has, for the quantized rule,
    the width of each output's range in TensorFlow.
    """

    rule: str = "strict"
    rtol: float = 0.0
    atol: float = 0.0
    quantize: str | None = None
    spans: dict[str, float] = field(default_factory=dict)
    kernels: list[str] | None = None
    absent: list[str] = field(default_factory=list)
    custom_ops: list[str] = field(default_factory=list)
    output_dtypes: dict[str, str] = field(default_factory=dict)


@dataclass
class BuiltCase:
    """A case in one mode. It has a model unless TensorFlow rejected it, or the converter failed."""

    key: str  # The label, less the archive's stem.
    number: int
    parameters: dict[str, str]
    known_failures: tuple[KnownFailure, ...] = ()
    known_bug: str | None = None  # Upstream's excuse for a converter error.
    rejection: str | None = None
    converter_log: str = ""
    model: bytes | None = None
    checks: Checks = field(default_factory=Checks)
    steps_text: str = ""  # `_tests.txt`, less its first line.
    inputs_text: str = ""
    graph_text: str | None = None
