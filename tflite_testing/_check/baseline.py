"""Compares a model test's figures with its baseline, or records them there once the test has passed."""

import math
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tflite_testing._check.baseline_file import Baseline, Figures, Tests
from tflite_testing._check.figures import Figure, figures_of, output_key, show_figure
from tflite_testing._compare.thresholds import BASELINE_MARGINS
from tflite_testing._core.errors import RequestError
from tflite_testing._core.prose import first_few
from tflite_testing._core.results import Finding, OutputResult, Result
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._modeltest.request import ModelTestRequest
from tflite_testing._options.modes import BUILTIN
from tflite_testing._reference.reference import Reference, open_reference
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer

_KERAS_DEFAULT_NAME = re.compile(r"(sequential|functional|model)(_\d+)?")  # Numbered in the order of creation.
_LOOSE = 4  # A baseline that lies this many margins below the model gets a note.


@dataclass(frozen=True)
class GatedCheck:
    """`holds` tells, by output and figure, whether each figure that the baseline has is still as good."""

    check: Check
    notes: tuple[str, ...] = ()
    holds: dict[tuple[str, str], bool] = field(default_factory=dict)


class BaselineGate:
    def __init__(self, request: ModelTestRequest, session: Session) -> None:
        self._request, self._session = request, session
        self._baseline: Baseline | None = None
        self._to_record: Tests = {}
        self._plain: tuple[Flatbuffer, Reference] | None = None
        path, macro = request.results.baseline, request.macro_label
        if request.results.update_baseline and request.reference.run.replay:
            raise RequestError("One replayed sample makes no baseline. Leave out --replay or --update_baseline.")
        if path and request.reference.run.replay is None:
            how_to_update = f"run `bazel run {macro}.update`" if macro else "add --update_baseline"
            self._baseline = Baseline(path, _model_name(request, path), not macro, how_to_update)

    def apply(self, check: Check) -> GatedCheck:
        baseline, outputs = self._baseline, check.judgement.outputs
        if baseline is None or not outputs or check.recording.failure:
            return GatedCheck(check)
        device = "" if check.device.name == BUILTIN else f"_{Path(check.device.name).stem}"
        test = self._request.build.test_suffix or f"{self._request.conversion.mode.label}{device}"
        if self._request.results.update_baseline:
            figures = self._to_record[test] = {output_key(one): found for one in outputs if (found := _recordable(one))}
            return GatedCheck(check, holds={(key, name): True for key in figures for name in figures[key]})
        if not baseline.path.exists():
            raise RequestError(f"The baseline {baseline.path} does not exist. To write it, {baseline.how_to_update}.")
        notes, measured = list(_notes(baseline, test, check)), outputs
        if baseline.is_plain(test):
            again = self._session.check(*self._on_plain_samples(check), check.device, self._request.verdict)
            measured = tuple(map(_with_offset_as_signal, again.judgement.outputs or outputs))
        return replace(_compared(baseline, test, check, measured), notes=tuple(notes))

    def record(self, result: Result) -> Result:
        """Writes the figures of a passing run that was asked to, and adds each old and new figure to the result."""
        if self._baseline is None or not self._request.results.update_baseline:
            return result
        if not result.passed or not self._to_record:
            caveat = f"the baseline {self._baseline.path} was not updated, since the test fails"
            return replace(result, caveats=(*result.caveats, caveat))
        other = self._baseline.recorded_name
        before = self._baseline.update(self._to_record)
        lines = [f"Updated the baseline {self._baseline.path}:"]
        if other != self._baseline.model and other in self._baseline.models:
            lines.append(f"  This model is new. The old figures are those of {other or 'the unnamed one'}, which stay.")
        lines += [line for test, figures in self._to_record.items() for line in _changes(test, before[test], figures)]
        return replace(result, baseline_changes=tuple(lines))

    def _on_plain_samples(self, check: Check) -> tuple[Flatbuffer, Reference]:
        """A model that we have calibrated on synthetic samples is calibrated on the plain ones."""
        if self._plain is None:
            request, model, source = self._request, check.model, check.reference.source
            asked = replace(request.reference, inputs=replace(request.reference.inputs, plain=True))
            if request.converts and request.conversion.under_mode().calibrates and not asked.inputs.calibration_data:
                source = source or OpenSource(asked.source)
                model = Flatbuffer.read(self._session.convert(source, request.conversion, asked.inputs).model)
            ignored = request.verdict.ignore_outputs
            self._plain = model, open_reference(self._session.worker(), asked, model, source, ignored)
        return self._plain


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
    name = name_of(source.tensorflow_model)
    if source.keras_names:
        name = in_memory if _KERAS_DEFAULT_NAME.fullmatch(source.keras_names.key) else source.name
    if given is not None:
        name = name_of(given) if source.tensorflow_model is None else f"{name_of(given)} from {name}"
    elif kind := Path(recipe.name).name if (recipe := request.conversion.recipe) else request.conversion.quantization:
        name = f"{name} ({kind})"
    data = request.reference.run.input_data
    return f"{name} on {first_few(list(map(name_of, data)), 3)}" if data else name


def _notes(baseline: Baseline, test: str, check: Check) -> Iterator[str]:
    if not baseline.figures(test) and not any(map(_recordable, check.judgement.outputs)):
        yield "The baseline checked nothing here: no output has a figure of quality."
    elif baseline.recorded_name and baseline.recorded_name != baseline.model:
        yield f"The baseline has no entry for {baseline.model}, so its only one was used: {baseline.recorded_name}."
    if baseline.is_plain(test):
        yield (
            "The baseline is of version 1, so its figures were measured again on that version's samples. "
            f"To spare that, {baseline.how_to_update}."
        )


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


def _compared(baseline: Baseline, test: str, check: Check, measured: tuple[OutputResult, ...]) -> GatedCheck:
    """Compares every recorded figure. One that fell is a mismatch, and one that was not measured is vacuous."""
    recorded, figures = baseline.figures(test), {output_key(one): figures_of(one) for one in measured}
    outputs, findings, holds = list[OutputResult](), list[Finding](), dict[tuple[str, str], bool]()
    for output in check.judgement.outputs:
        key, fallen = output_key(output), list[tuple[Figure, float]]()
        for figure in figures[key]:
            if (old := recorded.get(key, {}).get(figure.name)) is None:
                if _is_recordable(figure) and output.verdict != "mismatch":
                    raise _missing_figure(baseline, test, key, figure)
            elif figure.loss(old, figure.rounded()) > figure.margin(old):
                holds[key, figure.name] = False
                fallen.append((figure, old))
            elif _is_recordable(figure):
                holds[key, figure.name] = True
                output = replace(output, summary=f"{output.summary}; {_held(baseline, figure, old)}")
        if fallen:
            falls = f"fell below its baseline: {', and '.join(_fall(*one) for one in fallen)}"
            falls += f"; to accept these figures, {baseline.how_to_update}"
            if cause := _fall_of_the_reference(*fallen[0]):  # No op of the converted model is the cause.
                findings.append(Finding("mismatch", f"Output {output.name} {falls}.\n{cause}", (key,)))
            else:
                output = output.judged(
                    False, f"{output.summary}, and {falls}" if output.verdict == "mismatch" else falls
                )
        outputs.append(output)
    findings += _unchecked(baseline, recorded, holds, check)
    judgement = replace(
        check.judgement, outputs=tuple(outputs), other_findings=(*check.judgement.other_findings, *findings)
    )
    return GatedCheck(replace(check, judgement=judgement), holds=holds)


def _missing_figure(baseline: Baseline, test: str, key: str, figure: Figure) -> RequestError:
    lack = f"no {figure.name} for {key} in {test}"
    if baseline.recorded_name is None and baseline.models:
        lack = f"no entry for {baseline.model}, only for {first_few(list(baseline.models), 4)}"
    return RequestError(f"The baseline {baseline.path} has {lack}. To record it, {baseline.how_to_update}.")


def _held(baseline: Baseline, figure: Figure, old: float) -> str:
    text = f"its baseline of {figure.name} is" if figure.accuracy else "its baseline is"
    text += f" {show_figure(figure.name, old)}"
    if figure.loss(figure.value, old) > _LOOSE * figure.margin(old):
        return f"{text}, so far below that it guards little: to raise it, {baseline.how_to_update}"
    return text


def _fall(figure: Figure, old: float) -> str:
    limit = figure.worsened(old, figure.margin(old))
    new_text, old_text, limit_text = (show_figure(figure.name, value) for value in (figure.rounded(), old, limit))
    return f"{figure.name} is {new_text}, was {old_text} (limit: {limit_text})"


def _fall_of_the_reference(figure: Figure, old: float) -> str | None:
    """Names the source as the cause, if the reference's own accuracy accounts for most of the fall."""
    if not figure.accuracy or figure.loss(old, figure.accuracy.reference) < figure.loss(old, figure.value) / 2:
        return None
    return (
        f"The reference itself scores {show_figure(figure.name, figure.accuracy.reference)}, so the source model or "
        "the test data has changed. The conversion is not the cause."
    )


def _unchecked(
    baseline: Baseline, recorded: Figures, holds: dict[tuple[str, str], bool], check: Check
) -> Iterator[Finding]:
    """Reports recorded figures that were not compared. Only an output that was left out may skip its SQNR."""
    outputs = {output_key(output): output for output in check.judgement.outputs if output.verdict != "ignored"}
    unchecked = [(key, name) for key in recorded for name in recorded[key] if (key, name) not in holds]
    for key, name in unchecked:
        output = outputs.get(key)
        if name in BASELINE_MARGINS and (output is None or output.verdict == "mismatch"):
            continue
        if name in BASELINE_MARGINS:
            cause = "The output is no longer quantized, or another rule compares it."
        elif output is None or output.accuracy is None:
            cause = "Give input_data with its labels, and do not ignore that output."
        elif output.accuracy.metric != name:
            cause = f"The metric is now {output.accuracy.metric}."
        else:
            cause = "The reference scores no better than chance, so check the labels."
        yield Finding(
            "vacuous",
            f"The baseline has a {name} of {show_figure(name, recorded[key][name])} for {key}, which this run could "
            f"not check. {cause} To drop the figure, {baseline.how_to_update}.",
        )


def _changes(test: str, before: Figures, after: Figures) -> Iterator[str]:
    if not before and not after:
        yield f"  {test}: no output has a figure to record"
    for key in after | before:
        old, new = before.get(key, {}), after.get(key, {})
        for name in new | old:
            old_text, new_text = (show_figure(name, one[name]) if name in one else "not recorded" for one in (old, new))
            yield f"  {test}, {key}: {name} was {old_text}, and is now {new_text}"
