"""The part of `convert` that writes a language model, as a .litertlm or a .tflite file."""

import tempfile
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import check_model_file
from tflite_testing._llm import conversion
from tflite_testing._llm.checkpoint import Checkpoint, is_language_model
from tflite_testing._llm.options import CheckpointOptions, ExportOptions, parse_recipe
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite import bundle

_OWN_FLAGS = ("tflite_model", *option_flags.options_of(ExportOptions))
_SHARED_FLAGS = ("output_file", "status_file", "verbose", "quantization", "quantization_recipe")


def define_flags(flags: FlagValues) -> None:
    flag_tools.string(
        flags,
        "tflite_model",
        "For a language model, a .litertlm or .tflite file to start from, in place of a new conversion. A bundle gets "
        "the chat template, the start token and the stop tokens of the checkpoint.",
    )
    option_flags.define(flags, ExportOptions)


def applies(flags: FlagValues, output: Path) -> bool:
    """Returns whether the flags ask for a language model."""
    if any(flags[name].present for name in _OWN_FLAGS) or output.suffix.lower() == bundle.SUFFIX:
        return True
    # A mode comes from tflite_model_test, whose error for a checkpoint names the right macro.
    return is_language_model(flag_tools.path(flags, "model")) and not flags["conversion_mode"].present


def write(flags: FlagValues, output: Path) -> list[str]:
    """Converts the checkpoint, writes the output file, and returns notes about the conversion."""
    known = (*_OWN_FLAGS, *_SHARED_FLAGS, *option_flags.options_of(CheckpointOptions))
    if others := flag_tools.as_given(flags, without=known):
        raise RequestError(f"{others[0].partition('=')[0]} does not apply to a language model. Remove it.")
    if flags.quantization and flags.quantization_recipe:
        raise RequestError("--quantization_recipe defines the whole quantization. Remove --quantization.")
    recipe = parse_recipe((flags.quantization_recipe or flags.quantization or "float").strip())
    given, sizes = flag_tools.path(flags, "tflite_model"), option_flags.read(flags, ExportOptions)
    if given:
        check_model_file(given, "TFLite model")
    if given and sizes != ExportOptions():
        raise RequestError("--prefill_lengths and --cache_length are for a conversion. Remove them, or --tflite_model.")
    with Checkpoint(option_flags.read(flags, SourceOptions), flags.verbose) as checkpoint:
        conversion.require_valid([recipe])
        with tempfile.TemporaryDirectory() as scratch:
            source = given or conversion.export(checkpoint, sizes, Path(scratch))
            if given and bundle.is_bundle(given):
                conversion.repair(checkpoint, given, source := Path(scratch, given.name))
            checkpoint.release()
            return conversion.write_converted(source, recipe, output, flags.verbose)
