"""Runs one conversion in a worker, so that a crash in native code becomes a finding."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tflite_testing._convert.status import CalibratedOn, ConversionFacts
from tflite_testing._core.converter_log import CALIBRATING, CALIBRATION_ADVICE, NO_REASON, first_errors, scrub
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError, RequestError
from tflite_testing._core.tensors import Signature
from tflite_testing._frameworks.protocol import Source
from tflite_testing._frameworks.table import FloatModelCache, OpenSource
from tflite_testing._inputs.calibration import CalibrationData
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded, output_numerics
from tflite_testing._workers.add_ons import QUANTIZER, find_add_on
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class Conversion:
    """A converted model, with what is known about its conversion and the converter's log."""

    model: bytes
    facts: ConversionFacts
    log: str


def convert(worker: Worker, source: OpenSource, options: ConversionOptions, inputs: InputOptions) -> Conversion:
    """Converts the source model to TFLite in the worker, and applies any quantization that `options` asks for.

    Conversions of the same `OpenSource` share their calibration. Raises ConversionFailed or RequestError.
    """
    framework, applied = source.framework, options.with_mode_applied()
    notes = (*options.notes, *framework.conversion_notes(source.options, options))
    if applied.stated_ranges and not framework.has_quantizer:
        raise RequestError(
            "Stated ranges (--mean_values, --std_dev_values) work only with a TensorFlow source. "
            "Use post-training quantization instead, with --quantization=int8."
        )
    by_converter = framework.has_quantizer and not applied.recipe
    if applied.quantizes and not by_converter:
        find_add_on(QUANTIZER)  # In the parent process, where the user can see a download.
    try:
        if options.custom_opdefs:
            worker.call(framework.register_ops, options.custom_opdefs)
        model, facts = worker.call(_convert, source.loaded_for(options), options, inputs, source.stages, by_converter)
    except ConversionFailed as failure:
        log = scrub(f"{worker.log()}{failure.log}\n")  # The MLIR quantizer reports its errors only in the log.
        if failure.said == NO_REASON and "error: " in log:
            message = failure.message.replace(NO_REASON, framework.summarize(log))
            raise ConversionFailed(message, log, said=first_errors(log)) from None
        raise ConversionFailed(failure.message, log, said=failure.said) from None
    except ModelError as finding:  # The source failed to load.
        raise ConversionFailed(finding.message, f"{finding.message}\n") from None
    except Crash as crash:
        log = scrub(worker.log())
        message = f"The calibrator {crash}. {CALIBRATION_ADVICE}" if CALIBRATING in log else f"The converter {crash}."
        raise ConversionFailed(message, f"{log}{message}\n", crashed=True, said=crash.said) from None
    return Conversion(model, replace(facts, notes=(*notes, *facts.notes)), scrub(worker.log()))


def _convert(
    source: Source, requested: ConversionOptions, inputs: InputOptions, stages: FloatModelCache, by_converter: bool
) -> tuple[bytes, ConversionFacts]:
    """Converts the loaded source inside the worker. With `by_converter`, its own converter does any quantization."""
    options, data = requested.with_mode_applied(), source.calibration_data(inputs)
    if options.for_audit and not any(source.traits(key).rounds for key in data.signatures):
        for model in (*stages.calibrated.values(), *stages.in_float.values()):
            return model, ConversionFacts()  # The float model of an earlier conversion will do.
    if not options.quantizes:
        model, calibrates = source.convert(options), False
    elif by_converter:
        model, calibrates = source.convert_quantized(options, data, stages.calibrated), options.calibrates
    else:
        from tflite_testing._quantize import quantizer, recipes  # Imported late, since most tests do not need it.

        rules = recipes.rules_for(options)  # Rejects an invalid recipe before the slow conversion.
        float_options = options.without_quantization()
        if float_options not in stages.in_float:
            stages.in_float = {float_options: quantizer.with_signatures(source.convert(float_options))}
        float_model = Flatbuffer.read(stages.in_float[float_options])
        fused = source.fused_layers(float_model) if options.float_layers and data.runner else {}
        model, calibrates = quantizer.quantize(float_model, rules, options, data, fused)
    converted = Flatbuffer.read(model)
    notes = (
        *_notes(converted, requested, bool(inputs.calibration_data) and not calibrates),
        *_fixed_sizes(converted, data),
    )
    if not calibrates:
        return model, ConversionFacts(notes, {}, requested.synthetic_calibration)
    return model, ConversionFacts(
        (*notes, *data.notes()), _calibrated_on(converted, data), requested.synthetic_calibration
    )


def _calibrated_on(model: Flatbuffer, data: CalibrationData) -> CalibratedOn:
    """Returns, for each signature, whether it was calibrated on real or on synthetic samples.

    Signatures that take no input, or whose outputs depend on no calibrated range, are left out.
    """
    with_real_samples, numerics = data.keys_with_real_samples(), output_numerics(model)
    return {
        key: "real" if key in with_real_samples else "synthetic"
        for key, signature in data.signatures.items()
        if signature.inputs and any(output.calibrated for output in numerics[key].values())
    }


def _notes(model: Flatbuffer, options: ConversionOptions, has_unused_data: bool) -> Iterator[str]:
    """Yields a note for each requested mode or flag that did not have its full effect on the converted model."""
    mode, applied = options.mode, options.with_mode_applied()
    kind = applied.recipe.name if applied.recipe else applied.quantization
    if mode.allows_flex and not model.flex_ops():
        yield "with-flex changed nothing: the model needs no Flex op."
    if mode.quantizes and applied == options:
        yield "mlir-quant changed nothing: your flags already quantize the model, so they were used instead."
    if kind and not is_rounded(model):
        reason = " Weights with fewer than 1,024 elements stay in float." if applied.quantization == "dynamic" else ""
        yield f"{kind} quantization changed nothing: no tensor was quantized.{reason}"
    if options.stated_ranges and options.stated_ranges.inference_type != "float32" and _has_float_outputs(model):
        yield (
            "Some outputs stayed in float, because they have no range. If the model has no FakeQuant nodes, give "
            "--default_ranges_min and --default_ranges_max, or calibrate with --quantization=int8."
        )
    if options.float_layers and not kind:
        yield "--float_layers has no effect here: it applies to int8 quantization with calibration, and to recipes."
    if has_unused_data and kind:
        yield f"--calibration_data has no effect: {kind} quantization does not calibrate."


def _fixed_sizes(model: Flatbuffer, data: CalibrationData) -> Iterator[str]:
    """Yields a note if a converter that changes the interface has fixed the dynamic sizes of the inputs."""

    def is_dynamic(signatures: Iterable[Signature]) -> bool:
        return any(None in (spec.shape or ()) for signature in signatures for spec in signature.inputs.values())

    adapts = any(
        spec.adaptation != "none" for signature in data.signatures.values() for spec in signature.inputs.values()
    )
    if adapts and is_dynamic(data.signatures.values()) and not is_dynamic(model.signatures().values()):
        yield "The model does not convert with dynamic sizes, so they were fixed. input_layer_shape sets them."


def _has_float_outputs(model: Flatbuffer) -> bool:
    outputs = (spec for signature in model.signatures().values() for spec in signature.outputs.values())
    return any(spec.dtype == "float32" for spec in outputs)
