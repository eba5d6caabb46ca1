"""The case that both styles of set pass to the generator, and helpers for Edge TPU and TF quantization cases."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tflite_testing._core.tensors import DEFAULT_SIGNATURE, as_stored, dtype_name
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._frameworks.tensorflow.op_test_cases import CaseConverter, ConvertedCase
from tflite_testing._frameworks.tensorflow.private.converter import TF_QUANTIZATION_ATTRIBUTE
from tflite_testing._optests.archive import grammar
from tflite_testing._optests.archive.cases import Checks, ExampleCall
from tflite_testing._optests.define import registry
from tflite_testing._tflite.flatbuffer import Flatbuffer

SEED = 342


class Rejected(Exception):
    """TensorFlow could not build or run a case."""


@dataclass
class TracedCase:
    """A case that has run in TensorFlow, and is ready to convert.

    Attributes:
      convert: Converts the case, given the set's Options and the case's `convert_options`.
      requantize: Returns the calls for a converted model that has uint8 inputs and outputs.
      belongs: Returns whether the case is part of the variant with these options.
      reusable: Whether other variants may reuse this trace.
    """

    calls: list[ExampleCall]
    checks: Checks
    convert: Callable[[Any, Any], ConvertedCase]
    graph_def: Callable[[], Any]
    requantize: Callable[[bytes], list[ExampleCall]]
    belongs: Callable[[Mapping[str, Any]], bool] = lambda options: True
    reusable: bool = True

    @functools.cached_property
    def texts(self) -> tuple[str, str]:
        """The text of `_tests.txt` without its first line, and the text of `.inputs`."""
        return grammar.format_calls(self.calls)


@dataclass(frozen=True)
class Case:
    """One point of a set's grid, before it is built. `key` is its label without the archive's stem."""

    key: str
    point: Mapping[str, Any]
    trace: Callable[[Path], TracedCase]  # Takes an unused path for the SavedModel. May raise Rejected.
    convert_options: Any = None


def output_dtypes(calls: Sequence[ExampleCall]) -> dict[str, str]:
    return {name: dtype_name(array) for name, array in calls[0].outputs.items()}


def shared_converter() -> CaseConverter:
    """Returns the caching converter that the current task's variants share, or a new one outside a task."""
    call = registry.current_call.get()
    return call.cache.converter if call else CaseConverter()


def track_reads(options: Any, reads: set[str]) -> Any:
    """Makes `options` add the name of each attribute that is read to `reads`, and returns `options`."""

    def read(self: Any, name: str) -> Any:
        reads.update(untracked(self) if name == "__dict__" else [name])
        return object.__getattribute__(self, name)

    options.__class__ = type("WatchedOptions", (type(options),), {"__getattribute__": read})
    return options


def untracked(options: Any) -> dict[str, Any]:
    """Returns the attributes of `options` as a dict, without `track_reads` recording the access."""
    return object.__getattribute__(options, "__dict__")


def tf_ptq_attributes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the converter attributes that turn on TensorFlow's post-training quantization, if it is requested."""
    mode = "DEFAULT" if options["hlo_aware_conversion"] else "LEGACY_INTEGER"
    return {TF_QUANTIZATION_ATTRIBUTE: mode} if options["make_tf_ptq_tests"] else {}


def quantize_calls(calls: list[ExampleCall], model: bytes) -> list[ExampleCall]:
    """Returns the calls with their inputs and expected outputs quantized as `model` stores them."""
    signature = Flatbuffer.read(model).signatures()[DEFAULT_SIGNATURE]
    return [
        ExampleCall(
            {name: as_stored(values, signature.inputs[name]) for name, values in call.inputs.items()},
            {name: as_stored(values, signature.outputs[name]) for name, values in call.outputs.items()},
        )
        for call in calls
    ]


def rerun_calls(calls: list[ExampleCall], model: bytes) -> list[ExampleCall]:
    """Returns the calls with quantized inputs, and with expected outputs computed by the builtin kernels.

    Use this for inputs that may lie outside the calibrated range.
    """
    loaded = BuiltinKernels().load(Flatbuffer.read(model))
    return [
        ExampleCall(call.inputs, loaded.invoke(DEFAULT_SIGNATURE, call.inputs)) for call in quantize_calls(calls, model)
    ]
