"""Each false-alarm rate that the code claims, measured on seeded noise, and the power that goes with it."""

import math

import numpy as np
import pytest
import torch

from pytest_mlnumerics._backends.rounding import Role, Rounding, Site
from pytest_mlnumerics._backends.torch.rounder import TorchRounder
from pytest_mlnumerics._checks.quantizer import bias
from pytest_mlnumerics._checks.quantizer.quantized import Quantized
from pytest_mlnumerics._core.dtypes import FLOAT32, FLOAT64, as_dtype
from pytest_mlnumerics._core.keys import Key, Kind
from pytest_mlnumerics._judge.budget import Budget, Limits, Trend
from pytest_mlnumerics._judge.policy import DEFAULT_FACTOR
from pytest_mlnumerics._judge.sampling import MAX_SAMPLES, Sampler
from pytest_mlnumerics._judge.whole import Floor, Floors, Whole
from pytest_mlnumerics._numerics.grids import Blocks, levels_of
from pytest_mlnumerics._run.leaves import Leaf

SIZE = 256
NOISE = 1e-3
KEY = Key(Kind.OUTPUT, "output")


def leaf(values):
    return Leaf("output", values, FLOAT64)


def budget_of(actual, truth, tolerance=1.0, **limits):
    """No common factor and no bias is allowed beyond chance, so that only the statistics decide."""
    limits = Limits(DEFAULT_FACTOR, outliers=0, unlucky=0, rtol=10 * NOISE, gain=0.0, bias=0.0)._replace(**limits)
    error, tolerances = np.abs(actual - truth), np.full(truth.size, tolerance)
    return Budget(leaf(actual), leaf(truth), leaf(error), leaf(tolerances), np.abs(truth).max(), limits)


def noisy_budget(rng, fault=lambda truth: 0, **limits):
    """A result and a baseline that are off by independent noise of one size."""
    truth, (error, baseline_error) = rng.normal(size=SIZE), rng.uniform(-NOISE, NOISE, (2, SIZE))
    budget = budget_of(truth + error + fault(truth), truth, **limits)
    budget.add(leaf(truth + baseline_error), is_baseline=True)
    return budget


def assert_rate(alarms, trials, claimed):
    """The count must be within three standard deviations of the claim, on both sides."""
    expected = trials * claimed
    assert abs(alarms - expected) <= 3 * math.sqrt(expected), f"{alarms} alarms, where {expected:.0f} are claimed"


@pytest.fixture(scope="module")
def correct_results():
    rng = np.random.default_rng(0)
    budgets = (noisy_budget(rng) for _ in range(16_000))
    return [budget.statistics() for budget in budgets]


@pytest.mark.parametrize("trend", Trend)
def test_a_statistic_fails_a_correct_result_about_once_in_400_times(correct_results, trend):
    alarms = sum(statistics[trend].is_over for statistics in correct_results)
    assert_rate(alarms, len(correct_results), 1 / 400)


def test_that_rate_holds_for_a_whole_check_of_many_results(rng):
    checks = [[noisy_budget(rng, results=50).statistics()[Trend.GAIN].is_over for _ in range(50)] for _ in range(200)]
    assert sum(map(any, checks)) <= 2  # at 1 in 400 for each result, 24 checks would fail


@pytest.mark.parametrize(
    ("trend", "fault"),
    [
        (Trend.GAIN, lambda truth: NOISE / 3 * truth),
        (Trend.TOWARD_ZERO, lambda truth: -NOISE / 3 * np.sign(truth)),
        (Trend.UPWARD, lambda truth: NOISE / 3),
    ],
)
def test_a_trend_of_a_third_of_the_noise_shows(rng, trend, fault):
    assert all(noisy_budget(rng, fault).statistics()[trend].is_over for _ in range(100))


def whole_of(actual, truth, runs):
    nothing = Floor(0.0, 0.0)
    floors = Floors(nothing, nothing, nothing)
    whole = Whole(leaf(actual), leaf(truth.reshape(-1)), None, np.abs(truth).max(), floors, DEFAULT_FACTOR)
    for run in runs:
        whole.add(leaf(run))
    return whole


def test_rows_that_a_rare_event_strikes_pass_as_often_as_the_samples_show_them(rng):
    truth = np.ones((2000, 8))

    def run(rate=0.002):
        return truth + rng.uniform(-NOISE, NOISE, truth.shape) + 100 * NOISE * (rng.random((len(truth), 1)) < rate)

    def fails(actual):
        return bool(whole_of(actual, truth, [run() for _ in range(16)]).rows_over().size)

    assert sum(fails(run()) for _ in range(100)) <= 3  # without that allowance, 98 would fail
    assert all(fails(run(rate=0.02)) for _ in range(20))


def test_a_small_row_does_not_hide_behind_large_ones(rng):
    truth = np.logspace(-6, 0, 16)[:, None] * np.ones(32)
    right, other = truth * (1 + rng.uniform(-NOISE, NOISE, (2, *truth.shape)))
    assert not whole_of(right, truth, [other]).misses()
    right[0] = 0
    assert whole_of(right, truth, [other]).rows_over().tolist() == [0]


def test_an_element_may_be_off_by_the_factor_times_its_worst_sample():
    truth = np.ones(3)
    budget = budget_of(truth + np.array([0.19, 0.21, 0.19]), truth, tolerance=1e-6, gain=None, bias=None)
    budget.add(leaf(truth + np.array([-0.1, 0.1, 0.05])))
    budget.add(leaf(truth + np.array([0.01, np.nan, np.inf])))  # which must neither narrow a bound nor widen it
    assert budget.at_fault().positions.tolist() == [1, 2]


def test_a_sample_flips_a_rounding_in_at_least_one_case_of_three(rng):
    """Of the values that rounding has taken across a threshold, as it may take the input of a ReLU across zero."""
    dtype = as_dtype("bfloat16")
    exact = rng.uniform(1, 2, 100_000).astype(np.float32)
    rounded = dtype.round(exact).astype(np.float32)
    threshold = exact + (rounded - exact) * rng.uniform(0, 1, exact.size)
    moved = TorchRounder(Rounding()).rounded(torch.tensor(exact).double(), Site(Role.RESULT, dtype)).numpy()
    assert np.mean((moved > threshold) == (rounded > threshold)) >= 1 / 3


def sample_a_flip(rng, chance):
    """One element is off by a flip that each sample shows with `chance`. Return whether it fails, and the samples."""
    truth, flipped, seeds = np.ones(4), np.array([0.0, 1, 1, 1]), []

    def series(keys, seed):
        seeds.append(seed)
        return {KEY: leaf(flipped if rng.random() < chance else truth)}

    missing = Sampler().fill({KEY: budget_of(flipped, truth, tolerance=1e-3, gain=None, bias=None)}, series)
    return bool(missing), len(seeds)


def test_a_lone_flip_is_called_wrong_about_once_in_650_times(rng):
    trials = 13_000
    assert_rate(sum(sample_a_flip(rng, 1 / 3)[0] for _ in range(trials)), trials, 1 / 650)


def test_sampling_ends_as_soon_as_it_can(rng):
    assert sample_a_flip(rng, 1) == (False, 1)
    assert sample_a_flip(rng, 0) == (True, MAX_SAMPLES // 2)


def is_biased(rng, offset=0.0):
    x = rng.uniform(-100, 100, 2048)
    values = np.floor(x + rng.random(x.size) + offset)
    quantized = Quantized(x, values, np.ones(1), None, Blocks.of(x.shape, None), levels_of("int8"), *[FLOAT32] * 3)
    measured = bias.Bias()
    measured.add(quantized)
    return measured.worst() is not None


def test_unbiased_stochastic_rounding_passes_and_biased_rounding_fails(rng):
    assert not any(is_biased(rng) for _ in range(1000))
    assert all(is_biased(rng, offset=0.1) for _ in range(100))


def test_the_means_of_stochastic_rounding_have_normal_tails(rng, monkeypatch):
    """One in a million cannot be counted. At three standard errors, twenty normal means fail 5.3% of the checks."""
    assert math.erfc(bias.STANDARD_ERRORS / math.sqrt(2)) < 1e-6
    monkeypatch.setattr(bias, "STANDARD_ERRORS", 3)
    monkeypatch.setattr(bias, "RARE_EVENTS", 0)
    assert 0.025 < np.mean([is_biased(rng) for _ in range(2000)]) < 0.06  # the means overlap, which makes it fewer
