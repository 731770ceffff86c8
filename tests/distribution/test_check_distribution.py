import json
import random
import re
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from flax import nnx

from benchmarks.subjects import samplers
from pytest_mlnumerics import InconclusiveCheck, check_distribution, on_ranks
from pytest_mlnumerics._numerics import chernoff

RIGHT = {name: build for library in ("torch", "JAX", "NumPy") for name, build in samplers.RIGHT[library].items()}
REPORTS = {
    "a temperature 10% off": "too frequent in output: the least likely classes",
    "a temperature 10% off, beside a sampler": "too frequent in output: classes with a share so far of at most",
    "a masked token that wins once in 1,000": r"output\[\d+\] is \d+ in call \d+, which has probability zero",
    "dropout at 0.11 in bfloat16": "too frequent in output: magnitudes of at most the reference's minimum",
    "dropout at 0.13 in the last row": r"too frequent in output\[7, :\]",
    "dropout without its rescale": "too (rare|frequent) in output",
    "a normal clipped at 3": r"too rare in output: the (lowest|highest) values, with 0% of the draws",
    "a constant seed": r"all \d+ calls give the same result",
    "seeds that repeat after 16 calls": "calls that are 16 apart",
    "streams that overlap between calls": r"calls that are 1 apart, as in output\[64\] of the earlier one",
    "Gumbel noise that rows share": "rise and fall together",
    "Gumbel noise that two rows share": r"output\[3\] and output\[40\] rise and fall together",
    "a block that repeats its stream": "elements that are 256 apart",
    "a key for two masks": r"such as output\[0\]\[0\] and output\[1\]\[0\]",
}


def failure_of(*args, **keywords):
    with pytest.raises(AssertionError) as caught:
        check_distribution(*args, **keywords)
    assert not isinstance(caught.value, InconclusiveCheck), caught.value
    return str(caught.value)


@pytest.mark.parametrize("name", RIGHT)
def test_a_correct_sampler_passes(name):
    result = check_distribution(*RIGHT[name](), calls=3072 if name == "dropout1d" else 512)
    assert result.resolution <= 0.05 and "independence" in result.checked


@pytest.mark.parametrize("name", REPORTS)
def test_a_fault_is_named(name):
    assert re.search(REPORTS[name], failure_of(*samplers.FAULTS[name]()))


def test_ranks_must_have_seeds_of_their_own():
    x, expected = torch.zeros(2, 256), torch.distributions.Normal(0, 1)
    check_distribution(on_ranks(torch.randn_like, split=0, join=0, same_seed=False), expected, x, calls=32)
    assert "256 apart" in failure_of(on_ranks(torch.randn_like, split=0, join=0), expected, x)


def test_one_class_that_is_never_drawn_is_named(rng):
    report = failure_of(lambda: rng.integers(199, size=64), np.full(200, 1 / 200))
    assert re.search("too rare in output: (class 199|the likeliest classes)", report)
    report = failure_of(lambda: np.where((x := rng.integers(200, size=64)) == 77, 78, x), np.full(200, 1 / 200))
    assert "too rare in output: class 77, with 0% of the draws" in report and "the others" in report


def test_one_wrong_row_is_named():
    logits = samplers.logits()
    temperatures = torch.ones(64, 1).index_fill(0, torch.tensor(63), 1.5)
    assert "[63]" in failure_of(lambda x: samplers.multinomial(x / temperatures), logits.softmax(-1), logits)


class TestTheBound:
    @pytest.mark.parametrize(("trials", "probability"), [(10, 0.5), (100, 0.01), (1000, 0.3), (10**6, 1e-6)])
    def test_it_is_never_under_the_binomial_tail(self, trials, probability):
        counts = np.unique(np.geomspace(1, trials, 200).astype(int))
        exact = scipy.stats.binom.sf(counts - 1, trials, probability)
        assert (exact <= np.exp(-chernoff.evidence_of_too_many(counts, trials, probability)) * (1 + 1e-9)).all()

    @pytest.mark.parametrize("expected", [[0.7, 0.3], scipy.stats.bernoulli(0.3), "a sampler"])
    def test_it_holds_at_a_rate_of_one_in_a_hundred(self, expected, monkeypatch, rng):
        def sample():
            return rng.random(16) < 0.3

        monkeypatch.setattr(chernoff, "FALSE_ALARM_RATE", 0.01)
        alarms = 0
        for seed in range(100):
            try:
                check_distribution(sample, sample if expected == "a sampler" else expected, calls=32, seed=seed)
            except AssertionError as error:
                alarms += not isinstance(error, InconclusiveCheck)
        assert alarms <= 1

    def test_a_shift_of_twice_the_resolution_fails_and_a_quarter_of_it_passes(self, rng):
        def check(shift):
            return check_distribution(lambda: rng.random(64) < 0.5 + shift, [0.5, 0.5], calls=512)

        resolution = check(0).resolution
        check(resolution / 4)
        with pytest.raises(AssertionError, match=r"too (frequent|rare)"):
            check(2 * resolution)


class TestWhatCannotTell:
    def test_too_few_calls(self, rng):
        with pytest.raises(InconclusiveCheck, match="Pass more calls="):
            check_distribution(rng.normal, scipy.stats.norm(), calls=100)

    def test_by_default_one_number_gets_enough_calls(self):
        assert check_distribution(lambda: random.randrange(3), [1 / 3] * 3).resolution <= 0.05

    def test_too_few_batches_to_show_shared_noise(self):
        with pytest.raises(InconclusiveCheck):
            check_distribution(torch.randn_like, torch.randn_like, torch.zeros(1024), calls=128)

    def test_noise_that_is_lost_in_the_grid(self):
        x = torch.randn(256).bfloat16()
        with pytest.raises(InconclusiveCheck, match="wider"):
            check_distribution(
                lambda x: x + 0.01 * torch.randn_like(x), lambda x: x + 0.008 * torch.randn_like(x), x, calls=512
            )

    def test_a_constant_where_little_else_is_expected(self):
        with pytest.raises(InconclusiveCheck, match="too unlikely"):
            check_distribution(lambda: np.zeros(64, int), [1 - 1e-6, 1e-6], calls=256)
        check_distribution(lambda: np.zeros(64, int), [1, 0], calls=256)


class TestRounding:
    @staticmethod
    def to_bfloat16(x, noise=1 << 16):
        bits = x.view(torch.int32) + torch.randint_like(x, noise, dtype=torch.int32)
        return (bits & -(1 << 16)).view(torch.float32).bfloat16()

    def test_stochastic_rounding_is_tested_on_the_grid_itself(self):
        x = torch.randn(256)
        check_distribution(self.to_bfloat16, self.to_bfloat16, x, calls=512)
        assert "magnitudes" in failure_of(lambda x: self.to_bfloat16(x, 60_000), self.to_bfloat16, x)

    @pytest.mark.parametrize("seed", range(4))
    def test_values_beside_dropouts_zero_leave_the_resolution_sharp(self, seed):
        x = torch.randn(512, generator=torch.Generator().manual_seed(seed)).bfloat16()
        assert check_distribution(F.dropout, F.dropout, x, calls=512).resolution < 0.03

    def test_a_fused_kernel_may_round_otherwise(self):
        def fused(x, residual):
            return (F.dropout(x.float(), 0.1) + residual.float()).bfloat16()

        check_distribution(
            fused, lambda x, residual: F.dropout(x, 0.1) + residual, tuple(torch.randn(2, 512).bfloat16()), calls=1024
        )

    @pytest.mark.parametrize("upcast", [False, True])
    def test_probabilities_in_16_bits(self, upcast):
        logits = samplers.logits()
        rounded = logits.softmax(-1).bfloat16()
        check_distribution(samplers.multinomial, rounded.float() if upcast else rounded, logits, calls=512)

    @pytest.mark.parametrize("scale", [1e-30, 1e30])
    def test_tiny_and_huge_values(self, scale):
        for expected in scipy.stats.norm(0, scale), lambda: scale * torch.randn(256):
            check_distribution(lambda: scale * torch.randn(256), expected, calls=512)
            assert failure_of(lambda: 1.1 * scale * torch.randn(256), expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.nan, scipy.stats.norm()),
        (-0.5, torch.distributions.Exponential(1.0)),
        (1.5, scipy.stats.poisson(2)),
        (2, [0.5, 0.5]),
        (-1, [0.5, 0.5]),
        (0.5, [0.5, 0.5]),
    ],
)
def test_a_value_of_probability_zero_fails_at_once(value, expected):
    assert re.search(
        r"output\[1\] is .* in call 1, which has probability zero", failure_of(lambda: [1, value], expected)
    )


def test_a_rare_nan_fails_beside_a_sampler(rng):
    calls = iter(range(10**6))
    report = failure_of(
        lambda: rng.random(256) + (np.nan if next(calls) == 9 else 0), lambda: rng.random(256), calls=512
    )
    assert "has a NaN" in report


@pytest.mark.parametrize(
    ("expected", "error", "message"),
    [
        (torch.tensor([[-1.0, 2.0]] * 4), ValueError, "negative probabilities.*logits"),
        (torch.tensor([[1.0, 2.0]] * 4), ValueError, "do not add up to one, but to 3"),
        (torch.tensor([[0.1, 0.2, 0.3, 0.4]] * 4).T, ValueError, "do not add up to one"),
        (torch.zeros(4, 2), ValueError, "do not add up to one"),
        (torch.full((4, 2), torch.nan), ValueError, "NaN"),
        (torch.full((3, 2), 0.5), ValueError, r"output has shape \(4,\), and expected has \(3, 2\)"),
        (torch.distributions.Normal(torch.zeros(3), 1), ValueError, r"has shape \(3,\)"),
        (torch.distributions.Categorical(torch.ones(2)), TypeError, "Categorical has no cdf"),
        (scipy.stats.norm(0, -1), ValueError, "check its parameters"),
        (0.5, TypeError, "expected must be probabilities"),
    ],
)
def test_a_bad_expectation_is_refused(expected, error, message):
    with pytest.raises(error, match=message):
        check_distribution(lambda: torch.randint(2, (4,)), expected)


@pytest.mark.parametrize(
    ("sample", "error", "message"),
    [
        (lambda: None, ValueError, "returns no numbers"),
        (lambda: torch.randn(4, dtype=torch.complex64), TypeError, "complex"),
        (lambda: torch.randn(1025, 1024), ValueError, "the limit is 1,048,576"),
        (lambda: torch.randn(64).relu().nonzero(), ValueError, "must return one shape"),
    ],
)
def test_a_bad_result_is_refused(sample, error, message):
    with pytest.raises(error, match=message):
        check_distribution(sample, scipy.stats.norm())


def test_a_row_may_have_several_draws():
    probabilities = samplers.logits()[:8].softmax(-1)
    check_distribution(lambda: probabilities.multinomial(5, True), probabilities, calls=256)
    check_distribution(lambda: probabilities.multinomial(5, True).T, probabilities, calls=256)
    with pytest.raises(ValueError, match="unclear which axis"):
        check_distribution(lambda: probabilities.multinomial(8, True), probabilities)


def test_the_callers_objects_and_generators_stay_as_they_were():
    def in_place(probabilities, generator):
        return probabilities.div_(torch.empty_like(probabilities).exponential_(generator=generator)).argmax(-1)

    probabilities, generator = samplers.logits().softmax(-1), torch.Generator()
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(32), torch.nn.Dropout())
    watched = probabilities, generator.get_state, torch.get_rng_state, lambda: model[0].running_mean
    before = [x().clone() if callable(x) else x.clone() for x in watched]
    check_distribution(in_place, in_place, (probabilities, generator), calls=512)
    check_distribution(model, model, probabilities[:16], calls=512)
    assert all(torch.equal(x() if callable(x) else x, old) for x, old in zip(watched, before, strict=True))


def test_an_nnx_modules_stream_goes_on_and_is_put_back():
    layer = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    check_distribution(layer, [0.1, 0.9], jax.numpy.ones(512), outputs=lambda y: y != 0, calls=32)
    assert layer.rngs.count[...] == 0


def test_raw_keys_and_donated_arrays():
    x = jax.numpy.zeros(256)
    sample = jax.jit(lambda x, key: (x + jax.random.normal(key, x.shape), key), donate_argnums=0)
    check_distribution(sample, scipy.stats.norm(), x, kwargs={"key": jax.random.PRNGKey(0)}, calls=64)
    assert not x.is_deleted()


def test_a_large_vocabulary_takes_memory_that_does_not_grow_with_the_calls(rng):
    probabilities = (weights := 1 / np.arange(1, 150_001)) / weights.sum()
    totals = probabilities.cumsum()

    def peak(calls):
        tracemalloc.start()
        check_distribution(lambda: totals.searchsorted(rng.random(64)), probabilities, calls=calls)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4096) < 1.5 * peak(256)


def test_the_reports_have_the_histogram(run, pytester):
    source = """
        import numpy as np
        from pytest_mlnumerics import check_distribution

        def test_it():
            check_distribution(lambda: np.random.rand(64) < 0.6, [0.5, 0.5])
    """
    run(source, "--mlnumerics-report=found.json", "--mlnumerics-report=found.html").assert_outcomes(failed=1)
    bars = json.loads((pytester.path / "found.json").read_text())["sites"][0]["place"]["histogram"]
    assert sum(bar["share"] for bar in bars) == pytest.approx(1)
    assert f">{bars[0]['label']}</text>" in (pytester.path / "found.html").read_text()
