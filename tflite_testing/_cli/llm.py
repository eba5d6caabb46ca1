"""Tests a language model against its Hugging Face checkpoint: its graph, its quality, and its bundle in LiteRT-LM.

usage: tflite-testing llm --model=FOLDER [--tflite_model=FILE] [--text=FILE] [FLAGS]

FILE is a .litertlm or a .tflite file. Without one, the checkpoint is converted, in float and with int8 weights.

Exit status: 0 all checks pass, 1 a check fails, 2 usage error.
"""

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._llm.options import LanguageModelOptions


def define_flags(flags: FlagValues) -> None:
    option_flags.define(flags, LanguageModelOptions)


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._llm.checks.command import run_language_test

    flag_tools.refuse_arguments(arguments)
    return 0 if run_language_test(option_flags.read(flags, LanguageModelOptions), flags.verbose) else 1
