"""The intervals of a difference in accuracy, against known values and by how often they cover the truth."""

import numpy as np
import pytest

from tflite_testing._compare.accuracy import uncertainty_of_counts, uncertainty_of_values


@pytest.mark.parametrize("count", [1, 20, 1000])
def test_without_a_flip_it_is_wilsons_bound_for_no_events(count):
    assert uncertainty_of_counts(count, 0, 0) == pytest.approx(1.96**2 / (count + 1.96**2), 1e-3)
    assert uncertainty_of_counts(count, count, 0) == pytest.approx(2 * 1.96**2 / (count + 1.96**2), 1e-3)


def test_with_many_flips_it_is_the_normal_interval():
    differences = np.repeat([-1, 1, 0], [9000, 4000, 87_000])
    normal = 1.96 * differences.std() / len(differences) ** 0.5
    assert uncertainty_of_counts(100_000, 9000, 4000) == pytest.approx(normal, 0.01)
    assert uncertainty_of_values(100_000, -5000, 13_000, 1) == pytest.approx(normal, 0.01)


@pytest.mark.parametrize(
    ("count", "losing", "gaining"), [(5, 0.3, 0), (30, 0.03, 0), (200, 0.01, 0.002), (50, 0.2, 0.1)]
)
def test_it_covers_the_true_difference_when_few_samples_flip(count, losing, gaining):
    draws = np.random.default_rng(0).multinomial(count, [losing, gaining, 1 - losing - gaining], 1000)
    covered = [
        abs((gained - lost) / count - (gaining - losing)) <= uncertainty_of_counts(count, lost, gained)
        for lost, gained, _ in draws.tolist()
    ]
    assert np.mean(covered) >= 0.94


@pytest.mark.parametrize(("count", "differing"), [(2, 1), (4, 1), (30, 1), (100, 0.04)])
def test_it_covers_the_true_mean_of_values(count, differing):
    random = np.random.default_rng(0)
    draws = random.normal(1, 0.5, (1000, count)) * (random.random((1000, count)) < differing)
    covered = [
        abs(row.mean() - differing) <= uncertainty_of_values(count, row.sum(), row @ row, abs(row).max())
        for row in draws
        if row.any()
    ]
    assert np.mean(covered) >= 0.94
