"""A case as both ways to write a set hand it to the generator, and its forms for the Edge TPU and TF quantization."""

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
    """TensorFlow refused to build or run a case."""


@dataclass
class TracedCase:
    """A case that has run in TensorFlow. `requantize` gives its calls for a model with uint8 inputs and outputs."""

    calls: list[ExampleCall]
    checks: Checks
    convert: Callable[[Any, Any], ConvertedCase]  # Takes the set's Options, and the case's `convert_options`.
    graph_def: Callable[[], Any]
    requantize: Callable[[bytes], list[ExampleCall]]
    belongs: Callable[[Mapping[str, Any]], bool] = lambda options: True
    reusable: bool = True

    @functools.cached_property
    def texts(self) -> tuple[str, str]:
        return grammar.format_calls(self.calls)


@dataclass(frozen=True)
class Case:
    key: str
    point: Mapping[str, Any]
    trace: Callable[[Path], TracedCase]  # Takes a path that is free for its SavedModel. May raise Rejected.
    convert_options: Any = None


def output_dtypes(calls: Sequence[ExampleCall]) -> dict[str, str]:
    return {name: dtype_name(array) for name, array in calls[0].outputs.items()}


def shared_converter() -> CaseConverter:
    """The one whose conversions the variants of the current task share."""
    call = registry.current_call.get()
    return call.cache.converter if call else CaseConverter()


def watched(options: Any, reads: set[str]) -> Any:
    """`options`, made to note in `reads` each attribute that is read."""

    def read(self: Any, name: str) -> Any:
        reads.update(unwatched(self) if name == "__dict__" else [name])
        return object.__getattribute__(self, name)

    options.__class__ = type("WatchedOptions", (type(options),), {"__getattribute__": read})
    return options


def unwatched(options: Any) -> dict[str, Any]:
    """The attributes, for the generator's own use."""
    return object.__getattribute__(options, "__dict__")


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
