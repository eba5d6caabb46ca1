"""The two special kinds of quantized case: for the Edge TPU, with uint8 inputs and outputs, and for TF quantization."""

from collections.abc import Mapping
from typing import Any

from tflite_testing._core.tensors import DEFAULT_SIGNATURE, as_stored
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._frameworks.tensorflow.private.converter import TF_QUANTIZATION_ATTRIBUTE
from tflite_testing._optests.archive.cases import ExampleCall
from tflite_testing._tflite.flatbuffer import Flatbuffer


def tf_ptq_attributes(options: Mapping[str, Any]) -> dict[str, Any]:
    mode = "DEFAULT" if options["hlo_aware_conversion"] else "LEGACY_INTEGER"
    return {TF_QUANTIZATION_ATTRIBUTE: mode} if options["make_tf_ptq_tests"] else {}


def quantize_calls(calls: list[ExampleCall], model: bytes) -> list[ExampleCall]:
    """TensorFlow's inputs and outputs in the model's own codes."""
    signature = Flatbuffer.read(model).signatures()[DEFAULT_SIGNATURE]
    return [
        ExampleCall(
            {name: as_stored(values, signature.inputs[name]) for name, values in call.inputs.items()},
            {name: as_stored(values, signature.outputs[name]) for name, values in call.outputs.items()},
        )
        for call in calls
    ]


def rerun_calls(calls: list[ExampleCall], model: bytes) -> list[ExampleCall]:
    """With the outputs of the builtin kernels, for inputs that may lie outside the calibrated range."""
    loaded = BuiltinKernels().load(Flatbuffer.read(model))
    return [
        ExampleCall(call.inputs, loaded.invoke(DEFAULT_SIGNATURE, call.inputs)) for call in quantize_calls(calls, model)
    ]
