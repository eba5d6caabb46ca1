"""One conversion, run in a worker so that a native crash is a finding. This side imports no TensorFlow."""

from dataclasses import dataclass, replace
from typing import Any

from tflite_testing._convert.facts import ConversionFacts
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError, RequestError
from tflite_testing._frameworks.table import OpenSource, load_source
from tflite_testing._frameworks.tensorflow.converter_errors import (
    CALIBRATING,
    CALIBRATION_ADVICE,
    NO_REASON,
    scrub,
    summarize,
)
from tflite_testing._frameworks.tensorflow.formats import Format
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions
from tflite_testing._workers.add_ons import QUANTIZER, find_add_on
from tflite_testing._workers.child import Resident
from tflite_testing._workers.worker import Worker


@dataclass(frozen=True)
class Conversion:
    model: bytes
    facts: ConversionFacts
    log: str


def convert(worker: Worker, source: OpenSource, options: ConversionOptions, inputs: InputOptions) -> Conversion:
    """Raises ConversionFailed or RequestError. Conversions of one open source share their calibration."""
    # Only loading a Keras file traces anything. What is traced for a later TensorFlow is no reference for today.
    traces_ahead = options.mode.forward_compatible and source.format in (Format.KERAS, Format.HDF5)
    loaded = Resident(load_source, (source.options, True)) if traces_ahead else source.loaded
    notes = options.notes
    if options.mode.forward_compatible and not traces_ahead:
        notes += ("forward-compat had nothing to trace: a GraphDef or SavedModel is traced already.",)
    if options.recipe:
        find_add_on(QUANTIZER)
    try:
        if options.custom_opdefs:
            worker.call(_register_ops, options.custom_opdefs)
        model, facts = worker.call(_convert, loaded, source.options, options, inputs, source.stages)
    except ConversionFailed as failure:
        log = scrub(f"{worker.log()}{failure.log}\n")  # The MLIR quantizer tells of its errors there alone.
        message = failure.message.replace(NO_REASON, summarize(log)) if "error: " in log else failure.message
        raise ConversionFailed(message, log) from None
    except ModelError as finding:  # Of loading the source.
        raise ConversionFailed(finding.message, f"{finding.message}\n") from None
    except Crash as crash:
        log = scrub(worker.log())
        message = f"The calibrator {crash}. {CALIBRATION_ADVICE}" if CALIBRATING in log else f"The converter {crash}."
        raise ConversionFailed(message, f"{log}{message}\n") from None
    return Conversion(model, replace(facts, notes=(*notes, *facts.notes)), scrub(worker.log()))


def _register_ops(op_defs: tuple[str, ...]) -> None:
    from tflite_testing._frameworks.tensorflow.private.converter import register_op_defs

    try:
        register_op_defs(list(op_defs))
    except ValueError as error:
        raise RequestError(
            f"--custom_opdefs: {error} Write each as a text OpDef, such as "
            "name: 'Sin2' input_arg: { name: 'x' type: DT_FLOAT } output_arg: { name: 'y' type: DT_FLOAT }"
        ) from None


def _convert(*arguments: Any) -> tuple[bytes, ConversionFacts]:
    from tflite_testing._frameworks.tensorflow.conversion import convert_source

    return convert_source(*arguments)
