"""Prints the ratios behind docs/benchmarks.md, and exits 1 if a goal is missed. It needs Linux and an idle machine.

python -m benchmarks [--repeats=3] [GROUP ...]
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import counting, devices, fuzzing, generation, many_checks, model_tests, shrinking, tuning

AT_LEAST, AT_MOST = "at least", "at most"
# Flat means no more than this much growth.
_FLAT = 1.2

Row = tuple[str, str, str, float]  # The figure's key, what it is the ratio of, and its goal.
GROUPS: dict[str, tuple[Callable[[Path], dict[str, float]], list[Row]]] = {
    "generation": (
        lambda _: generation.against_baseline(),
        [
            ("cpu_speedup", "The baseline loop's CPU over ours, 160 cases in eight variants", AT_LEAST, 10),
            ("wall_speedup", "The same in wall time", AT_LEAST, 10),
        ],
    ),
    "matrix": (
        lambda _: generation.whole_matrix(),
        [
            ("cpu_over_native", "The whole matrix's CPU over that of its native `Convert` calls", AT_MOST, 3),
            ("two_core_speedup", "Its wall time on one core over that on two", AT_LEAST, 1.7),
        ],
    ),
    "bazel": (
        model_tests.simple_diff_test,
        [("over_import", "`//testing:simple_diff_test`, nothing cached, over `import tensorflow`", AT_MOST, 4)],
    ),
    "commands": (
        model_tests.short_commands,
        [
            ("model_test", "One passing model test over `import tensorflow`", AT_MOST, 0.25),
            ("archive", "One passing archive over the same", AT_MOST, 0.25),
            ("help", "`--help` over the same", AT_MOST, 0.1),
            ("wrong_flag", "A wrong flag over the same", AT_MOST, 0.1),
        ],
    ),
    "session": (
        many_checks.against_commands,
        [("cpu", "100 tiny models through `tflite_testing.diff` over 100 commands: CPU", AT_MOST, 0.1)],
    ),
    "resnet": (
        model_tests.resnet,
        [
            ("wall", "`diff` of ResNet-18, 20 runs, over a bare script: wall time", AT_MOST, 1.2),
            ("memory", "The same in memory", AT_MOST, 1.5),
        ],
    ),
    "torch": (
        model_tests.torch_resnet,
        [
            ("wall", "`diff` of ResNet-18 as a `.pt2`, 20 runs, over a bare script: wall time", AT_MOST, 1.2),
            ("memory", "The same in memory", AT_MOST, 1.5),
        ],
    ),
    "audit": (
        model_tests.audit,
        [
            ("cpu", "`diff` of ResNet-18 in int8, 20 runs, over the same with `--noaudit`: CPU", AT_MOST, 1.3),
            ("memory", "The same in memory", AT_MOST, 1.5),
        ],
    ),
    "search": (
        model_tests.search,
        [
            ("resnet18", "A passing `diff` of ResNet-18 over the same without coverage and search: CPU", AT_MOST, 1.5),
            ("minilm", "The same for MiniLM", AT_MOST, 1.5),
            *((f"depth_{depth}", f"The same for {depth} gated layers", AT_MOST, 2) for depth in model_tests.DEPTHS),
            ("growth", "With the search, 400 gated layers over 100: CPU", AT_MOST, 4),
        ],
    ),
    "devices": (
        devices.resnet_on_each,
        [
            (name, f"A test of ResNet-18 on `{name}` over a bare script with the same calls: wall time", AT_MOST, 1.5)
            for name in devices.NAMES
        ],
    ),
    "counting": (
        counting.mobilenet_v2,
        [
            ("spread", "Ten instruction counts of MobileNetV2, four under load: their spread in percent", AT_MOST, 0.5),
            ("named", "Whether its baseline fails on an added convolution of 3%, and names only that", AT_LEAST, 1),
            ("wall", "Counting it over a bare script with one call on `arm64`: wall time", AT_MOST, 3),
        ],
    ),
    "shrink": (
        shrinking.faults_in_networks,
        [
            (
                "cpu",
                "`shrink` over the red `diff`, for the worst of eight faults in networks of 56 ops or more: CPU",
                AT_MOST,
                5,
            ),
            ("ops", "The most ops in one of their reproducers", AT_MOST, 3),
            ("resnet_kilobytes", "The kilobytes in the reproducer of a wrong kernel in ResNet-18", AT_MOST, 20),
        ],
    ),
    "fuzz": (
        fuzzing.random_graphs,
        [
            ("speedup", "The plain loop's CPU over that of `fuzz`, on the same 1,000 graphs", AT_LEAST, 2),
            ("two_core_speedup", "`fuzz` of 10,000 graphs: wall time on one core over that on two", AT_LEAST, 1.7),
            ("memory_growth", "10,000 graphs over 1,000: memory", AT_MOST, _FLAT),
        ],
    ),
    "tune": (
        tuning.minilm,
        [
            ("cpu", "`tune` of MiniLM to 20 dB over one int8 `diff` with `--nodiagnose`: CPU", AT_MOST, 20),
            ("size", "The winner's size over the float model's", AT_MOST, 1 / 3),
            ("db", "Its lowest dB", AT_LEAST, 20),
        ],
    ),
    "cases": (
        lambda _: generation.ten_times_the_cases(),
        [
            ("wall_growth", "Ten times the cases: wall time", AT_MOST, 11),
            ("memory_growth", "The same in memory", AT_MOST, _FLAT),
        ],
    ),
    "samples": (
        model_tests.ten_times_the_samples,
        [
            ("wall", "10,000 recorded samples of 100 KB over 1,000: wall time", AT_MOST, 11),
            ("memory", "The same in memory", AT_MOST, _FLAT),
            ("labelled", "The same with labels and a quantized model", AT_MOST, _FLAT),
        ],
    ),
    "model": (
        model_tests.ten_times_the_model,
        [("wall", "A model of 100 MB over one of 10 MB: wall time", AT_MOST, 11)],
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"Among {', '.join(GROUPS)}. Default: all.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not set(arguments.groups) <= set(GROUPS) or arguments.repeats < 1:
        parser.error(f"Choose groups among {', '.join(GROUPS)}, and one repeat or more.")
    print("| Ratio | Goal | Median |\n|---|---|---|")
    all_met = True
    with tempfile.TemporaryDirectory() as work:
        for name in arguments.groups or GROUPS:
            function, rows = GROUPS[name]
            try:
                runs = [function(Path(work)) for _ in range(arguments.repeats)]
            finally:
                model_tests.stop_bazel(Path(work))
            for key, label, side, goal in rows:
                median = statistics.median(run[key] for run in runs)
                met = median >= goal if side == AT_LEAST else median <= goal
                all_met &= met
                print(f"| {label} | {side} {goal:.3g} | {median:.3g}{'' if met else ' (missed)'} |", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
