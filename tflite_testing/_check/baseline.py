"""Reads and writes baseline files, and compares a model test's figures with its baseline.

A baseline is a checked-in JSON record of quality and accuracy. It has a `version`, the name of the first `model` and
its `tests`, and `other_models` by name. Tests are keyed by suffix, then by signature/output, then by figure. Several
models may share one file, and may update it at the same time. `cost.py` describes the entries for instructions.

Versions 1 and 2 do not name their model. Version 1 counted an output's offset as signal and used other synthetic
samples; `plain_tests` lists the tests that a partial update has left in that form. Version 2 had other
synthetic samples wherever a range is inferred from the model, and `version_2_tests` lists its remaining tests.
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

from tflite_testing._check.cost import INSTRUCTIONS, costs_to_record, is_cost, with_costs_compared
from tflite_testing._check.figures import Figure, figures_of
from tflite_testing._check.request import ModelTestRequest
from tflite_testing._compare.thresholds import BASELINE_MARGINS, OTHER_SAMPLES_MARGINS
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import write_text
from tflite_testing._core.findings import LOWER_IS_BETTER, Fact, Finding
from tflite_testing._core.prose import first_few
from tflite_testing._core.results import Gate, OutputResult, Result
from tflite_testing._options.conversion import BUILTIN
from tflite_testing._run.comparison import wrong_values
from tflite_testing._run.session import Check, Session

VERSION = 3
_UNNAMED = ""  # Versions 1 and 2 do not say which model they are for.
_KERAS_DEFAULT_NAME = re.compile(r"(sequential|functional|model)(_\d+)?")  # Numbered in the order of creation.
_LOOSE_MARGINS = 4  # If the model beats its baseline by this many margins, the result suggests an update.

Figures = dict[str, dict[str, float]]  # By signature/output, then by the figure's name.
Tests = dict[str, Figures]


class Baseline:
    """A baseline file, as one model sees it.

    If the file has no entry under the model's name, its only model is taken to be the same one under an earlier name.
    That always applies to an unnamed entry, and to a named one only with `may_be_renamed`.

    `how_to_update` finishes the sentence "To record it, ...".
    """

    def __init__(self, path: Path, model: str, may_be_renamed: bool, how_to_update: str) -> None:
        self.path, self.model, self.how_to_update = path, model, how_to_update
        self._may_be_renamed = may_be_renamed
        self.models: dict[str, Tests] = {}
        self._plain_tests: set[str] = set()  # The first model's tests that were recorded as in version 1.
        self._version_2_tests: set[str] = set()  # And those recorded as in version 2.
        self._read()

    @property
    def recorded_name(self) -> str | None:
        """The name of the entry that the model is compared with, or None if there is none."""
        if self.model in self.models:
            return self.model
        if _UNNAMED in self.models:
            return _UNNAMED
        return next(iter(self.models)) if len(self.models) == 1 and self._may_be_renamed else None

    def entries(self, test: str) -> Figures:
        """Returns all that is recorded for one test of the model, which may be nothing."""
        name = self.recorded_name
        return {} if name is None else self.models[name].get(test, {})

    def figures(self, test: str) -> Figures:
        """Returns the recorded figures of one test's outputs."""
        return {key: figures for key, figures in self.entries(test).items() if not is_cost(figures)}

    def costs(self, test: str) -> Figures:
        """Returns the recorded instructions of one test's signatures."""
        return {key: figures for key, figures in self.entries(test).items() if is_cost(figures)}

    def is_of_version_1(self, test: str) -> bool:
        """Returns whether a test was recorded as in version 1: on other synthetic samples, with offset as signal."""
        return test in self._plain_tests and self.recorded_name == next(iter(self.models), None)

    def is_of_version_2(self, test: str) -> bool:
        """Returns whether a test was recorded as in version 2, whose synthetic samples followed the model less."""
        return test in self._version_2_tests and self.recorded_name == next(iter(self.models), None)

    def update(self, tests: Tests) -> Tests:
        """Writes the tests' figures to the file, keeps every other entry, and returns the tests' previous figures."""
        path = self.path.resolve()
        with _locked(path.parent):
            self._read()  # Another process may have written since.
            before = {test: self.entries(test) for test in tests}
            if self.recorded_name == _UNNAMED and _has_same_figures(before, tests):
                self.models = {name or self.model: entry for name, entry in self.models.items()}
            if self.model == next(iter(self.models), None):
                self._plain_tests -= set(tests)
                self._version_2_tests -= set(tests)
            merged = self.models.get(self.model, {}) | tests
            self.models[self.model] = {test: merged[test] for test in sorted(merged) if merged[test]}
            write_text(path, json.dumps(self._stored(), indent=2) + "\n")
        return before

    def _stored(self) -> dict[str, Any]:
        (first, tests), *others = [entry for entry in self.models.items() if entry[1]] or [(self.model, {})]
        optional = {
            "plain_tests": sorted(self._plain_tests),
            "version_2_tests": sorted(self._version_2_tests),
            "other_models": dict(sorted(others)),
        }
        return {"version": VERSION, "model": first, "tests": tests} | {
            key: value for key, value in optional.items() if value
        }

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
            second = list(stored["tests"]) if stored["version"] == 2 else stored.get("version_2_tests", [])
            self._version_2_tests = {_checked(test, str) for test in _checked(second, list)} - self._plain_tests
        except (ValueError, KeyError, OverflowError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise RequestError(
                f"{self.path} is not a baseline: {problem}. Repair it, or empty it and {self.how_to_update}."
            ) from None


def _read_tests(tests: Any) -> Tests:
    return {
        test: {
            output: {name: _checked(value, int, float) for name, value in _checked(figures, dict).items()}
            for output, figures in _checked(outputs, dict).items()
        }
        for test, outputs in _checked(tests, dict).items()
    }


def _checked(value: Any, *types: type) -> Any:
    """Returns a JSON value if it has one of the types and is finite. Raises ValueError otherwise."""
    if type(value) not in types or (isinstance(value, int | float) and not math.isfinite(value)):
        wanted = {dict: "an object", list: "a list", str: "a string", int: "a version number", float: "a finite number"}
        raise ValueError(f"expected {wanted[types[-1]]}, but found {json.dumps(value)[:40]}")
    return value


def _has_same_figures(old: Tests, new: Tests) -> bool:
    """Returns whether `new` has a value for every figure in `old`, so that both could be for the same model."""
    old_names, new_names = (
        {(test, output, name) for test, figures in tests.items() for output in figures for name in figures[output]}
        for tests in (old, new)
    )
    return bool(old_names) and old_names <= new_names


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks a folder against other updates. The baseline file is replaced, and a lock file would litter the tree."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class GatedCheck:
    """The result of comparing a check with its baseline: the check with any new findings, and notes.

    `meets_baseline` says, by output and metric (such as sqnr_db), whether the value is still close to the recorded one.
    """

    check: Check
    notes: tuple[Fact, ...] = ()
    meets_baseline: dict[tuple[str, str], bool] = field(default_factory=dict)


class BaselineGate:
    """Compares each check of one model test with the baseline, or collects its figures for `--update_baseline`."""

    def __init__(self, request: ModelTestRequest) -> None:
        self._request = request
        self._baseline: Baseline | None = None
        self._to_record: Tests = {}
        path, macro = request.results.baseline, request.macro_label
        if request.results.update_baseline and request.reference.run.replay:
            raise RequestError(
                "A baseline cannot be recorded from one replayed sample. Leave out --replay or --update_baseline."
            )
        if path and request.reference.run.replay is None:
            how_to_update = f"run `bazel run {macro}.update`" if macro else "add --update_baseline"
            self._baseline = Baseline(path, _model_name(request, path), not macro, how_to_update)

    def apply(self, check: Check, session: Session) -> GatedCheck:
        """Adds a finding for each figure that is worse than its baseline. During an update, only collects figures.

        Raises RequestError if the baseline file is missing, or lacks a figure.
        """
        baseline, outputs = self._baseline, check.comparison.outputs
        if baseline is None or not outputs or check.device_run.failure:
            return GatedCheck(check)
        device = "" if check.device.name == BUILTIN else f"_{Path(check.device.name).stem}"
        test = self._request.build.test_suffix or f"{self._request.conversion.mode.label}{device}"
        if self._request.results.update_baseline:
            figures = {output.key: found for output in outputs if (found := _recordable_figures(output))}
            self._to_record[test] = figures | costs_to_record(session, check)
            return GatedCheck(check, meets_baseline={(key, name): True for key in figures for name in figures[key]})
        if not baseline.path.exists():
            raise RequestError(f"The baseline {baseline.path} does not exist. To write it, {baseline.how_to_update}.")
        notes = tuple(_notes(baseline, test, check))
        synthetic = [samples for samples in check.reference.schedule.samples.values() if samples.recorded is None]
        has_other_samples = (baseline.is_of_version_1(test) and synthetic) or (
            baseline.is_of_version_2(test) and any(samples.depend_on_analysis for samples in synthetic)
        )
        if has_other_samples:
            notes += (Fact("baseline_of_other_samples", margins=OTHER_SAMPLES_MARGINS, update=baseline.how_to_update),)
        margins = OTHER_SAMPLES_MARGINS if has_other_samples else {}
        check = with_costs_compared(session, check, baseline.costs(test), baseline.how_to_update)
        return replace(_compare_with_baseline(baseline, test, check, margins), notes=notes)

    def record(self, result: Result) -> Result:
        """Writes the collected figures if an update was asked for and the test passed, and notes each change."""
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
    """Returns the model's name in the baseline, which is the same in every checkout.

    Under Bazel that is the macro's label. Otherwise it consists of the model's paths from the baseline's folder, its
    kind of quantization and its test data.
    """
    if macro := request.macro_label:
        return "//" + macro.partition("//")[2]
    folder, scratch = baseline.absolute().parent, Path(tempfile.gettempdir())
    # A model in memory has no path, so it is named after the current pytest test, if there is one.
    in_memory = " ".join(["a model in memory", *re.findall(r"(.*) \(", os.environ.get("PYTEST_CURRENT_TEST", ""))])

    def name_of(file: Path | bytes | None) -> str:
        if not isinstance(file, Path):
            return in_memory
        shared = Path(os.path.commonpath([file.absolute(), folder]))
        is_temporary = file.absolute().is_relative_to(scratch) and scratch.is_relative_to(shared)
        return file.name if is_temporary else os.path.relpath(file, folder)

    source, given = request.reference.source, request.reference.models.tflite_model
    name, recipe = name_of(source.model), request.conversion.recipe
    if source.keras_names:
        name = in_memory if _KERAS_DEFAULT_NAME.fullmatch(source.keras_names.key) else source.name
    if given is not None:
        name = name_of(given) if source.model is None else f"{name_of(given)} from {name}"
    elif kind := (Path(recipe.name).name if recipe else request.conversion.quantization):
        name = f"{name} ({kind})"
    data = request.reference.run.input_data
    return f"{name} on {first_few(list(map(name_of, data)), 3)}" if data else name


def _notes(baseline: Baseline, test: str, check: Check) -> Iterator[Fact]:
    if not baseline.entries(test) and not any(map(_recordable_figures, check.comparison.outputs)):
        yield Fact("baseline_idle")
    elif baseline.recorded_name and baseline.recorded_name != baseline.model:
        yield Fact("baseline_of_other_name", model=baseline.model, other=baseline.recorded_name)


def _with_offset_as_signal(output: OutputResult) -> OutputResult:
    """Returns the output with its SQNR measured as in version 1."""
    if output.sqnr_db is None:
        return output
    return replace(output, sqnr_db=min(output.sqnr_db + (output.constant_guess_db or 0), 200))


def _is_recordable(figure: Figure) -> bool:
    """Returns whether a baseline stores this figure. It omits an accuracy at chance, which cannot fall."""
    is_stored_kind = not figure.accuracy.at_chance if figure.accuracy else figure.name in BASELINE_MARGINS
    return is_stored_kind and math.isfinite(figure.value)


def _recordable_figures(output: OutputResult) -> dict[str, float]:
    return {figure.name: figure.rounded() for figure in figures_of(output) if _is_recordable(figure)}


def _compare_with_baseline(baseline: Baseline, test: str, check: Check, margins: dict[str, float]) -> GatedCheck:
    """Compares a check with every recorded figure. One that fell is a mismatch, and one not measured is vacuous.

    `margins` replaces the usual margin of the figures that it names.
    """
    recorded = baseline.figures(test)
    outputs, findings, meets_baseline = list[OutputResult](), list[Finding](), dict[tuple[str, str], bool]()
    wrong, gates = {output.key for output in check.comparison.wrong_outputs()}, list(check.gates)
    for output in check.comparison.outputs:
        key, fallen = output.key, list[tuple[Figure, float, float]]()
        for figure in figures_of(_with_offset_as_signal(output) if baseline.is_of_version_1(test) else output):
            if (old := recorded.get(key, {}).get(figure.name)) is None:
                if _is_recordable(figure) and key not in wrong:
                    raise _missing_figure(baseline, test, key, figure)
                continue
            limit = figure.worsened(old, margin := margins.get(figure.name, figure.margin(old)))
            gates.append(Gate(f"baseline {figure.name}", key, figure.rounded(), limit, figure.name in LOWER_IS_BETTER))
            if figure.loss(old, figure.rounded()) > margin:
                meets_baseline[key, figure.name] = False
                fallen.append((figure, old, limit))
            elif _is_recordable(figure):
                meets_baseline[key, figure.name] = True
                output = replace(output, summary=_passing_summary(baseline, output, figure, old))
        if fallen:
            findings.append(_regression_finding(baseline, output, fallen))
        outputs.append(output)
    findings += _unchecked_figures(baseline, recorded, meets_baseline, check)
    check = replace(check, gates=tuple(gates)).with_outputs(outputs).with_findings(findings)
    return GatedCheck(check, meets_baseline=meets_baseline)


def _missing_figure(baseline: Baseline, test: str, key: str, figure: Figure) -> RequestError:
    lack = f"no {figure.name} for {key} in {test}"
    if baseline.recorded_name is None and baseline.models:
        lack = f"no entry for {baseline.model}, only for {first_few(list(baseline.models), 4)}"
    return RequestError(f"The baseline {baseline.path} has {lack}. To record it, {baseline.how_to_update}.")


def _passing_summary(baseline: Baseline, output: OutputResult, figure: Figure, old: float) -> Fact:
    """Returns the output's summary, extended to say that a figure meets its baseline."""
    is_loose = figure.loss(figure.value, old) > _LOOSE_MARGINS * figure.margin(old)
    update = baseline.how_to_update if is_loose else None
    return Fact("baseline_holds", figures=output.summary, figure=figure.name, recorded=old, update=update)


def _regression_finding(baseline: Baseline, output: OutputResult, fallen: list[tuple[Figure, float, float]]) -> Finding:
    """Returns the finding for an output whose figures fell, given each with its recorded value and its limit.

    If the reference's own accuracy accounts for most of the fall, the finding points to the source model or the test
    data, and not to the converted model.
    """
    falls = [(figure.name, figure.rounded(), old, limit) for figure, old, limit in fallen]
    figures, (first, old, _) = Fact("below_baseline", falls=falls, update=baseline.how_to_update), fallen[0]
    if first.accuracy and first.loss(old, first.accuracy.reference) >= first.loss(old, first.value) / 2:
        score = first.accuracy.reference
        fact = Fact("reference_fell", output=output.label, figures=figures, metric=first.name, score=score)
        return Finding("mismatch", "baseline", fact, (output.key,))
    return wrong_values("baseline", output, figures)


def _unchecked_figures(
    baseline: Baseline, recorded: Figures, meets_baseline: dict[tuple[str, str], bool], check: Check
) -> Iterator[Finding]:
    """Yields a vacuous finding for each recorded figure that this run could not check.

    SQNR and agreement may be missing for an output that is ignored, absent or already failing.
    """
    outputs = {output.key: output for output in check.comparison.outputs if output.verdict != "ignored"}
    wrong = {output.key for output in check.comparison.wrong_outputs()}
    unchecked = [(key, name) for key in recorded for name in recorded[key] if (key, name) not in meets_baseline]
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
        for name in [INSTRUCTIONS] if is_cost(new | old) else new | old:
            yield Fact("figure_updated", test=test, output=key, figure=name, old=old.get(name), new=new.get(name))
