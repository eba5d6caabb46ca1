"""The rule for random outputs, which can agree with their reference only in their distribution."""

import math

import numpy as np

from tflite_testing._compare.thresholds import FALSE_ALARM_ODDS, FEWEST_RANDOM_VALUES


def distribution_difference(expected: np.ndarray, actual: np.ndarray, by_row: bool) -> str | None:
    """The two-sample test of Kolmogorov and Smirnov, and a test that neighbours are independent."""
    count = expected.shape[-1] if by_row and expected.ndim else expected.size
    if count < FEWEST_RANDOM_VALUES:
        return f"has {count} values in a sample, and a distribution needs {FEWEST_RANDOM_VALUES}"
    if not np.isfinite(actual.astype(np.float64)).all():
        return "holds NaN or inf"
    limit = math.sqrt(math.log(2 * FALSE_ALARM_ODDS) / count)
    rows = (array.astype(np.float64).reshape(-1, count) for array in (expected, actual))
    for row, (theirs, ours) in enumerate(zip(*rows, strict=True)):
        where = f"in row {row} " if by_row else ""
        points = np.concatenate([theirs, ours])
        below = [np.searchsorted(np.sort(sample), points, "right") / count for sample in (theirs, ours)]
        if (gap := float(np.abs(below[0] - below[1]).max())) > limit:
            return (
                f"{where}has another distribution, {gap:.3f} from TensorFlow's against a limit of {limit:.3f}: "
                f"{ours.mean():.3g} ± {ours.std():.3g}, not {theirs.mean():.3g} ± {theirs.std():.3g}"
            )
        if abs(_neighbour_correlation(ours) - _neighbour_correlation(theirs)) > 2 * limit:  # At the same odds.
            return f"{where}is not independent: neighbours have a correlation of {_neighbour_correlation(ours):.2f}"
    return None


def _neighbour_correlation(sample: np.ndarray) -> float:
    centred = sample - sample.mean()
    return float(centred[1:] @ centred[:-1] / (centred @ centred)) if centred.any() else 0.0
