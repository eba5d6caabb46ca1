"""The flags by which `generate` and `fuzz`, which have no model file to go by, choose a framework."""

from collections.abc import Iterable
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import PRIVATE, SourceOptions

_NAMES = ("tensorflow", "torch", "pytorch")


def define(flags: FlagValues, help_text: str) -> None:
    flag_tools.string(flags, "framework", help_text, _NAMES[0])
    flag_tools.string(
        flags,
        "framework_python",
        "The Python that has PyTorch and litert-torch. Default: this one if it has them, or else a pinned runtime.",
    )
    flag_tools.repeated(flags, "framework_runtimes", PRIVATE)


def is_torch(flags: FlagValues, tensorflow_only: Iterable[str] = (), torch_only: Iterable[str] = ()) -> bool:
    """Says whether --framework is PyTorch. Raises RequestError if a flag of the other framework is given."""
    name = parse_choice(flags.framework.strip().lower(), _NAMES, "--framework: there is no framework")
    chosen = name != _NAMES[0]
    for flag in tensorflow_only if chosen else (*torch_only, "framework_python"):
        if flags[flag].present:
            raise RequestError(f"--{flag} applies only to --framework={_NAMES[not chosen]}. Remove it.")
    return chosen


def torch_python(flags: FlagValues) -> Path:
    """Returns the Python that has PyTorch. Installs the pinned runtime if it is needed."""
    from tflite_testing._frameworks.torch.framework import PyTorch

    python = caller_path(flags.framework_python) if flags.framework_python else None
    options = SourceOptions(
        framework_python=python, framework_runtimes=tuple(flag_tools.paths(flags, "framework_runtimes"))
    )
    return PyTorch().checked_python(options)
