"""Gives the pipeline and the diagnosis what only a model test has: a source to convert again."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from tflite_testing._check.pipeline import Pipeline
from tflite_testing._check.request import ModelTestRequest
from tflite_testing._convert.status import ConversionFacts
from tflite_testing._core.errors import ConversionFailed, Crash, DeviceUnavailable, Killed, ModelError, RequestError
from tflite_testing._core.results import Diagnosis, LayerError
from tflite_testing._devices.protocol import Device
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._reference.reference import Reference
from tflite_testing._run.session import Check, Session
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.child import WorkerError

if TYPE_CHECKING:
    from tflite_testing._diagnose.explain import Explainer


class TestedModel(NamedTuple):
    """A converted model, with its source if that was loaded for the conversion."""

    model: Flatbuffer
    source: OpenSource | None
    facts: ConversionFacts


class Checker:
    """A passing test has no use for the diagnosis, so that is imported late.

    A workaround is offered only if `passes_every_gate` confirms it.
    """

    def __init__(
        self,
        request: ModelTestRequest,
        session: Session,
        reference: Reference,
        source: OpenSource | None,
        passes_every_gate: Callable[[ConversionOptions, TestedModel], bool] | None = None,
    ) -> None:
        self._passes_every_gate = passes_every_gate
        self._request, self._session, self._reference = request, session, reference
        has_source = request.reference.source.model is not None
        self._source = reference.source or source or (OpenSource(request.reference.source) if has_source else None)
        if request.verdict.accuracy.is_asked and not reference.schedule.labels and not request.reference.run.replay:
            raise RequestError(
                "metric, max_accuracy_drop and min_accuracy need the true answers. Name their array of input_data as "
                "labels, or give pictures in a folder for each class."
            )
        self._form: Flatbuffer | str | None = None
        self.pipeline = Pipeline(session, request.reference, request.verdict, self._float_model, self._locate_wiring)

    def check(self, model: Flatbuffer, device: Device, reference: Reference | None = None) -> Check:
        return self.pipeline.check(model, reference or self._reference, device)

    def errors_by_layer(self, check: Check) -> tuple[LayerError, ...]:
        """If an audit has needed the float form already."""
        if not isinstance(self._form, Flatbuffer) or not check.audit or not check.device.on_host:
            return ()
        from tflite_testing._diagnose.layer_errors import errors_by_layer

        return errors_by_layer(self._session, check, self._form)

    def explainer(self, check: Check) -> "Explainer":
        from tflite_testing._diagnose.advice import Converter
        from tflite_testing._diagnose.context import Originals
        from tflite_testing._diagnose.explain import Explainer

        request = self._request

        def float_model() -> Flatbuffer | None:
            if request.converts and not is_rounded(check.model) and request.reference.is_source:
                return None  # It is its own.
            return form if isinstance(form := self._float_model(check.model), Flatbuffer) else None

        options = request.conversion if request.converts else None
        retest, in_macro = functools.partial(self._retest, check.device), bool(request.macro_label and options)
        converter = Converter(retest, options, in_macro) if self._source and self._passes_every_gate else None
        has_data = bool(request.reference.inputs.calibration_data)
        return Explainer(self._session, Originals(self._source, float_model), converter, has_data)

    def _float_model(self, model: Flatbuffer) -> Flatbuffer | str:
        """Or the reason why there is none."""
        self._form = self._form or self._find_float_form(is_rounded(model))
        return self._form

    def _find_float_form(self, is_quantized: bool) -> Flatbuffer | str:
        asked, built = self._request.reference, self._request.build.float_model
        if (other := asked.models.reference_tflite_model) is not None:
            return Flatbuffer.read(other)
        if self._source is None:
            return "there is neither a source nor a float file"
        unconvertible = "the source does not convert without quantization"
        if built and is_quantized:  # Else the build has not tried.
            return Flatbuffer.read(built) if built.stat().st_size else unconvertible
        try:
            options = self._request.conversion.in_float()
            return Flatbuffer.read(self._session.convert(self._source, options, asked.inputs).model)
        except (ConversionFailed, RequestError):
            return unconvertible

    def _locate_wiring(self, check: Check, float_model: Flatbuffer) -> tuple[Diagnosis, int | None, float]:
        from tflite_testing._diagnose.explain import locate_structure_error

        return locate_structure_error(self._session, check, float_model)

    def _retest(self, device: Device, options: ConversionOptions) -> Check | None:
        """Returns the check of another conversion on this device, if that conversion passes the whole test."""
        assert self._source is not None and self._passes_every_gate is not None
        asked = self._request.reference
        try:
            conversion = self._session.convert(self._source, options, asked.inputs)
            model = Flatbuffer.read(conversion.model)
            reference = self._reference.for_conversion(asked, model, self._reference.schedule)
            # This reference is at hand, so most conversions are ruled out before the whole test records its own.
            if reference.binding.differences or not (check := self.check(model, device, reference)).passed:
                return None
            converted = TestedModel(model, self._source, conversion.facts)
            return check if self._passes_every_gate(options, converted) else None
        except (ModelError, RequestError, Crash, Killed, WorkerError, DeviceUnavailable):  # The verdict stands.
            return None
