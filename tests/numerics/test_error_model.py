"""The model alone, on errors whose distribution is known."""

import math

import numpy as np
import pytest
from pytest_mlnumerics._numerics.probe import Probe

from pytest_mlnumerics._core.dtypes import FLOAT32, FLOAT64, as_dtype
from pytest_mlnumerics._numerics import budget, nearby
from pytest_mlnumerics._numerics.differences import Rounding, ladder, slopes
from pytest_mlnumerics._numerics.noise import noise

LIMITS = budget.Limits(FLOAT32, 1.0, True)
SAMPLES = 2 * nearby.PAIRS


def bounds(truth, error, ours, baseline, z):
    """`ours` and `baseline` draw the errors of one sample."""
    elements = budget.Elements(truth, error, np.abs(error))
    for number in range(SAMPLES):
        elements.add(truth, truth + ours(), baseline(), near=number % 4 < 2)
    return elements.bounds(np.zeros(truth.size), z, LIMITS)


@pytest.mark.parametrize("share", [0.1, 0.01, 0.001])
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_a_bound_covers_as_often_as_it_claims(rng, monkeypatch, share, distribution):
    size = 200_000

    def draw():
        return 1e-3 * (rng.standard_normal(size) if distribution == "normal" else rng.uniform(-1, 1, size))

    monkeypatch.setattr(budget, "FALSE_ALARMS", share)
    error, z = draw(), budget.deviations(1, SAMPLES)
    assert np.mean(np.abs(error) > bounds(np.ones(size), error, draw, draw, z).explained) <= share


def test_the_number_of_deviations_is_students():
    for elements in (1, 1000):
        z, freedom = budget.deviations(elements, SAMPLES), SAMPLES - 1
        t = np.linspace(z, 100 * z, 200_001)
        density = math.gamma(8) / math.gamma(7.5) / math.sqrt(freedom * math.pi) * (1 + t**2 / freedom) ** -8
        chance = elements * 2 * density.sum() * (t[1] - t[0])
        assert budget.FALSE_ALARMS / 10 < chance <= budget.FALSE_ALARMS


def test_a_steady_error_is_no_noise_and_a_baselines_bias_is_set_apart(rng):
    def rounding():
        return 1e-6 * rng.standard_normal(100)

    truth, error, z = np.ones(100), np.full(100, 0.01), budget.deviations(100, SAMPLES)
    assert (bounds(truth, error, lambda: error + rounding(), rounding, z).with_bias < error).all()
    shared = bounds(truth, error, lambda: error + rounding(), lambda: error + rounding(), z)
    assert (shared.explained < error).all() and (shared.with_bias > error).all()


def test_a_jump_excuses_its_own_element_alone(rng):
    def errors():
        return 1e-6 * rng.standard_normal(100) + (np.arange(100) == 7) * rng.choice([-1, 1])

    allowed = bounds(np.ones(100), np.ones(100), errors, errors, budget.deviations(100, SAMPLES)).explained
    assert np.flatnonzero(allowed > 1e-3).tolist() == [7]


@pytest.mark.parametrize("gain", [0, 0.02, -0.5])
def test_the_gain_shows_under_noise(rng, gain):
    truth = rng.standard_normal(4096)

    def rounding():
        return 0.02 * rng.standard_normal(truth.size) * (10 if abs(gain) > 0.1 else 1)

    probe = Probe(truth, gain * truth + rounding())
    for number in range(SAMPLES):
        probe.add(truth, (1 + gain) * truth + rounding(), rounding(), near=number % 4 < 2)
    found = probe.gain(1e-5, LIMITS._replace(dtype=as_dtype("bfloat16")))
    assert (abs(found.error) > found.limit) == bool(gain)
    assert found.error == pytest.approx(gain, abs=found.limit)


def test_noise_is_estimated_within_a_small_factor(rng):
    found = noise(lambda values: np.sin(values[0]) + 1e-9 * rng.standard_normal(2000), [rng.uniform(1, 2, 2000)], rng)
    assert 0.5e-9 < np.median(found) < 2e-9


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, as_dtype("bfloat16")], ids=str)
def test_the_error_of_a_difference_covers_the_true_slope(rng, dtype):
    x = dtype.round(rng.uniform(0.5, 1, 2000))
    base, along, ones = dtype.round(np.exp(x)), np.full(x.size, 0.5), np.ones(x.size)
    rounding = Rounding(dtype.eps * ones, 0 * ones, dtype.eps * ones, base, ones == 0)
    found = slopes(lambda step: dtype.round(np.exp(x + step * along)), base, ladder(dtype, along), rounding)
    assert np.mean(np.abs(found.value - np.exp(x) * along) <= found.error) >= 0.99
    assert np.median(found.error) < 30 * dtype.eps ** (2 / 3)


def test_nearby_inputs_stay_in_their_domain(rng):
    dtype = as_dtype("float16")
    values = dtype.store(np.array([0, 1, -1, 0.9995, 65504, -np.inf, 3]))
    for _, (moved,) in nearby.pairs([nearby.Input(values, dtype, dtype.eps)], nearby.FAR, rng):
        assert moved[0] == 0 and np.abs(moved[1:4]).max() <= 1 and np.isfinite(moved[4]) and moved[5] == -np.inf
