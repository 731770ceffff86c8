"""Measures the noise of a function whose results differ from run to run, as sums by atomics do.

In 16 bits an atomic rounds each partial sum, in an order that no record shows. Real repeats do show it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from .._core.blocks import sample_positions
from .._core.dtypes import FLOAT32, widen
from .._core.keys import Key
from .._run.elements import same_bits, scaled, shifted
from .._run.leaves import Leaf
from .._run.runs import Results, Run
from .._run.widening import differ_beyond_rounding
from .budget import Budget
from .sampling import Budgets, Sample, Sampler

# This many repeats tell noise from a state that drifts or alternates.
FIRST_REPEATS = 8
# A normal tail reaches further than the rounding of a replay does, so a repeat counts this many times as far out.
SPREAD = 1.5


def add_repeats(budgets: Budgets, run: Run, truth: Mapping[Key, Leaf], sampler: Sampler) -> None:
    """To each budget that misses, add how far repeats of `run` lie from the first one, if that is noise."""
    __tracebackhide__ = True
    keys = [key for key, budget in budgets.items() if isinstance(budget, Budget) and budget.misses()]
    repeats = [sampler.take(run, keys) for _ in range(2 if keys else 0)]
    keys = [key for key in keys if _fit(key, repeats, truth) and not same_bits(repeats[0][key], repeats[1][key])]
    if not keys:
        return
    repeats += [sampler.take(run, keys) for _ in range(FIRST_REPEATS - 2)]
    keys = [key for key in keys if _fit(key, repeats, truth) and _is_noise(key, run, repeats)]

    def series(keys: Collection[Key], number: int) -> Sample:
        repeat = repeats[number] if number < len(repeats) else sampler.take(run, keys)
        small = (key for key in keys if _fit(key, [repeat], truth) and _is_rounding(key, run, repeats[0], repeat))
        return {key: shifted(_spread(repeat[key]), _spread(repeats[0][key]), truth[key]) for key in small}

    sampler.fill({key: budgets[key] for key in keys}, series)


def _spread(leaf: Leaf) -> Leaf:
    return scaled(leaf.cast(leaf.dtype.in_precision(FLOAT32)), SPREAD)


def _fit(key: Key, repeats: Collection[Sample], truth: Mapping[Key, Leaf]) -> bool:
    return all(key in repeat and repeat[key].shape == truth[key].shape for repeat in repeats)


def _is_rounding(key: Key, run: Run, first: Sample, second: Sample) -> bool:
    return not differ_beyond_rounding(Results(run, {key: first[key]}), Results(run, {key: second[key]}))


def _is_noise(key: Key, run: Run, repeats: Sequence[Sample]) -> bool:
    is_small = all(_is_rounding(key, run, repeats[0], repeat) for repeat in repeats[1:])
    return is_small and not has_a_pattern([repeat[key] for repeat in repeats])


def has_a_pattern(repeats: Sequence[Leaf]) -> bool:
    """Whether a result alternates, or always moves the same way. A state does that, and noise next to never."""
    if all(map(same_bits, repeats, repeats[2:])):
        return not same_bits(repeats[0], repeats[1])
    positions = sample_positions(repeats[0].size)
    steps = np.diff([widen(repeat.take(positions)) for repeat in repeats], axis=0)
    return all(np.vdot(step, following).real > 0 for step, following in itertools.pairwise(steps))
