"""A model test from end to end: get the model and its reference, check it on each device, and reach a verdict."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tflite_testing import __version__
from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import write_text
from tflite_testing._base.modes import BUILTIN
from tflite_testing._base.results import Diagnosis, Finding, Result, RunResult
from tflite_testing._check.session import Check, Session
from tflite_testing._convert.errors import ConversionFailed
from tflite_testing._convert.status import read_status
from tflite_testing._devices.table import find_devices
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._model.numerics import count_kernels, is_rounded
from tflite_testing._modeltests.baseline import Baseline, figures_of
from tflite_testing._modeltests.notes import caveats, drawn_ranges
from tflite_testing._modeltests.request import ModelTestRequest
from tflite_testing._modeltests.verdict import decide, excuses, with_full_names
from tflite_testing._reference.binding import missing_signature
from tflite_testing._reference.reference import Reference, open_reference
from tflite_testing._reference.request import UnrunnableReference, model_name
from tflite_testing._source.load import OpenSource

if TYPE_CHECKING:
    from tflite_testing._check.audit.auditor import Auditor

_ROUNDING_ALONE = (
    "Rounding alone, with each tensor's clipping to its range, does this: "
    "the constants, the wiring and the ops are right."
)


def run_model_test(request: ModelTestRequest, session: Session) -> Result:
    """Raises RequestError if the request is wrong. Whatever is wrong with the model is in the result."""
    given, reference = request.reference.models.tflite_model, request.reference.describe()
    result = Result(
        name=request.build.test_label or Path(reference if given is None else model_name(given)).name,
        model=f"{request.reference.source.name}, converted" if given is None else model_name(given),
        reference=reference,
        mode=request.conversion.mode.label,
        expected_failure=request.results.expected_failure,
        versions={"rules_tflite": __version__, "numpy": np.__version__},
        seed=request.reference.inputs.seed,
    )
    result = _ModelTest(request, session).complete(result)
    return replace(result, verdict=decide(result))


class _ModelTest:
    def __init__(self, request: ModelTestRequest, session: Session) -> None:
        self._request, self._session, self._devices = request, session, find_devices(request.reference.device)
        if request.results.report_dir:  # So that a wrong folder is refused before the work, not after it.
            request.results.report_dir.mkdir(parents=True, exist_ok=True)
        path, label = request.results.baseline, request.build.test_label
        macro = label and label.removesuffix(f"_{request.build.test_suffix}")
        self._plain: tuple[Flatbuffer, Reference] | None = None
        self._how_to_update = how_to_update = f"run `bazel run {macro}.update`" if macro else "add --update_baseline"
        self._baseline = Baseline(path, how_to_update) if path and request.reference.run.replay is None else None

    def complete(self, result: Result) -> Result:
        request, asked = self._request, self._request.reference
        try:
            model, source, notes = self._obtain_model()
        except ConversionFailed as failure:
            return replace(result, findings=(Finding("convert", f"{failure.message}{self._keep_log(failure)}"),))
        kernels, quantized_kernels = count_kernels(model)
        result = replace(result, kernels=kernels, quantized_kernels=quantized_kernels, notes=notes)
        try:
            ignored, cache = request.verdict.ignore_outputs, request.build.reference_cache
            reference = open_reference(self._session.worker(), asked, model, source, ignored, cache)
        except UnrunnableReference as error:
            if not model.has_bytes_of(asked.models.reference_tflite_model or b""):
                raise
            return replace(result, findings=(Finding("run", error.args[0]),))  # The model is its own reference.
        binding = reference.binding
        result = replace(
            result,
            versions=result.versions | ({"tensorflow": release} if (release := reference.tensorflow_version) else {}),
            notes=(*result.notes, *binding.notes, *reference.notes),
            findings=tuple(binding.differences),
        )
        # A lone signature is paired whatever its key, but not if the user has asked for it by name.
        lacking = [key for key in asked.source.signatures if model.has_signatures and key not in model.entries]
        if lacking or not binding.runnable:
            notes = tuple(note for note in result.notes if not note.startswith("The keys differ"))
            findings = (*result.findings, *(missing_signature(key, model.entries) for key in lacking))
            return replace(result, notes=notes, findings=tuple(dict.fromkeys(findings)))
        result = replace(result, expected_failure=with_full_names(result.expected_failure, binding.signatures.values()))
        auditor = None
        for device in self._devices:
            check = self._session.check(model, reference, device, request.verdict)
            if request.verdict.audit and not check.recording.failure and is_rounded(model):
                auditor = auditor or self._auditor(model, reference.source or source)
                check = auditor.audited(check, request.verdict)
            result = self._with_check(result, check)
        return result

    def _auditor(self, model: Flatbuffer, source: OpenSource | None) -> "Auditor":
        from tflite_testing._check.audit.auditor import Auditor

        float_model = self._float_model(source)
        if isinstance(float_model, Flatbuffer) and model.has_bytes_of(float_model.content[:]):
            float_model = "there is no other form of the model to hold them to"
        return Auditor(self._session, model, float_model, self._request.reference)

    def _float_model(self, source: OpenSource | None) -> Flatbuffer | str:
        """Or the reason why there is none."""
        request, built = self._request, self._request.build.float_model
        unconvertible = "the source does not convert without quantization"
        if (other := request.reference.models.reference_tflite_model) is not None:
            return Flatbuffer.read(other)
        if request.reference.source.tensorflow_model is None:
            return "there is neither a source nor a float file"
        if built:
            return Flatbuffer.read(built) if built.stat().st_size else unconvertible
        try:
            source, options = source or OpenSource(request.reference.source), request.conversion.in_float()
            return Flatbuffer.read(self._session.convert(source, options, request.reference.inputs).model)
        except (ConversionFailed, RequestError):
            return unconvertible

    def _obtain_model(self) -> tuple[Flatbuffer, OpenSource | None, tuple[str, ...]]:
        """With the source if that was loaded for it, and the notes on its conversion."""
        request, build, mode = self._request, self._request.build, self._request.conversion.mode
        if (given := request.reference.models.tflite_model) is None:
            source = OpenSource(request.reference.source)
            conversion = self._session.convert(source, request.conversion, request.reference.inputs)
            return Flatbuffer.read(conversion.model), source, conversion.notes
        notes = read_status(build.conversion_status) if build.conversion_status else ()
        model = Flatbuffer.read(given)
        if mode.name and build.default_mode_model and model.has_bytes_of(build.default_mode_model):
            notes += (f"The mode {mode.label} changed nothing: these are the default mode's bytes.",)
        return model, None, notes

    def _keep_log(self, failure: ConversionFailed) -> str:
        """Saves the converter's whole log, and gives the sentence that says where."""
        build, folder = self._request.build, self._request.results.report_dir
        path = (folder or Path(tempfile.mkdtemp(prefix="tflite_testing_log_"))) / "conversion.log"
        write_text(path, build.conversion_log.read_text(errors="replace") if build.conversion_log else failure.log)
        place = f"{path.name}, among the test's outputs in bazel-testlogs" if build.test_label else path
        return f"\nThe whole log is in {place}"

    def _with_check(self, result: Result, check: Check) -> Result:
        if not result.runs:  # The same for every device.
            plan, vacuous = check.reference.plan, check.judgement.vacuous
            result = replace(
                result,
                samples=plan.count_samples(),
                ranges=drawn_ranges(plan),
                findings=(*result.findings, *([vacuous] if vacuous else [])),
                notes=(*result.notes, *caveats(check.judgement, check.reference, self._request.reference.run)),
            )
        is_ruined = check.judgement.findings() and check.audit and check.audit.passed and not check.audit.not_audited
        check, notes = self._against_baseline(check)
        notes += (_ROUNDING_ALONE,) if is_ruined else ()
        run = self._followed_up(check, result.runs[0].diagnosis if result.runs else None, result.expected_failure)
        versions = result.versions | ({"runtime": run.runtime} if run.runtime else {})
        return replace(result, runs=(*result.runs, replace(run, notes=run.notes + notes)), versions=versions)

    def _against_baseline(self, check: Check) -> tuple[Check, tuple[str, ...]]:
        request, outputs = self._request, check.judgement.outputs
        if self._baseline is None or not outputs:
            return check, ()
        device = "" if check.device.name == BUILTIN else f"_{Path(check.device.name).stem}"
        test = request.build.test_suffix or f"{request.conversion.mode.label}{device}"
        if request.results.update_baseline:
            self._baseline.update(test, outputs)
            return check, (f"Recorded as {test} in the baseline {request.results.baseline}.",)
        idle = (
            ()
            if any(map(figures_of, outputs))
            else ("The baseline checked nothing here: no output has a figure of quality.",)
        )
        if test not in self._baseline.plain_tests:
            return check.with_outputs(self._baseline.check(test, outputs, outputs)), idle
        measured = self._session.check(*self._on_plain_samples(check), check.device, request.verdict).judgement.outputs
        note = "The baseline is of version 1, so its figures were measured again on that version's samples. "
        note += f"To spare that, {self._how_to_update}."
        return check.with_outputs(self._baseline.check(test, outputs, measured or outputs)), (*idle, note)

    def _on_plain_samples(self, check: Check) -> tuple[Flatbuffer, Reference]:
        """A model that we have calibrated on synthetic samples is calibrated on the plain ones."""
        if self._plain is None:
            request, model, source = self._request, check.model, check.reference.source
            asked = replace(request.reference, inputs=replace(request.reference.inputs, plain=True))
            is_ours = asked.models.tflite_model is None or request.build.conversion_status
            if is_ours and request.conversion.under_mode().calibrates and not asked.inputs.calibration_data:
                source = source or OpenSource(asked.source)
                model = Flatbuffer.read(self._session.convert(source, request.conversion, asked.inputs).model)
            ignored = request.verdict.ignore_outputs
            self._plain = model, open_reference(self._session.worker(), asked, model, source, ignored)
        return self._plain

    def _followed_up(self, check: Check, earlier: Diagnosis | None, expected: Finding | None) -> RunResult:
        """Saves the failing sample, and looks for the cause unless the failure is a known one."""
        options, call = self._request.results, check.recording.failed_call or check.audit_call
        call = call or check.judgement.failing_call()
        if call is None or options.update_baseline:
            return check.result()
        # Imported here, since a passing test has no use for them.
        from tflite_testing._debug.explain import explain
        from tflite_testing._modeltests.replay import save_failing_sample

        plan, diagnosis = check.reference.plan.up_to(call), None
        replay = save_failing_sample(self._request, check, plan)
        is_known = all(excuses(expected, finding) for finding in check.judgement.findings())
        if options.diagnose and not is_known and not check.recording.failure:
            # The first device's fault, seen again, needs no second search.
            seen = earlier and earlier.cause in ("conversion", "quantization", "swapped outputs")
            if check.diagnosis or seen:
                diagnosis = check.diagnosis or earlier
            elif check.in_float:
                diagnosis = explain(check.in_float, plan, self._session)[1]
            else:
                check, diagnosis = explain(check, plan, self._session)
        return replace(check.result(), diagnosis=diagnosis, replay=replay)
