"""Helpers to define, parse and list absl flags. Each subcommand has its own `FlagValues`."""

import contextlib
import textwrap
from collections.abc import Iterator
from pathlib import Path

from absl import flags as absl_flags
from absl.flags import FlagValues

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._options.notations import PATH, read_names, read_paths
from tflite_testing._options.table import PRIVATE

# Section titles for `--help`. absl groups flags by module name, so each title is registered as if it were a module.
_GENERAL = "Options"
OTHER_NAMES = "Aliases"
NO_EFFECT = "Accepted for compatibility with TensorFlow, with no effect"


def new_flags() -> FlagValues:
    """Returns a new flag set that has only --verbose."""
    flags = FlagValues()
    flags.set_gnu_getopt()
    boolean(flags, "verbose", "Show the logs of TensorFlow and LiteRT.")
    return flags


@contextlib.contextmanager
def section(flags: FlagValues, title: str) -> Iterator[None]:
    """Lists the flags defined inside the `with` block under `title` in `--help`. Sections do not nest."""
    count_before = len(flags)
    yield
    for name in list(flags)[count_before:]:
        flags.register_flag_by_module(title, flags[name])


def string(flags: FlagValues, name: str, help_text: str, default: str | None = None) -> None:
    absl_flags.DEFINE_string(name, default, help_text, flag_values=flags, module_name=_GENERAL)


def repeated(flags: FlagValues, name: str, help_text: str, may_stand_alone: bool = False) -> None:
    """Defines a flag that can be given several times, and whose value is a list of strings.

    With `may_stand_alone`, the flag can be given without a value, which means "true".
    """
    absl_flags.DEFINE_multi_string(name, [], help_text, flag_values=flags, module_name=_GENERAL)
    flags[name].help = help_text
    flags[name].boolean = may_stand_alone


def boolean(flags: FlagValues, name: str, help_text: str, default: bool | None = False) -> None:
    absl_flags.DEFINE_boolean(name, default, help_text, flag_values=flags, module_name=_GENERAL)


def integer(flags: FlagValues, name: str, help_text: str, default: int | None = None) -> None:
    absl_flags.DEFINE_integer(name, default, help_text, flag_values=flags, module_name=_GENERAL)


def accept_without_effect(flags: FlagValues, switches: tuple[str, ...] = (), values: tuple[str, ...] = ()) -> None:
    """Defines flags that TensorFlow's tools accept and that do nothing here.

    `switches` are boolean flags and `values` are string flags. The flag that TensorFlow's rules pass to every tool is
    always included.
    """
    with section(flags, NO_EFFECT):
        for name in (*switches, "enable_tensorflow_metrics_export"):
            boolean(flags, name, "No effect.")
        for name in values:
            string(flags, name, "No effect.")


def names(flags: FlagValues, name: str) -> tuple[str, ...]:
    """Returns all the items of a repeated flag whose values are comma-separated lists."""
    return read_names(getattr(flags, name))


def path(flags: FlagValues, name: str) -> Path | None:
    """Returns a flag's value as a path, or None if the flag is unset."""
    return PATH.read(flags[name].value, name)


def paths(flags: FlagValues, name: str) -> tuple[Path, ...]:
    """Returns the values of a repeated flag as paths."""
    return read_paths(getattr(flags, name))


def as_given(flags: FlagValues, without: tuple[str, ...] = ()) -> list[str]:
    """Returns the flags that the user set, as `--name=value` arguments, except those named in `without`."""
    words = []
    for name in flags:
        flag = flags[name]
        if flag.present and name not in without:
            words += [f"--{name}={value}" for value in (flag.value if isinstance(flag.value, list) else [flag.value])]
    return words


def refuse_arguments(arguments: list[str]) -> None:
    """Raises RequestError if there are any positional arguments."""
    if arguments:
        raise RequestError(
            f"Unexpected argument {arguments[0]!r}. Write a flag as --name=value, and quote a value that holds spaces."
        )


def parse(flags: FlagValues, argv: list[str]) -> list[str]:
    """Sets the flags from `argv`, and returns the positional arguments. Raises RequestError for an invalid flag."""
    try:
        return flags(["tflite-testing", *_join_truth_values(flags, argv)])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        known = [f"--{name}" for name in flags if flags[name].help != PRIVATE]
        wrong = f"--{error.flagname}"
        raise RequestError(f"There is no flag {wrong}. {nearest(wrong, known)} --help lists them all.") from None
    except absl_flags.Error as error:
        raise RequestError(f"{error}. --help describes each flag.") from None


def _join_truth_values(flags: FlagValues, argv: list[str]) -> list[str]:
    """Rewrites `--switch true` as `--switch=true`, since tflite_convert accepts the first form and absl does not."""
    switches = {f"--{name}" for name in flags if flags[name].boolean}
    words: list[str] = []
    for word in argv:
        if words and words[-1] in switches and word.lower() in ("true", "false"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def describe(flags: FlagValues) -> str:
    """Returns the `--help` text of the public flags, by section. Aliases and flags with no effect come last."""
    titles = {flag.name: title for title, members in flags.flags_by_module_dict().items() for flag in members}
    sections: dict[str, list[str]] = {title: [] for title in flags.flags_by_module_dict()}
    for name in flags:
        if flags[name].help != PRIVATE:
            sections[titles[name]].append(name)
    other_names, no_effect = sections.pop(OTHER_NAMES, []), sections.pop(NO_EFFECT, [])
    bodies = {title: [line for name in names for line in _help_entry(flags, name)] for title, names in sections.items()}
    bodies[OTHER_NAMES] = [f"  {f'--{name}':<30}{flags[name].help}" for name in other_names]
    bodies[NO_EFFECT] = _wrapped(", ".join(f"--{name}" for name in no_effect), indent=2)
    return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in bodies.items() if lines)


def _help_entry(flags: FlagValues, name: str) -> list[str]:
    flag = flags[name]
    default = "" if flag.default in (None, "", [], False) else f" Default: {flag.default}."
    return [f"  --{name}", *_wrapped(f"{flag.help}{default}", indent=6)]


def _wrapped(text: str, indent: int) -> list[str]:
    margin = " " * indent
    return textwrap.wrap(text, 100, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
