"""The samples that a quantizer calibrates on. Synthetic ones are never those that a test draws."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tflite_testing._core.errors import InputsRejected, RequestError
from tflite_testing._core.runner import Runner
from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._inputs.ranges import check_input_names
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.samples import Samples, guess_ranges, try_sample
from tflite_testing._options.table import InputOptions

# Ranges settle once enough values have been seen: a small input needs many samples for that, an image few.
_MOST_SAMPLES, _FEWEST_SAMPLES = 200, 32
_ENOUGH_VALUES = 2_000_000


@dataclass(frozen=True)
class CalibrationData:
    """The representative dataset for all signatures of a model. `runner` is None if the source cannot be run."""

    signatures: dict[str, Signature]
    options: InputOptions
    runner: Runner | None = None

    def samples(self) -> Iterator[tuple[str, Tensors]]:
        """Yields each sample with its signature's key."""
        for key, signature in self.signatures.items():
            for sample in calibration_samples(signature, self.options, self.signatures.values(), self._runner_of(key)):
                yield key, sample

    def require_valid_samples(self) -> None:
        """Raises RequestError for a sample that the source rejects too, since that is not the calibrator's fault."""
        for key, sample in self.samples():
            if runner := self._runner_of(key):
                try:
                    runner.run(key, sample)
                except InputsRejected as error:
                    raise RequestError(
                        f"{runner.title} rejects a calibration sample of {', '.join(sample)}: {error}\n"
                        "Say what the model takes with input_ranges and dim_sizes, or give calibration_data."
                    ) from None

    def keys_with_real_samples(self) -> set[str]:
        if not self.options.calibration_data:
            return set()
        if len(self.signatures) == 1:  # Data that holds no sample is refused when it is read.
            return set(self.signatures)
        return set(filter(self._recorded().names, self.signatures))

    def notes(self) -> Iterator[str]:
        """Says which files of calibration_data were left out, and which images were changed."""
        if self.options.calibration_data:
            yield from self._recorded().file_notes()

    def _recorded(self) -> Recorded:
        return Recorded(self.options.calibration_data, self.signatures.values(), "inputs", "calibration_data")

    def _runner_of(self, key: str) -> Runner | None:
        """Synthetic file names must never be read or written."""
        return self.runner if self.runner and not self.runner.traits(key).file_ops else None


def calibration_samples(
    signature: Signature, options: InputOptions, all_signatures: Iterable[Signature] = (), runner: Runner | None = None
) -> Iterator[Tensors]:
    """Returns one signature's samples. `all_signatures` are those that the options may name.

    With a `runner`, the samples get the shapes and ranges that a test's would get.
    """
    signatures = list(all_signatures) or [signature]
    if all_signatures:
        check_input_names(signatures, options)
    if options.calibration_data:
        recorded = Recorded(options.calibration_data, signatures, "inputs", "calibration_data")
        if recorded.names(signature.key):
            recorded.require(signature, (), "Record every input.")
            real = Samples(signature, options, recorded=recorded)
            real.settle_shapes()
            _guess_ranges(real, runner)
            return (real.get("recorded", index) for index in range(recorded.count(signature.key)))
    samples = Samples(signature, options)
    samples.settle_shapes((lambda sample: try_sample(runner, signature.key, sample) is not None) if runner else None)
    _guess_ranges(samples, runner)
    # The calibrator fails when linked inputs change size between samples, so it gets the largest alone.
    shapes = max(samples.shapes, key=_count_values)
    count = min(max(_ENOUGH_VALUES // max(_count_values(shapes), 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    return (samples.draw("random", index, shapes, "calibration") for index in range(count))


def _guess_ranges(samples: Samples, runner: Runner | None) -> None:
    if runner:
        guess_ranges(samples, runner)
        runner.reset()


def _count_values(shapes: dict[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))
