"""A checked-in record of each quantized output's quality, which catches a fall that stays above the floor."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import write_text
from tflite_testing._base.results import OutputResult

VERSION = 1
# How far each figure may fall. A scale that is off by a tenth costs about 1 dB.
MARGINS = {"sqnr_db": 0.5, "agreement": 0.02}

Figures = dict[str, dict[str, float]]  # By signature/output, then by a key of MARGINS.


class Baseline:
    """`how_to_update` finishes the sentence "To record it, ..."."""

    def __init__(self, path: Path, how_to_update: str) -> None:
        self._path = path
        self._how_to_update = how_to_update
        self._tests: dict[str, Figures] = {}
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
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RequestError(
                f"{path} is not a baseline ({type(error).__name__}: {error}). "
                f"Repair it, or empty it and {how_to_update}."
            ) from None

    def update(self, test: str, outputs: Sequence[OutputResult]) -> None:
        self._tests[test] = {_key(output): figures for output in outputs if (figures := figures_of(output))}
        tests = {test: figures for test, figures in self._tests.items() if figures}
        write_text(self._path, json.dumps({"version": VERSION, "tests": dict(sorted(tests.items()))}, indent=2) + "\n")

    def check(self, test: str, outputs: Sequence[OutputResult]) -> list[OutputResult]:
        """The outputs again. Each that has fallen by more than its margin is a mismatch."""
        if not self._path.exists():
            raise RequestError(f"The baseline {self._path} does not exist. To write it, {self._how_to_update}.")
        return [output if output.verdict == "mismatch" else self._checked(test, output) for output in outputs]

    def _checked(self, test: str, output: OutputResult) -> OutputResult:
        for figure, value in figures_of(output).items():
            recorded = self._tests.get(test, {}).get(_key(output), {}).get(figure)
            if recorded is None:
                raise RequestError(
                    f"The baseline {self._path} has no {figure} for {_key(output)} in {test}. "
                    f"To record it, {self._how_to_update}."
                )
            if not value >= recorded - MARGINS[figure]:
                fall = f"{figure} is {value:g}, was {recorded:g}, and may fall by {MARGINS[figure]:g}"
                return output.judged(
                    False, f"fell below its baseline: {fall}; if that is intended, {self._how_to_update}"
                )
            output = replace(output, summary=f"{output.summary}; its baseline is {recorded:g}")
        return output


def _key(output: OutputResult) -> str:
    return f"{output.signature}/{output.name}"


def figures_of(output: OutputResult) -> dict[str, float]:
    figures = {"sqnr_db": (output.sqnr_db, 2), "agreement": (output.agreement, 4)}
    if output.rule == "top_k":  # Its figure in dB is only shown.
        del figures["sqnr_db"]
    return {name: round(value, digits) for name, (value, digits) in figures.items() if value is not None}
