"""A conversion from start to end, inside the worker."""

from collections.abc import Iterator

from tflite_testing._base.errors import RequestError
from tflite_testing._base.options import InputOptions, SourceOptions
from tflite_testing._convert import calibration, converters, settings
from tflite_testing._convert.errors import ConversionFailed, summarize
from tflite_testing._convert.options import ConversionOptions
from tflite_testing._convert.reproducible import with_sorted_attributes
from tflite_testing._model.flatbuffer import Flatbuffer
from tflite_testing._model.numerics import is_rounded
from tflite_testing._source.source import Source
from tflite_testing._tf.forward_compat import forward_compatibility


def convert_source(
    source: Source,
    source_options: SourceOptions,
    given: ConversionOptions,
    inputs: InputOptions,
    calibrations: calibration.Calibrations,
) -> tuple[bytes, tuple[str, ...]]:
    """The model and the notes on it."""
    options = given.under_mode()
    if options.for_audit and calibrations and not any(source.traits(key).rounds for key in source.endpoints):
        return next(iter(calibrations.values())), ()  # The calibrator has had the float form.
    try:
        with forward_compatibility(options.mode.forward_compatible):
            converter = converters.make_converter(source, source_options, options)
            settings.configure(converter, options)
            if options.calibrates:
                calibration.calibrate_and_quantize(converter, source, options, inputs, calibrations)
            model = with_sorted_attributes(settings.retrying_tensor_lists(converter, converter.convert))
    except (RequestError, ConversionFailed, OSError, MemoryError):
        raise
    except Exception as error:  # TensorFlow raises many types.
        if not source.unknown_ops():
            source.session()  # Weights that cannot be read are the request's fault, and this says so.
        raise ConversionFailed(summarize(str(error)), f"{type(error).__name__}: {error}") from None
    model = converters.with_source_names(model, source)
    return model, tuple(_notes(Flatbuffer.read(model), given, inputs))


def _notes(model: Flatbuffer, options: ConversionOptions, inputs: InputOptions) -> Iterator[str]:
    mode, applied = options.mode, options.under_mode()
    if mode.allows_flex and not model.flex_ops():
        yield "with-flex changed nothing: the model needs no Flex op."
    if mode.quantizes and applied == options:
        yield "mlir-quant changed nothing: the flags quantize the model already, and were kept."
    if applied.quantization and not is_rounded(model):
        why = " Weights of under 1,024 elements stay in float." if applied.quantization == "dynamic" else ""
        yield f"{applied.quantization} quantization changed nothing: no tensor was quantized.{why}"
    if options.stated_ranges and options.stated_ranges.inference_type != "float32" and _has_float_outputs(model):
        yield (
            "Some outputs stayed in float, for lack of a range. Without FakeQuant nodes, give "
            "--default_ranges_min and --default_ranges_max, or calibrate with --quantization=int8."
        )
    if options.float_layers and not applied.quantization:
        yield "--float_layers has no effect here: it applies to int8 quantization with calibration."
    if inputs.calibration_data and applied.quantization and not applied.calibrates:
        yield f"--calibration_data has no effect: {applied.quantization} quantization does not calibrate."


def _has_float_outputs(model: Flatbuffer) -> bool:
    return any(spec.dtype == "float32" for found in model.signatures().values() for spec in found.outputs.values())
