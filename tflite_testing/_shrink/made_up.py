"""Small made-up values in the place of a user's weights and inputs, so that a reproducer can be published."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tflite_testing._compare.values import finite_magnitude, largest
from tflite_testing._shrink.specimen import Specimen

_EIGHTHS = np.array([one / 8 for one in range(-8, 9) if one])


def made_up_forms(specimen: Specimen, keys: list[str]) -> Iterator[Specimen]:
    """Eighths from -1 to 1, and then with ever more of what a fault may need.

    That is a power of two as large as the values, no negative sign, and the zeros, infinities and NaN in their places.
    Values that keep such a pattern do not count as made up.
    """
    for level in range(4):
        random = np.random.default_rng(level)

        def like(
            values: list[np.ndarray], level: int = level, random: np.random.Generator = random
        ) -> list[np.ndarray]:
            size = max(largest(finite_magnitude(one)) for one in values)
            scale = 2.0 ** np.floor(np.log2(size)) if level and size else 1.0
            made = [random.choice(_EIGHTHS, one.shape) * scale for one in values]
            made = [np.abs(one) for one in made] if level == 2 else made
            if level >= 2:
                made = [
                    np.where(np.isfinite(old) & (old != 0), new, old) for old, new in zip(values, made, strict=True)
                ]
            return [np.asarray(new, old.dtype) for old, new in zip(values, made, strict=True)]

        constants = {key: like([values])[0] for key, values in specimen.constants().items() if key in keys}
        inputs = {key: like(values) if key in keys else values for key, values in specimen.inputs.items()}
        originals = specimen.inputs | {key: [values] for key, values in specimen.constants().items()}
        made_up = [key for key in keys if level < 2 or not any(map(_has_pattern, originals[key]))]
        yield replace(specimen.with_constants(constants), inputs=inputs, made_up=specimen.made_up.union(made_up))


def _has_pattern(values: np.ndarray) -> bool:
    """Says whether the places of the zeros and other special values are information, as in a mask or a drawing."""
    is_plain = np.isfinite(values) & (values != 0)
    return bool(is_plain.any() and not is_plain.all())
