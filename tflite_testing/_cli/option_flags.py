"""Makes flags of a table of options, and reads them back into its groups. A group may hold other groups."""

import dataclasses
import re
from typing import Any, TypeVar

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._options.notations import PATH

T = TypeVar("T")

_DEFINE: dict[str, Any] = {"text": flag_tools.string, "switch": flag_tools.boolean, "integer": flag_tools.integer}


def options_of(group: Any) -> dict[str, Any]:
    """The group's own options, by the names of their flags."""
    return {one.metadata["flag"] or one.name: one for one in dataclasses.fields(group) if one.metadata}


def _groups_in(group: Any) -> dict[str, Any]:
    types = {one.name: one.type for one in dataclasses.fields(group) if dataclasses.is_dataclass(one.type)}
    return {name: inner for name, inner in types.items() if options_of(inner) or _groups_in(inner)}


def define(flags: FlagValues, *groups: Any) -> None:
    """Defines the groups' flags. `--help` lists those of `SourceOptions` under "Source options"."""
    for group in groups:
        title = " ".join(re.findall("[A-Z][a-z]*", group.__name__)).capitalize()
        for name, option in options_of(group).items():
            form, help_text, default = option.metadata["definition"]
            with flag_tools.section(flags, title):
                if form in _DEFINE:
                    _DEFINE[form](flags, name, help_text, str(default) if form == "text" and default else default)
                else:
                    flag_tools.repeated(flags, name, help_text, may_stand_alone=form == "switches")
            with flag_tools.section(flags, flag_tools.OTHER_NAMES):
                for other in option.metadata["also"]:
                    _DEFINE.get(form, flag_tools.string)(flags, other, f"The same as --{name}.")
        define(flags, *_groups_in(group).values())


def given_values(flags: FlagValues, group: Any) -> dict[str, Any]:
    """By field, for the options that the user gave."""
    values = {}
    for name, option in options_of(group).items():
        notation, value = option.metadata["notation"], flags[name].value if flags[name].present else None
        if others := [other for other in option.metadata["also"] if flags[other].value not in (None, "")]:
            if notation is PATH and len({flag_tools.path(flags, one) for one in (name, *others)} - {None}) > 1:
                given = [name] * bool(value) + others
                raise RequestError(f"--{' and --'.join(given)} name different models. Keep one.")
            value = [flags[others[0]].value] if notation.form == "texts" else flags[others[0]].value
        if value is not None:
            values[option.name] = notation.read(value, f"--{name}")
    return values


def read(flags: FlagValues, group: type[T], **others: Any) -> T:
    """`others` are values for the fields of those names, in whichever group."""
    inner = {name: read(flags, one, **others) for name, one in _groups_in(group).items() if name not in others}
    own = {one.name: others[one.name] for one in dataclasses.fields(group) if one.name in others}  # type: ignore[arg-type]
    return group(**inner | given_values(flags, group) | own)
