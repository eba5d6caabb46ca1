"""Tries one model: each of its conversions as it is, and with faults."""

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
from benchmarks.verdicts.faults import KnownBug, plant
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
# What the models that rescale their input are meant to get. Only the search for faults without effect is told.
_MEANT_RANGES = {"pcm": (-32768, 32767), "regressor": (0, 50)} | dict.fromkeys(
    ("inverted_residual", "inception", "grid", "stylizer"), (0, 255)
)


@dataclass(frozen=True)
class Trial:
    """`fault` is a kind, or None. `outcome` is pass, fault, rounding, no effect or no conversion.

    `blames` are right, wrong, a range or none, with the text: against the source, and against the float file.
    """

    model: str
    quantization: str
    fault: str | None
    outcome: str
    detail: str = ""
    blames: tuple[tuple[str, str], ...] = ()


def _verdict(**keywords: Any) -> tuple[str, str]:
    result = tflite_testing.diff(num_runs_per_pass=RUNS, **keywords)
    return "pass" if result.passed else "rounding" if "The loss comes from rounding" in str(result) else "fault", str(
        result
    )


def _blame(fault: KnownBug, **reference: Any) -> tuple[str, str, str]:
    """The verdict, its text and its blame. One wrong op on either device makes that wrong."""
    with tempfile.TemporaryDirectory() as folder:
        outcome, text = _verdict(tflite_model=fault.model, report_dir=folder, **reference)
        runs = json.loads(Path(folder, "report.json").read_text())["runs"]
    blames = {_weigh(run["diagnosis"], fault) for run in runs if run["diagnosis"]}
    return outcome, text, next((one for one in ("wrong", "right", "a range") if one in blames), "none")


def _weigh(diagnosis: dict[str, Any], fault: KnownBug) -> str:
    op, inner = diagnosis["op"], all(subgraph for subgraph, _ in fault.culprits)
    if diagnosis["cause"] == "swapped outputs":
        return "right" if fault.kind == "swapped outputs" else "wrong"
    if op and (op["subgraph"], op["index"]) in fault.culprits:
        return "right"
    if (op and op["kernel"] == "WHILE" and inner) or any(
        (0, index) in fault.culprits for index in diagnosis["suspects"]
    ):
        return "a range"
    return "wrong" if op or diagnosis["suspects"] else "none"


def _draw(random: np.random.Generator, spec: TensorSpec, low: float, high: float) -> np.ndarray:
    low, high = (0, 101) if spec.dtype == "int32" else (low, high)
    return random.uniform(low, high, [size or 1 for size in spec.shape or ()]).astype(spec.dtype)


def _outputs(content: bytes, low: float, high: float) -> list[bytes]:
    loaded, random = BuiltinKernels().load(Flatbuffer.read(content)), np.random.default_rng(1)
    ((key, signature),) = loaded.signatures.items()
    outputs: list[bytes] = []
    for _ in range(100):
        inputs = {name: _draw(random, spec, low, high) for name, spec in signature.inputs.items()}
        outputs += [value.tobytes() for _, value in sorted(loaded.invoke(key, inputs).items())]
    return outputs


def _trials(source: Path, quantization: str | None, seeds: int, faults: int, session: Session) -> Iterator[Trial]:
    trial = functools.partial(Trial, source.name, quantization or "float")
    try:
        opened = OpenSource(SourceOptions(source))
        in_float, sound = (
            session.convert(opened, ConversionOptions(quantization=one), InputOptions()).model
            for one in (None, quantization)
        )
    except ModelError:
        yield trial(None, "no conversion")
        return
    for seed in range(seeds):  # Every other one is converted by the test itself, and so calibrated with its seed.
        given = {"quantization": quantization} if seed % 2 else {"tflite_model": sound}
        yield trial(None, *_verdict(tensorflow_model=source, seed=seed, diagnose=False, **given))

    run = functools.partial(session.worker_for(BuiltinKernels()).call, _outputs)
    bounds = _MEANT_RANGES.get(source.name.partition("_")[2], (-1, 1))
    right = run(sound, *bounds)
    random = np.random.default_rng(zlib.crc32(f"{source.name} {quantization}".encode()))
    for fault in (plant(sound, random) for _ in range(faults)):
        try:
            has_effect = run(fault.model, *bounds) != right
        except (ModelError, Crash):
            has_effect = True
        if not has_effect:
            yield trial(fault.kind, "no effect")
            continue
        outcome, text, blame = _blame(fault, tensorflow_model=source)
        blames = []
        if outcome == "fault":
            # A file does not say that it rescales its input, so its user does.
            ranges = {"x0": bounds} if bounds != (-1, 1) else None
            by_file = _blame(fault, reference_tflite_model=in_float, input_ranges=ranges, delegate="none")
            blames = [(blame, text), (by_file[2], by_file[1]) if by_file[0] == "fault" else ("not caught", "")]
        yield trial(fault.kind, outcome, f"{fault.where}\n{text}", tuple(blames))


def try_model(source: Path, seeds: int, faults: int) -> list[Trial]:
    with Session(share_tensorflow=True) as session:
        return [trial for one in QUANTIZATIONS for trial in _trials(source, one, seeds, faults, session)]
