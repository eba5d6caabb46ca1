"""usage: tflite-testing tune --model=SOURCE [THE FLAGS OF diff] --output_file=model.tflite

Finds the smallest quantized model that meets the limits, such as --min_sqnr_db and --max_accuracy_drop, on every
device named. It runs kinds of quantization and layers left in float on half of the samples, and the winner on the rest.
Exit status: 0 the winner is written, 1 nothing meets the limits, 2 the request is wrong.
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
from tflite_testing._options.table import InputOptions, SourceOptions

_RECIPE = "--quantization_recipe="
_LONGEST_VALUES = 1000
_NO_KEYWORDS = ("saved_model_tag_set", "enable_v1_converter", "keras_names")


def define_flags(flags: FlagValues) -> None:
    diff.define_flags(flags)
    flag_tools.string(flags, "output_file", "Where the winner goes.", "tuned.tflite")


on_wrong_flags = diff.on_wrong_flags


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
    output.parent.mkdir(parents=True, exist_ok=True)  # So that a wrong folder is refused before the work.
    with Session(share_tensorflow=True, echo_logs=flags.verbose) as session:
        tuner = Tuner(request, session, Table().show)
        print(*(f"Note: {note}\n" for note in tuner.notes), sep="", end="")
        tuned = tuner.tune()
    if (best := tuned.candidate) is None or best.model is None:
        print("\nFAIL: no quantized form of the model runs. Nothing was written.")
        return ModelError.exit_status
    if tuned.test:
        write_bytes(output, bytes(best.model.content))
        write_reports(tuned.test, request.results.report_dir, None, request)
        caveats = caveat_sentences(tuned.test)
        print(f"\nPASS: {title(best)} meets the limits. Wrote {output} ({best.size:,} bytes).{caveats}")
    else:
        print(f"\nFAIL: nothing meets the limits, so nothing was written. The best is {title(best)}.")
    words = [*conversion_flags.other_than_quantization(flags, best.options), *quantization_flags(best.options)]
    print(*build_lines(request, words), sep="\n")
    return 0 if tuned.test else ModelError.exit_status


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
        keywords = {"model_file": keywords.pop("model"), **keywords}
    keywords |= {"conversion_modes": ["default" if mode.quantizes else mode.label], "extra_conversion_flags": words}
    if request.conversion.synthetic_calibration:
        keywords["synthetic_calibration"] = True
    yield f"For the same bytes, give {request.build.test_label or 'a tflite_model_test'} these keywords:\n"
    for name, value in keywords.items():
        text = "True" if value is True else json.dumps(value, ensure_ascii=False, default=str)
        is_a_file = name == "input_values" and len(text) > _LONGEST_VALUES
        yield f"    # And {name}, as given here." if is_a_file else f"    {name} = {text},"
