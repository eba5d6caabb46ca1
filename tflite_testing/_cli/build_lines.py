"""Writes a conversion as the keywords of a tflite_model_test."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._options.table import InputOptions, SourceOptions

_RECIPE = "--quantization_recipe="
_LONGEST_VALUES = 1000
_NO_KEYWORDS = ("saved_model_tag_set", "enable_v1_converter", "keras_names", "plain")


def build_lines(request: ModelTestRequest, conversion_flags: list[str]) -> Iterator[str]:
    """All that the bytes depend on. A macro has its source and its samples already."""
    asked, recipe, mode = request.reference, request.conversion.recipe, request.conversion.mode
    words = [shlex.quote(word) for word in conversion_flags]
    if recipe and recipe.content is not None:
        given = shlex.quote(f"{_RECIPE}{recipe.name}")
        words = [f"{_RECIPE}$(location {Path(recipe.name).name})" if word == given else word for word in words]
    if tags := asked.source.saved_model_tag_set:
        words.append(shlex.quote(f"--saved_model_tag_set={tags}"))
    words += ["--enable_v1_converter"] * asked.source.enable_v1_converter
    keywords: dict[str, Any] = {}
    if not request.build.test_label:
        for group, default in ((asked.source, SourceOptions()), (asked.inputs, InputOptions())):
            keywords |= {name: value for name, value in vars(group).items() if value != getattr(default, name)}
        keywords = {name: value for name, value in keywords.items() if name not in _NO_KEYWORDS}
        if shapes := asked.source.input_layer_shape:
            keywords["input_layer_shape"] = ":".join(shapes)
        keywords = {"model_file": keywords.pop("tensorflow_model"), **keywords}
    keywords |= {"conversion_modes": ["default" if mode.quantizes else mode.label], "extra_conversion_flags": words}
    if request.conversion.synthetic_calibration:
        keywords["synthetic_calibration"] = True
    yield f"For the same bytes, give {request.build.test_label or 'a tflite_model_test'} these keywords:\n"
    for name, value in keywords.items():
        text = "True" if value is True else json.dumps(value, ensure_ascii=False, default=str)
        is_a_file = name == "input_values" and len(text) > _LONGEST_VALUES
        yield f"    # And {name}, as given here." if is_a_file else f"    {name} = {text},"
