"""Makes flags of a table of options, and reads them back into its groups. A group may hold other groups."""

import dataclasses
from typing import Any, TypeVar

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._core.errors import RequestError
from tflite_testing._options.notations import PATH
from tflite_testing._options.table import PRIVATE

T = TypeVar("T")

# Other names of a flag, which outrank its own: the macro's, and tflite_convert's. Its older ones are not listed.
_SPELLINGS = {
    "num_runs_per_pass": ("num_runs",),
    "device": ("devices",),
    "tensorflow_model": ("graph_def_file", "saved_model_dir", "keras_model_file", "input_file", "savedmodel_directory"),
    "input_layer": ("input_arrays", "input_array"),
    "input_layer_type": ("input_data_types", "input_data_type"),
    "input_layer_shape": ("input_shapes", "input_shape"),
    "output_layer": ("output_arrays", "output_array"),
    "signatures": ("saved_model_signature_key",),
}
_OLDER = ("input_file", "savedmodel_directory", "input_array", "input_data_type", "input_shape", "output_array")
_DEFINE: dict[str, Any] = {"text": flag_tools.string, "switch": flag_tools.boolean, "integer": flag_tools.integer}


def options_of(group: Any) -> dict[str, Any]:
    """The group's own options, by the names of their flags."""
    return {one.metadata["flag"] or one.name: one for one in dataclasses.fields(group) if one.metadata}


def _groups_in(group: Any) -> dict[str, Any]:
    types = {one.name: one.type for one in dataclasses.fields(group) if dataclasses.is_dataclass(one.type)}
    return {name: inner for name, inner in types.items() if options_of(inner) or _groups_in(inner)}


def define(flags: FlagValues, *groups: Any) -> None:
    for group in groups:
        define(flags, *_groups_in(group).values())
        for name, option in options_of(group).items():
            form, help_text, default = option.metadata["definition"]
            if form in _DEFINE:
                _DEFINE[form](flags, name, help_text, str(default) if form == "text" and default else default)
            else:
                flag_tools.repeated(flags, name, help_text, may_stand_alone=form == "switches")
            for other in _SPELLINGS.get(name, ()):
                help_text = PRIVATE if other in _OLDER else f"The same as --{name}."
                _DEFINE.get(form, flag_tools.string)(flags, other, help_text)


def given_values(flags: FlagValues, group: Any) -> dict[str, Any]:
    """By field, for the options that the user gave."""
    values = {}
    for name, option in options_of(group).items():
        notation, value = option.metadata["notation"], flags[name].value if flags[name].present else None
        if others := [other for other in _SPELLINGS.get(name, ()) if flags[other].value not in (None, "")]:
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
