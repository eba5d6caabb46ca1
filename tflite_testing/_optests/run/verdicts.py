"""Gives each case its verdict in the light of its known failures, and totals the verdicts of a run."""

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
_WIDEST_REASON = 200


@dataclass(frozen=True)
class CaseVerdict:
    """A case is red if it has a `symptom`. `known` is the reason of a known failure that it showed."""

    archive: Path
    device: Device
    entry: ListedCase
    outcome: Outcome
    symptom: str | None = None
    text: str = ""
    known: str | None = None

    @property
    def refusal(self) -> str | None:
        """The device's reasons, a line for each, if the case neither passed nor failed."""
        return self.outcome.text if self.outcome.symptom == "refused" and not self.symptom else None


def weigh(verdict: CaseVerdict, converter: str, ignore_known_bugs: bool) -> CaseVerdict:
    outcome, device, entries = verdict.outcome, verdict.device, verdict.entry.known_failures
    releases = [outcome.facts.runtime, converter]
    if device.on_host:
        due = possible = [entry for entry in entries if entry.holds_on(device.name, releases)]
    else:
        due = [entry for entry in entries if entry.holds_on_device(device.name, releases)]
        possible = due + [entry for entry in entries if _may_share(device, entry, releases)]
    explaining = [entry for entry in possible if outcome.symptom and entry.explains(outcome.symptom)]
    if explaining and ignore_known_bugs:
        return replace(verdict, known=explaining[0].reason, text=outcome.text)
    if outcome.symptom in (None, "refused"):
        if explaining or not due:
            return verdict
        how = "is refused" if outcome.symptom else "passes"
        return replace(verdict, symptom="stale", text=f"{due[0]} {how}. Narrow or remove it.")
    notes = [f"This is a known failure: {entry.reason}" for entry in explaining] or [
        f"{entry} has another symptom, {entry.symptom}." for entry in due
    ]
    return replace(verdict, symptom=outcome.symptom, text="\n".join([outcome.text, *notes]))


def _may_share(device: Device, entry: KnownFailure, releases: list[str]) -> bool:
    """Whether a failure that is known elsewhere can show on the device. It need not."""
    if entry.device:
        return entry.holds_on_device((device.in_float32() or device).name, releases)
    # The builtin kernels and XNNPACK run only where LiteRT's interpreter does.
    return entry.holds_for(releases) and (entry.delegate == "*" or isinstance(device, InterpreterDevice))


@dataclass
class Totals:
    device: str = ""  # Its name, unless this is the host.
    cases: int = 0
    known: int = 0
    refused: int = 0
    unforeseen: int = 0  # Of the refused cases, those that no known failure names.
    ran_in_another_shard: bool = False
    reasons: Counter[str] = field(default_factory=Counter)
    failures: list[CaseFailure] = field(default_factory=list)
    runtime: str = ""
    hardware: str = ""
    precisions: set[str] = field(default_factory=set)
    builtin_ops: int | None = None
    title: str | None = None  # Of what ran other than the builtin kernels, if anything did.
    device_ops: int = 0
    delegated_ops: int = 0
    on_tensorflow: set[str] = field(default_factory=set)

    def add(self, verdict: CaseVerdict) -> None:
        outcome, facts = verdict.outcome, verdict.outcome.facts
        self.cases += 1
        if verdict.refusal is None:
            self.known += verdict.known is not None
        else:
            self.refused += 1
            self.unforeseen += verdict.known is None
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
        return self.refused == self.cases and bool(self.unforeseen) and not self.ran_in_another_shard

    @property
    def is_failing(self) -> bool:
        return bool(self.failures) or self.is_vacuous

    def summary(self, what: str, unconverted: int, show_all: bool) -> str:
        what += f" on {self.device}" if self.device else ""
        if not self.cases:
            return f"SKIPPED {what}: every case is in another shard."
        failed = len(self.failures)
        passed = self.cases - failed - self.known - self.refused
        others = ((failed, "failed"), (self.known, "failed as known"), (self.refused, "refused"))
        counts = [f"{passed} of {self.cases} cases passed", *(f"{count} {words}" for count, words in others if count)]
        word = (
            "FAIL" if self.is_failing else "PASS" if passed else "ONLY KNOWN FAILURES in" if self.known else "SKIPPED"
        )
        lines = [f"{word} {what}: {', '.join(counts)}, on {self.runtime}.", *self._places()]
        if unconverted:
            lines.append(f"{unconverted} more cases did not convert, and so did not run. report.html has their errors.")
        lines += self._refusals(show_all)
        if self.is_vacuous:
            lines.append(
                "Nothing ran, so nothing was tested. Leave this device out, or expect that with "
                f'KnownFailure("<set>", "refused", "<why>", device="{self.device}").'
            )
        return "\n  ".join(lines)

    def _places(self) -> list[str]:
        lines = [] if self.builtin_ops is None else [f"{self.builtin_ops} ops ran without a delegate."]
        if self.hardware:
            lines.append(
                f"{self.title}: {self.hardware}. Floats are computed in {' or '.join(sorted(self.precisions))}."
            )
        elif self.title and not self.device:
            lines.append(f"{self.title} took {self.delegated_ops} of {self.device_ops} ops.")
        if self.on_tensorflow:
            lines.append(f"Flex and custom ops that ran on TensorFlow: {', '.join(sorted(self.on_tensorflow))}.")
        return lines

    def _refusals(self, show_all: bool) -> list[str]:
        shown = self.reasons.most_common(None if show_all else _REASONS_SHOWN)
        width = None if show_all else _WIDEST_REASON
        lines = [f"Refused in {counted(count, 'case')}: {reason[:width]}" for reason, count in shown]
        if more := len(self.reasons) - len(shown):
            lines.append(f"And for {counted(more, 'more reason')}, which --all_failures lists.")
        return lines
