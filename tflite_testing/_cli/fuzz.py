"""Converts and checks random graphs, shrinks each failure, and writes one reproducer for each distinct bug.

usage: tflite-testing fuzz [--framework=torch] [--graphs=N] [--seed=N] [--quantization=KIND] [--device=NAME] [FLAGS]

Exit status: 0 every bug found is known, 1 a bug is new or no graph could be checked, 2 usage error.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from tflite_testing._cli import flags as flag_tools
from tflite_testing._cli import framework_flags, option_flags
from tflite_testing._core.bazel_protocol import bazel_shard, requested_junit_path, write_junit
from tflite_testing._core.errors import RequestError
from tflite_testing._options.conversion import QUANTIZATIONS, ConversionOptions
from tflite_testing._options.parsing import parse_choice
from tflite_testing._options.table import DeviceOptions
from tflite_testing._report.junit import JunitCase, junit_xml
from tflite_testing._workers.pool import jobs_for_a_test

if TYPE_CHECKING:
    from tflite_testing._fuzz.findings_index import FindingsIndex
    from tflite_testing._fuzz.worker import FuzzRequest

MAX_GRAPHS = 1_000_000_000
_RUN_TIMEOUT_SECONDS = 10  # These graphs take microseconds.
_VACUOUS = "No graph could be checked, so this run is inconclusive. Increase --graphs, or use another device."


def define_flags(flags: FlagValues) -> None:
    framework_flags.define(flags, "Whose converter to test: tensorflow, or torch for litert-torch.")
    flag_tools.integer(flags, "graphs", "The number of random graphs to generate.", 1000)
    flag_tools.integer(flags, "seed", "The random seed. The same seed gives the same graphs.", 0)
    flag_tools.string(
        flags, "quantization", f"Post-training quantization: one of {', '.join(QUANTIZATIONS)}. Default: none."
    )
    flag_tools.integer(
        flags, "jobs", "The number of graphs to check in parallel. Default: one per core, or 1 in a Bazel test."
    )
    flag_tools.string(
        flags, "output_dir", "Where to write reproducers: a new folder, or that of an earlier run. Default: findings."
    )
    flag_tools.repeated(flags, "known_faults", "A text file that names more bugs to accept as known, one per line.")
    option_flags.define(flags, DeviceOptions)
    flags["run_timeout"].default = _RUN_TIMEOUT_SECONDS


def run(flags: FlagValues, arguments: list[str]) -> int:
    from tflite_testing._fuzz.campaign import run_campaign, summary
    from tflite_testing._fuzz.findings_index import FindingsIndex, KnownNames

    flag_tools.refuse_arguments(arguments)
    request = _request(flags)
    known = KnownNames(flag_tools.paths(flags, "known_faults"))
    shard, shards = bazel_shard()
    jobs = jobs_for_a_test(flags.jobs)
    for device in request.devices:
        device.set_up()
    index = FindingsIndex(request, _output_folder(flags), known)
    try:
        run_campaign(request, index, jobs, shard, shards)
    finally:
        print(*summary(index), sep="\n")
    if shards == 1 and (unseen := known.unseen(index.findings)):
        print(f"Note: no graph showed {', '.join(unseen)}, which known_faults lists.")
    if is_vacuous := index.counts.total() > 0 and not index.checked:
        print(f"FAIL (vacuous): {_VACUOUS}")
    elif index.unknown():
        print("FAIL: a new bug was found. To accept it, add its name to a text file, and pass that as known_faults.")
    else:
        print("PASS: no new bugs.")
    if junit_path := requested_junit_path():
        write_junit(junit_path, junit_xml("random graphs", _junit_cases(index, is_vacuous)))
    return int(is_vacuous or bool(index.unknown()))


def _request(flags: FlagValues) -> "FuzzRequest":
    from tflite_testing._devices.table import find_devices
    from tflite_testing._fuzz.generators import TensorFlowGraphs, TorchModules
    from tflite_testing._fuzz.worker import FuzzRequest

    if not 1 <= flags.graphs <= MAX_GRAPHS:
        raise RequestError(f"--graphs is {flags.graphs}. Give a number from 1 to {MAX_GRAPHS:,}.")
    if flags.seed < 0:
        raise RequestError(f"--seed is {flags.seed}. Give a number from 0.")
    kind = (flags.quantization or "").strip().lower() or "none"
    kind = parse_choice(kind, ("none", *QUANTIZATIONS), "--quantization: there is no kind")
    options = option_flags.read(flags, DeviceOptions)
    options = options if flags["run_timeout"].present else replace(options, run_timeout=_RUN_TIMEOUT_SECONDS)
    conversion = ConversionOptions(quantization=None if kind == "none" else kind)
    devices = tuple(find_devices(options))
    is_torch = framework_flags.is_torch(flags)
    generator = TorchModules(framework_flags.torch_python(flags)) if is_torch else TensorFlowGraphs()
    return FuzzRequest(generator, flags.graphs, flags.seed, conversion, devices, flags.verbose)


def _output_folder(flags: FlagValues) -> Path:
    """Returns --output_dir, or by default `findings`: in the test's outputs under `bazel test`, else in the cwd."""
    start = os.environ.get("BUILD_WORKING_DIRECTORY", "")
    if given := (flags.output_dir or "").strip():
        return Path(start, given)
    return Path(start or os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR", ""), "findings")


def _junit_cases(index: "FindingsIndex", is_vacuous: bool) -> list[JunitCase]:
    cases = [JunitCase("any graph is checked", failure=f"vacuous: {_VACUOUS}" if is_vacuous else None)]
    for name, finding in index.findings.items():
        text = f"{finding.title}\n{finding.example.message}"
        cases.append(JunitCase(name, output=f"Known bug: {text}") if finding.known else JunitCase(name, failure=text))
    return cases
