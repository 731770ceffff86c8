"""Tests draws against a known distribution, by the quantile at which each lies.

A right sampler's quantiles are uniform between 0 and 1, whatever each element's distribution is, so elements can be
pooled. Rounding leaves each quantile within an interval, and a draw counts against the sampler only if all of its
interval does.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..._core.dtypes import Array
from ..._core.findings import Bar, Stop, wrong
from ..._core.messages import Message
from ..._numerics.chernoff import evidence_of_too_many
from ..._report.words.distribution import Frequency, Outcome, Sampling
from .draws import Output, Part
from .evidence import Family, Shares, Suspicion


def _mirrored(lower: Array) -> Array:
    return np.unique(np.concatenate([lower, 1 - lower]))


_BULK = 1024
_SHOWN = _mirrored(np.array([0.001, 0.01, 0.1, 0.3, 0.5]))  # the edges of the histogram
_BY_PART = _mirrored(np.array([2**-12, 2**-8, 2**-5, 1 / 8, 1 / 4, 3 / 8, 1 / 2]))
# All elements together are tested at these levels, which go down to one in a million in each tail.
_LEVELS = np.union1d(_mirrored(np.append(np.arange(1, _BULK // 2 + 1) / _BULK, 2 ** -np.arange(8, 20.5, 0.5))), _SHOWN)
_PART_CELL = np.append(np.searchsorted(_BY_PART, _LEVELS), _BY_PART.size)  # for each cell between two of `_LEVELS`


class _Counts:
    """How many draws lie at or under each level."""

    def __init__(self, elements: int) -> None:
        self._pooled = np.zeros(_LEVELS.size + 1, np.int64)
        self._by_element = np.zeros((_BY_PART.size + 1, elements), np.int32)

    def add(self, quantiles: Array) -> None:
        cells, elements = np.searchsorted(_LEVELS, quantiles), quantiles.shape[1]
        self._pooled += np.bincount(cells.ravel(), minlength=self._pooled.size)
        places = _PART_CELL[cells] * elements + np.arange(elements)
        np.add.at(self._by_element.reshape(-1), places.ravel(), np.int32(1))

    def pooled(self) -> Array:
        return self._pooled.cumsum()[:-1]

    def by_element(self) -> Array:
        return self._by_element.cumsum(0, dtype=np.int32)[:-1]


class Quantiles:
    def __init__(self, output: Output, *, of_classes: bool) -> None:
        self._output, self._of_classes = output, of_classes
        self._surely, self._possibly = _Counts(output.size), _Counts(output.size)
        self.calls = 0

    def add(self, lowest: Array, highest: Array) -> None:
        """The least and the largest quantile that each draw of a batch may have."""
        self._surely.add(highest)
        self._possibly.add(lowest)
        self.calls += len(lowest)

    def refuse(self, values: Array, is_impossible: Array) -> None:
        """Fail at once if the batch that is next to be added has a value of probability zero."""
        __tracebackhide__ = True
        if is_impossible.any():
            call, element = map(int, np.argwhere(is_impossible)[0])
            place, number = self._output.place(element), self.calls + call + 1
            raise Stop(wrong(Sampling.IMPOSSIBLE(place=place, value=values[call, element], call=number)))

    def families(self) -> Iterator[Family]:
        output = self._output
        whole, *parts = output.parts()
        yield from self._families(whole, _LEVELS, self._surely.pooled()[:, None], self._possibly.pooled()[:, None])
        surely, possibly = self._surely.by_element(), self._possibly.by_element()
        for part in parts:
            yield from self._families(part, _BY_PART, output.sums(surely, part), output.sums(possibly, part))

    def resolution(self, shares: Shares) -> float:
        """By Pinsker's inequality, a share that is off by s has an evidence of at least 2 n s^2."""
        draws = self.calls * self._output.size
        doubtful = (self._possibly.pooled() - self._surely.pooled()).max() / draws
        return float(math.sqrt(shares.needed(_LEVELS.size) / (2 * draws)) + doubtful / 2 + 1 / _BULK)

    def _families(self, part: Part, levels: Array, surely: Array, possibly: Array) -> Iterator[Family]:
        """The counts have a row for each level, and a column for each group, of which only the worst can matter."""
        groups = surely.shape[1]
        draws = self.calls * self._output.size // groups
        for is_under, counts, probabilities in (True, surely, levels), (False, draws - possibly, 1 - levels):
            evidence = evidence_of_too_many(counts.max(1), draws, probabilities)
            describe = functools.partial(self._describe, part, levels, counts, draws, is_under)
            yield Family(evidence, describe, counts.size)

    def _describe(self, part: Part, levels: Array, counts: Array, draws: int, is_under: bool, at: int) -> Suspicion:
        group = int(counts[at].argmax())
        count, share = int(counts[at, group]), float(levels[at] if is_under else 1 - levels[at])
        wording = Frequency.TOO_FREQUENT
        if share > 0.5:  # the smaller side says more
            wording, count, share, is_under = Frequency.TOO_RARE, draws - count, 1 - share, not is_under
        problem = wording(
            outcome=self._tail(is_under=is_under),
            place=self._output.place(group, part),
            amount=Frequency.AMOUNT(count=count, draws=draws, share=count / draws, expected=share),
        )
        return Suspicion(problem, (), self._histogram())

    def _tail(self, *, is_under: bool) -> Message:
        if self._of_classes:
            return Outcome.UNLIKELY_CLASSES() if is_under else Outcome.LIKELY_CLASSES()
        return Outcome.LOWEST() if is_under else Outcome.HIGHEST()

    def _histogram(self) -> tuple[Bar, ...]:
        under = (self._surely.pooled() + self._possibly.pooled())[np.searchsorted(_LEVELS, _SHOWN)] / 2
        shares = np.diff(under / (self.calls * self._output.size), prepend=0, append=1)
        return tuple(
            Bar(Outcome.QUANTILES(low=low, high=high), float(share), float(high - low))
            for (low, high), share in zip(itertools.pairwise([0, *_SHOWN, 1]), shares, strict=True)
        )
