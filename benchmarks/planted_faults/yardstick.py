"""Judges a model without `diff`: by upstream's rule, and by whether a planted change does anything at all."""

from pathlib import Path

import numpy as np

from benchmarks.planted_faults.subjects import Subject
from tflite_testing._core.tensors import DEFAULT_SIGNATURE, TensorSpec
from tflite_testing._devices.host.devices import BuiltinKernels
from tflite_testing._frameworks.table import load_source
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer

_DYNAMIC_SIZES = (2, 9)


class Yardstick:
    def __init__(self, subject: Subject, source: Path, sound: Path, sample_count: int) -> None:
        reference, random = load_source(SourceOptions(source)), np.random.default_rng(0)

        def draw(spec: TensorSpec) -> np.ndarray:
            shape = [size or _DYNAMIC_SIZES[axis] for axis, size in enumerate(spec.shape or ())]
            if spec.name in subject.input_ranges:
                return random.integers(*subject.input_ranges[spec.name], shape, endpoint=True).astype(spec.dtype)
            return random.uniform(-1, 1, shape).astype(spec.dtype)

        specs = reference.signatures()[DEFAULT_SIGNATURE].inputs
        self._samples = [{name: draw(spec) for name, spec in specs.items()} for _ in range(sample_count)]
        self._expected = _flat([reference.run(DEFAULT_SIGNATURE, sample) for sample in self._samples])
        self._round_off = self.errors(sound).max()

    def errors(self, model: Path) -> np.ndarray:
        runtime = BuiltinKernels().load(Flatbuffer.read(model))
        return np.abs(_flat([runtime.invoke(DEFAULT_SIGNATURE, sample) for sample in self._samples]) - self._expected)

    def is_harmless(self, errors: np.ndarray) -> bool:
        """Some changes are no faults: attention, for one, is the same whatever the bias of its keys."""
        return bool(errors.max() <= 2 * self._round_off)

    def upstream_catches(self, errors: np.ndarray) -> bool:
        return not np.all(errors <= np.maximum(1e-4, 0.01 * np.abs(self._expected)))


def _flat(outputs: list[dict[str, np.ndarray]]) -> np.ndarray:
    return np.concatenate([tensors[name].ravel() for tensors in outputs for name in sorted(tensors)])
