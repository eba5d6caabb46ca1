"""Defines flags from the option groups of `_options/table.py`, and reads parsed flags back into those groups.

A group is a dataclass whose fields are options or other groups.
"""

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
    """Returns the dataclass fields of a group's options by flag name, without those of nested groups."""
    return {field.metadata["flag"] or field.name: field for field in dataclasses.fields(group) if field.metadata}


def _groups_in(group: Any) -> dict[str, Any]:
    """Returns the option groups nested directly in `group`, by field name."""
    types = {field.name: field.type for field in dataclasses.fields(group) if dataclasses.is_dataclass(field.type)}
    return {name: inner for name, inner in types.items() if options_of(inner) or _groups_in(inner)}


def define(flags: FlagValues, *groups: Any) -> None:
    """Defines a flag for each option of the groups and their nested groups.

    `--help` lists the flags under the group's class name: those of `SourceOptions` under "Source options".
    """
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
                for alias in option.metadata["also"]:
                    _DEFINE.get(form, flag_tools.string)(flags, alias, f"The same as --{name}.")
        define(flags, *_groups_in(group).values())


def given_values(flags: FlagValues, group: Any) -> dict[str, Any]:
    """Returns the parsed values of the group's options that the user set, by field name."""
    values = {}
    for name, option in options_of(group).items():
        notation = option.metadata["notation"]
        value = flags[name].value if flags[name].present else None
        if aliases := [alias for alias in option.metadata["also"] if flags[alias].value not in (None, "")]:
            if notation is PATH and len({flag_tools.path(flags, flag) for flag in (name, *aliases)} - {None}) > 1:
                given = [name, *aliases] if value else aliases
                raise RequestError(f"--{' and --'.join(given)} name different models. Keep one.")
            value = [flags[aliases[0]].value] if notation.form == "texts" else flags[aliases[0]].value
        if value is not None:
            values[option.name] = notation.read(value, f"--{name}")
    return values


def read(flags: FlagValues, group: type[T], **overrides: Any) -> T:
    """Builds an option group from the parsed flags. `overrides` sets fields by name, in nested groups too."""
    nested = {
        name: read(flags, inner, **overrides) for name, inner in _groups_in(group).items() if name not in overrides
    }
    field_names = [field.name for field in dataclasses.fields(group)]  # type: ignore[arg-type]
    overridden = {name: overrides[name] for name in field_names if name in overrides}
    return group(**nested | given_values(flags, group) | overridden)
