"""usage: tflite-testing contract MODEL TERM...

Holds a TFLite model to limits on its ops, size and signatures, and reports every term that it breaks.
"""

import os
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._base.errors import RequestError
from tflite_testing._base.files import write_bytes
from tflite_testing._base.options import PRIVATE
from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._cli.analyze import model_argument
from tflite_testing._inspect.contract.terms import Contract
from tflite_testing._process.pool import Workers
from tflite_testing._report.junit import JunitCase, junit_xml


def define_flags(flags: FlagValues) -> None:
    option_flags.define(flags, Contract)
    flag_tools.boolean(flags, "update_summary", "Write the --summary file from the model first.")
    flag_tools.string(flags, "test_label", PRIVATE)


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._inspect.analysis.model import InspectedModel
    from tflite_testing._inspect.contract import check, summary

    path = model_argument(arguments, "contract")
    contract = _read_contract(flags)
    model = InspectedModel.read(path)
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
    contract = option_flags.read(flags, Contract)
    # An unset shell variable must not switch a term off unseen.
    for name in ("allowed_ops", "denied_ops", "max_op_versions", "expected_signatures", "summary"):
        if flags[name].present and name not in contract.given():
            raise RequestError(f"--{name} is empty. Give it a value, or leave it out.")
    if not contract.given():
        raise RequestError(
            "The contract has no terms, so it would check nothing. Give at least one limit, such as "
            "--allow_flex=false, --max_size_bytes=5000000 or --summary=FILE. --help lists them all."
        )
    return contract
