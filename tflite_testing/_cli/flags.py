"""Each subcommand's own set of absl flags: defining, parsing and listing them."""

import contextlib
import textwrap
from collections.abc import Iterator
from pathlib import Path

from absl import flags as absl_flags
from absl.flags import FlagValues

from tflite_testing._core.errors import RequestError, nearest
from tflite_testing._options.notations import PATH, read_names, read_paths
from tflite_testing._options.table import PRIVATE

# Sections of `--help`. absl files each flag under a module's name, and ours are filed under these titles instead.
_GENERAL = "Options"
OTHER_NAMES = "Other names"
NO_EFFECT = "Accepted for TensorFlow's sake, with no effect"


def new_flags() -> FlagValues:
    flags = FlagValues()
    flags.set_gnu_getopt()
    boolean(flags, "verbose", "Show the logs of TensorFlow and LiteRT.")
    return flags


@contextlib.contextmanager
def section(flags: FlagValues, title: str) -> Iterator[None]:
    """Lists the flags that the block defines under `title` in `--help`. Sections do not nest."""
    known = len(flags)
    yield
    for name in list(flags)[known:]:
        flags.register_flag_by_module(title, flags[name])


def string(flags: FlagValues, name: str, help_text: str, default: str | None = None) -> None:
    absl_flags.DEFINE_string(name, default, help_text, flag_values=flags, module_name=_GENERAL)


def repeated(flags: FlagValues, name: str, help_text: str, may_stand_alone: bool = False) -> None:
    """A flag that may be given several times. Its value is the list of its texts; standing alone, it says "true"."""
    absl_flags.DEFINE_multi_string(name, [], help_text, flag_values=flags, module_name=_GENERAL)
    flags[name].help = help_text
    flags[name].boolean = may_stand_alone


def boolean(flags: FlagValues, name: str, help_text: str, default: bool | None = False) -> None:
    absl_flags.DEFINE_boolean(name, default, help_text, flag_values=flags, module_name=_GENERAL)


def integer(flags: FlagValues, name: str, help_text: str, default: int | None = None) -> None:
    absl_flags.DEFINE_integer(name, default, help_text, flag_values=flags, module_name=_GENERAL)


def accept_without_effect(flags: FlagValues, switches: tuple[str, ...] = (), values: tuple[str, ...] = ()) -> None:
    """Defines flags of TensorFlow's tool that do nothing here, with the one that its rules pass to every tool."""
    with section(flags, NO_EFFECT):
        for name in (*switches, "enable_tensorflow_metrics_export"):
            boolean(flags, name, "No effect.")
        for name in values:
            string(flags, name, "No effect.")


def names(flags: FlagValues, name: str) -> tuple[str, ...]:
    """The items of a repeated flag whose every use is a comma list."""
    return read_names(getattr(flags, name))


def path(flags: FlagValues, name: str) -> Path | None:
    return PATH.read(flags[name].value, name)


def paths(flags: FlagValues, name: str) -> tuple[Path, ...]:
    return read_paths(getattr(flags, name))


def as_given(flags: FlagValues, without: tuple[str, ...] = ()) -> list[str]:
    """The words that would set these flags again."""
    words = []
    for name in flags:
        flag = flags[name]
        if flag.present and name not in without:
            words += [f"--{name}={value}" for value in (flag.value if isinstance(flag.value, list) else [flag.value])]
    return words


def refuse_arguments(arguments: list[str]) -> None:
    if arguments:
        raise RequestError(
            f"Unexpected argument {arguments[0]!r}. Write a flag as --name=value, and quote a value that holds spaces."
        )


def parse(flags: FlagValues, argv: list[str]) -> list[str]:
    """Sets the flags from `argv`, and gives its other arguments."""
    try:
        return flags(["tflite-testing", *_join_truth_values(flags, argv)])[1:]
    except absl_flags.UnrecognizedFlagError as error:
        known = [f"--{name}" for name in flags if flags[name].help != PRIVATE]
        wrong = f"--{error.flagname}"
        raise RequestError(f"There is no flag {wrong}. {nearest(wrong, known)} --help lists them all.") from None
    except absl_flags.Error as error:
        raise RequestError(f"{error}. --help describes each flag.") from None


def _join_truth_values(flags: FlagValues, argv: list[str]) -> list[str]:
    """tflite_convert takes `--allow_custom_ops true`, where absl wants an equals sign."""
    switches = {f"--{name}" for name in flags if flags[name].boolean}
    words: list[str] = []
    for word in argv:
        if words and words[-1] in switches and word.lower() in ("true", "false"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def describe(flags: FlagValues) -> str:
    """Lists the public flags by section. Other names and flags without effect come last, and briefly."""
    titles = {flag.name: title for title, members in flags.flags_by_module_dict().items() for flag in members}
    sections: dict[str, list[str]] = {title: [] for title in flags.flags_by_module_dict()}
    for name in flags:
        if flags[name].help != PRIVATE:
            sections[titles[name]].append(name)
    other_names, no_effect = sections.pop(OTHER_NAMES, []), sections.pop(NO_EFFECT, [])
    bodies = {title: [line for name in names for line in _entry(flags, name)] for title, names in sections.items()}
    bodies[OTHER_NAMES] = [f"  {f'--{name}':<30}{flags[name].help}" for name in other_names]
    bodies[NO_EFFECT] = _wrapped(", ".join(f"--{name}" for name in no_effect), indent=2)
    return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in bodies.items() if lines)


def _entry(flags: FlagValues, name: str) -> list[str]:
    flag = flags[name]
    default = "" if flag.default in (None, "", [], False) else f" Default: {flag.default}."
    return [f"  --{name}", *_wrapped(f"{flag.help}{default}", indent=6)]


def _wrapped(text: str, indent: int) -> list[str]:
    margin = " " * indent
    return textwrap.wrap(text, 100, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
