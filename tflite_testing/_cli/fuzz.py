"""usage: tflite-testing fuzz [--graphs=N] [--seed=N] [--quantization=KIND] [--device=NAME] [--output_dir=FOLDER]

Converts and checks random graphs. It shrinks each failure, and writes one reproducer for each distinct fault.
Exit status: 0 every fault is known, 1 one is new or no graph could be checked, 2 the request is wrong.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import option_flags
from tflite_testing._core.errors import RequestError
from tflite_testing._core.test_environment import bazel_shard, requested_junit_path, write_junit
from tflite_testing._options.conversion import QUANTIZATIONS, ConversionOptions
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import DeviceOptions
from tflite_testing._report.junit import JunitCase, junit_xml
from tflite_testing._workers.pool import jobs_for_a_test

if TYPE_CHECKING:
    from tflite_testing._fuzz.findings_index import FindingsIndex
    from tflite_testing._fuzz.worker import FuzzRequest

MAX_GRAPHS = 1_000_000_000
_HANG_SECONDS = 10  # These graphs take microseconds.
_VACUOUS = "No graph could be checked, so this run says nothing. Give more --graphs, or another device."


def define_flags(flags: FlagValues) -> None:
    flag_tools.integer(flags, "graphs", "How many graphs to draw.", 1000)
    flag_tools.integer(flags, "seed", "The same seed gives the same graphs.", 0)
    flag_tools.string(flags, "quantization", f"One of {', '.join(QUANTIZATIONS)}. Default: none.")
    flag_tools.integer(
        flags, "jobs", "How many graphs to work on at once. Default: one for each core, and one in a test."
    )
    flag_tools.string(flags, "output_dir", "A new folder, or an earlier run's. Default: findings.")
    flag_tools.repeated(flags, "known_faults", "A text file with the names of further faults that you know of.")
    option_flags.define(flags, DeviceOptions)
    flags["run_timeout"].default = _HANG_SECONDS


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._fuzz.campaign import run_campaign, summary
    from tflite_testing._fuzz.findings_index import FindingsIndex, KnownNames

    flag_tools.refuse_arguments(arguments)
    request, known, (shard, shards) = (
        _request(flags),
        KnownNames(flag_tools.paths(flags, "known_faults")),
        bazel_shard(),
    )
    jobs = jobs_for_a_test(flags.jobs)
    for device in request.devices:
        device.set_up()
    ledger = FindingsIndex(request, _output_folder(flags), known)
    try:
        run_campaign(request, ledger, jobs, shard, shards)
    finally:
        print(*summary(ledger), sep="\n")
    if shards == 1 and (unseen := known.unseen(ledger.findings)):
        print(f"Note: no graph showed {', '.join(unseen)}, of your known faults.")
    if is_vacuous := ledger.counts.total() > 0 and not ledger.checked:
        print(f"FAIL (vacuous): {_VACUOUS}")
    elif ledger.unknown():
        print("FAIL: to accept a new fault, put its name on a line of a file, and give that as known_faults.")
    else:
        print("PASS: no new fault.")
    if junit_path := requested_junit_path():
        write_junit(junit_path, junit_xml("random graphs", _junit_cases(ledger, is_vacuous)))
    return int(is_vacuous or bool(ledger.unknown()))


def _request(flags: FlagValues) -> "FuzzRequest":
    from tflite_testing._devices.table import find_devices
    from tflite_testing._fuzz.worker import FuzzRequest

    if not 1 <= flags.graphs <= MAX_GRAPHS:
        raise RequestError(f"--graphs is {flags.graphs}. Give a number from 1 to {MAX_GRAPHS:,}.")
    if flags.seed < 0:
        raise RequestError(f"--seed is {flags.seed}. Give a number from 0.")
    kind = (flags.quantization or "").strip().lower() or "none"
    kind = parse_choice(kind, ("none", *QUANTIZATIONS), "--quantization: there is no kind")
    options = option_flags.read(flags, DeviceOptions)
    options = options if flags["run_timeout"].present else replace(options, run_timeout=_HANG_SECONDS)
    conversion = ConversionOptions(quantization=None if kind == "none" else kind)
    return FuzzRequest(flags.graphs, flags.seed, conversion, tuple(find_devices(options)), flags.verbose)


def _output_folder(flags: FlagValues) -> Path:
    """A test leaves it among its outputs, unless `bazel run` has started it."""
    start = os.environ.get("BUILD_WORKING_DIRECTORY", "")
    if given := (flags.output_dir or "").strip():
        return Path(start, given)
    return Path(start or os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR", ""), "findings")


def _junit_cases(ledger: "FindingsIndex", is_vacuous: bool) -> list[JunitCase]:
    cases = [JunitCase("any graph is checked", failure=f"vacuous: {_VACUOUS}" if is_vacuous else None)]
    for name, finding in ledger.findings.items():
        text = f"{finding.title}\n{finding.example.message}"
        cases.append(JunitCase(name, output=f"Known fault: {text}") if finding.known else JunitCase(name, failure=text))
    return cases
