"""Runs the expected side again with random rounding, until its budgets explain the errors or clearly never will."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from .. import _backends
from .._backends.protocols import Flat
from .._backends.rounding import Rounding
from .._core.exceptions import Unsupported, attempt
from .._core.findings import Skip
from .._core.keys import Key
from .._core.messages import Message
from .._report.words.skips import Part, Why
from .._run.checking import work_done
from .._run.leaves import Leaf
from .._run.runner import Interpreter, execute
from .._run.runs import Run
from .budget import Budget, Choices

Budgets: TypeAlias = dict[Key, Budget | Choices]
Sample: TypeAlias = Mapping[Key, Leaf]
Series: TypeAlias = Callable[[Collection[Key], int], Sample]  # from the wanted results and a seed

# Only a result whose misses keep falling, or are nearly explained, gets this many samples.
MAX_SAMPLES = 32
# After each of these numbers of samples, give up on a result that has more misses than this, and whose misses have
# stopped falling. A few misses are given more time, since each may be a ReLU whose input lies within rounding of
# zero. One sample in three flips that, so 16 samples miss it about once in 650 times.
HOPELESS_MISSES = {2: 1024, 4: 256, 8: 16, 16: 0}
# Doubling the samples more than halves the misses that noise causes. Misses that keep this share have stopped falling.
STALLED_SHARE = 0.75
# Keep sampling while every error is within this multiple of its bound. Doubling the samples typically raises a bound
# by a quarter.
KEEP_SAMPLING_RATIO = 1.25


class Sampler:
    """Takes the samples of one comparison, and keeps a skip for each kind that it could not take."""

    def __init__(self, *, rounds_operations: bool = True) -> None:
        self._rounds_operations = rounds_operations
        self.skips: list[Skip] = []

    def take(self, run: Run, keys: Collection[Key], rounding: Rounding | None, seed: int) -> Sample:
        """Without a `rounding`, the run is made as it is. A run that raises gives no results."""
        work_done["samples"] += 1
        rounded = None
        if rounding is not None and self._rounds_operations:
            rounded = attempt(execute, run, keys, interpreter=_rounding_interpreter(run, rounding, seed))
            if not isinstance(rounded, Unsupported):
                return self._noting_missing(keys, rounded)

        plain = attempt(execute, run, keys)
        if isinstance(plain, Unsupported):
            self._skip(Part.SAMPLES(), Why.SAMPLE_RAISES(error=plain))
            return {}
        if rounded is not None:
            self._skip(Part.ROUNDING_INSIDE(), Why.CANNOT_ROUND(error=rounded))
        return self._noting_missing(keys, plain)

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
            return False  # `take` has noted why
        if sample[key].size != budget.size:
            self._skip(Part.SAMPLES(), Why.SAMPLE_CHANGES_SHAPE(key=key))
            return False
        return True

    def _noting_missing(self, keys: Collection[Key], sample: Sample) -> Sample:
        for key in keys:
            if key not in sample:
                self._skip(Part.SAMPLES(), Why.SAMPLE_CHANGES_SHAPE(key=key))
        return sample

    def _skip(self, part: Message, why: Message) -> None:
        if all(skip.part != part for skip in self.skips):
            self.skips.append(Skip(part, why))


def observed_rounding(run: Run, keys: Collection[Key], sampler: Sampler) -> Rounding:
    """It holds the dtypes to which the function is seen to round what depends on its arguments."""
    rounding = Rounding()
    sampler.take(run, keys, rounding, 0)
    return rounding


def _rounding_interpreter(run: Run, rounding: Rounding, seed: int) -> Interpreter:
    rounder = _backends.rounder(run.program.framework)(rounding, seed)
    is_constant = [leaf.role == "buffer" or not leaf.dtype.inexact for leaf in run.program.leaves]

    def interpreter(function: Flat, arrays: Sequence[Any]) -> list[Any]:
        __tracebackhide__ = True
        vectors = len(arrays) - len(is_constant)
        return rounder.evaluate(function, arrays, is_constant + [False] * vectors)

    return interpreter


def _is_hopeless(budget: Budget | Choices, samples: int, misses: int, earlier_misses: int) -> bool:
    if samples not in HOPELESS_MISSES:
        return False
    has_stalled = misses > max(HOPELESS_MISSES[samples], STALLED_SHARE * earlier_misses)
    return has_stalled and not _is_nearly_explained(budget)


def _is_nearly_explained(budget: Budget | Choices) -> bool:
    """Whether no statistic fails, and each element misses by so little that more samples may still explain it."""
    if not isinstance(budget, Budget) or budget.misses() > budget.elements_over():
        return False
    return bool((budget.error <= KEEP_SAMPLING_RATIO * budget.bounds()).all())
