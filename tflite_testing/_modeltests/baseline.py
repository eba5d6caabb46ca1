"""A checked-in record of each quantized output's quality, which catches a fall that stays above the floor."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import write_text
from tflite_testing._base.results import OutputResult
from tflite_testing._compare.thresholds import BASELINE_MARGINS, BASELINE_SAMPLES

VERSION = 2
_FINEST = 1e-6  # A metric is recorded to this.
_LOOSE = 4  # A baseline that lies this many margins below the model gets a note.

Figures = dict[str, dict[str, float]]  # By signature/output, then by a key of BASELINE_MARGINS or a metric.


class Baseline:
    """`how_to_update` finishes the sentence "To record it, ..."."""

    def __init__(self, path: Path, how_to_update: str) -> None:
        self._path = path
        self._how_to_update = how_to_update
        self._tests: dict[str, Figures] = {}
        self.plain_tests: set[str] = set()  # Measured as in version 1: on plain samples, with the offset as signal.
        text = path.read_bytes().strip() if path.exists() else b""
        try:
            stored: Any = json.loads(text) if text else {"version": VERSION, "tests": {}}
            if stored["version"] > VERSION:
                raise RequestError(f"The baseline {path} is from a later release of rules_tflite. Upgrade to read it.")
            for test, outputs in stored["tests"].items():
                self._tests[test] = {
                    name: {figure: float(value) for figure, value in figures.items()}
                    for name, figures in outputs.items()
                }
            self.plain_tests = set(self._tests if stored["version"] == 1 else stored.get("plain_tests", ()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RequestError(
                f"{path} is not a baseline ({type(error).__name__}: {error}). "
                f"Repair it, or empty it and {how_to_update}."
            ) from None

    def update(self, test: str, outputs: Sequence[OutputResult]) -> None:
        self._tests[test] = {_key(output): figures for output in outputs if (figures := figures_of(output))}
        tests = {test: figures for test, figures in self._tests.items() if figures}
        self.plain_tests.discard(test)
        plain = {"plain_tests": sorted(self.plain_tests)} if self.plain_tests else {}
        stored = {"version": VERSION, "tests": dict(sorted(tests.items())), **plain}
        write_text(self._path, json.dumps(stored, indent=2) + "\n")

    def check(self, test: str, outputs: Sequence[OutputResult], measured: Sequence[OutputResult]) -> list[OutputResult]:
        """The outputs again. Each whose `measured` figure has fallen by more than its margin is a mismatch."""
        if not self._path.exists():
            raise RequestError(f"The baseline {self._path} does not exist. To write it, {self._how_to_update}.")
        figures = {_key(one): figures_of(one, with_offset=test in self.plain_tests) for one in measured}
        return [one if one.verdict == "mismatch" else self._checked(test, one, figures[_key(one)]) for one in outputs]

    def _checked(self, test: str, output: OutputResult, figures: dict[str, float]) -> OutputResult:
        for figure, value in figures.items():
            recorded = self._tests.get(test, {}).get(_key(output), {}).get(figure)
            if recorded is None:
                raise RequestError(
                    f"The baseline {self._path} has no {figure} for {_key(output)} in {test}. "
                    f"To record it, {self._how_to_update}."
                )
            margin, sign = _margin(figure, recorded, output), -1 if figure == "mae" else 1
            if not sign * (value - recorded) >= -margin:
                fall = (
                    f"{figure} is {value:g}, was {recorded:g}, and may {'fall' if sign > 0 else 'rise'} by {margin:.3g}"
                )
                return output.judged(
                    False, f"fell below its baseline: {fall}; if that is intended, {self._how_to_update}"
                )
            is_loose = sign * (value - recorded) > _LOOSE * margin
            advice = f", so far below that it guards little: to raise it, {self._how_to_update}" * is_loose
            which = f" of {figure}" * (figure not in BASELINE_MARGINS)
            output = replace(output, summary=f"{output.summary}; its baseline{which} is {recorded:g}{advice}")
        return output


def _margin(figure: str, recorded: float, output: OutputResult) -> float:
    if figure in BASELINE_MARGINS or output.accuracy is None:
        return BASELINE_MARGINS[figure]
    return (1 if output.accuracy.is_a_share else abs(recorded)) * BASELINE_SAMPLES / output.accuracy.samples + _FINEST


def _key(output: OutputResult) -> str:
    return f"{output.signature}/{output.name}"


def figures_of(output: OutputResult, with_offset: bool = False) -> dict[str, float]:
    db = output.sqnr_db
    db = min(db + (output.constant_guess_db or 0), 200) if with_offset and db is not None else db
    figures = {"sqnr_db": (db, 2), "agreement": (output.agreement, 4)}
    if output.accuracy:
        figures[output.accuracy.metric] = output.accuracy.model, 6
    if output.rule == "top_k":  # Its figure in dB is only shown.
        del figures["sqnr_db"]
    return {name: round(value, digits) for name, (value, digits) in figures.items() if value is not None}
