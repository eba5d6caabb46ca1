"""95% confidence intervals for the mean of paired differences. Each is given by its larger distance from that mean."""

import math

_Z = 1.959964
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571)  # By degrees of freedom, from 1.
_BISECTIONS = 50


def uncertainty_of_counts(count: int, lost: int, gained: int) -> float:
    """Returns Tango's score interval for right-or-wrong samples. It holds when few samples flip, or none."""
    more, fewer = max(lost, gained), min(lost, gained)
    observed = (more - fewer) / count

    def is_plausible(difference: float) -> bool:
        # The most likely rate of the rarer flip, given this difference, solves a quadratic.
        linear = (2 * count - more + fewer) * difference - more - fewer
        root = math.sqrt(max(linear**2 + 8 * count * fewer * difference * (1 - difference), 0))
        variance = count * ((root - linear) / (2 * count) + difference * (1 - difference))
        return (more - fewer - count * difference) ** 2 <= _Z**2 * variance

    def distance_towards(outside: float) -> float:
        inside = observed
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
        return abs(inside - observed)

    return max(distance_towards(-1), distance_towards(1))


def uncertainty_of_values(count: int, total: float, squares: float, largest: float) -> float | None:
    """Returns Student's interval, or None if the samples show nothing of how large a difference can be.

    That interval is too narrow when only a few samples differ. So the spread counts one more sample that is better by
    the `largest` difference, and one more that is worse by it.
    """
    if count < 2 or not squares:
        return None
    freedom = count - 1
    student = _STUDENT_T[freedom - 1] if freedom <= len(_STUDENT_T) else _Z + 2.372 / freedom + 3.3 / freedom**2
    variance = (squares + 2 * largest * largest - total * total / (count + 2)) / (count + 1)
    return student * math.sqrt(variance / count)
