"""The result of a model test, as immutable data. The terminal, JSON, HTML and JUnit reports are all made from it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tflite_testing._core.coverage import Coverage
from tflite_testing._core.findings import PASSING, ExpectedFailure, Fact, Finding, Statement, Verdict, WrongOp, verdict
from tflite_testing._core.prose import first_few

FRACTION_METRICS = ("top1", "top5")  # The metrics that are fractions from 0 to 1.
_MAX_OPS_PER_LINE = 4


def format_metric(metric: str, value: float) -> str:
    """Formats a value of an accuracy metric: as a percentage for top1 and top5, and otherwise with four digits."""
    return f"{value:.2%}" if metric in FRACTION_METRICS else f"{value:.4g}"


@dataclass(frozen=True)
class FlippedSample:
    """A sample on which the model does worse than the reference.

    `reference` and `model` are the predicted classes if there is a `label`, and otherwise the two scores.
    """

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
    """How many samples of one class the reference and the model each classify correctly."""

    label: str
    samples: int
    reference: int
    model: int


@dataclass(frozen=True)
class Accuracy:
    """A metric over the labelled samples, for the model and for the reference.

    `uncertainty` is the 95% margin of error of their difference, or None if the samples do not allow an estimate.
    """

    metric: str
    samples: int
    reference: float
    model: float
    uncertainty: float | None
    lost: int = 0  # The number of samples that got worse.
    gained: int = 0  # The number that got better.
    classes: tuple[ClassLoss, ...] = ()
    flipped: tuple[FlippedSample, ...] = ()
    at_chance: bool = False  # The reference does no better than guessing, so the accuracy is meaningless.
    whole_dataset: bool = False  # The metric scores all samples at once, so none is `lost` or `gained`.

    @property
    def is_error_metric(self) -> bool:
        """Whether the metric measures error, so that lower is better."""
        return self.metric == "mae"

    @property
    def is_fraction_metric(self) -> bool:
        """Whether the metric is a fraction from 0 to 1."""
        return self.metric in FRACTION_METRICS

    @property
    def drop(self) -> float:
        """How much worse the model is than the reference. It is negative if the model is better."""
        return self.model - self.reference if self.is_error_metric else self.reference - self.model

    def show(self, value: float) -> str:
        return format_metric(self.metric, value)


@dataclass(frozen=True)
class Value:
    """One element of an output, expected and actual. The values are text, since they may be strings, complex or NaN."""

    index: tuple[int, ...]
    expected: str
    actual: str
    error: float | None = None
    tolerance: float | None = None


@dataclass(frozen=True)
class Bin:
    """A histogram bin: the number of values with an error in (low, high]. The bin (0, 0] counts exact matches."""

    low: float
    high: float
    count: int


@dataclass(frozen=True)
class SampleError:
    """The RMS error of one sample, divided by the RMS of the reference over all normal samples."""

    index: int
    error: float
    kind: str = "random"  # As in `Call`.
    place: str | None = None  # The file and row, if the sample comes from test data.
    picture: bytes | None = field(default=None, repr=False)  # A JPEG, which only the HTML report shows.


@dataclass(frozen=True)
class Evidence:
    """Where the errors of an output are. `worst_values` and `histogram` describe the `worst_sample`."""

    worst_sample: str | None = None
    worst_values: tuple[Value, ...] = ()
    histogram: tuple[Bin, ...] = ()
    error_by_step: tuple[float, ...] = ()  # RMS error divided by RMS signal, for each step of a rollout.
    error_by_sample: tuple[SampleError, ...] = ()  # With many samples, only the worst of each consecutive group.
    worst_samples: tuple[SampleError, ...] = ()


@dataclass(frozen=True)
class OutputResult:
    """The result for one output of one signature on one device. Metrics that its rule does not use are None.

    `verdict` is match, mismatch, ignored or unchecked (the reference never varied, or was too sensitive to round-off).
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
    excused_values: int = 0  # Differences that the reference's numerical sensitivity explains.
    error: float | None = None  # The error of the value that is worst relative to its tolerance.
    tolerance: float | None = None
    largest_error: float | None = None
    sqnr_db: float | None = None
    min_sqnr_db: float | None = None
    constant_guess_db: float | None = None  # How much `sqnr_db` would rise if the offset counted as signal.
    unmeasured: bool = False  # `sqnr_db` is inconclusive: the output varies too little on synthetic samples.
    top_1_agreement: float | None = None
    agreement: float | None = None
    min_agreement: float | None = None
    accuracy: Accuracy | None = None
    evidence: Evidence = Evidence()
    layer: str = ""  # The layer that computes the output, if the output's own name is only a number.

    @property
    def label(self) -> str:
        """The output's name in messages, such as "output_0 (probs)"."""
        return f"{self.name} ({self.layer})" if self.layer else self.name

    @property
    def key(self) -> str:
        """The output's name in findings, baselines and expected failures."""
        return f"{self.signature}/{self.name}"

    def judged(self, holds: bool, summary: Statement, **figures: Any) -> "OutputResult":
        """Returns a copy with the verdict match if `holds` and mismatch otherwise, the summary and other fields."""
        return replace(self, verdict="match" if holds else "mismatch", summary=summary, **figures)


Cause = Literal[
    "conversion",
    "builtin kernels",
    "xnnpack",
    "delegate",
    "device",
    "float16",
    "state",
    "swapped inputs",
    "swapped outputs",
    "quantization",
    "runtime",
    "unknown",
]


@dataclass(frozen=True)
class LayerError:
    """The relative error of an op's output against the reference. It may be 0 or infinite."""

    index: int
    kernel: str
    layer: str
    error: float


@dataclass(frozen=True)
class LayerNoise:
    """The SQNR that the model's outputs would have if only this op were quantized."""

    index: int
    kernel: str
    layer: str
    sqnr_db: float


@dataclass(frozen=True)
class Diagnosis:
    """Why a test failed, and where in the model."""

    cause: Cause
    facts: tuple[Fact, ...]
    """What the diagnosis found. A report shows each fact on its own line."""
    op: WrongOp | None = None
    error_by_layer: tuple[LayerError, ...] = ()
    """The ops whose output also exists in the reference, in execution order."""
    noisiest_layers: tuple[LayerNoise, ...] = ()
    """The layers of a quantized model that add the most error, worst first."""
    float_layers: tuple[str, ...] = ()
    """The value of --float_layers that was tried as a workaround."""
    suspects: tuple[int, ...] = ()
    """The indices of the ops that may contain the bug, if the evidence points to several."""
    quantization: Literal["clipping", "forced scale", "rounding", "weights"] | None = None
    """Which aspect of the quantization causes the error."""
    known_fault: str | None = None
    """The name of the known bug that matches the model at that op."""

    def with_facts(self, *facts: Fact) -> "Diagnosis":
        return replace(self, facts=(*self.facts, *facts))

    def find(self, name: str) -> Fact | None:
        """Returns the first fact called `name` in this diagnosis, at any depth, or None."""
        return next((inner for fact in self.facts for inner in fact.walk() if inner.name == name), None)


@dataclass(frozen=True)
class AuditResult:
    """What the audit of a quantized model checked and found.

    `worst_constant` and `worst_op` are errors in units of the quantization scale. `wiring` says whether the graph
    structure matches the float model's, and is None if that was not audited.
    """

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
    """An op that a device does not support, with the device's reason. `label` names the op and its layer."""

    subgraph: int
    index: int
    kernel: str
    label: str
    reason: str


def describe_unsupported(ops: Iterable[UnsupportedOp]) -> list[str]:
    """Returns one line for each op type and reason, which names the first few unsupported ops of that group."""
    groups = defaultdict(list)
    for op in ops:
        groups[op.kernel, op.reason].append(op.label)
    return [f"{first_few(labels, _MAX_OPS_PER_LINE)}: {reason}" for (_, reason), labels in groups.items()]


@dataclass(frozen=True)
class Gate:
    """A limit on accuracy or from a baseline, with the value that was measured for an output or a signature."""

    name: str
    subject: str
    value: float
    limit: float
    is_maximum: bool


@dataclass(frozen=True)
class DeviceResult:
    """Details of a device other than the host's CPU. `precision` is measured, unless the user stated it."""

    title: str
    hardware: str
    precision: str
    arena_bytes: int | None = None
    refused: tuple[UnsupportedOp, ...] = ()
    warnings: tuple[Statement, ...] = ()
    instructions: int | None = None  # For one call of the costliest signature.


@dataclass(frozen=True)
class RunResult:
    """The result of running the model on one device. `delegate` is the name of that device."""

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
    error_by_layer: tuple[LayerError, ...] = ()  # For a quantized model that passed, relative to its float model.
    gates: tuple[Gate, ...] = ()


@dataclass(frozen=True)
class ModelInfo:
    """A summary of the TFLite file under test."""

    size: int | None = None
    kernels: dict[str, int] = field(default_factory=dict)  # How often each op occurs.
    quantized_kernels: dict[str, int] = field(default_factory=dict)  # Keys look like "CONV_2D (int8)".
    quantized_ends: dict[str, Statement] = field(default_factory=dict)  # "input x" -> type, scale and zero point.
    sha256: str | None = None


@dataclass(frozen=True)
class SampleInfo:
    """A summary of the samples that the test ran."""

    seed: int = 0
    counts: dict[str, int] = field(
        default_factory=dict
    )  # By kind: random, recorded, silence, searched, edge, nonfinite.
    ranges: dict[str, str] = field(default_factory=dict)  # By input: what was generated, and why.
    coverage: Coverage | None = None


@dataclass(frozen=True)
class Result:
    """The result of a whole model test. `findings` lists only those that are not specific to a device."""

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
    caveats: tuple[Statement, ...] = ()  # Limits of the verdict, which are shown wherever the verdict is.
    runs: tuple[RunResult, ...] = ()
    baseline_changes: tuple[Statement, ...] = ()
    shrink: str | None = None  # The command that shrinks the failure to a small reproducer.

    def all_findings(self) -> list[Finding]:
        return [*self.findings, *(finding for run in self.runs for finding in run.findings)]

    @property
    def verdict(self) -> Verdict:
        return verdict(self.all_findings(), self.expected_failure)

    @property
    def passed(self) -> bool:
        return self.verdict in PASSING
