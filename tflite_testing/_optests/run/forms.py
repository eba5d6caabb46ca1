"""What a case computes in, by which --forms picks cases."""

import contextlib

from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._optests.archive.reader import Archive, ListedCase
from tflite_testing._tflite.flatbuffer import Flatbuffer


def form_of(archive: Archive, entry: ListedCase) -> str:
    """Its quantized form; or float, if an input or output is float32; or other."""
    if entry.checks.quantize:
        return entry.checks.quantize
    if "fully_quantize=True" in entry.label:  # All that upstream's archives say of it.
        return "int16x8" if "quant_16x8=True" in entry.label else "int8"
    content, _ = archive.read_case(entry)
    with contextlib.suppress(ModelError, RequestError):  # A corrupt model is taken, and fails when it runs.
        signatures = Flatbuffer.read(content).signatures().values()
        if all(spec.dtype != "float32" for one in signatures for spec in (*one.inputs.values(), *one.outputs.values())):
            return "other"
    return "float"
