"""Takes samples of the expected side's rounding, until its budgets explain the errors or clearly never will."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from .._backends.rounding import Rounding
from .._core.exceptions import Unsupported, attempt
from .._core.findings import Skip
from .._core.keys import Key
from .._core.messages import Message
from .._report.words.skips import Part, Why
from .._run.checking import work_done
from .._run.leaves import Leaf
from .._run.runner import execute
from .._run.runs import Run
from .budget import Budget
from .choices import Choices
from .sides import Side

Budgets: TypeAlias = dict[Key, Budget | Choices]
Sample: TypeAlias = Mapping[Key, Leaf]
Series: TypeAlias = Callable[[Collection[Key], int], Sample]  # from the wanted results and a seed

# Only a result whose misses keep falling, or are nearly explained, gets this many samples.
MAX_SAMPLES = 32
# After each of these numbers of samples, give up on a result that has more misses than this, and whose misses have
# stopped falling. A few misses are given more time, since each may be a ReLU whose input lies within rounding of
# zero. One sample in three flips that, so 16 samples miss it about once in 650 times.
HOPELESS_MISSES = {2: 1024, 4: 256, 8: 16, 16: 0}
# One sample is enough for a result that is off by this share, and by this many times that sample's error.
CLEAR_ERROR, CLEAR_RATIO = 0.01, 1000
# Among this many results, some have such luck, so a few misses get all the samples.
MANY_RESULTS = 8
# Doubling the samples more than halves the misses that noise causes. Misses that keep this share have stopped falling.
STALLED_SHARE = 0.75
# Keep sampling while every error is within this multiple of its bound. Doubling the samples typically raises a bound
# by a quarter.
KEEP_SAMPLING_RATIO = 1.25


class Sampler:
    """Takes the samples of one comparison, and keeps a skip for each kind that it could not take."""

    def __init__(self) -> None:
        self.skips: list[Skip] = []

    def take(self, run: Run, keys: Collection[Key]) -> Sample:
        """A real run. One that raises gives no results."""
        return self._attempt(keys, execute, run, keys)

    def replay(self, side: Side, keys: Collection[Key], rounding: Rounding) -> Sample:
        return self._attempt(keys, side.rounded, keys, rounding)

    def _attempt(self, keys: Collection[Key], sample: Callable[..., Sample], *arguments: object) -> Sample:
        if not keys:
            return {}
        work_done["samples"] += 1
        results = attempt(sample, *arguments)
        if isinstance(results, Unsupported):
            self.skip(Part.SAMPLES(), Why.SAMPLE_RAISES(error=results))
            return {}
        for key in keys:
            if key not in results:
                self.skip(Part.SAMPLES(), Why.SAMPLE_CHANGES_SHAPE(key=key))
        return results

    def fill(self, budgets: Budgets, series: Series) -> Budgets:
        """Add samples to `budgets`, and return those that still miss.

        Bounds only grow, so a result that has passed needs no more samples.
        """
        earlier_misses = {key: budget.misses() for key, budget in budgets.items()}
        pending = {key: budget for key, budget in budgets.items() if earlier_misses[key]}
        for count in range(1, MAX_SAMPLES + 1):
            if not pending:
                break
            sample = series(set(pending), count)
            for key, budget in list(pending.items()):
                if self.fits(key, sample, budget):
                    budget.add(sample[key])
                misses = budget.misses()
                if not misses or _is_hopeless(budget, count, misses, earlier_misses[key]):
                    del pending[key]
                if count in HOPELESS_MISSES:
                    earlier_misses[key] = misses
        return {key: budget for key, budget in budgets.items() if budget.misses()}

    def fits(self, key: Key, sample: Sample, budget: Budget | Choices) -> bool:
        """Whether `sample` has that result in its usual size, which may depend on the values."""
        if key not in sample:
            return False  # `_attempt` has noted why
        if sample[key].size != budget.size:
            self.skip(Part.SAMPLES(), Why.SAMPLE_CHANGES_SHAPE(key=key))
            return False
        return True

    def skip(self, part: Message, why: Message) -> None:
        if all(skip.part != part for skip in self.skips):
            self.skips.append(Skip(part, why))


def _is_hopeless(budget: Budget | Choices, samples: int, misses: int, earlier_misses: int) -> bool:
    if samples == 1 and isinstance(budget, Budget) and misses > HOPELESS_MISSES[2]:
        return budget.rms_error() > max(CLEAR_ERROR, CLEAR_RATIO * budget.median_rms_error_of_samples() or math.inf)
    if samples not in HOPELESS_MISSES:
        return False
    if isinstance(budget, Budget) and budget.limits.results >= MANY_RESULTS and misses <= HOPELESS_MISSES[8]:
        return False
    has_stalled = misses > max(HOPELESS_MISSES[samples], STALLED_SHARE * earlier_misses)
    return has_stalled and not _is_nearly_explained(budget)


def _is_nearly_explained(budget: Budget | Choices) -> bool:
    """Whether no statistic fails, and all else misses by so little that more samples may still explain it."""
    if not isinstance(budget, Budget) or any(statistic.is_over for statistic in budget.statistics().values()):
        return False
    if budget.whole and budget.whole.used() > KEEP_SAMPLING_RATIO:
        return False
    return bool((budget.error <= KEEP_SAMPLING_RATIO * budget.bounds()).all())
