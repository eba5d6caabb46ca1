"""A model test from end to end: get the model and its reference, check it on each device, and reach a verdict."""

import hashlib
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
from tflite_testing._core.binding import missing_signature
from tflite_testing._core.errors import ConversionFailed, ModelError
from tflite_testing._core.files import not_saved, write_text
from tflite_testing._core.findings import Fact, Finding, Statement
from tflite_testing._core.results import ModelInfo, Result, SampleInfo
from tflite_testing._devices.table import find_devices
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._frameworks.tflite.framework import FloatTflite
from tflite_testing._modeltest.checker import Checker, TestedModel
from tflite_testing._modeltest.layouts import require_settled_layouts
from tflite_testing._modeltest.notes import (
    audit_notes,
    calibration_caveats,
    calibration_notes,
    quantized_io,
    sample_info,
    sample_notes,
    unverified_outputs,
    with_sample_sources,
)
from tflite_testing._modeltest.overlay import remove_old_overlays
from tflite_testing._modeltest.replay import conversion_log_path, removing_stale_samples
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import ResultOptions, TargetOptions
from tflite_testing._reference.reference import open_reference
from tflite_testing._reference.request import ReferenceRequest, UnrunnableReference, model_name
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import count_kernels, keeps_state

if TYPE_CHECKING:
    from tflite_testing._check.baseline import BaselineGate


def run_model_test(request: ModelTestRequest, session: Session, converted: TestedModel | None = None) -> Result:
    """Runs a whole model test, and returns its result.

    With `converted`, it tests that model instead of the request's, and a failure gets no saved sample and no diagnosis.
    Raises RequestError for a usage error. Any problem with the model is a finding in the result.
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
    remove_old_overlays(request)
    with removing_stale_samples(request):
        result = _ModelTest(request, session, follows_up=converted is None).run(result, converted)
    return result if result.verdict == "fail" else replace(result, shrink=None)


def _shrink_line(request: ModelTestRequest, device: str | None = None) -> str:
    """Returns the command that shrinks the failure on `device`, or a failed conversion."""
    if macro := request.macro_label:
        return shlex.join(["bazel", "run", f"{macro}.shrink", "--", f"--test={request.build.test_suffix}"])
    return request.shrink_line(device)


def _is_tflite(source: Path | bytes | None) -> bool:
    return source is not None and FloatTflite().recognizes(source)


def obtain_model(request: ModelTestRequest, session: Session) -> TestedModel:
    """Returns the model to test: the given TFLite file, or else a new conversion of the source."""
    build = request.build
    if (given := request.reference.models.tflite_model) is None:
        source = OpenSource(request.reference.source)
        conversion = session.convert(source, request.conversion, request.reference.inputs)
        return TestedModel(Flatbuffer.read(conversion.model), source, conversion.facts)
    facts = read_status(build.conversion_status) if build.conversion_status else ConversionFacts()
    return TestedModel(Flatbuffer.read(given), None, facts)


def _is_own_reference(model: Flatbuffer, reference_request: ReferenceRequest) -> bool:
    """Returns whether the tested file is also the reference, as a TFLite source is if nothing quantizes it."""
    source, given, other = (
        reference_request.source.model,
        reference_request.models.tflite_model,
        reference_request.models.reference_tflite_model,
    )
    if given is not None and given == other:
        return True
    if source is None or not (reference_request.is_source or source == other) or not _is_tflite(source):
        return False
    return model.has_bytes_of(Flatbuffer.read(source).content)


class _ModelTest:
    """One run of a model test. Without `follows_up`, a failure gets no saved sample and no diagnosis."""

    def __init__(self, request: ModelTestRequest, session: Session, follows_up: bool = True) -> None:
        self._follows_up = follows_up
        self._request, self._session, self._devices = request, session, find_devices(request.reference.device)
        if request.results.report_dir:  # Fails early if the folder cannot be created.
            request.results.report_dir.mkdir(parents=True, exist_ok=True)
        self._baseline: BaselineGate | None = None
        if request.results.baseline:
            from tflite_testing._check import baseline

            self._baseline = baseline.BaselineGate(request)

    def run(self, result: Result, converted: TestedModel | None) -> Result:
        result = self._with_findings(result, converted)
        return self._baseline.record(result) if self._baseline else result

    def _with_findings(self, result: Result, converted: TestedModel | None) -> Result:
        """Gets the model and its reference, checks the model on each device, and adds all that to `result`."""
        request, reference_request = self._request, self._request.reference
        try:
            model, source, facts = converted or obtain_model(request, self._session)
        except ConversionFailed as failure:
            known_bug, log = self._known_bug(failure), self._save_log(failure)
            failed = Fact("conversion_failed", error=failure.message, known_bug=known_bug, log=log)
            # A reproducer runs a framework's converter, and has no quantizer of ours.
            can_shrink = not request.conversion.recipe and not _is_tflite(reference_request.source.model)
            shrink = _shrink_line(request) if can_shrink else None
            return replace(result, findings=(Finding("convert", "convert", failed),), shrink=shrink)
        result = replace(result, notes=facts.notes)
        mode, default = request.conversion.mode, request.build.default_mode_model
        if mode.name and default and model.has_bytes_of(default):
            result = replace(result, notes=(*result.notes, Fact("mode_changed_nothing", mode=mode.label)))
        digest = None if model.weight_files else hashlib.sha256(model.content).hexdigest()
        about = ModelInfo(len(model.content), *count_kernels(model), quantized_io(model), digest)
        result = replace(result, model_info=about)
        try:
            ignored, cache = request.verdict.ignore_outputs, request.build.reference_cache
            reference = open_reference(self._session.worker(), reference_request, model, source, ignored, cache)
        except UnrunnableReference as error:
            if not model.has_bytes_of(reference_request.models.reference_tflite_model or b""):
                raise
            return replace(result, findings=(Finding("run", "run", error.args[0]),))  # The model is its own reference.
        except ModelError as error:  # The reference is random, or saved in a way that cannot be converted.
            return replace(result, findings=(Finding(error.kind, "reference", error.message),))
        binding = reference.binding
        if _is_own_reference(model, reference_request):
            result = replace(result, caveats=(Fact("compared_with_itself"),))
        result = replace(
            result,
            versions=result.versions | reference.versions,
            notes=(*result.notes, *binding.notes, *reference.notes),
            findings=tuple(binding.differences),
        )
        # A model's only signature is paired whatever its key, unless the user asked for a signature by name.
        missing = [
            key for key in reference_request.source.signatures if model.has_signatures and key not in model.entries
        ]
        if missing or not binding.runnable:
            notes = tuple(note for note in result.notes if note != binding.renaming)
            findings = (*result.findings, *(missing_signature(key, model.entries) for key in missing))
            return replace(result, notes=notes, findings=tuple(dict.fromkeys(findings)))
        if reference.variables and not keeps_state(model):  # Outputs may take longer to show it than any test runs.
            from tflite_testing._diagnose.explain import known_bug_behind_lost_state

            lost = Fact("state_is_lost", variables=reference.variables, known_bug=known_bug_behind_lost_state())
            return replace(result, findings=(*result.findings, Finding("mismatch", "bind", lost)))
        if reference.too_large_examples:
            unfit = [
                Fact("example_does_not_fit", name=name, value=value)
                for name, value in reference.too_large_examples.items()
            ]
            return replace(result, findings=(*result.findings, *(Finding("mismatch", "bind", fact) for fact in unfit)))
        result = replace(result, expected_failure=with_full_names(result.expected_failure, binding.signatures.values()))
        checker = Checker(request, self._session, reference, source, self._passes_whole_test)
        pipeline = replace(checker.pipeline, baseline=self._baseline, expected=result.expected_failure)
        for device in self._devices:
            check = pipeline.check(model, reference, device)
            if not result.runs and not check.passed and not request.converts:
                require_settled_layouts(self._session, check)
            if not result.runs:  # The notes on the samples are the same for every device.
                notes = (*result.notes, *sample_notes(check.comparison, reference, reference_request.run))
                result = replace(result, notes=notes)
            if not result.runs or check.used_searched_samples:
                result = replace(result, samples=sample_info(reference, reference_request.inputs.seed, check))
            result = self._with_check(result, check, checker)
        on_calibration = calibration_caveats(
            facts, reference_request.inputs.calibration_data, reference.schedule, result.runs
        )
        unverified = () if result.all_findings() else unverified_outputs(result.runs)
        return replace(result, caveats=(*result.caveats, *unverified, *on_calibration))

    def _passes_whole_test(self, options: ConversionOptions, converted: TestedModel) -> bool:
        """Returns whether the whole test would pass with other conversion options. It writes no report."""
        request = self._request.converted_with(options)
        requests = [request]
        if request.macro_label:  # The macro's other tests would get the same options, so they must pass too.
            on_host = replace(request.reference.device, delegate=None, targets=TargetOptions())
            requests.append(
                replace(request, reference=replace(request.reference, device=on_host), results=ResultOptions())
            )
        blank = Result(name="", model="", reference="", mode="")
        return all(
            _ModelTest(variant, self._session, follows_up=False).run(blank, converted).passed for variant in requests
        )

    def _known_bug(self, failure: ConversionFailed) -> Sequence[Statement]:
        """Returns what is known about the bug behind a conversion failure. An expected failure is not diagnosed."""
        from tflite_testing._diagnose.explain import known_bug_behind_conversion_error

        results, source = self._request.results, self._request.reference.source
        if not results.diagnose or results.expected_failure or source.model is None:
            return []
        return known_bug_behind_conversion_error(failure, self._session, OpenSource(source))

    def _save_log(self, failure: ConversionFailed) -> Statement:
        """Saves the converter's whole log, and returns a statement of where it is."""
        build, path = self._request.build, conversion_log_path(self._request)
        try:
            write_text(path, build.conversion_log.read_text(errors="replace") if build.conversion_log else failure.log)
        except OSError as error:
            return not_saved("The whole log", error)
        in_outputs = bool(build.test_label)
        return Fact("log_saved", path=path.name if in_outputs else str(path), in_test_outputs=in_outputs)

    def _with_check(self, result: Result, check: Check, checker: Checker) -> Result:
        """Adds one device's check to the result, with its follow-up if it failed."""
        findings = tuple(dict.fromkeys([*result.findings, *filter(None, [check.comparison.vacuous])]))
        run = check.result()
        if check.comparison.findings() and self._follows_up:
            from tflite_testing._modeltest.follow_up import (  # A passing test does not need it.
                follow_up,
                is_worth_shrinking,
            )

            run = follow_up(self._request, check, checker, result)
            if not result.shrink and is_worth_shrinking(self._request, check, run):
                result = replace(result, shrink=_shrink_line(self._request, run.delegate))
        if self._request.results.report_dir:  # Only the report files show these.
            run = replace(
                run, outputs=tuple(with_sample_sources(output, check.reference.schedule) for output in run.outputs)
            )
            if check.passed and not any(earlier.error_by_layer for earlier in result.runs):
                run = replace(run, error_by_layer=checker.errors_by_layer(check))
        run = replace(run, notes=(*run.notes, *audit_notes(check, run.diagnosis), *calibration_notes(check)))
        versions = result.versions | ({"runtime": run.runtime} if run.runtime else {})
        return replace(result, findings=findings, runs=(*result.runs, run), versions=versions)
