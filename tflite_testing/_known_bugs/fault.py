"""One known fault: what goes wrong, the way around it, and how to tell it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tflite_testing._core.findings import Finding
from tflite_testing._known_bugs.terms import Term
from tflite_testing._options.modes import BUILTIN

CONVERTER, RUNTIME, MICRO = "tensorflow 2.22.*", "ai-edge-litert 2.4.*", "tflite-micro 0.dev20261023*"
_LAST_DIGITS = 1e-6


@dataclass(frozen=True)
class Sighting:
    """A failure. Any `kind` but convert and run is a mismatch. `device` is "none" if builtin kernels share it."""

    kind: str
    device: str
    error: str = ""  # What the converter or the runtime said, or the name of the signal that ended it.
    is_crash: bool = False
    findings: tuple[Finding, ...] = ()

    def expected(self, *values: str) -> bool:
        """Tells whether the reference's side of an output's worst value starts like one of these."""
        return any(value.lower().startswith(values) for value in self._figures("worst_value", "expected"))

    def got(self, *values: str) -> bool:
        """Tells the same of the model's side."""
        return any(value.lower().startswith(values) for value in self._figures("worst_value", "actual"))

    def is_in_last_digits(self) -> bool:
        return any(error < _LAST_DIGITS for error in self._figures("past_tolerance", "error"))

    def _figures(self, fact: str, figure: str) -> list[Any]:
        return [found[figure] for finding in self.findings if (found := finding.find(fact))]

    @property
    def symptom(self) -> str:
        if self.kind == "run" and self.is_crash:
            return "crash"
        return self.kind if self.kind in ("convert", "run") else "mismatch"


@dataclass(frozen=True)
class Fault:
    """`ops` and `holds` are its pattern: one of those ops, of the source or of the file, for which that is true.
    Without `ops`, any will do.

    Attributes:
      name: That of its folder in a run of random graphs.
      symptoms: Any of convert, run, crash and mismatch, between `|`.
      release: The one in which it was seen. It stays known in others, until someone sees that it has gone.
      only_on: The devices that have it, between `|`, if builtin kernels do not.
      error: A regular expression for what the converter or the runtime says, if it fails to convert or to run.
      values: Tells whether a mismatch has the values that show it, if only some do.
      is_slight: It loses digits, and so may show only where a later op magnifies that.
    """

    name: str
    title: str
    cause: str
    way_around: str
    ops: str
    holds: Callable[[Any], object] = lambda _: True
    _: KW_ONLY
    release: str
    symptoms: str = "mismatch"
    only_on: str = ""
    error: str = ""
    values: Callable[[Sighting], bool] = lambda _: True
    is_slight: bool = False

    def could_cause(self, sighting: Sighting) -> bool:
        is_there = sighting.device in (self.only_on or BUILTIN).split("|")
        is_wrong_value = sighting.symptom in ("mismatch", "crash")
        fits = self.values(sighting) if is_wrong_value else re.search(self.error, sighting.error)
        return sighting.symptom in self.symptoms.split("|") and is_there and bool(fits)

    def is_in(self, terms: Iterable[Term]) -> bool:
        return any((term.is_a(self.ops) or not self.ops) and self.holds(term) for term in terms)
