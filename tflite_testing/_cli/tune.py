"""Finds the smallest quantized model that meets your limits, such as --min_sqnr_db and --max_accuracy_drop.

usage: tflite-testing tune --model=SOURCE [THE FLAGS OF diff] --output_file=model.tflite

It tries kinds of quantization, with and without layers kept in float, on half of the samples, and validates the best
candidate on the other half. The model must meet the limits on every device that you name, and pass any
--contract. With --minimize=instructions, it finds the model with the fewest instructions instead.
Exit status: 0 a model is written, 1 nothing meets the limits, 2 usage error.
"""

import functools
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from tflite_testing._check.request import ModelTestRequest
from tflite_testing._cli import contract, conversion_flags, diff
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli.output_files import check_model_output
from tflite_testing._core.errors import ModelError, RequestError
from tflite_testing._core.files import write_bytes
from tflite_testing._frameworks.external.framework import ExternalFramework
from tflite_testing._frameworks.table import framework_of
from tflite_testing._inspect.contract import Contract
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import PRIVATE, DeviceOptions, InputOptions, SourceOptions

if TYPE_CHECKING:
    from tflite_testing._workers.pool import Workers

_RECIPE_FLAG = "--quantization_recipe="
_MAX_INPUT_VALUES_LENGTH = 1000
_NOT_MACRO_ATTRIBUTES = ("saved_model_tag_set", "enable_v1_converter", "keras_names", "framework_python")


def define_flags(flags: FlagValues) -> None:
    diff.define_flags(flags)
    flag_tools.string(flags, "output_file", "Where to write the chosen model.", "tuned.tflite")
    flag_tools.string(flags, "minimize", "What to minimize: size, or instructions on the emulated Arm CPU.", "size")
    flag_tools.repeated(
        flags,
        "contract",
        'Checks that the model must pass, as the flags of `contract`: "--fully_quantized --max_macs=9".',
    )
    flag_tools.string(flags, "contracts_file", PRIVATE)  # A JSON list of the contracts on a test, each a list of flags.


on_usage_error = diff.on_usage_error


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._report.files import withdraw_reports, write_reports
    from tflite_testing._report.lines import caveat_sentences
    from tflite_testing._run.session import Session
    from tflite_testing._tune.search import quantization_flags
    from tflite_testing._tune.tuner import Goal, Table, Tuner, title

    withdraw_reports(flag_tools.path(flags, "report_dir"))
    flag_tools.refuse_arguments(arguments)
    request = diff.read_request(flags)
    output = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), flags.output_file.strip())
    check_model_output(flags, output)
    output.parent.mkdir(parents=True, exist_ok=True)  # Reports a bad folder before the long search.
    minimized = parse_choice(flags.minimize.strip().lower(), ("size", "instructions"), "--minimize: there is no goal")
    contracts = _read_contracts(flags)
    with Session(share_tensorflow=True, echo_logs=flags.verbose) as session:
        forbids_float = any(checks.fully_quantized for checks, _ in contracts)
        goal = Goal(
            minimized == "instructions", functools.partial(_contract_problem, contracts, session), forbids_float
        )
        tuner = Tuner(request, session, goal, Table(goal).show)
        print(*(f"Note: {note}\n" for note in tuner.notes), sep="", end="")
        tuned = tuner.tune()
    if (best := tuned.candidate) is None:
        lack = "both runs and passes the contract" if contracts else "runs"
        print(f"\nFAIL: no quantized version of the model {lack}. Nothing was written.")
        return ModelError.exit_status
    if tuned.test:
        write_bytes(output, best.open().content)
        write_reports(tuned.test, request.results.report_dir, None, request)
        caveats = caveat_sentences(tuned.test)
        print(f"\nPASS: {title(best)} meets the limits. Wrote {output} ({best.size:,} bytes).{caveats}")
    else:
        print(f"\nFAIL: nothing meets the limits, so nothing was written. The best is {title(best)}.")
    words = [*conversion_flags.other_than_quantization(flags, best.options), *quantization_flags(best.options)]
    print(*_build_file_lines(request, words), sep="\n")
    return 0 if tuned.test else ModelError.exit_status


def _read_contracts(flags: FlagValues) -> list[tuple[Contract, DeviceOptions]]:
    """Returns the contracts that a candidate must pass. They leave out a summary, which only one model can match."""
    try:
        word_lists = list(map(shlex.split, flags.contract))
    except ValueError as error:
        raise RequestError(f"--contract: {error}. Quote its words as for a shell.") from None
    if path := flag_tools.path(flags, "contracts_file"):
        word_lists += json.loads(path.read_bytes())
    contracts = []
    for words in word_lists:
        contract.define_flags(contract_flags := flag_tools.new_flags())
        flag_tools.refuse_arguments(flag_tools.parse(contract_flags, words))
        checks, options = contract.read_contract(contract_flags)
        contracts.append((replace(checks, summary=None), options))
    return contracts


def _contract_problem(
    contracts: Sequence[tuple[Contract, DeviceOptions]], workers: "Workers", path: Path
) -> str | None:
    from tflite_testing._inspect.checks import check
    from tflite_testing._inspect.model import InspectedModel

    for checks, options in contracts:
        for name, result in check(InspectedModel.read(path), checks, workers, options).items():
            if not result.passed:
                return f"The contract's {name} fails: {result.headline.rstrip(':')}."
    return None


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
