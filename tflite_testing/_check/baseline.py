"""Compares a model test's figures with its baseline, or records them there once the test has passed.

The baseline file: a checked-in record of quality and accuracy, by model, test and output.
"""

import contextlib
import fcntl
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tflite_testing._check.figures import Figure, figures_of
from tflite_testing._check.request import ModelTestRequest
from tflite_testing._compare.thresholds import BASELINE_MARGINS, OTHER_SAMPLES_MARGINS
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.findings import Fact, Finding
from tflite_testing._core.prose import first_few
from tflite_testing._core.results import OutputResult, Result
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._run.comparison import wrong_values
from tflite_testing._run.session import Check

VERSION = 3
_UNNAMED = ""  # Versions 1 and 2 do not say which model they are for.

Figures = dict[str, dict[str, float]]  # By signature/output, then by the figure's name.
Tests = dict[str, Figures]


class Baseline:
    """The entries of one model. `how_to_update` finishes the sentence "To record it, ...".

    If the file has no entry under the model's name, and only one model, that is taken for an earlier name of the same
    model: always if the file does not name it, and else only with `may_be_renamed`.
    """

    def __init__(self, path: Path, model: str, may_be_renamed: bool, how_to_update: str) -> None:
        self.path, self.model, self.how_to_update = path, model, how_to_update
        self._may_be_renamed = may_be_renamed
        self.models: dict[str, Tests] = {}
        self._plain_tests: set[str] = set()  # Of the first model.
        self._read()

    @property
    def recorded_name(self) -> str | None:
        """The name of the entry that the model is compared with."""
        if self.model in self.models:
            return self.model
        if _UNNAMED in self.models:
            return _UNNAMED
        return next(iter(self.models)) if len(self.models) == 1 and self._may_be_renamed else None

    def figures(self, test: str) -> Figures:
        name = self.recorded_name
        return {} if name is None else self.models[name].get(test, {})

    def is_of_version_1(self, test: str) -> bool:
        """Tells whether a test was recorded as in version 1: on other synthetic samples, with the offset as signal."""
        return test in self._plain_tests and self.recorded_name == next(iter(self.models), None)

    def update(self, tests: Tests) -> Tests:
        """Records the tests, keeps every other entry, and returns what the tests were compared with before."""
        path = self.path.resolve()
        with _locked(path.parent):
            self._read()  # Another process may have written since.
            before = {test: self.figures(test) for test in tests}
            if self.recorded_name == _UNNAMED and _has_same_figures(before, tests):
                self.models = {name or self.model: entry for name, entry in self.models.items()}
            if self.model == next(iter(self.models), None):
                self._plain_tests -= set(tests)
            merged = self.models.get(self.model, {}) | tests
            self.models[self.model] = {test: merged[test] for test in sorted(merged) if merged[test]}
            write_text(path, json.dumps(self._stored(), indent=2) + "\n")
        return before

    def _stored(self) -> dict[str, Any]:
        (first, tests), *others = [entry for entry in self.models.items() if entry[1]] or [(self.model, {})]
        optional = {"plain_tests": sorted(self._plain_tests), "other_models": dict(sorted(others))}
        return {"version": VERSION, "model": first, "tests": tests} | {key: one for key, one in optional.items() if one}

    def _read(self) -> None:
        text = self.path.read_bytes().strip() if self.path.exists() else b""
        try:
            stored: Any = _checked(json.loads(text), dict) if text else {"version": VERSION, "tests": {}}
            if _checked(stored["version"], int) > VERSION:
                raise RequestError(
                    f"The baseline {self.path} is from a later release of rules_tflite. Upgrade to read it."
                )
            if stored["version"] < 1:
                raise ValueError(f"there is no version {stored['version']}")
            first = {_checked(stored.get("model", _UNNAMED), str): stored["tests"]}
            entries = first | _checked(stored.get("other_models", {}), dict)
            self.models = {name: tests for name, entry in entries.items() if (tests := _read_tests(entry))}
            plain = list(stored["tests"]) if stored["version"] == 1 else stored.get("plain_tests", [])
            self._plain_tests = {_checked(test, str) for test in _checked(plain, list)}
        except (ValueError, KeyError, OverflowError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise RequestError(
                f"{self.path} is not a baseline: {problem}. Repair it, or empty it and {self.how_to_update}."
            ) from None


def _read_tests(tests: Any) -> Tests:
    return {
        test: {
            output: {name: float(_checked(value, int, float)) for name, value in _checked(figures, dict).items()}
            for output, figures in _checked(outputs, dict).items()
        }
        for test, outputs in _checked(tests, dict).items()
    }


def _checked(value: Any, *types: type) -> Any:
    if type(value) not in types or (isinstance(value, float) and not math.isfinite(value)):
        wanted = {dict: "an object", list: "a list", str: "a string", int: "a version", float: "a finite number"}
        raise ValueError(f"{json.dumps(value)[:40]} stands where {wanted[types[-1]]} belongs")
    return value


def _has_same_figures(old: Tests, new: Tests) -> bool:
    """Tells whether the new entries could be the same model's: they give a new value for each of the old figures."""
    old_names, new_names = (
        {(test, output, name) for test, figures in tests.items() for output in figures for name in figures[output]}
        for tests in (old, new)
    )
    return bool(old_names) and old_names <= new_names


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder, since the file itself is replaced, and a lock file would be left in the source tree."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


_KERAS_DEFAULT_NAME = re.compile(r"(sequential|functional|model)(_\d+)?")  # Numbered in the order of creation.
_LOOSE = 4  # A baseline that lies this many margins below the model gets a note.


@dataclass(frozen=True)
class GatedCheck:
    """`holds` tells, by output and figure, whether each figure that the baseline has is still as good."""

    check: Check
    notes: tuple[Fact, ...] = ()
    holds: dict[tuple[str, str], bool] = field(default_factory=dict)


class BaselineGate:
    def __init__(self, request: ModelTestRequest) -> None:
        self._request = request
        self._baseline: Baseline | None = None
        self._to_record: Tests = {}
        path, macro = request.results.baseline, request.macro_label
        if request.results.update_baseline and request.reference.run.replay:
            raise RequestError("One replayed sample makes no baseline. Leave out --replay or --update_baseline.")
        if path and request.reference.run.replay is None:
            how_to_update = f"run `bazel run {macro}.update`" if macro else "add --update_baseline"
            self._baseline = Baseline(path, _model_name(request, path), not macro, how_to_update)

    def apply(self, check: Check) -> GatedCheck:
        baseline, outputs = self._baseline, check.comparison.outputs
        if baseline is None or not outputs or check.device_run.failure:
            return GatedCheck(check)
        device = "" if check.device.name == BUILTIN else f"_{Path(check.device.name).stem}"
        test = self._request.build.test_suffix or f"{self._request.conversion.mode.label}{device}"
        if self._request.results.update_baseline:
            figures = self._to_record[test] = {one.key: found for one in outputs if (found := _recordable(one))}
            return GatedCheck(check, holds={(key, name): True for key in figures for name in figures[key]})
        if not baseline.path.exists():
            raise RequestError(f"The baseline {baseline.path} does not exist. To write it, {baseline.how_to_update}.")
        notes = tuple(_notes(baseline, test, check))
        has_other_samples = baseline.is_of_version_1(test) and not self._request.reference.run.input_data
        if has_other_samples:
            notes += (Fact("baseline_of_other_samples", margins=OTHER_SAMPLES_MARGINS, update=baseline.how_to_update),)
        margins = OTHER_SAMPLES_MARGINS if has_other_samples else {}
        return replace(_compared(baseline, test, check, margins), notes=notes)

    def record(self, result: Result) -> Result:
        """Writes the figures of a passing run that was asked to, and adds each old and new figure to the result."""
        if self._baseline is None or not self._request.results.update_baseline:
            return result
        if not result.passed or not self._to_record:
            caveat = Fact("baseline_not_updated", path=str(self._baseline.path))
            return replace(result, caveats=(*result.caveats, caveat))
        other = self._baseline.recorded_name
        before = self._baseline.update(self._to_record)
        lines = [Fact("baseline_updated", path=str(self._baseline.path))]
        if other != self._baseline.model and other in self._baseline.models:
            lines.append(Fact("baseline_gains_model", other=other))
        lines += [line for test, figures in self._to_record.items() for line in _changes(test, before[test], figures)]
        return replace(result, baseline_changes=tuple(lines))


def _model_name(request: ModelTestRequest, baseline: Path) -> str:
    """Names the tested model and its test data in a way that is the same in every checkout."""
    if macro := request.macro_label:
        return "//" + macro.partition("//")[2]
    folder, scratch = baseline.absolute().parent, Path(tempfile.gettempdir())
    # A model in memory has no name of its own, but the pytest test that brings it has.
    in_memory = " ".join(["a model in memory", *re.findall(r"(.*) \(", os.environ.get("PYTEST_CURRENT_TEST", ""))])

    def name_of(file: Path | bytes | None) -> str:
        if not isinstance(file, Path):
            return in_memory
        shared = Path(os.path.commonpath([file.absolute(), folder]))
        is_temporary = file.absolute().is_relative_to(scratch) and scratch.is_relative_to(shared)
        return file.name if is_temporary else os.path.relpath(file, folder)

    source, given = request.reference.source, request.reference.models.tflite_model
    name = name_of(source.model)
    if source.keras_names:
        name = in_memory if _KERAS_DEFAULT_NAME.fullmatch(source.keras_names.key) else source.name
    if given is not None:
        name = name_of(given) if source.model is None else f"{name_of(given)} from {name}"
    elif kind := Path(recipe.name).name if (recipe := request.conversion.recipe) else request.conversion.quantization:
        name = f"{name} ({kind})"
    data = request.reference.run.input_data
    return f"{name} on {first_few(list(map(name_of, data)), 3)}" if data else name


def _notes(baseline: Baseline, test: str, check: Check) -> Iterator[Fact]:
    if not baseline.figures(test) and not any(map(_recordable, check.comparison.outputs)):
        yield Fact("baseline_idle")
    elif baseline.recorded_name and baseline.recorded_name != baseline.model:
        yield Fact("baseline_of_other_name", model=baseline.model, other=baseline.recorded_name)


def _with_offset_as_signal(output: OutputResult) -> OutputResult:
    if output.sqnr_db is None:
        return output
    return replace(output, sqnr_db=min(output.sqnr_db + (output.constant_guess_db or 0), 200))


def _is_recordable(figure: Figure) -> bool:
    """An accuracy at chance cannot fall, so it would guard nothing."""
    is_of_a_kind = not figure.accuracy.at_chance if figure.accuracy else figure.name in BASELINE_MARGINS
    return is_of_a_kind and math.isfinite(figure.value)


def _recordable(output: OutputResult) -> dict[str, float]:
    return {figure.name: figure.rounded() for figure in figures_of(output) if _is_recordable(figure)}


def _compared(baseline: Baseline, test: str, check: Check, margins: dict[str, float]) -> GatedCheck:
    """Compares every recorded figure. One that fell is a mismatch, and one that was not measured is vacuous.

    `margins` replaces the usual margin of the figures that it names.
    """
    recorded = baseline.figures(test)
    outputs, findings, holds = list[OutputResult](), list[Finding](), dict[tuple[str, str], bool]()
    wrong = {output.key for output in check.comparison.wrong_outputs()}
    for output in check.comparison.outputs:
        key, fallen = output.key, list[tuple[Figure, float, float]]()
        for figure in figures_of(_with_offset_as_signal(output) if baseline.is_of_version_1(test) else output):
            if (old := recorded.get(key, {}).get(figure.name)) is None:
                if _is_recordable(figure) and key not in wrong:
                    raise _missing_figure(baseline, test, key, figure)
            elif figure.loss(old, figure.rounded()) > (margin := margins.get(figure.name, figure.margin(old))):
                holds[key, figure.name] = False
                fallen.append((figure, old, figure.worsened(old, margin)))
            elif _is_recordable(figure):
                holds[key, figure.name] = True
                output = replace(output, summary=_held(baseline, output, figure, old))
        if fallen:
            findings.append(_fall(baseline, output, fallen))
        outputs.append(output)
    findings += _unchecked(baseline, recorded, holds, check)
    return GatedCheck(check.with_outputs(outputs).with_findings(findings), holds=holds)


def _missing_figure(baseline: Baseline, test: str, key: str, figure: Figure) -> RequestError:
    lack = f"no {figure.name} for {key} in {test}"
    if baseline.recorded_name is None and baseline.models:
        lack = f"no entry for {baseline.model}, only for {first_few(list(baseline.models), 4)}"
    return RequestError(f"The baseline {baseline.path} has {lack}. To record it, {baseline.how_to_update}.")


def _held(baseline: Baseline, output: OutputResult, figure: Figure, old: float) -> Fact:
    is_loose = figure.loss(figure.value, old) > _LOOSE * figure.margin(old)
    update = baseline.how_to_update if is_loose else None
    return Fact("baseline_holds", figures=output.summary, figure=figure.name, recorded=old, update=update)


def _fall(baseline: Baseline, output: OutputResult, fallen: list[tuple[Figure, float, float]]) -> Finding:
    """Reports each figure that fell. If the reference's own accuracy accounts for most of it, no op is the cause."""
    falls = [(figure.name, figure.rounded(), old, limit) for figure, old, limit in fallen]
    figures, (first, old, _) = Fact("below_baseline", falls=falls, update=baseline.how_to_update), fallen[0]
    if first.accuracy and first.loss(old, first.accuracy.reference) >= first.loss(old, first.value) / 2:
        score = first.accuracy.reference
        fact = Fact("reference_fell", output=output.name, figures=figures, metric=first.name, score=score)
        return Finding("mismatch", "baseline", fact, (output.key,))
    return wrong_values("baseline", output, figures)


def _unchecked(
    baseline: Baseline, recorded: Figures, holds: dict[tuple[str, str], bool], check: Check
) -> Iterator[Finding]:
    """Reports recorded figures that were not compared. Only an output that was left out may skip its SQNR."""
    outputs = {output.key: output for output in check.comparison.outputs if output.verdict != "ignored"}
    wrong = {output.key for output in check.comparison.wrong_outputs()}
    unchecked = [(key, name) for key in recorded for name in recorded[key] if (key, name) not in holds]
    for key, name in unchecked:
        output = outputs.get(key)
        if name in BASELINE_MARGINS and (output is None or key in wrong):
            continue
        if name in BASELINE_MARGINS:
            cause = Fact("figure_not_measured")
        elif output is None or output.accuracy is None:
            cause = Fact("labels_missing")
        elif output.accuracy.metric != name:
            cause = Fact("metric_changed", metric=output.accuracy.metric)
        else:
            cause = Fact("labels_at_chance")
        value, update = recorded[key][name], baseline.how_to_update
        fact = Fact("baseline_unchecked", output=key, figure=name, recorded=value, cause=cause, update=update)
        yield Finding("vacuous", "baseline", fact)


def _changes(test: str, before: Figures, after: Figures) -> Iterator[Fact]:
    if not before and not after:
        yield Fact("nothing_to_record", test=test)
    for key in after | before:
        old, new = before.get(key, {}), after.get(key, {})
        for name in new | old:
            yield Fact("figure_updated", test=test, output=key, figure=name, old=old.get(name), new=new.get(name))
