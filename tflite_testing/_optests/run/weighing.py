"""Weighs the outcome of a case against its known failures."""

from dataclasses import dataclass, replace
from pathlib import Path

from tflite_testing._devices.protocol import Device
from tflite_testing._devices.remote.machines import InterpreterDevice
from tflite_testing._optests.archive.known_failures import KnownFailure
from tflite_testing._optests.archive.reader import ListedCase
from tflite_testing._optests.run.running import Outcome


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
