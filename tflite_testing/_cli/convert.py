"""Converts a model to TFLite, or quantizes a float TFLite model.

usage: tflite-testing convert --model=MODEL --output_file=model.tflite [FLAGS]

MODEL is a .pt2 or .onnx file, a binary or text GraphDef, a SavedModel, a .keras or .h5 file, or a float .tflite.
The flags of tflite_convert work too.

MODEL may also be the folder of a Hugging Face language model. The output is then a .litertlm or a .tflite file.
"""

import contextlib
import shutil
from dataclasses import replace
from operator import methodcaller
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import conversion_flags, convert_llm, option_flags
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli.output_files import check_log_output, check_model_output, write_log
from tflite_testing._convert import status
from tflite_testing._convert.job import Conversion, convert
from tflite_testing._core.binding import bind
from tflite_testing._core.errors import ConversionFailed, Crash, ModelError, RequestError
from tflite_testing._core.files import atomic_write, caller_path, write_bytes
from tflite_testing._frameworks.external.framework import ExternalFramework
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import PRIVATE, InputOptions, SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.numerics import is_rounded
from tflite_testing._workers.worker import Worker

_OUTPUT_FLAGS = ("output_file", "status_file", "log_file")


def define_flags(flags: FlagValues) -> None:
    flag_tools.string(flags, "output_file", "Where to write the TFLite model.")
    flag_tools.string(
        flags, "log_file", "Where to write the converter's full log. Default: OUTPUT_FILE.log, only after a failure."
    )
    # With a status file, a failure is recorded for the tests to report, and the build continues.
    flag_tools.string(flags, "status_file", PRIVATE)
    # Copies this model, which was converted with a status file, if its conversion succeeded.
    flag_tools.string(flags, "ship", PRIVATE)
    # Writes the float model that the audit compares these converted models with.
    flag_tools.repeated(flags, "float_form_of", PRIVATE)
    option_flags.define(flags, SourceOptions, InputOptions)
    conversion_flags.define(flags)
    convert_llm.define_flags(flags)


def run(flags: FlagValues, arguments: list[str]) -> int:
    output, status_file, log = (flag_tools.path(flags, name) for name in _OUTPUT_FLAGS)
    if output is None:
        raise RequestError("--output_file is missing. Set it to the path of the TFLite model to write.")
    if flags.ship:
        return _ship(caller_path(flags.ship), status_file, output)
    if flags.float_form_of:
        write_bytes(output, _float_model(flags))
        return 0
    check_model_output(flags, output)
    if log:
        check_log_output(flags, log)
    try:
        flag_tools.refuse_arguments(arguments)
        if convert_llm.applies(flags, output):
            return _report(status.ConversionFacts(tuple(convert_llm.write(flags, output))), output, status_file)
        conversion = _convert(flags, conversion_flags.read(flags))
    except (ConversionFailed, RequestError) as error:
        if status_file:
            return _record_failure(error, output, status_file, log)
        if isinstance(error, ConversionFailed) and error.log:
            log = log or output.with_name(f"{output.name}.log")
            write_log(log, error.log)
            raise ConversionFailed(f"{error}\nThe converter's whole log is in {log}") from None
        raise
    if not status_file:  # With a status file the model is only for tests, and `_ship` checks it later.
        conversion.facts.require_shippable()
    write_bytes(output, conversion.model)
    if log:
        write_log(log, conversion.log)
    return _report(conversion.facts, output, status_file, len(conversion.model))


def _report(facts: status.ConversionFacts, output: Path, status_file: Path | None, size: int | None = None) -> int:
    if status_file:
        status.record_success(status_file, facts)
    else:
        print(*(f"Note: {note}\n" for note in facts.notes), sep="", end="")
        print(f"Wrote {output} ({size or output.stat().st_size:,} bytes).")
    return 0


def on_usage_error(error: RequestError, given: dict[str, str]) -> int:
    """Records a flag error in Bazel's output files, so that the tests fail and the build does not.

    Raises the error if the command is not such a Bazel action.
    """
    output, status_file, log = (given.get(f"--{name}") for name in _OUTPUT_FLAGS)
    if output and "--float_form_of" in given:
        write_bytes(caller_path(output), b"")
        return 0
    if not output or not status_file or "--ship" in given:
        raise error
    return _record_failure(error, caller_path(output), caller_path(status_file), caller_path(log) if log else None)


def _float_model(flags: FlagValues) -> bytes:
    """Returns the float model for the audit, or b"" if no model is quantized or the source does not convert.

    If one of the converted models is a float model already, it is reused.
    """
    with contextlib.suppress(Crash, ModelError, RequestError):  # The tests report what is wrong.
        models = [path for path in map(Path, flags.float_form_of) if path.stat().st_size]
        float_models = [path for path in models if not is_rounded(Flatbuffer.read(path))]
        if len(float_models) < len(models):
            return float_models[0].read_bytes() if float_models else _convert_like(flags, Flatbuffer.read(models[0]))
    return b""


def _convert_like(flags: FlagValues, quantized: Flatbuffer) -> bytes:
    """Converts the source in float, with the layouts that a quantized model has for its inputs and outputs."""
    source, options = OpenSource(option_flags.read(flags, SourceOptions)), conversion_flags.read(flags).in_float()
    with Worker(echo_logs=flags.verbose) as worker:
        if isinstance(source.framework, ExternalFramework):
            signatures = worker.call(methodcaller("signatures"), source.loaded)
            links = bind(signatures, quantized.signatures(), all_outputs=False, resize=True).links.values()
            options = replace(options, channels_last=tuple(name for link in links for name in link.channels_last))
        return convert(worker, source, options, option_flags.read(flags, InputOptions)).model


def _convert(flags: FlagValues, options: ConversionOptions) -> Conversion:
    source = option_flags.read(flags, SourceOptions)
    inputs = option_flags.read(flags, InputOptions)
    with Worker(echo_logs=flags.verbose) as worker:
        return convert(worker, OpenSource(source), options, inputs)


def _record_failure(error: ConversionFailed | RequestError, output: Path, status_file: Path, log: Path | None) -> int:
    write_bytes(output, b"")
    if log:
        write_log(log, error.log if isinstance(error, ConversionFailed) else "")
    status.record_failure(status_file, error)
    return 0


def _ship(model: Path, status_file: Path | None, output: Path) -> int:
    """Copies a tested model to `output`, after checking in its status file that it is fit to ship."""
    if status_file is None:
        raise RequestError("--ship needs the conversion's --status_file.")
    status.read_status(status_file).require_shippable()
    with model.open("rb") as tested, atomic_write(output) as shipped:
        shutil.copyfileobj(tested, shipped)
    return 0
