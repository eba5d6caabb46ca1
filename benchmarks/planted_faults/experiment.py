"""Plants one model's faults, and runs the real `diff` on each."""

import contextlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.planted_faults.planting import SHIFTED_SCALE, Kind, plant, sites
from benchmarks.planted_faults.subjects import Subject
from benchmarks.planted_faults.yardstick import Yardstick
from tflite_testing._cli.main import main
from tflite_testing._core.errors import RequestError
from tflite_testing._tflite.flatbuffer import Flatbuffer

SAMPLES = 3


@dataclass(frozen=True)
class Outcome:
    """`planted_at` holds one op, or for a mistake in the source, the ops that its layer became."""

    kind: str
    place: str
    planted_at: tuple[int, ...]
    harmless: bool
    caught: bool
    blamed: tuple[int, ...]  # One op, a range of them or none.
    caught_by_upstream: bool

    @property
    def located(self) -> bool:
        return bool(self.blamed) and set(self.blamed) <= set(self.planted_at)


class Experiment:
    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject = subject
        self._folder = folder
        self._source = subject.write(folder, None)
        self._sound = self._convert(self._source, "sound.tflite")
        self._yardstick = Yardstick(subject, self._source, self._sound, SAMPLES)
        self._flags = [f"--tensorflow_model={self._source}", f"--num_runs_per_pass={SAMPLES}", *subject.input_flags]
        _run("reference", *self._flags, f"--output_file={folder / 'reference'}")
        self._cached_reference = f"--reference_cache={folder / 'reference'}"

    def alarms(self, seeds: int) -> list[int]:
        """The seeds with which the sound model fails, on builtin kernels or on XNNPACK."""
        return [seed for seed in range(seeds) if not self._diff(self._sound, f"--seed={seed}")["passed"]]

    def outcomes(self) -> Iterator[Outcome]:
        for kind, count in self._subject.faults.items():
            for index in _spread(sites(self._sound, kind), count):
                yield self._judge(self._planted(self._sound, kind, index), kind.name, f"Op#{index}", (index,))
        for mistake in self._subject.mistakes:
            folder = self._folder / "mistaken"
            folder.mkdir(exist_ok=True)
            model = self._convert(self._subject.write(folder, mistake), "faulty.tflite")
            yield self._judge(model, mistake.kind, f"{mistake.layer} in the source", _ops_of(model, mistake.layer))

    def shifted_scales(self) -> dict[int, bool]:
        """For each weighted op of the int8 model, whether scales that are off by 1% are red and put down to it."""
        sound = self._convert(self._source, "int8.tflite", "--quantization=int8")
        flags = [
            "--delegate=xnnpack",
            self._cached_reference,
            f"--float_model={self._convert(self._source, 'f.tflite')}",
        ]
        if not self._diff(sound, *flags)["passed"]:
            raise RequestError("The int8 model fails before any fault is planted in it.")
        located = {}
        for index in sites(sound, SHIFTED_SCALE):
            (run,) = self._diff(self._planted(sound, SHIFTED_SCALE, index), *flags)["runs"]
            located[index] = {finding["message"].split()[0] for finding in run["findings"]} == {f"Op#{index}"}
        return located

    def _judge(self, model: Path, kind: str, place: str, planted_at: tuple[int, ...]) -> Outcome:
        errors = self._yardstick.errors(model)
        harmless, upstream = self._yardstick.is_harmless(errors), self._yardstick.upstream_catches(errors)
        (run,) = self._diff(model, "--delegate=none", self._cached_reference)["runs"]
        caught = any(finding["kind"] == "mismatch" for finding in run["findings"])
        found = run["diagnosis"] or {}
        blamed = (found["op"]["index"],) if found.get("op") else tuple(found.get("suspects", ()))
        return Outcome(kind, place, planted_at, harmless, caught, blamed, upstream)

    def _diff(self, model: Path, *flags: str) -> Any:
        _run("diff", *self._flags, f"--tflite_model={model}", f"--report_dir={self._folder}", *flags)
        return json.loads((self._folder / "report.json").read_text())

    def _convert(self, source: Path, name: str, *flags: str) -> Path:
        _run("convert", f"--tensorflow_model={source}", f"--output_file={self._folder / name}", *flags, worst_status=0)
        return self._folder / name

    def _planted(self, model: Path, kind: Kind, index: int) -> Path:
        path = self._folder / "faulty.tflite"
        path.unlink(missing_ok=True)  # The last one may still be mapped into memory.
        path.write_bytes(plant(model, kind, index))
        return path


def _run(*argv: str, worst_status: int = 1) -> None:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(list(argv))
    if status > worst_status:
        raise RequestError(f"`{' '.join(argv)}` ended with status {status}. {printed.getvalue()}")


def _spread(indices: list[int], count: int) -> list[int]:
    """The middle of each of `count` equal stretches."""
    return [int(part[len(part) // 2]) for part in np.array_split(indices, min(count, len(indices)))]


def _ops_of(model: Path, layer: str) -> tuple[int, ...]:
    flatbuffer = Flatbuffer.read(model)

    def is_of_layer(tensor: int) -> bool:
        scopes = flatbuffer.tensor(0, tensor).name.replace(";", "/").split("/")
        return layer in scopes or f"{layer}_1" in scopes  # Keras traces the layer `x` in the scope `x_1`.

    return tuple(op.index for op in flatbuffer.ops(0) if is_of_layer(op.outputs[0]))
