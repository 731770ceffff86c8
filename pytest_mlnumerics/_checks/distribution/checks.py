"""`check_distribution`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._backends import owner
from ..._core.arguments import checked_int
from ..._core.dtypes import coarser
from ..._core.findings import Location, Report, Stop, inconclusive, wrong
from ..._core.results import CheckResult
from ..._judge.policy import make_policy
from ..._report.conclusion import checking, conclude
from ..._report.words.distribution import Sampling
from ..._run.fresh_calls import fresh_calls
from ..._run.prepare import Request
from .classes import Classes, Probabilities
from .cumulative import Cumulative
from .draws import Draws
from .duels import Duels
from .evidence import Shares, Suspicion
from .independence import Independence, dependence_of_only
from .rounds import COARSEST_RESOLUTION, Rounds


@dataclass(frozen=True)
class DistributionResult(CheckResult):
    """What `check_distribution` covered, and how sharply.

        result = check_distribution(sample, probabilities, logits)
        assert result.resolution < 0.01

    Attributes:
        checked: The names of what was checked and holds.
        skipped: What was left out, each with its reason.
        resolution: The smallest shift in the pooled cumulative distribution that would have failed. Classes are taken
            in order of their probability.
        calls: How many calls of the sampler were counted.
    """

    resolution: float
    calls: int


def check_distribution(
    sample: Callable[..., Any],
    expected: Any,
    args: Any = (),
    *,
    calls: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    outputs: Callable[[Any], Any] | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> DistributionResult:
    """Check that a random function has the expected distribution, and that it does not reuse its draws.

        check_distribution(top_p_sample, top_p_probabilities(logits), logits)

    A correct sampler fails at most once in 10^9 checks.

    Args:
        sample: The function under test. Each call gets copies of the arrays, and a new key for each JAX key.
        expected: Probabilities along the last axis, for a result of indices that has the other axes. Or an object
            with a `cdf` for each element, as from `torch.distributions` or `scipy.stats`. Or another sampler, which
            takes the same arguments.
        args: A tuple of arguments, or one array.
        calls: The most calls to count. By default from 256 to 8,192 by the result's size, and more if the resolution
            needs them.
        kwargs: Keyword arguments for the sampler.
        outputs: Selects from the sampler's result what is checked.
        seed: The seed of the new keys. The global generators go on from their present state, and are then put back.
        err_msg: Text for the first line of a failure.

    Returns:
        What was checked, and the resolution.

    Raises:
        AssertionError: If an outcome is too frequent or too rare, or if draws depend on each other.
        InconclusiveCheck: If the resolution is worse than 5%.
    """
    __tracebackhide__ = True
    request = Request.of(sample, args, kwargs, outputs=outputs)
    policy = make_policy("check_distribution", err_msg=err_msg, seed=seed)
    most_calls = None if calls is None else checked_int("calls", calls, 4)
    expected = _checked_expected(expected)
    if callable(expected) and not hasattr(expected, "cdf"):
        request = replace(request, held=(expected,))
    with checking(policy) as report, fresh_calls(request, policy.seed) as call:
        draws = Draws(functools.partial(call, sample), "the sampler")
        reference = Draws(functools.partial(call, expected), "the reference") if request.held else None
        classes = expected.rows.size if isinstance(expected, Probabilities) else 0
        rounds = Rounds.of(most_calls, draws.size, classes, has_reference=reference is not None)
        tests = _tests(draws, reference or expected, rounds, np.random.default_rng([policy.seed, 0x5EED]))
        resolution, counted = _run_rounds(draws, reference, tests, rounds, report)
        report.checked += [Sampling.DISTRIBUTION(name=output.name) for output in draws.outputs]
        report.checked.append(Sampling.INDEPENDENCE())
        result = conclude(policy, report)
        return DistributionResult(result.checked, result.skipped, resolution, counted)


def _checked_expected(expected: Any) -> Any:
    if hasattr(expected, "cdf") or callable(expected):
        return expected
    if owner(expected) is None and not isinstance(expected, list | tuple):
        kinds = "probabilities, an object with a cdf, or another sampler"
        raise TypeError(f"expected must be {kinds}, not {type(expected).__name__}")
    return Probabilities.of(expected)


def _tests(
    draws: Draws, expected: Any, rounds: Rounds, rng: np.random.Generator
) -> Sequence[Classes | Cumulative | Duels]:
    __tracebackhide__ = True
    if isinstance(expected, Probabilities):
        return [Classes(output, expected, rng) for output in draws.outputs]
    if not isinstance(expected, Draws):
        return [Cumulative(output, expected, rng) for output in draws.outputs]

    ours, theirs = ({output.name: output.shape for output in side.outputs} for side in (draws, expected))
    if list(ours.items()) != list(theirs.items()):
        raise Stop(wrong(Sampling.OTHER_SHAPES(ours=ours, theirs=theirs)))
    first = expected.batch(rounds.first_calls)
    pairs = zip(draws.outputs, expected.outputs, strict=True)
    return [Duels(output, first, coarser(output.dtype, other.dtype)) for output, other in pairs]


def _run_rounds(
    draws: Draws, reference: Draws | None, tests: Sequence[Any], rounds: Rounds, report: Report
) -> tuple[float, int]:
    """Return the resolution and the number of calls."""
    __tracebackhide__ = True
    independence = Independence(draws, rounds.batch_calls, has_reference=reference is not None)
    shares, resolution = Shares(len(rounds.batches), len(tests)), 1.0
    for batches in rounds.batches:
        while independence.batches < batches:
            sides = [side.batch(rounds.batch_calls) for side in (draws, reference) if side]
            for test in (*tests, independence):
                test.add(*sides)
        calls = batches * rounds.batch_calls

        # Draws that depend on each other upset the counts too, so they are named first.
        for test in (independence, *tests):
            if suspicion := shares.clearest_failure(test.families()):
                if reference and test is not independence:
                    suspicion = dependence_of_only(draws, reference, shares) or suspicion
                raise _failure(suspicion, draws, calls, report)
        earlier, resolution = resolution, min(max(test.resolution(shares) for test in tests), 1.0)
        if reference and batches * math.log(2) < shares.needed(independence.tests):
            resolution = 1.0  # not even winning every batch would show a shared draw
        if rounds.is_last(calls, resolution, earlier):
            break

    if reference and draws.has_nan and not reference.has_nan:
        raise Stop(wrong(Sampling.ONLY_F_HAS_NAN(calls=calls)))
    expects_variation = reference.has_varied if reference else any(test.expects_variation for test in tests)
    if expects_variation and not draws.has_varied:
        raise Stop(inconclusive(Sampling.MAY_NOT_VARY(calls=calls)))
    if resolution > COARSEST_RESOLUTION:
        raise Stop(inconclusive(Sampling.TOO_COARSE(calls=calls, resolution=resolution)))
    return resolution, calls


def _failure(suspicion: Suspicion, draws: Draws, calls: int, report: Report) -> Stop:
    if not draws.has_varied:
        return Stop(wrong(Sampling.DOES_NOT_VARY(calls=calls), Sampling.CONSTANT_SEED()))
    report.location = Location(histogram=suspicion.histogram)
    histogram = [Sampling.HISTOGRAM(bars=suspicion.histogram)] if suspicion.histogram else []
    return Stop(wrong(suspicion.problem, *suspicion.notes, *histogram, Sampling.CERTAIN(calls=calls)))
