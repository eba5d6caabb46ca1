"""Feeds TensorFlow's calibrator, and explains its failures."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from tflite_testing._core.errors import ConversionFailed, InputsRejected, RequestError
from tflite_testing._core.tensors import Tensors
from tflite_testing._frameworks.tensorflow.converter_errors import CALIBRATING, CALIBRATION_ADVICE, summarize
from tflite_testing._frameworks.tensorflow.private.converter import calibrate, split_quantization
from tflite_testing._frameworks.tensorflow.reproducible import with_ordered_dequantize_ops
from tflite_testing._frameworks.tensorflow.saved_model import SavedModelSource
from tflite_testing._frameworks.tensorflow.source import Source
from tflite_testing._inputs.calibration import calibration_samples
from tflite_testing._inputs.guessing import guess_ranges
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions
from tflite_testing._quantize.float_layers import FloatLayers
from tflite_testing._tflite.flatbuffer import Flatbuffer


def calibrate_and_quantize(
    converter: Any, source: Source, options: ConversionOptions, inputs: InputOptions, calibrations: dict[bytes, bytes]
) -> None:
    """Steps in between the converter's float model and its quantizer."""

    def steps(float_model: bytes, quantize: Callable[[bytes, list[str]], bytes]) -> bytes:
        flatbuffer = Flatbuffer.read(float_model)
        require_builtin_ops(flatbuffer)
        float_layers = FloatLayers(flatbuffer, options.float_layers, source)
        print(CALIBRATING)
        try:
            model = float_layers.quantize_others(_calibrated(float_model, source, inputs, calibrations), quantize)
        except (RuntimeError, ValueError) as error:
            require_valid_samples(source, inputs)
            message = f"Calibrating and quantizing failed: {summarize(str(error))}\n{CALIBRATION_ADVICE}"
            raise ConversionFailed(message, str(error)) from None
        # Here, and not afterwards, since the converter goes on to store a hash of the model.
        return with_ordered_dequantize_ops(bytes(model)) if options.mlir_quantizer else model

    split_quantization(converter, steps)


def _calibrated(float_model: bytes, source: Source, inputs: InputOptions, calibrations: dict[bytes, bytes]) -> bytes:
    def dataset() -> Iterator[Any]:
        for key, sample in samples_for(source, inputs):
            by_name = isinstance(source, SavedModelSource)
            yield (key, sample) if by_name else [sample[name] for name in source.endpoints[key].inputs]

    digest = hashlib.sha256(float_model).digest() + ascii(inputs).encode()
    if digest not in calibrations:
        calibrations.clear()
        calibrations[digest] = calibrate(float_model, dataset)
    return calibrations[digest]


def samples_for(source: Source, inputs: InputOptions) -> Iterator[tuple[str, Tensors]]:
    signatures = [endpoint.signature for endpoint in source.endpoints.values()]
    for signature in signatures:
        run = functools.partial(_try, source, signature.key)
        helpers: dict[str, Any] = {
            "accepts": lambda sample, run=run: run(sample) is not None,
            "guess": functools.partial(guess_ranges, oracle=source, run=run),
        }
        helpers = helpers if _can_run(source, signature.key) else {}
        for sample in calibration_samples(signature, inputs, signatures, **helpers):
            yield signature.key, sample


def _can_run(source: Source, key: str) -> bool:
    return not source.unknown_ops() and not source.traits(key).file_ops


def _try(source: Source, key: str, sample: Tensors) -> Tensors | None:
    try:
        return source.run(key, sample)
    except InputsRejected:
        return None
    finally:
        source.reset()


def require_builtin_ops(model: Flatbuffer) -> None:
    if flex_ops := model.flex_ops():
        raise ConversionFailed(
            f"The model needs Flex ops ({', '.join(flex_ops)}), which the calibrator cannot run. {CALIBRATION_ADVICE}"
        )


def require_valid_samples(source: Source, inputs: InputOptions) -> None:
    """Samples that TensorFlow refuses as well are the request's fault, not the calibrator's."""
    for key, sample in samples_for(source, inputs):
        try:
            if _can_run(source, key):
                source.run(key, sample)
        except InputsRejected as error:
            raise RequestError(
                f"TensorFlow rejects a calibration sample of {', '.join(sample)}: {error}\n"
                "Say what the model takes with input_ranges and dim_sizes, or give calibration_data."
            ) from None
