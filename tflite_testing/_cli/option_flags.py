"""Makes flags of the table of options, and reads them back into its groups."""

import dataclasses
from typing import Any, TypeVar

from absl.flags import FlagValues

from tflite_testing._base.errors import RequestError
from tflite_testing._base.options import PRIVATE, SourceOptions
from tflite_testing._cli import flags as flag_tools

T = TypeVar("T")

# Other names of a flag, which outrank its own: the macro's, and tflite_convert's. Only the first of each is listed.
_SPELLINGS = {
    "num_runs_per_pass": ("num_runs",),
    "input_layer": ("input_arrays", "input_array"),
    "input_layer_type": ("input_data_types", "input_data_type"),
    "input_layer_shape": ("input_shapes", "input_shape"),
    "output_layer": ("output_arrays", "output_array"),
    "signatures": ("saved_model_signature_key",),
}
_DEFINE: dict[str, Any] = {"text": flag_tools.string, "switch": flag_tools.boolean, "integer": flag_tools.integer}
_MODEL_SPELLINGS = ("graph_def_file", "saved_model_dir", "keras_model_file")
_OLD_MODEL_SPELLINGS = ("input_file", "savedmodel_directory")


def options_of(group: type) -> dict[str, Any]:
    """The group's fields that are options, by the names of their flags."""
    return {one.metadata["flag"] or one.name: one for one in dataclasses.fields(group) if one.metadata}


def define(flags: FlagValues, *groups: type) -> None:
    for name, option in (item for group in groups for item in options_of(group).items()):
        form, help_text, default = option.metadata["notation"].form, option.metadata["help"], option.metadata["default"]
        if form in ("texts", "switches"):
            flag_tools.repeated(flags, name, help_text, may_stand_alone=form == "switches")
        else:
            _DEFINE[form](flags, name, help_text, str(default) if form == "text" and default else default)
        for position, spelling in enumerate(_SPELLINGS.get(name, ())):
            _DEFINE.get(form, flag_tools.string)(
                flags, spelling, PRIVATE if position else f"Another spelling of --{name}."
            )
    for spelling in (*_MODEL_SPELLINGS, *_OLD_MODEL_SPELLINGS) if SourceOptions in groups else ():
        listed = spelling in _MODEL_SPELLINGS
        flag_tools.string(flags, spelling, "tflite_convert's spelling of --tensorflow_model." if listed else PRIVATE)


def given_values(flags: FlagValues, group: type) -> dict[str, Any]:
    """By field, for the options that the user gave."""
    values = {}
    for name, option in options_of(group).items():
        notation, value = option.metadata["notation"], flags[name].value if flags[name].present else None
        if theirs := [flags[other].value for other in _SPELLINGS.get(name, ()) if flags[other].value not in (None, "")]:
            value = theirs[:1] if notation.form == "texts" else theirs[0]
        if value is not None:
            values[option.name] = notation.read(value, f"--{name}")
    return values


def read(flags: FlagValues, group: type[T], **others: Any) -> T:
    return group(**given_values(flags, group) | others)


def read_source(flags: FlagValues, **others: Any) -> SourceOptions:
    spellings = ("tensorflow_model", *_MODEL_SPELLINGS, *_OLD_MODEL_SPELLINGS)
    given = {path: name for name in spellings if (path := flag_tools.path(flags, name))}
    if len(given) > 1:
        raise RequestError(f"{' and '.join(f'--{name}' for name in given.values())} name different models. Keep one.")
    return read(flags, SourceOptions, **{"tensorflow_model": next(iter(given), None)} | others)
