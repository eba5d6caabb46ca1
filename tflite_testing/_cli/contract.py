"""usage: tflite-testing contract MODEL TERM...

Holds a TFLite model to limits on its ops, size and signatures, and reports every term that it breaks.
"""

import os
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import write_bytes
from tflite_testing._base.options import PRIVATE
from tflite_testing._base.parsing import parse_dict, parse_number
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli.analyze import model_argument
from tflite_testing._inspect.contract.signature_notation import EXAMPLE, parse_signatures
from tflite_testing._inspect.contract.terms import Contract
from tflite_testing._process.pool import Workers
from tflite_testing._report.junit import JunitCase, junit_xml


def define_flags(flags: FlagValues) -> None:
    flag_tools.repeated(flags, "allowed_ops", "The only ops that the model may hold: CONV_2D,FlexErf,custom:MyOp.")
    flag_tools.repeated(flags, "denied_ops", "Ops that the model must not hold.")
    flag_tools.repeated(flags, "max_op_versions", "The newest version of some ops: CONV_2D=3,ADD=2.")
    flag_tools.string(flags, "max_runtime_version", "The oldest runtime that must load the model: 2.14.")
    flag_tools.boolean(flags, "allow_flex", "With =false, the model must hold no Flex op.", True)
    flag_tools.boolean(flags, "allow_custom_ops", "With =false, the model must hold no other custom op.", True)
    flag_tools.integer(flags, "max_size_bytes", "The largest that the file may be.")
    flag_tools.repeated(flags, "expected_signatures", f"A list of keys, or a dict: {EXAMPLE}.")
    flag_tools.boolean(flags, "fully_quantized", "No op computes in float. Float inputs and outputs are allowed.")
    flag_tools.string(flags, "min_delegated_fraction", "The least share of the ops that XNNPACK must take: 0.9.")
    flag_tools.string(flags, "summary", "A file that holds the model's summary, which must match.")
    flag_tools.boolean(flags, "update_summary", "Write the --summary file from the model first.")
    flag_tools.string(flags, "test_label", PRIVATE)


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._inspect.analysis.model import InspectedModel
    from tflite_testing._inspect.contract import check, summary

    path = model_argument(arguments, "contract")
    contract = _read_contract(flags)
    model = InspectedModel(path)
    if flags.update_summary:
        if contract.summary is None:
            raise RequestError("--update_summary needs the file to write: add --summary=FILE.")
        changed = summary.update_summary(model, contract.summary)
        print(f"Wrote {contract.summary}." if changed else f"{contract.summary} is up to date.")
        if contract.given() == ["summary"]:
            return 0

    with Workers(echo_logs=flags.verbose) as workers:
        verdicts = check.check(model, contract, workers)
    print(check.render(model, verdicts))
    if "summary" in verdicts and not verdicts["summary"].holds:
        command = f"bazel run {flags.test_label}.update" if flags.test_label else "run this with --update_summary"
        print(f"\nIf the change is meant, refresh the summary: {command}")
    if junit_path := os.environ.get("XML_OUTPUT_FILE"):
        cases = [
            JunitCase(name, failure=None if one.holds else "\n".join((one.headline, *one.details)))
            for name, one in verdicts.items()
        ]
        write_bytes(Path(junit_path), junit_xml(flags.test_label or "contract", cases))
    return 0 if all(verdict.holds for verdict in verdicts.values()) else 1


def _read_contract(flags: FlagValues) -> Contract:
    versions = parse_dict(flags.max_op_versions, "--max_op_versions", "CONV_2D=3,ADD=2")
    contract = Contract(
        allowed_ops=flag_tools.names(flags, "allowed_ops"),
        denied_ops=flag_tools.names(flags, "denied_ops"),
        max_op_versions={name: _op_version(name, text) for name, text in versions.items()},
        max_runtime_version=_release(flags.max_runtime_version),
        allow_flex=flags.allow_flex,
        allow_custom_ops=flags.allow_custom_ops,
        max_size_bytes=flags.max_size_bytes,
        expected_signatures=parse_signatures(flags.expected_signatures),
        fully_quantized=flags.fully_quantized,
        min_delegated_fraction=_fraction(flags.min_delegated_fraction),
        summary=flag_tools.path(flags, "summary"),
    )
    # An unset shell variable must not switch a term off unseen.
    for name in ("allowed_ops", "denied_ops", "max_op_versions", "expected_signatures", "summary"):
        if flags[name].present and name not in contract.given():
            raise RequestError(f"--{name} is empty. Give it a value, or leave it out.")
    if contract.max_size_bytes is not None and contract.max_size_bytes < 1:
        raise RequestError(f"--max_size_bytes: {contract.max_size_bytes} is not a size. Write it as 5000000.")
    if not contract.given():
        raise RequestError(
            "The contract has no terms, so it would check nothing. Give at least one limit, such as "
            "--allow_flex=false, --max_size_bytes=5000000 or --summary=FILE. --help lists them all."
        )
    return contract


def _op_version(name: str, text: str) -> int:
    version = parse_number(text, "--max_op_versions")
    if not isinstance(version, int) or version < 1:
        raise RequestError(f"--max_op_versions: {name}={text} is not a version. Versions are whole numbers from 1 up.")
    return version


def _release(text: str | None) -> tuple[int, int, int] | None:
    from tflite_testing._inspect.analysis.runtime_versions import parse_release

    release = parse_release(text)
    if text is not None and release is None:
        raise RequestError(f"--max_runtime_version: {text!r} is not a release. Write it as 2.14 or 2.14.0.")
    return release


def _fraction(text: str | None) -> float | None:
    if text is None:
        return None
    number = parse_number(text.strip().removesuffix("%"), "--min_delegated_fraction")
    fraction = number / 100 if text.strip().endswith("%") else number
    if not 0 < fraction <= 1:
        raise RequestError(f"--min_delegated_fraction: {text} is not above 0 and at most 1. Write it as 0.9 or 90%.")
    return fraction
