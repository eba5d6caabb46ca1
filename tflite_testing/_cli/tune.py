"""Finds the smallest quantized model that meets your limits, such as --min_sqnr_db and --max_accuracy_drop.

usage: tflite-testing tune --model=SOURCE [THE FLAGS OF diff] --output_file=model.tflite

It tries kinds of quantization, with and without layers kept in float, on half of the samples, and validates the best
candidate on the other half. The model must meet the limits on every device that you name.
Exit status: 0 a model is written, 1 nothing meets the limits, 2 usage error.
"""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._cli import conversion_flags, diff
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli.output_files import check_model_output
from tflite_testing._core.errors import ModelError
from tflite_testing._core.files import write_bytes
from tflite_testing._frameworks.external.framework import ExternalFramework
from tflite_testing._frameworks.table import framework_of
from tflite_testing._options.table import InputOptions, SourceOptions

_RECIPE_FLAG = "--quantization_recipe="
_MAX_INPUT_VALUES_LENGTH = 1000
_NOT_MACRO_ATTRIBUTES = ("saved_model_tag_set", "enable_v1_converter", "keras_names", "framework_python")


def define_flags(flags: FlagValues) -> None:
    diff.define_flags(flags)
    flag_tools.string(flags, "output_file", "Where to write the chosen model.", "tuned.tflite")


on_usage_error = diff.on_usage_error


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._report.files import withdraw_reports, write_reports
    from tflite_testing._report.lines import caveat_sentences
    from tflite_testing._run.session import Session
    from tflite_testing._tune.search import quantization_flags
    from tflite_testing._tune.tuner import Table, Tuner, title

    withdraw_reports(flag_tools.path(flags, "report_dir"))
    flag_tools.refuse_arguments(arguments)
    request = diff.read_request(flags)
    output = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), flags.output_file.strip())
    check_model_output(flags, output)
    output.parent.mkdir(parents=True, exist_ok=True)  # Reports a bad folder before the long search.
    with Session(share_tensorflow=True, echo_logs=flags.verbose) as session:
        tuner = Tuner(request, session, Table().show)
        print(*(f"Note: {note}\n" for note in tuner.notes), sep="", end="")
        tuned = tuner.tune()
    if (best := tuned.candidate) is None or best.model is None:
        print("\nFAIL: no quantized version of the model runs. Nothing was written.")
        return ModelError.exit_status
    if tuned.test:
        write_bytes(output, bytes(best.model.content))
        write_reports(tuned.test, request.results.report_dir, None, request)
        caveats = caveat_sentences(tuned.test)
        print(f"\nPASS: {title(best)} meets the limits. Wrote {output} ({best.size:,} bytes).{caveats}")
    else:
        print(f"\nFAIL: nothing meets the limits, so nothing was written. The best is {title(best)}.")
    words = [*conversion_flags.other_than_quantization(flags, best.options), *quantization_flags(best.options)]
    print(*_build_file_lines(request, words), sep="\n")
    return 0 if tuned.test else ModelError.exit_status


def _build_file_lines(request: ModelTestRequest, converter_flags: list[str]) -> Iterator[str]:
    """Yields the `tflite_model_test` attributes that reproduce the tuned model byte for byte, as lines to print.

    Under Bazel they leave out the source and the samples, which the macro already has.
    """
    reference, recipe, mode = request.reference, request.conversion.recipe, request.conversion.mode
    words = [shlex.quote(word) for word in converter_flags]
    if recipe and recipe.content is not None:
        given = shlex.quote(f"{_RECIPE_FLAG}{recipe.name}")
        words = [f"{_RECIPE_FLAG}$(location {Path(recipe.name).name})" if word == given else word for word in words]
    if tags := reference.source.saved_model_tag_set:
        words.append(shlex.quote(f"--saved_model_tag_set={tags}"))
    if reference.source.enable_v1_converter:
        words.append("--enable_v1_converter")
    attributes: dict[str, Any] = {}
    if not request.build.test_label:
        for group, default in ((reference.source, SourceOptions()), (reference.inputs, InputOptions())):
            attributes |= {name: value for name, value in vars(group).items() if value != getattr(default, name)}
        attributes = {name: value for name, value in attributes.items() if name not in _NOT_MACRO_ATTRIBUTES}
        if shapes := reference.source.input_layer_shape:
            attributes["input_layer_shape"] = ":".join(shapes)
        attributes = {"model_file": attributes.pop("model"), **_framework_attribute(reference.source), **attributes}
    attributes |= {"conversion_modes": ["default" if mode.quantizes else mode.label], "extra_conversion_flags": words}
    if request.conversion.synthetic_calibration:
        attributes["synthetic_calibration"] = True
    yield f"To build the same file, give {request.build.test_label or 'a tflite_model_test'} these attributes:\n"
    for name, value in attributes.items():
        text = "True" if value is True else json.dumps(value, ensure_ascii=False, default=str)
        is_too_long = name == "input_values" and len(text) > _MAX_INPUT_VALUES_LENGTH
        yield f"    # And {name}, as given here." if is_too_long else f"    {name} = {text},"


def _framework_attribute(source: SourceOptions) -> dict[str, str]:
    """Returns the attribute `framework`, if a macro could not infer it from the model's name."""
    framework = framework_of(source.model)
    if isinstance(framework, ExternalFramework) and not source.name.lower().endswith(framework.tools.suffix):
        return {"framework": framework.tools.title.lower()}
    return {}
