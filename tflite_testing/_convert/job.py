"""One conversion. It runs in a worker, so that a native crash is a finding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tflite_testing._convert.status import CalibratedOn, ConversionFacts
from tflite_testing._core.converter_log import CALIBRATING, CALIBRATION_ADVICE, NO_REASON, first_errors, scrub
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError, RequestError
from tflite_testing._frameworks.protocol import Source
from tflite_testing._frameworks.table import OpenSource, Stages
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded, output_numerics
from tflite_testing._workers.add_ons import QUANTIZER, find_add_on
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class Conversion:
    model: bytes
    facts: ConversionFacts
    log: str


def convert(worker: Worker, source: OpenSource, options: ConversionOptions, inputs: InputOptions) -> Conversion:
    """Raises ConversionFailed or RequestError. Conversions of one open source share their calibration."""
    framework, applied = source.framework, options.under_mode()
    notes = (*options.notes, *framework.conversion_notes(source.options, options))
    if applied.stated_ranges and not framework.has_quantizer:
        raise RequestError(
            "Stated ranges (--mean_values, --std_dev_values) work only with a TensorFlow source. "
            "Calibrate instead, with --quantization=int8."
        )
    by_converter = framework.has_quantizer and not applied.recipe
    if applied.quantizes and not by_converter:
        find_add_on(QUANTIZER)  # Here the user sees any download.
    try:
        if options.custom_opdefs:
            worker.call(framework.register_ops, options.custom_opdefs)
        model, facts = worker.call(_convert, source.loaded_for(options), options, inputs, source.stages, by_converter)
    except ConversionFailed as failure:
        log = scrub(f"{worker.log()}{failure.log}\n")  # The MLIR quantizer tells of its errors there alone.
        if failure.said == NO_REASON and "error: " in log:
            message = failure.message.replace(NO_REASON, framework.summarize(log))
            raise ConversionFailed(message, log, said=first_errors(log)) from None
        raise ConversionFailed(failure.message, log, said=failure.said) from None
    except ModelError as finding:  # Of loading the source.
        raise ConversionFailed(finding.message, f"{finding.message}\n") from None
    except Crash as crash:
        log = scrub(worker.log())
        message = f"The calibrator {crash}. {CALIBRATION_ADVICE}" if CALIBRATING in log else f"The converter {crash}."
        raise ConversionFailed(message, f"{log}{message}\n", crashed=True, said=crash.said) from None
    return Conversion(model, replace(facts, notes=(*notes, *facts.notes)), scrub(worker.log()))


def _convert(
    source: Source, given: ConversionOptions, inputs: InputOptions, stages: Stages, by_converter: bool
) -> tuple[bytes, ConversionFacts]:
    """Runs in the worker. With `by_converter`, any quantization is left to the source's own converter."""
    options, data = given.under_mode(), source.calibration_data(inputs)
    if options.for_audit and not any(source.traits(key).rounds for key in data.signatures):
        for model in (*stages.calibrated.values(), *stages.in_float.values()):
            return model, ConversionFacts()
    if not options.quantizes:
        model, calibrates = source.convert(options), False
    elif by_converter:
        model, calibrates = source.convert_quantized(options, data, stages.calibrated), options.calibrates
    else:
        from tflite_testing._quantize import quantizer, recipes  # Most tests start without needing it.

        rules, plain = recipes.rules_for(options), options.without_quantization()  # A wrong recipe is refused first.
        if plain not in stages.in_float:
            stages.in_float = {plain: quantizer.with_signatures(source.convert(plain))}
        in_float = Flatbuffer.read(stages.in_float[plain])
        fused = source.fused_layers(in_float) if options.float_layers and data.runner else {}
        model, calibrates = quantizer.quantize(in_float, rules, options, data, fused)
    converted = Flatbuffer.read(model)
    notes = tuple(_notes(converted, given, bool(inputs.calibration_data) and not calibrates))
    if not calibrates:
        return model, ConversionFacts(notes, {}, given.synthetic_calibration)
    return model, ConversionFacts((*notes, *data.notes()), _calibrated_on(converted, data), given.synthetic_calibration)


def _calibrated_on(model: Flatbuffer, data: CalibrationData) -> CalibratedOn:
    """Leaves out signatures that take no input, or whose outputs no calibrated range affects."""
    with_real_samples, numerics = data.keys_with_real_samples(), output_numerics(model)
    return {
        key: "real" if key in with_real_samples else "synthetic"
        for key, signature in data.signatures.items()
        if signature.inputs and any(output.calibrated for output in numerics[key].values())
    }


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
