"""The samples that a quantizer calibrates on. Synthetic ones are never those that a test draws."""

import math
from collections.abc import Callable, Iterable, Iterator

from tflite_testing._core.tensors import Signature, Tensors
from tflite_testing._inputs.ranges import check_input_names
from tflite_testing._inputs.recorded import Recorded
from tflite_testing._inputs.samples import Samples
from tflite_testing._options.table import InputOptions

# Ranges settle once enough values have been seen: a small input needs many samples for that, an image few.
_MOST_SAMPLES, _FEWEST_SAMPLES = 200, 32
_ENOUGH_VALUES = 2_000_000


def calibration_samples(
    signature: Signature,
    options: InputOptions,
    all_signatures: Iterable[Signature] = (),
    accepts: Callable[[Tensors], bool] | None = None,
    guess: Callable[[Samples], None] = lambda _: None,
) -> Iterator[Tensors]:
    """`all_signatures` are those that the options may name. `accepts` says whether the source takes a sample.

    `guess` gives the samples the ranges that a test's would get.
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
            guess(real)
            return (real.get("recorded", index) for index in range(recorded.count(signature.key)))
    samples = Samples(signature, options)
    samples.settle_shapes(accepts)
    guess(samples)
    # The calibrator fails when linked inputs change size between samples, so it gets the largest alone.
    shapes = max(samples.shapes, key=_count_values)
    count = min(max(_ENOUGH_VALUES // max(_count_values(shapes), 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    return (samples.draw("random", index, shapes, "calibration") for index in range(count))


def signatures_with_real_samples(signatures: list[Signature], options: InputOptions) -> set[str]:
    """Returns the keys of the signatures that calibration_data has samples for."""
    if not options.calibration_data:
        return set()
    if len(signatures) == 1:  # Data that holds no sample is refused when it is read.
        return {signatures[0].key}
    recorded = Recorded(options.calibration_data, signatures, "inputs", "calibration_data")
    return {signature.key for signature in signatures if recorded.names(signature.key)}


def calibration_notes(signatures: list[Signature], options: InputOptions) -> Iterator[str]:
    """Says which files of calibration_data were left out, and which images were changed."""
    if options.calibration_data:
        yield from Recorded(options.calibration_data, signatures, "inputs", "calibration_data").file_notes()


def _count_values(shapes: dict[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))
