"""Checks a TFLite model against limits on its ops, size, cost, signatures and devices, and reports each failure.

usage: tflite-testing contract MODEL CHECK...

Exit status: 0 all checks pass, 1 a check fails, 2 usage error.
"""

import copy
import dataclasses
import hashlib
import os
from pathlib import Path

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._cli.analyze import model_argument
from tflite_testing._core.errors import RequestError
from tflite_testing._core.files import caller_path, write_bytes
from tflite_testing._inspect.contract import Contract
from tflite_testing._options.conversion import BUILTIN, XNNPACK
from tflite_testing._options.table import PRIVATE, DeviceOptions, TargetOptions
from tflite_testing._report.contract_report import write_contract_report
from tflite_testing._report.junit import JunitCase, junit_xml
from tflite_testing._workers.pool import Workers

# The device options that a contract shares with a model test.
_DEVICE_OPTION_NAMES = (
    "device_command",
    "device_precision",
    "gpu_driver",
    "arm_cpu",
    "device_file",
    "device_runtimes",
    "run_timeout",
)
_DeviceFlags = dataclasses.make_dataclass(
    "DeviceOptions",
    [
        (field.name, field.type, copy.copy(field))
        for field in (*dataclasses.fields(TargetOptions), *dataclasses.fields(DeviceOptions))
        if field.name in _DEVICE_OPTION_NAMES
    ],
)


def define_flags(flags: FlagValues) -> None:
    option_flags.define(flags, Contract, _DeviceFlags)
    with flag_tools.section(flags, flag_tools.OTHER_NAMES):
        flag_tools.repeated(flags, "device", "The same as --devices.")
    flag_tools.boolean(flags, "update_summary", "Rewrite the --summary file from the model, then run the checks.")
    flag_tools.string(flags, "report_dir", "The folder in which to write contract.json, which `summary` reads.")
    flag_tools.string(flags, "test_label", PRIVATE)


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._inspect import checks, summary
    from tflite_testing._inspect.model import InspectedModel

    label = flags.test_label or Path("".join(arguments[:1])).name or "contract"
    report_dir = flag_tools.path(flags, "report_dir") or os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR")
    if report_dir:  # An earlier run's report must not be mistaken for this run's.
        write_contract_report(Path(report_dir), label)
    path = model_argument(arguments, "contract")
    contract, options = read_contract(flags)
    model = InspectedModel.read(path)

    with Workers(echo_logs=flags.verbose) as workers:
        if flags.update_summary:
            if contract.summary is None:
                raise RequestError("--update_summary needs the file to write: add --summary=FILE.")
            changed = summary.update_summary(model, contract.summary, workers)
            print(f"Wrote {contract.summary}." if changed else f"{contract.summary} is up to date.")
            if contract.given() == ["summary"]:
                return 0
        results = checks.check(model, contract, workers, options)
    print(checks.render(model, results))
    if "summary" in results and not results["summary"].passed:
        command = f"bazel run {flags.test_label}.update" if flags.test_label else "run this with --update_summary"
        print(f"\nIf the change is intended, update the summary: {command}")
    if report_dir:
        reported = [{"name": name, "limit": _limit(contract, name), **vars(result)} for name, result in results.items()]
        write_contract_report(Path(report_dir), label, reported, model.size, hashlib.sha256(model.content).hexdigest())
    if junit_path := os.environ.get("XML_OUTPUT_FILE"):
        cases = [
            JunitCase(name, failure=None if result.passed else "\n".join((result.headline, *result.details)))
            for name, result in results.items()
        ]
        write_bytes(Path(junit_path), junit_xml(flags.test_label or "contract", cases))
    return 0 if all(result.passed for result in results.values()) else 1


def on_usage_error(error: RequestError, given: dict[str, str]) -> int:
    """Raises a flag error, after withdrawing any earlier run's report from --report_dir."""
    if (folder := given.get("--report_dir")) and not folder.startswith("--"):
        write_contract_report(caller_path(folder), given.get("--test_label", "contract"))
    raise error


def _limit(contract: Contract, name: str) -> float | None:
    limit = getattr(contract, name)
    return limit if type(limit) in (int, float) else None


def _device_options(flags: FlagValues) -> DeviceOptions:
    given = dict(vars(option_flags.read(flags, _DeviceFlags)))
    names = flag_tools.names(flags, "devices") + flag_tools.names(flags, "device")
    for name in names:
        if name.lower() in (BUILTIN, XNNPACK):
            raise RequestError(f"--devices: {name} is not a device. To check XNNPACK, pass --min_delegated_fraction=1.")
    return DeviceOptions(run_timeout=given.pop("run_timeout"), targets=TargetOptions(devices=names, **given))


def read_contract(flags: FlagValues) -> tuple[Contract, DeviceOptions]:
    """Returns the contract that the parsed flags describe, and the options of its devices."""
    from tflite_testing._devices.table import find_devices

    options = _device_options(flags)
    device_names = tuple(device.name for device in find_devices(options, defaults=()))
    contract = option_flags.read(flags, Contract, devices=device_names)
    # An empty value may come from an unset shell variable, and must not silently turn a check off.
    checks = ("allowed_ops", "denied_ops", "max_op_versions", "expected_signatures", "summary")
    values = {name: getattr(contract, name) for name in checks}
    values["device_command"] = options.targets.device_command
    values |= {name: flag_tools.names(flags, name) for name in ("devices", "device")}
    for name, value in values.items():
        if flags[name].present and not value:
            raise RequestError(f"--{name} is empty. Give it a value, or leave it out.")
    if not contract.given():
        raise RequestError(
            "The contract has no checks. Set at least one limit, such as "
            "--allow_flex=false, --max_size_bytes=5000000 or --summary=FILE. --help lists them all."
        )
    return contract, options
