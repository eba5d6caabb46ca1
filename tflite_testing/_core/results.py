"""What a model test found, as plain data that never changes. The terminal, JSON, HTML and JUnit all show this.

A model's accuracy on labelled samples, beside its reference's, as plain data.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tflite_testing._core.findings import PASSING, ExpectedFailure, Fact, Finding, Statement, Verdict, WrongOp, verdict
from tflite_testing._core.prose import first_few

SHARE_METRICS = ("top1", "top5")


def format_metric(metric: str, value: float) -> str:
    return f"{value:.2%}" if metric in SHARE_METRICS else f"{value:.4g}"


@dataclass(frozen=True)
class FlippedSample:
    """One that the model gets more wrong than the reference. The sides are classes if it has a `label`, else scores."""

    file: str
    row: int | None
    label: str | None
    reference: str
    model: str

    @property
    def place(self) -> str:
        return self.file if self.row is None else f"{self.file}, row {self.row}"


@dataclass(frozen=True)
class ClassLoss:
    """How many of a class's samples each side gets right."""

    label: str
    samples: int
    reference: int
    model: int


@dataclass(frozen=True)
class Accuracy:
    """The mean of a metric over the labelled samples.

    `uncertainty` is that of the sides' difference, at 95%. It is None if the samples give no way to estimate it.
    """

    metric: str
    samples: int
    reference: float
    model: float
    uncertainty: float | None
    lost: int = 0
    gained: int = 0
    classes: tuple[ClassLoss, ...] = ()
    flipped: tuple[FlippedSample, ...] = ()
    at_chance: bool = False  # The reference does no better than a guess, so these figures say nothing.

    @property
    def is_an_error(self) -> bool:
        return self.metric == "mae"

    @property
    def is_a_share(self) -> bool:
        return self.metric in SHARE_METRICS

    @property
    def drop(self) -> float:
        return self.model - self.reference if self.is_an_error else self.reference - self.model

    def show(self, value: float) -> str:
        return format_metric(self.metric, value)


_MOST_OF_A_KIND = 4


@dataclass(frozen=True)
class Value:
    """One element of an output, on both sides. The values are text, since they may be strings, complex or NaN."""

    index: tuple[int, ...]
    expected: str
    actual: str
    error: float | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class Bin:
    """How many values of the worst sample have an error in (low, high]. The bin (0, 0] holds the equal ones."""

    low: float
    high: float
    count: int


@dataclass(frozen=True)
class SampleError:
    """An ordinary sample's RMS error, over the RMS of the reference in all samples. Only HTML shows the `picture`."""

    index: int
    error: float
    place: str | None = None  # Its file and row, if it is recorded.
    picture: bytes | None = field(default=None, repr=False)  # A JPEG.


@dataclass(frozen=True)
class Evidence:
    """Where an output's errors lie. `worst_values` and `histogram` are of the `worst_sample`."""

    worst_sample: str | None = None
    worst_values: tuple[Value, ...] = ()
    histogram: tuple[Bin, ...] = ()
    error_by_step: tuple[float, ...] = ()  # A rollout's noise over signal, both as RMS.
    error_by_sample: tuple[SampleError, ...] = ()  # Of many samples, the worst of each stretch.
    worst_samples: tuple[SampleError, ...] = ()


@dataclass(frozen=True)
class OutputResult:
    """One output of one signature, on one device. A figure that its rule does not use is None.

    `verdict` is match, mismatch, unchecked (the reference never varied, or its noise drowned it) or ignored.
    `rule` is float, tolerance (the user's rtol and atol), exact, sqnr, agreement, top_k, custom or none.
    """

    signature: str
    name: str
    type: str
    verdict: str = "match"
    rule: str = "none"
    summary: Statement = ""
    details: tuple[Statement, ...] = ()
    compared_values: int = 0
    differing_values: int = 0
    excused_values: int = 0  # By the reference's own noise.
    error: float | None = None  # Of the value that came closest to its tolerance, or went furthest past it.
    tolerance: float | None = None
    largest_error: float | None = None
    sqnr_db: float | None = None
    min_sqnr_db: float | None = None
    constant_guess_db: float | None = None  # What the output's offset would add to `sqnr_db`, if it counted as signal.
    unmeasured: bool = False  # The synthetic samples move it too little for `sqnr_db` to mean anything.
    top_1_agreement: float | None = None
    agreement: float | None = None
    min_agreement: float | None = None
    accuracy: Accuracy | None = None
    evidence: Evidence = Evidence()

    @property
    def key(self) -> str:
        """Its name in findings, baselines and expected failures."""
        return f"{self.signature}/{self.name}"

    def judged(self, holds: bool, summary: Statement, **figures: Any) -> "OutputResult":
        return replace(self, verdict="match" if holds else "mismatch", summary=summary, **figures)


Cause = Literal[
    "conversion",
    "builtin kernels",
    "xnnpack",
    "delegate",
    "device",
    "float16",
    "state",
    "swapped outputs",
    "quantization",
    "runtime",
    "unknown",
]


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
    facts: tuple[Fact, ...]
    """What was found. A report gives each a line."""
    op: WrongOp | None = None
    error_by_layer: tuple[LayerError, ...] = ()
    """In the order that the ops run; only those whose output the reference has too."""
    noisiest_layers: tuple[LayerNoise, ...] = ()
    """Of a quantized model, worst first."""
    float_layers: tuple[str, ...] = ()
    """The value for the converter's --float_layers, which was tried."""
    suspects: tuple[int, ...] = ()
    """The indices of the ops among which the fault lies, if the evidence points to several."""
    quantization: Literal["clipping", "forced scale", "rounding", "weights"] | None = None
    """What in a quantization does the harm."""
    known_fault: str | None = None
    """The name of the known fault whose pattern the model holds there."""

    def with_facts(self, *facts: Fact) -> "Diagnosis":
        return replace(self, facts=(*self.facts, *facts))

    def find(self, name: str) -> Fact | None:
        """Returns its first fact of that name, at any depth."""
        return next((inner for fact in self.facts for inner in fact.walk() if inner.name == name), None)


@dataclass(frozen=True)
class AuditResult:
    """What the audit of a quantized model covered. Distances are in steps. `wiring` is None if that was not audited."""

    passed: bool
    constants: int = 0
    worst_constant: float = 0.0
    clipped_values: int = 0
    wiring: bool | None = None
    ops: int = 0
    worst_op: float = 0.0
    calls: int = 0
    not_audited: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class UnsupportedOp:
    """An op that a device does not take, with the device's own reason. `label` names it with its layer."""

    subgraph: int
    index: int
    kernel: str
    label: str
    reason: str


def describe_unsupported(refused: Iterable[UnsupportedOp]) -> list[str]:
    """A line for each reason. No kind of op is left out, however many ops there are."""
    groups = defaultdict(list)
    for op in refused:
        groups[op.kernel, op.reason].append(op.label)
    return [f"{first_few(labels, _MOST_OF_A_KIND)}: {reason}" for (_, reason), labels in groups.items()]


@dataclass(frozen=True)
class DeviceResult:
    """Of a device other than the host's CPU. `hardware` and `precision` were measured, unless the user stated it."""

    title: str
    hardware: str
    precision: str
    arena_bytes: int | None = None
    refused: tuple[UnsupportedOp, ...] = ()
    warnings: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class RunResult:
    """The model on one device, whose name is `delegate`."""

    delegate: str
    runtime: str = ""
    calls: int = 0
    total_ops: int = 0
    delegated_ops: int = 0
    flex_ops: tuple[str, ...] = ()
    host_custom_ops: tuple[str, ...] = ()
    outputs: tuple[OutputResult, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[Statement, ...] = ()
    diagnosis: Diagnosis | None = None
    replay: str | None = None
    audit: AuditResult | None = None
    device: DeviceResult | None = None
    error_by_layer: tuple[LayerError, ...] = ()  # Of a quantized model that passed, against its float form.


@dataclass(frozen=True)
class ModelInfo:
    """What the tested file holds."""

    size: int | None = None
    kernels: dict[str, int] = field(default_factory=dict)  # How often each op occurs.
    quantized_kernels: dict[str, int] = field(default_factory=dict)  # Keys as "CONV_2D (int8)".
    quantized_ends: dict[str, Statement] = field(default_factory=dict)  # As "input x": its type, scale and zero point.


@dataclass(frozen=True)
class SampleInfo:
    """What the test ran on."""

    seed: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # By kind: random, recorded, silence, edge, nonfinite.
    ranges: dict[str, str] = field(default_factory=dict)  # By input: what was generated, and why.


@dataclass(frozen=True)
class Result:
    """A whole test. `findings` holds those that belong to no one device."""

    name: str
    model: str
    reference: str
    mode: str
    expected_failure: ExpectedFailure | None = None
    versions: dict[str, str] = field(default_factory=dict)
    model_info: ModelInfo = field(default_factory=ModelInfo)
    samples: SampleInfo = field(default_factory=SampleInfo)
    findings: tuple[Finding, ...] = ()
    notes: tuple[Statement, ...] = ()
    caveats: tuple[Statement, ...] = ()  # They qualify the verdict, and stand wherever it does.
    runs: tuple[RunResult, ...] = ()
    baseline_changes: tuple[Statement, ...] = ()
    shrink: str | None = None  # The command that shrinks what was found.

    def all_findings(self) -> list[Finding]:
        return [*self.findings, *(finding for run in self.runs for finding in run.findings)]

    @property
    def verdict(self) -> Verdict:
        return verdict(self.all_findings(), self.expected_failure)

    @property
    def passed(self) -> bool:
        return self.verdict in PASSING
