"""A conversion from start to end, inside the worker."""

from collections.abc import Iterator

from tflite_testing._convert.facts import CalibratedOn, ConversionFacts
from tflite_testing._core.errors import ConversionFailed, RequestError
from tflite_testing._frameworks.table import Stages
from tflite_testing._frameworks.tensorflow import calibration, converters
from tflite_testing._frameworks.tensorflow import converter_settings as settings
from tflite_testing._frameworks.tensorflow.converter_errors import summarize
from tflite_testing._frameworks.tensorflow.private.forward_compat import forward_compatibility
from tflite_testing._frameworks.tensorflow.reproducible import with_sorted_attributes
from tflite_testing._frameworks.tensorflow.source import Source
from tflite_testing._inputs.calibration import calibration_notes, signatures_with_real_samples
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._quantize import recipes
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded, output_numerics


def convert_source(
    source: Source,
    source_options: SourceOptions,
    given: ConversionOptions,
    inputs: InputOptions,
    stages: Stages,
) -> tuple[bytes, ConversionFacts]:
    options = given.under_mode()
    if options.for_audit and not any(source.traits(key).rounds for key in source.endpoints):
        for form in (*stages.calibrated.values(), *stages.in_float.values()):
            return form, ConversionFacts()  # A quantizer has had the float form.
    if not options.recipe:
        model, calibrates = _converted(source, source_options, options, inputs, stages), options.calibrates
    else:
        rules, plain = recipes.read_rules(options.recipe), options.without_quantization()
        if plain not in stages.in_float:
            in_float = _converted(source, source_options, plain, inputs, stages)
            stages.in_float = {plain: converters.with_source_names(in_float, source, always=True)}
        model, calibrates = recipes.quantize(stages.in_float[plain], rules, source, options, inputs)
    converted = Flatbuffer.read(model)
    notes = tuple(_notes(converted, given, bool(inputs.calibration_data) and not calibrates))
    if calibrates:
        notes += tuple(calibration_notes([endpoint.signature for endpoint in source.endpoints.values()], inputs))
    calibrated_on = _calibrated_on(converted, source, inputs) if calibrates else {}
    return model, ConversionFacts(notes, calibrated_on, given.synthetic_calibration)


def _calibrated_on(model: Flatbuffer, source: Source, inputs: InputOptions) -> CalibratedOn:
    """Leaves out signatures that take no input, or whose outputs no calibrated range affects."""
    signatures = [endpoint.signature for endpoint in source.endpoints.values()]
    with_real_samples, numerics = signatures_with_real_samples(signatures, inputs), output_numerics(model)
    return {
        signature.key: "real" if signature.key in with_real_samples else "synthetic"
        for signature in signatures
        if signature.inputs and any(output.calibrated for output in numerics[signature.key].values())
    }


def _converted(
    source: Source, source_options: SourceOptions, options: ConversionOptions, inputs: InputOptions, stages: Stages
) -> bytes:
    try:
        with forward_compatibility(options.mode.forward_compatible):
            converter = converters.make_converter(source, source_options, options)
            settings.configure(converter, options)
            if options.calibrates:
                calibration.calibrate_and_quantize(converter, source, options, inputs, stages.calibrated)
            model = with_sorted_attributes(settings.retrying_tensor_lists(converter, converter.convert))
    except (RequestError, ConversionFailed, OSError, MemoryError):
        raise
    except Exception as error:  # TensorFlow raises many types.
        if not source.unknown_ops():
            source.session()  # Weights that cannot be read are the request's fault, and this says so.
        raise ConversionFailed(summarize(str(error)), f"{type(error).__name__}: {error}") from None
    return converters.with_source_names(model, source)


def _notes(model: Flatbuffer, options: ConversionOptions, has_unused_data: bool) -> Iterator[str]:
    mode, applied = options.mode, options.under_mode()
    kind = applied.recipe.name if applied.recipe else applied.quantization
    if mode.allows_flex and not model.flex_ops():
        yield "with-flex changed nothing: the model needs no Flex op."
    if mode.quantizes and applied == options:
        yield "mlir-quant changed nothing: the flags quantize the model already, and were kept."
    if kind and not is_rounded(model):
        why = " Weights of under 1,024 elements stay in float." if applied.quantization == "dynamic" else ""
        yield f"{kind} quantization changed nothing: no tensor was quantized.{why}"
    if options.stated_ranges and options.stated_ranges.inference_type != "float32" and _has_float_outputs(model):
        yield (
            "Some outputs stayed in float, for lack of a range. Without FakeQuant nodes, give "
            "--default_ranges_min and --default_ranges_max, or calibrate with --quantization=int8."
        )
    if options.float_layers and not kind:
        yield "--float_layers has no effect here: it applies to int8 quantization with calibration, and to recipes."
    if has_unused_data and kind:
        yield f"--calibration_data has no effect: {kind} quantization does not calibrate."


def _has_float_outputs(model: Flatbuffer) -> bool:
    return any(spec.dtype == "float32" for found in model.signatures().values() for spec in found.outputs.values())
