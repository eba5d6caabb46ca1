"""Tests each conversion of one model of the `random` part, both unchanged and with planted bugs."""

import functools
import json
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tflite_testing
from benchmarks.verdicts.planting import PlantedBug, plant
from tflite_testing._core.errors import Crash, ModelError
from tflite_testing._core.tensors import TensorSpec
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._frameworks.table import OpenSource
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import InputOptions, SourceOptions
from tflite_testing._run.session import Session
from tflite_testing._tflite.flatbuffer import Flatbuffer

QUANTIZATIONS = (None, "float16", "dynamic", "int8")
RUNS = 20  # As in the macro.
MIN_LOCATED = 0.95
# The intended ranges of the models that rescale their input. A test against the source is not told these.
_INTENDED_RANGES = {"pcm": (-32768, 32767), "regressor": (0, 50)} | dict.fromkeys(
    ("inverted_residual", "inception", "grid", "stylizer"), (0, 255)
)


@dataclass(frozen=True)
class Trial:
    """`bug` is the planted bug's kind, or None. `outcome` is pass, bug, rounding, no effect or no conversion.

    `locations` has a grade and a log for the test against the source, and for the test against the float file.
    """

    model: str
    quantization: str
    bug: str | None
    outcome: str
    detail: str = ""
    locations: tuple[tuple[str, str], ...] = ()


def _has_fact(figures: Any, name: str) -> bool:
    if isinstance(figures, dict):
        return figures.get("fact") == name or _has_fact(list(figures.values()), name)
    return isinstance(figures, list) and any(_has_fact(inner, name) for inner in figures)


def is_degraded_by_rounding(run: dict[str, Any]) -> bool:
    """Says whether a run in report.json has wrong values although a complete audit and the diagnosis found no bug."""
    audit, diagnosis = run["audit"], run["diagnosis"]
    wrong = [output for output in run["outputs"] if output["verdict"] == "mismatch"]
    if not (wrong and audit and audit["passed"]) or audit["not_audited"]:
        return False
    if _has_fact(run["findings"], "noisier_than_rounding"):
        return False
    has_right_shapes = all(output["worst_values"] for output in wrong)
    return has_right_shapes and (not diagnosis or diagnosis["cause"] in ("quantization", "unknown"))


def run_diff(**options: Any) -> tuple[str, str, list[dict[str, Any]]]:
    """Runs a test, and returns its outcome (pass, rounding or bug), its log and its diagnoses."""
    with tempfile.TemporaryDirectory() as folder:
        result = tflite_testing.diff(num_runs_per_pass=RUNS, report_dir=folder, **options)
        runs = json.loads(Path(folder, "report.json").read_text())["runs"]
    failure = "rounding" if any(map(is_degraded_by_rounding, runs)) else "bug"
    return "pass" if result.passed else failure, str(result), [run["diagnosis"] for run in runs if run["diagnosis"]]


def _locate(bug: PlantedBug, **reference: Any) -> tuple[str, str, str]:
    """Returns the outcome, the log and the grade of the diagnosis. A wrong op on any device makes the grade wrong."""
    outcome, log, diagnoses = run_diff(tflite_model=bug.model, **reference)
    grades = {_grade(diagnosis, bug) for diagnosis in diagnoses}
    return outcome, log, next((grade for grade in ("wrong", "right", "a range") if grade in grades), "none")


def _grade(diagnosis: dict[str, Any], bug: PlantedBug) -> str:
    op, inner = diagnosis["op"], all(subgraph for subgraph, _ in bug.culprits)
    if diagnosis["cause"] == "swapped outputs":
        return "right" if bug.kind == "swapped outputs" else "wrong"
    if op and (op["subgraph"], op["index"]) in bug.culprits:
        return "right"
    if (op and op["kernel"] == "WHILE" and inner) or any((0, index) in bug.culprits for index in diagnosis["suspects"]):
        return "a range"
    return "wrong" if op or diagnosis["suspects"] else "none"


def _generate(random: np.random.Generator, spec: TensorSpec, low: float, high: float) -> np.ndarray:
    low, high = (0, 101) if spec.dtype == "int32" else (low, high)
    return random.uniform(low, high, [size or 1 for size in spec.shape or ()]).astype(spec.dtype)


def _outputs(content: bytes, low: float, high: float) -> list[bytes]:
    loaded, random = BuiltinKernels().load(Flatbuffer.read(content)), np.random.default_rng(1)
    ((key, signature),) = loaded.signatures.items()
    outputs: list[bytes] = []
    for _ in range(100):
        inputs = {name: _generate(random, spec, low, high) for name, spec in signature.inputs.items()}
        outputs += [value.tobytes() for _, value in sorted(loaded.invoke(key, inputs).items())]
    return outputs


def _trials(source: Path, quantization: str | None, seeds: int, bugs: int, session: Session) -> Iterator[Trial]:
    trial = functools.partial(Trial, source.name, quantization or "float")
    try:
        opened = OpenSource(SourceOptions(source))
        in_float, correct = (
            session.convert(opened, ConversionOptions(quantization=mode), InputOptions()).model
            for mode in (None, quantization)
        )
    except ModelError:
        yield trial(None, "no conversion")
        return
    for seed in range(seeds):  # On odd seeds the test converts the model itself, and so calibrates with that seed.
        given = {"quantization": quantization} if seed % 2 else {"tflite_model": correct}
        yield trial(None, *run_diff(tensorflow_model=source, seed=seed, diagnose=False, **given)[:2])

    run = functools.partial(session.worker_for(BuiltinKernels()).call, _outputs)
    bounds = _INTENDED_RANGES.get(source.name.partition("_")[2], (-1, 1))
    right = run(correct, *bounds)
    random = np.random.default_rng(zlib.crc32(f"{source.name} {quantization}".encode()))
    for bug in (plant(correct, random) for _ in range(bugs)):
        try:
            has_effect = run(bug.model, *bounds) != right
        except (ModelError, Crash):
            has_effect = True
        if not has_effect:
            yield trial(bug.kind, "no effect")
            continue
        outcome, text, grade = _locate(bug, tensorflow_model=source)
        locations = []
        if outcome == "bug":
            # A file does not say that it rescales its input, so its user does.
            ranges = {"x0": bounds} if bounds != (-1, 1) else None
            by_file = _locate(bug, reference_tflite_model=in_float, input_ranges=ranges, delegate="none")
            locations = [(grade, text), (by_file[2], by_file[1]) if by_file[0] == "bug" else ("not caught", "")]
        yield trial(bug.kind, outcome, f"{bug.where}\n{text}", tuple(locations))


def try_model(source: Path, seeds: int, bugs: int) -> list[Trial]:
    with Session(share_tensorflow=True) as session:
        return [trial for mode in QUANTIZATIONS for trial in _trials(source, mode, seeds, bugs, session)]
