"""Finds the float form to which a model test's audit holds a quantized model."""

from typing import TYPE_CHECKING

from tflite_testing._base.errors import RequestError
from tflite_testing._check.session import Session
from tflite_testing._convert.errors import ConversionFailed
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._modeltests.request import ModelTestRequest
from tflite_testing._source.load import OpenSource

if TYPE_CHECKING:
    from tflite_testing._check.audit.auditor import Auditor


def auditor_for(request: ModelTestRequest, session: Session, model: Flatbuffer, source: OpenSource | None) -> "Auditor":
    from tflite_testing._check.audit.auditor import Auditor

    form = _float_form(request, session, source)
    if isinstance(form, Flatbuffer) and len(form.content) == len(model.content) and model.has_bytes_of(form.content[:]):
        form = "there is no other form of the model to hold them to"
    return Auditor(session, model, form, request.reference)


def _float_form(request: ModelTestRequest, session: Session, source: OpenSource | None) -> Flatbuffer | str:
    """Or the reason why there is none."""
    asked, built = request.reference, request.build.float_model
    unconvertible = "the source does not convert without quantization"
    if (other := asked.models.reference_tflite_model) is not None:
        return Flatbuffer.read(other)
    if asked.source.tensorflow_model is None:
        return "there is neither a source nor a float file"
    if built:
        return Flatbuffer.read(built) if built.stat().st_size else unconvertible
    try:
        source = source or OpenSource(asked.source)
        return Flatbuffer.read(session.convert(source, request.conversion.in_float(), asked.inputs).model)
    except (ConversionFailed, RequestError):
        return unconvertible
