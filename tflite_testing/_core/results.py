"""What a model test found, as plain data that never changes. The terminal, JSON, HTML and JUnit all show this."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tflite_testing._core.accuracy import Accuracy
from tflite_testing._core.prose import counted, first_few

QUALITY_FIGURES = ("sqnr_db", "agreement", "max_error", "bugs")
OWN_METRIC = "metric"  # What a bound calls the user's own metric.
LOWER_IS_BETTER = ("mae", "max_error", "bugs")
_MOST_OF_A_KIND = 4


@dataclass(frozen=True)
class Finding:
    """`kind` is convert, run, mismatch or vacuous. A mismatch has the `outputs` that it concerns, as signature/name.

    With `past_bound`, it says that an expected failure is worse than its entry accepts.
    """

    kind: str
    message: str
    outputs: tuple[str, ...] = ()
    past_bound: bool = False


@dataclass(frozen=True)
class Bound:
    """The worst value of a figure that an expected failure accepts: for one output, or with None for all."""

    output: str | None
    figure: str
    value: float

    def describe(self) -> str:
        return f"{self.figure}{'<=' if self.figure in LOWER_IS_BETTER else '>='}{self.value:.12g}"


@dataclass(frozen=True)
class ExpectedFailure(Finding):
    """An entry of expected_failures. Its `message` is the user's reason."""

    bounds: tuple[Bound, ...] = ()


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
    summary: str = ""
    details: tuple[str, ...] = ()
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
    worst_sample: str | None = None
    worst_values: tuple[Value, ...] = ()
    histogram: tuple[Bin, ...] = ()
    error_by_step: tuple[float, ...] = ()  # A rollout's noise over signal, both as RMS.
    accuracy: Accuracy | None = None
    error_by_sample: tuple[SampleError, ...] = ()  # Of many samples, the worst of each stretch.
    worst_samples: tuple[SampleError, ...] = ()

    def worst_line(self) -> list[str]:
        """The line that gives the worst value, if there is one."""
        return [
            f"Worst: {self.worst_sample}, index {list(one.index)}: expected {one.expected}, got {one.actual}."
            for one in self.worst_values[:1]
        ]

    def judged(self, holds: bool, summary: str, **figures: Any) -> "OutputResult":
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
    """The value for the converter's --float_layers, which was tried."""
    suspects: tuple[int, ...] = ()
    """The indices of the ops among which the fault lies, if the evidence points to several."""
    quantization: Literal["clipping", "forced scale", "rounding", "weights"] | None = None
    """What in a quantization does the harm."""
    known_fault: str | None = None
    """The name of the known fault whose pattern the model holds there."""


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
    not_audited: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        clipped = f", {counted(self.clipped_values, 'value')} clipped" if self.clipped_values else ""
        worst_op = f" (worst {self.worst_op:,.2f} steps)" if self.worst_op else ""
        parts = [
            self.constants
            and f"{counted(self.constants, 'constant')} (worst {self.worst_constant:,.2f} steps{clipped})",
            self.wiring is not None and "the wiring",
            self.ops and f"{counted(self.ops, 'op')} on {counted(self.calls, 'call')}{worst_op}",
        ]
        covered = ", ".join(str(part) for part in parts if part) or "nothing"
        return [f"Audited: {covered}.", *(f"Not audited: {what}." for what in self.not_audited)]


@dataclass(frozen=True)
class RefusedOp:
    """An op that a device does not take, with the device's own reason. `label` names it with its layer."""

    subgraph: int
    index: int
    kernel: str
    label: str
    reason: str


def describe_refusals(refused: Iterable[RefusedOp]) -> list[str]:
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
    refused: tuple[RefusedOp, ...] = ()
    warnings: tuple[str, ...] = ()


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
    notes: tuple[str, ...] = ()
    diagnosis: Diagnosis | None = None
    replay: str | None = None
    audit: AuditResult | None = None
    device: DeviceResult | None = None
    error_by_layer: tuple[LayerError, ...] = ()  # Of a quantized model that passed, against its float form.

    def device_lines(self) -> list[str]:
        if (device := self.device) is None:
            return []
        lines = [f"On {device.hardware}, with floats in {device.precision}."] if device.hardware else []
        if device.arena_bytes is not None:
            lines.append(f"Arena: {device.arena_bytes:,} bytes, with this host's 64-bit pointers.")
        if left := self.total_ops - self.delegated_ops:
            lines += [f"Left to the CPU: {line}" for line in describe_refusals(device.refused)]
            if device.refused and left > len(device.refused):
                others = counted(left - len(device.refused), "more op")
                lines.append(f"Left to the CPU: {others}, which those cut off from the largest part that it takes.")
        return [*lines, *(f"Warning: {warning}" for warning in device.warnings)]


@dataclass(frozen=True)
class Result:
    """A whole test. `findings` holds those that belong to no one device.

    `verdict` is pass, fail, expected failure (a pass) or unexpected pass (a failure).
    """

    name: str
    model: str
    reference: str
    mode: str
    verdict: str = "pass"
    expected_failure: ExpectedFailure | None = None
    versions: dict[str, str] = field(default_factory=dict)
    seed: int = 0
    samples: dict[str, int] = field(default_factory=dict)  # By kind: random, recorded, silence, edge, nonfinite.
    ranges: dict[str, str] = field(default_factory=dict)  # By input: what was drawn from, and why.
    kernels: dict[str, int] = field(default_factory=dict)  # How often each op occurs in the model.
    quantized_kernels: dict[str, int] = field(default_factory=dict)  # Keys as "CONV_2D (int8)".
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    runs: tuple[RunResult, ...] = ()
    shrink: str | None = None  # The command that shrinks what was found.
    model_bytes: int | None = None
    quantized_ends: dict[str, str] = field(default_factory=dict)  # As "input x": its real type, scale and zero point.
    caveats: tuple[str, ...] = ()  # Clauses that qualify the verdict, and stand wherever it does.
    baseline_changes: tuple[str, ...] = ()  # The lines that give an updated baseline's old and new figures.

    @property
    def passed(self) -> bool:
        return self.verdict in ("pass", "expected failure")

    def all_findings(self) -> list[Finding]:
        return [*self.findings, *(finding for run in self.runs for finding in run.findings)]

    def range_lines(self) -> list[str]:
        """One for each distinct range."""
        names = {text: [name for name in self.ranges if self.ranges[name] == text] for text in self.ranges.values()}
        return [f"{', '.join(names[text])}: {text}" for text in names]

    def stale_outputs(self) -> list[str]:
        """Those that the expected failure names, and that are right in every signature."""
        wrong = {name.partition("/")[2] for finding in self.all_findings() for name in finding.outputs}
        named = self.expected_failure.outputs if self.expected_failure else ()
        return [name for name in dict.fromkeys(name.partition("/")[2] for name in named) if name not in wrong]
