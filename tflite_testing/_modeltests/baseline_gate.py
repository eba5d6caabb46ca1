"""Holds a model test's checks to its baseline, or records them there."""

from dataclasses import replace
from pathlib import Path

from tflite_testing._base.modes import BUILTIN
from tflite_testing._check.session import Check, Session
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._modeltests.baseline import Baseline, figures_of
from tflite_testing._modeltests.request import ModelTestRequest
from tflite_testing._reference.reference import Reference, open_reference
from tflite_testing._source.load import OpenSource


class BaselineGate:
    def __init__(self, request: ModelTestRequest, session: Session) -> None:
        self._request, self._session = request, session
        path, macro = request.results.baseline, request.macro_label
        self._how_to_update = f"run `bazel run {macro}.update`" if macro else "add --update_baseline"
        self._baseline = Baseline(path, self._how_to_update) if path and request.reference.run.replay is None else None
        self._plain: tuple[Flatbuffer, Reference] | None = None

    def apply(self, check: Check) -> tuple[Check, tuple[str, ...]]:
        """With notes."""
        request, outputs = self._request, check.judgement.outputs
        if self._baseline is None or not outputs:
            return check, ()
        device = "" if check.device.name == BUILTIN else f"_{Path(check.device.name).stem}"
        test = request.build.test_suffix or f"{request.conversion.mode.label}{device}"
        if request.results.update_baseline:
            self._baseline.update(test, outputs)
            return check, (f"Recorded as {test} in the baseline {request.results.baseline}.",)
        has_figures = any(map(figures_of, outputs))
        idle = () if has_figures else ("The baseline checked nothing here: no output has a figure of quality.",)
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
            if request.converts and request.conversion.under_mode().calibrates and not asked.inputs.calibration_data:
                source = source or OpenSource(asked.source)
                model = Flatbuffer.read(self._session.convert(source, request.conversion, asked.inputs).model)
            ignored = request.verdict.ignore_outputs
            self._plain = model, open_reference(self._session.worker(), asked, model, source, ignored)
        return self._plain
