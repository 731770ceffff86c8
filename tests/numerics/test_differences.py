"""Finite differences alone, on functions whose noise is known."""

import numpy as np
import pytest

from pytest_mlnumerics._core.dtypes import FLOAT32, FLOAT64, as_dtype
from pytest_mlnumerics._numerics.differences import Rounding, slopes, step_sequence
from pytest_mlnumerics._numerics.noise import noise


def test_noise_is_estimated_within_a_small_factor(rng):
    found = noise(lambda values: np.sin(values[0]) + 1e-9 * rng.standard_normal(2000), [rng.uniform(1, 2, 2000)], rng)
    assert 0.5e-9 < np.median(found) < 2e-9


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, as_dtype("bfloat16")], ids=str)
def test_the_error_of_a_difference_covers_the_true_slope(rng, dtype):
    x = dtype.round(rng.uniform(0.5, 1, 2000))
    base, along, ones = dtype.round(np.exp(x)), np.full(x.size, 0.5), np.ones(x.size)
    rounding = Rounding(dtype.eps * ones, 0 * ones, dtype.eps * ones, base, ones == 0)
    found = slopes(lambda step: dtype.round(np.exp(x + step * along)), base, step_sequence(dtype.eps, along), rounding)
    assert np.mean(np.abs(found.value - np.exp(x) * along) <= found.error) >= 0.99
    assert np.median(found.error) < 30 * dtype.eps ** (2 / 3)
