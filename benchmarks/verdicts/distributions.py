"""`check_distribution` on the samplers of four libraries and on planted faults, beside a chi-square test."""

from functools import partial

import numpy as np
import scipy.stats
import torch

from pytest_mlnumerics import check_distribution
from pytest_mlnumerics._run.fresh_calls import fresh_calls
from pytest_mlnumerics._run.prepare import Request

from ..harness.cases import FAIL, PASS, case
from ..harness.tables import false_alarms, false_passes
from ..subjects.samplers import FAULTS, RIGHT

PEER = "a chi-square test at p = 0.01"
SEEDS, SEEDS_IN_A_GROUP = 50, 5
FEW_CALLS = 512  # for all but the first seed of a right sampler, which has the default
MORE_CALLS = {"dropout1d": 4096}  # it has only 8 draws in a call
BINS = 32


def drawn(sample, args, calls, seed=0):
    with fresh_calls(Request.of(sample, args), seed) as call:
        rows = [np.concatenate([x.astype(float).ravel() for x in call(sample).values()]) for _ in range(calls)]
    return np.stack(rows)


def p_value_of_classes(draws, probabilities):
    """All rows in one statistic. Classes that are expected under five times are merged."""
    rows = np.broadcast_to(torch.as_tensor(probabilities).double(), (draws.shape[1], np.shape(probabilities)[-1]))
    counts = np.stack([np.bincount(column.astype(int), minlength=rows.shape[1]) for column in draws.T])
    expected = rows / rows.sum(1, keepdims=True) * len(draws)
    is_rare = expected < 5
    counts, expected = (np.append(x[~is_rare], x[is_rare].sum()) for x in (counts, expected))
    statistic = np.nansum((counts - expected) ** 2 / expected)
    return scipy.stats.chi2.sf(statistic, np.count_nonzero(expected) - len(rows))


def chi_square(sample, expected, args, calls):
    draws = drawn(sample, args, calls)
    if hasattr(expected, "pmf"):
        p_value = p_value_of_classes(draws, expected.pmf(np.arange(128)[:, None]).T)
    elif hasattr(expected, "cdf"):
        quantiles = np.asarray(expected.cdf(torch.from_numpy(draws)))
        p_value = scipy.stats.chisquare(np.histogram(quantiles, BINS, (0, 1))[0]).pvalue
    elif callable(expected):
        torch.manual_seed(torch.initial_seed() + 10**6)
        theirs = drawn(expected, args, calls, seed=1)
        edges = np.unique(np.quantile(theirs, np.linspace(0, 1, BINS + 1)[1:-1]))
        table = np.stack([np.bincount(np.searchsorted(edges, x.ravel()), minlength=BINS) for x in (draws, theirs)])
        p_value = scipy.stats.chi2_contingency(table[:, table.any(0)]).pvalue
    else:
        p_value = p_value_of_classes(draws, expected)
    assert p_value >= 0.01


def declare(build, verdict, seeds, few_calls=None):
    for seed in seeds:
        torch.manual_seed(seed)
        subject, calls = build(), few_calls if seed else None
        check = partial(check_distribution, *subject, calls=calls)
        case(f"seed {seed}", expected=verdict, check=check, peers={PEER: partial(chi_square, *subject, calls or 8192)})


def groups():
    declared = {("faults", name): partial(declare, build, FAIL, [0]) for name, build in FAULTS.items()}
    for library, samplers in RIGHT.items():
        for name, build in samplers.items():
            calls = MORE_CALLS.get(name, FEW_CALLS)
            for start in range(0, SEEDS, SEEDS_IN_A_GROUP):
                seeds = range(start, start + SEEDS_IN_A_GROUP)
                declared[library, name, f"from seed {start}"] = partial(declare, build, PASS, seeds, calls)
    return declared


def tables(outcomes):
    return {
        "distributions": [
            ["", "false alarms", "missed bugs"],
            ["`check_distribution`", false_alarms(outcomes), false_passes(outcomes)],
            [PEER, false_alarms(outcomes, PEER), false_passes(outcomes, PEER)],
        ]
    }
