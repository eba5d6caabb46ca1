"""A model test from end to end: get the model and its reference, check it on each device, and reach a verdict."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tflite_testing import __version__
from tflite_testing._check.bounds import with_full_names
from tflite_testing._check.request import ModelTestRequest
from tflite_testing._convert.status import ConversionFacts, read_status
from tflite_testing._core.errors import ConversionFailed, ModelError
from tflite_testing._core.files import not_saved, write_text
from tflite_testing._core.findings import Fact, Finding, Statement
from tflite_testing._core.results import ModelInfo, Result, SampleInfo
from tflite_testing._devices.table import find_devices
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._frameworks.tflite.framework import FloatTflite
from tflite_testing._modeltest.checker import Checker, TestedModel
from tflite_testing._modeltest.notes import (
    audit_notes,
    calibration_caveats,
    drawn_ranges,
    quantized_ends,
    sample_notes,
    unverified_outputs,
    with_sample_sources,
)
from tflite_testing._modeltest.replay import conversion_log_path, dropping_earlier_evidence
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import ResultOptions, TargetOptions
from tflite_testing._reference.binding import missing_signature
from tflite_testing._reference.reference import open_reference
from tflite_testing._reference.request import ReferenceRequest, UnrunnableReference, model_name
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import count_kernels

if TYPE_CHECKING:
    from tflite_testing._check.baseline import BaselineGate


def run_model_test(request: ModelTestRequest, session: Session, converted: TestedModel | None = None) -> Result:
    """Tests the request's model, or a candidate that the caller has `converted`, whose failure saves no sample.

    Raises RequestError if the request is wrong. Whatever is wrong with the model is in the result.
    """
    given, reference = request.reference.models.tflite_model, request.reference.describe()
    result = Result(
        name=request.build.test_label or Path(reference if given is None else model_name(given)).name,
        model=f"{request.reference.source.name}, converted" if given is None else model_name(given),
        reference=reference,
        mode=request.conversion.mode.label,
        expected_failure=request.results.expected_failure,
        versions={"rules_tflite": __version__, "numpy": np.__version__},
        samples=SampleInfo(request.reference.inputs.seed),
    )
    with dropping_earlier_evidence(request):
        result = _ModelTest(request, session, follows_up=converted is None).run(result, converted)
    return replace(result, shrink=_shrink_line(request, result) if result.verdict == "fail" else None)


def _shrink_line(request: ModelTestRequest, result: Result) -> str | None:
    """A wrong interface and a vacuous test leave nothing to shrink."""
    red = next(
        (run.delegate for run in result.runs if run.replay or any(one.kind == "run" for one in run.findings)), None
    )
    if red is None and not any(finding.kind == "convert" for finding in result.findings):
        return None
    if macro := request.macro_label:
        return shlex.join(["bazel", "run", f"{macro}.shrink", "--", f"--test={request.build.test_suffix}"])
    return request.shrink_line(red)


def obtain_model(request: ModelTestRequest, session: Session) -> TestedModel:
    """Reads the given model, or converts the source."""
    build = request.build
    if (given := request.reference.models.tflite_model) is None:
        source = OpenSource(request.reference.source)
        conversion = session.convert(source, request.conversion, request.reference.inputs)
        return TestedModel(Flatbuffer.read(conversion.model), source, conversion.facts)
    facts = read_status(build.conversion_status) if build.conversion_status else ConversionFacts()
    return TestedModel(Flatbuffer.read(given), None, facts)


def _is_own_reference(model: Flatbuffer, asked: ReferenceRequest) -> bool:
    """Tells whether the tested file is the reference too, as a TFLite source is if nothing quantizes it."""
    source, given, other = asked.source.model, asked.models.tflite_model, asked.models.reference_tflite_model
    if given is not None and given == other:
        return True
    if source is None or not (asked.is_source or source == other) or not FloatTflite().recognizes(source):
        return False
    return model.has_bytes_of(Flatbuffer.read(source).content)


class _ModelTest:
    def __init__(self, request: ModelTestRequest, session: Session, follows_up: bool = True) -> None:
        """Without `follows_up`, a failure gets no saved sample and no diagnosis."""
        self._follows_up = follows_up
        self._request, self._session, self._devices = request, session, find_devices(request.reference.device)
        if request.results.report_dir:  # So that a wrong folder is refused before the work, not after it.
            request.results.report_dir.mkdir(parents=True, exist_ok=True)
        self._baseline: BaselineGate | None = None
        if request.results.baseline:
            from tflite_testing._check import baseline

            self._baseline = baseline.BaselineGate(request)

    def run(self, result: Result, converted: TestedModel | None) -> Result:
        result = self._with_findings(result, converted)
        return self._baseline.record(result) if self._baseline else result

    def _with_findings(self, result: Result, converted: TestedModel | None) -> Result:
        request, asked = self._request, self._request.reference
        try:
            model, source, facts = converted or obtain_model(request, self._session)
        except ConversionFailed as failure:
            known_bug, log = self._known_fault(failure), self._keep_log(failure)
            failed = Fact("conversion_failed", error=failure.message, known_bug=known_bug, log=log)
            return replace(result, findings=(Finding("convert", "convert", failed),))
        result = replace(result, notes=facts.notes)
        mode, default = request.conversion.mode, request.build.default_mode_model
        if mode.name and default and model.has_bytes_of(default):
            result = replace(result, notes=(*result.notes, Fact("mode_changed_nothing", mode=mode.label)))
        result = replace(result, model_info=ModelInfo(len(model.content), *count_kernels(model), quantized_ends(model)))
        try:
            ignored, cache = request.verdict.ignore_outputs, request.build.reference_cache
            reference = open_reference(self._session.worker(), asked, model, source, ignored, cache)
        except UnrunnableReference as error:
            if not model.has_bytes_of(asked.models.reference_tflite_model or b""):
                raise
            return replace(result, findings=(Finding("run", "run", str(error)),))  # The model is its own reference.
        except ModelError as finding:  # It is random, or saved in a way that no conversion survives.
            return replace(result, findings=(Finding(finding.kind, "reference", finding.message),))
        binding = reference.binding
        if _is_own_reference(model, asked):
            result = replace(result, caveats=(Fact("compared_with_itself"),))
        result = replace(
            result,
            versions=result.versions | reference.versions,
            notes=(*result.notes, *binding.notes, *reference.notes),
            findings=tuple(binding.differences),
        )
        # A lone signature is paired whatever its key, but not if the user has asked for it by name.
        lacking = [key for key in asked.source.signatures if model.has_signatures and key not in model.entries]
        if lacking or not binding.runnable:
            notes = tuple(note for note in result.notes if note != binding.renaming)
            findings = (*result.findings, *(missing_signature(key, model.entries) for key in lacking))
            return replace(result, notes=notes, findings=tuple(dict.fromkeys(findings)))
        result = replace(result, expected_failure=with_full_names(result.expected_failure, binding.signatures.values()))
        checker = Checker(request, self._session, reference, source, self._passes_every_gate)
        pipeline = replace(checker.pipeline, baseline=self._baseline, expected=result.expected_failure)
        for device in self._devices:
            check = pipeline.check(model, reference, device)
            if not result.runs:  # The same for every device.
                schedule, notes = (
                    reference.schedule,
                    (*result.notes, *sample_notes(check.comparison, reference, asked.run)),
                )
                samples = SampleInfo(asked.inputs.seed, schedule.count_samples(), drawn_ranges(schedule))
                result = replace(result, samples=samples, notes=notes)
            result = self._with_check(result, check, checker)
        on_calibration = calibration_caveats(facts, asked.inputs.calibration_data, reference.schedule, result.runs)
        unverified = () if result.all_findings() else unverified_outputs(result.runs)
        return replace(result, caveats=(*result.caveats, *unverified, *on_calibration))

    def _passes_every_gate(self, options: ConversionOptions, converted: TestedModel) -> bool:
        """Runs the whole test as it would be with other conversion options, and writes nothing."""
        request = self._request.converted_with(options)
        requests = [request]
        if request.macro_label:  # Its other tests get the same options.
            on_host = replace(request.reference.device, delegate=None, targets=TargetOptions())
            requests.append(
                replace(request, reference=replace(request.reference, device=on_host), results=ResultOptions())
            )
        blank = Result(name="", model="", reference="", mode="")
        return all(_ModelTest(one, self._session, follows_up=False).run(blank, converted).passed for one in requests)

    def _known_fault(self, failure: ConversionFailed) -> Sequence[Statement]:
        """A failure that is expected is not looked into."""
        from tflite_testing._diagnose.explain import behind_conversion_error

        results, source = self._request.results, self._request.reference.source
        if not results.diagnose or results.expected_failure or source.model is None:
            return []
        return behind_conversion_error(failure, self._session, OpenSource(source))

    def _keep_log(self, failure: ConversionFailed) -> Statement:
        """Saves the converter's whole log, and says where."""
        build, path = self._request.build, conversion_log_path(self._request)
        try:
            write_text(path, build.conversion_log.read_text(errors="replace") if build.conversion_log else failure.log)
        except OSError as error:
            return not_saved("The whole log", error)
        in_outputs = bool(build.test_label)
        return Fact("log_saved", path=path.name if in_outputs else str(path), in_test_outputs=in_outputs)

    def _with_check(self, result: Result, check: Check, checker: Checker) -> Result:
        findings = tuple(dict.fromkeys([*result.findings, *filter(None, [check.comparison.vacuous])]))
        run = check.result()
        if check.comparison.findings() and self._follows_up:
            from tflite_testing._modeltest.follow_up import follow_up  # A passing test has no use for it.

            run = follow_up(self._request, check, checker, result)
        if self._request.results.report_dir:  # Only the reports show these.
            run = replace(run, outputs=tuple(with_sample_sources(one, check.reference.schedule) for one in run.outputs))
            if check.passed and not any(one.error_by_layer for one in result.runs):
                run = replace(run, error_by_layer=checker.errors_by_layer(check))
        run = replace(run, notes=(*run.notes, *audit_notes(check, run.diagnosis)))
        versions = result.versions | ({"runtime": run.runtime} if run.runtime else {})
        return replace(result, findings=findings, runs=(*result.runs, run), versions=versions)
