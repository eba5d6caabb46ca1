"""How fast op tests are generated. Each function measures both sides of its ratios once, in one run.

python -m benchmarks.generation [against_baseline] [whole_matrix] [ten_times_the_cases]
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tflite_testing._optests.define.registry import shipped_files
from tflite_testing._options.conversion import DELEGATES, MODES

ROOT = Path(__file__).absolute().parent.parent
SETS_FILE = ROOT / "benchmarks/session_style_sets.py"
SETS = ("difference", "convolution", "total", "joining")
GENERATE = (sys.executable, "-m", "tflite_testing", "generate", "--quiet")

# A fork server outlives the command that started it, so its workers' time reaches only a process that adopts orphans.
_REAPER = """
import contextlib, ctypes, json, os, resource, subprocess, sys, time
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
start = time.monotonic()
subprocess.run(sys.argv[2:], stdout=sys.stderr, check=True)
wall = time.monotonic() - start
with contextlib.suppress(ChildProcessError):
    while os.wait():
        pass
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 1024]))
"""


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    peak_mib: float  # Of the largest process.


def measure(command: Sequence[object], cores: int = 2, environment: Mapping[str, str] | None = None) -> Cost:
    result = subprocess.run(
        [sys.executable, "-c", _REAPER, str(cores), *map(str, command)],
        cwd=ROOT,
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    return Cost(*json.loads(result.stdout))


def against_baseline() -> dict[str, float]:
    """160 cases in upstream's style, in all eight variants. Both sides have two cores."""
    with tempfile.TemporaryDirectory() as directory:
        baseline = measure([sys.executable, "-m", "benchmarks.generation", "--baseline", directory])
        ours = measure([*GENERATE, directory, f"--op_test_files={SETS_FILE}"])
    return {
        "cpu_speedup": baseline.cpu / ours.cpu,
        "wall_speedup": baseline.wall / ours.wall,
        "baseline_cpu_seconds": baseline.cpu,
        "cpu_seconds": ours.cpu,
    }


def run_baseline(directory: str) -> None:
    commands = [
        [sys.executable, "-m", "benchmarks.baseline_loop", str(SETS_FILE), name, mode.label, delegate, directory]
        for name in SETS
        for mode in MODES
        for delegate in DELEGATES
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(subprocess.check_call, commands))


def whole_matrix(core_counts: Sequence[int] = (1, 2)) -> dict[str, float]:
    """Every shipped set in all eight variants: against the native converter alone, and on two cores against one."""
    files = [f"--op_test_files={file}" for file in (*shipped_files(), ROOT / "benchmarks/native_clock.py")]
    costs = {}
    for cores in core_counts:
        with tempfile.TemporaryDirectory() as directory:
            log = Path(directory, "native.log")
            costs[cores] = cost = measure([*GENERATE, directory, *files], cores, {"NATIVE_CLOCK_LOG": str(log)})
            seconds_by_result = dict(map(str.split, reversed(log.read_text().splitlines())))
    native = sum(map(float, seconds_by_result.values()))
    figures = {"cpu_over_native": cost.cpu / native, "cpu_seconds": cost.cpu, "native_seconds": native}
    return figures | ({"two_core_speedup": costs[1].wall / costs[2].wall} if len(costs) == 2 else {})


def ten_times_the_cases() -> dict[str, float]:
    costs = []
    for scale in ("1", "10"):
        with tempfile.TemporaryDirectory() as directory:
            command = [*GENERATE, directory, f"--op_test_files={SETS_FILE}", "--no_tests_limit"]
            costs.append(measure(command, environment={"BENCHMARK_SCALE": scale}))
    usual, large = costs
    return {
        "cpu_growth": large.cpu / usual.cpu,
        "wall_growth": large.wall / usual.wall,
        "memory_growth": large.peak_mib / usual.peak_mib,
    }


if __name__ == "__main__":
    if sys.argv[1:2] == ["--baseline"]:
        run_baseline(sys.argv[2])
    else:
        for function in (against_baseline, whole_matrix, ten_times_the_cases):
            if function.__name__ in sys.argv or len(sys.argv) == 1:
                print(function.__name__, {name: round(value, 2) for name, value in function().items()}, flush=True)
