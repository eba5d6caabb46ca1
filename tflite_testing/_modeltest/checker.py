"""Connects the pipeline and the diagnosis to a model test's source, which they need to convert it again."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tflite_testing._check.pipeline import Pipeline
from tflite_testing._check.request import ModelTestRequest
from tflite_testing._convert.status import ConversionFacts
from tflite_testing._core.binding import bind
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
    from tflite_testing._diagnose.explain import CheckDiagnoser


class TestedModel(NamedTuple):
    """A converted model, with its source if that was loaded for the conversion."""

    model: Flatbuffer
    source: OpenSource | None
    facts: ConversionFacts


class Checker:
    """Checks models against one test's reference, and creates the explainer that diagnoses a failure.

    `passes_whole_test` says whether the whole test would pass with another conversion. A workaround is suggested only
    if that confirms it. The diagnosis is imported late, since a passing test does not need it.
    """

    def __init__(
        self,
        request: ModelTestRequest,
        session: Session,
        reference: Reference,
        source: OpenSource | None,
        passes_whole_test: Callable[[ConversionOptions, TestedModel], bool] | None = None,
    ) -> None:
        self._passes_whole_test = passes_whole_test
        self._request, self._session, self._reference = request, session, reference
        has_source = request.reference.source.model is not None
        self._source = reference.source or source or (OpenSource(request.reference.source) if has_source else None)
        if request.verdict.accuracy.is_asked and not reference.schedule.labels and not request.reference.run.replay:
            raise RequestError(
                "metric, max_accuracy_drop and min_accuracy need labels. Set labels to the name of the array in "
                "input_data that holds them, or give images in one folder for each class."
            )
        self._cached_float_model: Flatbuffer | str | None = None
        self.pipeline = Pipeline(session, request.reference, request.verdict, self._float_model, self._locate_wrong_op)

    def check(self, model: Flatbuffer, device: Device, reference: Reference | None = None) -> Check:
        """Runs the pipeline on a model and a device, against `reference` or else the test's own reference."""
        return self.pipeline.check(model, reference or self._reference, device)

    def errors_by_layer(self, check: Check) -> tuple[LayerError, ...]:
        """Returns each layer's error against the float model, for an audited check on the host; otherwise nothing."""
        if not isinstance(self._cached_float_model, Flatbuffer) or not check.audit or not check.device.on_host:
            return ()
        from tflite_testing._diagnose.layer_errors import errors_by_layer

        return errors_by_layer(self._session, check, self._cached_float_model)

    def diagnoser(self, check: Check) -> "CheckDiagnoser":
        """Returns the object that diagnoses a failed check, and that tries workarounds if there is a source."""
        from tflite_testing._diagnose.advice import Converter
        from tflite_testing._diagnose.context import Originals
        from tflite_testing._diagnose.explain import CheckDiagnoser

        request = self._request

        def float_model() -> Flatbuffer | None:
            if request.converts and not is_rounded(check.model) and request.reference.is_source:
                return None  # The tested model is the float model.
            return found if isinstance(found := self._float_model(check.model), Flatbuffer) else None

        options = request.conversion if request.converts else None
        retest, in_macro = functools.partial(self._retest, check.device), bool(request.macro_label and options)
        converter = Converter(retest, options, in_macro) if self._source and self._passes_whole_test else None
        has_data = bool(request.reference.inputs.calibration_data)
        return CheckDiagnoser(self._session, Originals(self._source, float_model), converter, has_data)

    def _float_model(self, model: Flatbuffer) -> Flatbuffer | str:
        """Returns the float model, or a string that says why it is unavailable. The answer is cached."""
        self._cached_float_model = self._cached_float_model or self._find_float_model(is_rounded(model))
        return self._cached_float_model

    def _find_float_model(self, is_quantized: bool) -> Flatbuffer | str:
        reference_request, built = self._request.reference, self._request.build.float_model
        if (other := reference_request.models.reference_tflite_model) is not None:
            return Flatbuffer.read(other)
        if self._source is None:
            return "there is neither a source model nor a float TFLite model"
        unconvertible = "the source does not convert without quantization"
        links = self._reference.binding.links.values()
        channels_last = tuple(sorted(name for link in links for name in link.channels_last))
        if built and is_quantized:  # The build converts to float only if a model is quantized.
            if not built.stat().st_size:
                return unconvertible
            binding = bind(
                self._reference.binding.signatures, (found := Flatbuffer.read(built)).signatures(), False, True
            )
            if [link.moved for link in binding.links.values()] == [link.moved for link in links]:
                return found
        try:
            options = replace(self._request.conversion.in_float(), channels_last=channels_last)
            return Flatbuffer.read(self._session.convert(self._source, options, reference_request.inputs).model)
        except (ConversionFailed, RequestError):
            return unconvertible

    def _locate_wrong_op(self, check: Check, float_model: Flatbuffer) -> tuple[Diagnosis, int | None, float]:
        from tflite_testing._diagnose.explain import locate_structure_error

        return locate_structure_error(self._session, check, float_model)

    def _retest(self, device: Device, options: ConversionOptions) -> Check | None:
        """Converts with other options, and returns the check on this device, or None unless the whole test passes."""
        assert self._source is not None and self._passes_whole_test is not None
        reference_request = self._request.reference
        try:
            conversion = self._session.convert(self._source, options, reference_request.inputs)
            model = Flatbuffer.read(conversion.model)
            reference = self._reference.for_conversion(reference_request, model, self._reference.schedule)
            # The existing reference rules out most conversions cheaply, before the whole test computes a new one.
            if reference.binding.differences or not (check := self.check(model, device, reference)).passed:
                return None
            converted = TestedModel(model, self._source, conversion.facts)
            return check if self._passes_whole_test(options, converted) else None
        except (ModelError, RequestError, Crash, Killed, WorkerError, DeviceUnavailable):  # Keeps the verdict.
            return None
