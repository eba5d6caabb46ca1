"""Combines each case's outcome with its known failures into a verdict, and sums up the verdicts of a run."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from tflite_testing._core.prose import counted
from tflite_testing._devices.machines import InterpreterDevice
from tflite_testing._devices.protocol import Device
from tflite_testing._optests.archive.cases import KnownFailure, split_stem
from tflite_testing._optests.archive.zip_file import ListedCase
from tflite_testing._optests.failures import CaseFailure
from tflite_testing._optests.run.running import Outcome
from tflite_testing._options.conversion import BUILTIN

_REASONS_SHOWN = 8
_MAX_REASON_LENGTH = 200


@dataclass(frozen=True)
class CaseVerdict:
    """The verdict on one case, which fails the test if it has a `symptom`.

    `known` is the reason of the known failure that explains the outcome, if one does.
    """

    archive: Path
    device: Device
    entry: ListedCase
    outcome: Outcome
    symptom: str | None = None
    text: str = ""
    known: str | None = None

    @property
    def refusal(self) -> str | None:
        """Why the device does not support the case, one reason per line. None if the case passed or failed."""
        return self.outcome.text if self.outcome.symptom == "refused" and not self.symptom else None


def apply_known_failures(verdict: CaseVerdict, converter: str, ignore_known_bugs: bool) -> CaseVerdict:
    """Returns the final verdict: a known failure is tolerated, and a known failure that does not occur fails."""
    outcome, device, entries = verdict.outcome, verdict.device, verdict.entry.known_failures
    releases = [outcome.facts.runtime, converter]
    if device.on_host:
        required = possible = [entry for entry in entries if entry.applies_on_host(device.name, releases)]
    else:
        required = [entry for entry in entries if entry.applies_on_device(device.name, releases)]
        possible = required + [entry for entry in entries if _may_also_fail(device, entry, releases)]
    explaining = [entry for entry in possible if outcome.symptom and entry.explains(outcome.symptom)]
    if explaining and ignore_known_bugs:
        return replace(verdict, known=explaining[0].reason, text=outcome.text)
    if outcome.symptom in (None, "refused"):
        if explaining or not required:
            return verdict
        how = "matches an unsupported case" if outcome.symptom else "passes"
        return replace(verdict, symptom="stale", text=f"{required[0]} {how}. Narrow its pattern or remove it.")
    notes = [f"This is a known failure: {entry.reason}" for entry in explaining] or [
        f"{entry} expects a different symptom: {entry.symptom}." for entry in required
    ]
    return replace(verdict, symptom=outcome.symptom, text="\n".join([outcome.text, *notes]))


def _may_also_fail(device: Device, entry: KnownFailure, releases: list[str]) -> bool:
    """Returns whether a failure that is known on the host, or in float32, is allowed (not required) on `device`."""
    if entry.device:
        return entry.applies_on_device((device.in_float32() or device).name, releases)
    # The builtin kernels and XNNPACK run only where LiteRT's interpreter does.
    return entry.applies_to_release(releases) and (entry.delegate == "*" or isinstance(device, InterpreterDevice))


@dataclass
class Totals:
    """The counts and failures of a run on one device, or on the host."""

    device: str = ""  # The device's name. Empty for the host.
    cases: int = 0
    known: int = 0
    unsupported: int = 0
    unexpectedly_unsupported: int = 0  # The unsupported cases that no known failure covers.
    ran_in_another_shard: bool = False
    reasons: Counter[str] = field(default_factory=Counter)
    failures: list[CaseFailure] = field(default_factory=list)
    runtime: str = ""
    hardware: str = ""
    precisions: set[str] = field(default_factory=set)
    builtin_ops: int | None = None
    title: str | None = None  # The title of the delegate or device. None if only the builtin kernels ran.
    device_ops: int = 0
    delegated_ops: int = 0
    on_tensorflow: set[str] = field(default_factory=set)

    def add(self, verdict: CaseVerdict) -> None:
        outcome, facts = verdict.outcome, verdict.outcome.facts
        self.cases += 1
        if verdict.refusal is None:
            self.known += verdict.known is not None
        else:
            self.unsupported += 1
            self.unexpectedly_unsupported += verdict.known is None
            self.reasons.update(verdict.refusal.splitlines())
        self.runtime = facts.runtime
        if outcome.hardware:
            self.hardware = outcome.hardware
            self.precisions.add(outcome.precision or "float32")
        if verdict.device.name == BUILTIN:
            self.builtin_ops = (self.builtin_ops or 0) + facts.total_ops
        else:
            self.title, self.device_ops = verdict.device.title, self.device_ops + facts.total_ops
        self.delegated_ops += facts.delegated_ops
        self.on_tensorflow.update(facts.flex_ops, facts.host_custom_ops)
        if verdict.symptom:
            stem, label = verdict.archive.stem, verdict.entry.label
            symptom = f"{verdict.symptom} on {self.device}" if self.device else verdict.symptom
            key = label.removeprefix(f"{stem}_")
            self.failures.append(CaseFailure(split_stem(stem)[0], stem, key, symptom, verdict.text, label))

    @property
    def is_vacuous(self) -> bool:
        """Whether the device supported no case at all, without known failures that expect this."""
        return self.unsupported == self.cases and bool(self.unexpectedly_unsupported) and not self.ran_in_another_shard

    @property
    def is_failing(self) -> bool:
        return bool(self.failures) or self.is_vacuous

    def summary(self, what: str, unconverted: int, show_all: bool) -> str:
        """Returns the closing lines of a run. `what` names the archives, and `show_all` lists reasons in full."""
        what += f" on {self.device}" if self.device else ""
        if not self.cases:
            return f"SKIPPED {what}: every case is in another shard."
        failed = len(self.failures)
        passed = self.cases - failed - self.known - self.unsupported
        others = ((failed, "failed"), (self.known, "failed as expected"), (self.unsupported, "unsupported"))
        counts = [f"{passed} of {self.cases} cases passed", *(f"{count} {words}" for count, words in others if count)]
        if self.is_failing:
            status = "FAIL"
        elif passed:
            status = "PASS"
        else:
            status = "ONLY KNOWN FAILURES in" if self.known else "SKIPPED"
        lines = [f"{status} {what}: {', '.join(counts)}, on {self.runtime}.", *self._where_ops_ran()]
        if unconverted:
            lines.append(f"{unconverted} more cases did not convert, and so did not run. report.html has their errors.")
        lines += self._unsupported_reasons(show_all)
        if self.is_vacuous:
            lines.append(
                "Nothing ran, because the device supports none of the cases. Remove the device, or allow this with "
                f'KnownFailure("<set>", "refused", "<why>", device="{self.device}").'
            )
        return "\n  ".join(lines)

    def _where_ops_ran(self) -> list[str]:
        lines = [] if self.builtin_ops is None else [f"{self.builtin_ops} ops ran without a delegate."]
        if self.hardware:
            lines.append(
                f"{self.title}: {self.hardware}. Floats are computed in {' or '.join(sorted(self.precisions))}."
            )
        elif self.title and not self.device:
            lines.append(f"{self.title}: {self.delegated_ops} of {self.device_ops} ops were delegated.")
        if self.on_tensorflow:
            lines.append(f"Flex and custom ops that ran on TensorFlow: {', '.join(sorted(self.on_tensorflow))}.")
        return lines

    def _unsupported_reasons(self, show_all: bool) -> list[str]:
        shown = self.reasons.most_common(None if show_all else _REASONS_SHOWN)
        width = None if show_all else _MAX_REASON_LENGTH
        lines = [f"Unsupported in {counted(count, 'case')}: {reason[:width]}" for reason, count in shown]
        if more := len(self.reasons) - len(shown):
            lines.append(f"Pass --all_failures to list {counted(more, 'more reason')}.")
        return lines
