"""Tests a sampler against a reference sampler, by sign tests.

Each call of f is set against one of the reference, and the side with more draws past a threshold wins. If both have
the same distribution, each is as likely to win. That holds however the elements of a call depend on each other.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ..._core.dtypes import Array, DType
from ..._core.findings import Bar
from ..._numerics.chernoff import evidence_of_wins
from ..._report.words.distribution import STATISTICS, Frequency, Outcome
from .classes import histogram_of_classes
from .draws import Output, Part
from .events import OWN_THRESHOLDS, Familiarity, Score, of_values
from .evidence import Family, Shares, Suspicion

_BARS = 8
_SIGN_TEST_COST = math.sqrt(math.pi / 2)  # it needs a larger shift than a test of the mean does, by this factor


class _Record:
    """For each threshold and each group of elements: in how many calls f had more draws over it, or fewer."""

    def __init__(self, thresholds: int, groups: int) -> None:
        self.more, self.not_more, self.fewer, self.not_fewer, self.ours, self.theirs = np.zeros(
            (6, thresholds, groups), np.int64 if groups == 1 else np.int32
        )

    def add(self, ours: Array, at_most: Array, at_least: Array) -> None:
        """The counts of each call. Rounding leaves the reference's between two."""
        self.more += (ours > at_most).sum(0, dtype=np.int32)
        self.not_more += (ours < at_most).sum(0, dtype=np.int32)
        self.fewer += (ours < at_least).sum(0, dtype=np.int32)
        self.not_fewer += (ours > at_least).sum(0, dtype=np.int32)
        self.ours += ours.sum(0, dtype=np.int32)
        self.theirs += at_most.sum(0, dtype=np.int32)

    def evidence(self) -> tuple[Array, Array]:
        """The cells that may have failed, and their evidence. That is at most lead^2 / trials."""
        wins, losses = np.stack([self.more, self.fewer]).ravel(), np.stack([self.not_more, self.not_fewer]).ravel()
        cells = np.flatnonzero(wins - losses > 2 * np.sqrt(wins + losses, dtype=np.float32))
        return cells, evidence_of_wins(wins[cells], losses[cells])


class _Duel:
    """The tests of one score."""

    def __init__(self, output: Output, score: Score) -> None:
        self._output, self._score = output, score
        self._common = _Record(score.common.middle.size, 1)
        parts = output.parts() if score.own else ()
        self._own = {part: _Record(len(OWN_THRESHOLDS), math.prod(part.shape)) for part in parts}
        self._calls = 0
        self._squares = np.zeros(score.common.middle.size)  # of the difference between the two sides' counts
        self._doubtful = np.zeros(score.common.middle.size)

    def add(self, values: Array, reference: Array) -> None:
        score, output = self._score, self._output
        ours, theirs = score.of(values), score.of(reference)
        self._calls += len(values)

        common = score.common
        counts = _over(ours, common.middle), _over(theirs, common.low), _over(theirs, common.high)
        self._common.add(*(each[..., None] for each in counts))
        self._squares += ((counts[0] - counts[1]) ** 2).sum(0)
        self._doubtful += (counts[1] - counts[2]).sum(0)

        if own := score.own:
            events = ours[:, None] > own.middle, theirs[:, None] > own.low, theirs[:, None] > own.high
            for part, record in self._own.items():
                record.add(*(output.sums(each.view(np.int8), part) for each in events))

    def families(self) -> Iterator[Family]:
        for part, record in (next(self._output.parts()), self._common), *self._own.items():
            cells, evidence = record.evidence()
            yield Family(evidence, functools.partial(self._describe, part, record, cells), 2 * record.more.size)

    def resolution(self, shares: Shares) -> float:
        needed, size = shares.needed(2 * self._squares.size), self._output.size
        if self._calls * math.log(2) < needed:  # not even winning every call would do
            return 1.0
        shifts = _SIGN_TEST_COST * np.sqrt(2 * needed * self._squares) / self._calls / size
        doubtful = self._doubtful / self._calls / size
        return max(float((shifts + doubtful / 2).max()), self._score.doubtful / 2)

    def _describe(self, part: Part, record: _Record, cells: Array, at: int) -> Suspicion:
        side, index, group = map(int, np.unravel_index(cells[at], (2, *record.more.shape)))
        is_frequent, draws = side == 0, self._calls * self._output.size // record.more.shape[1]
        count, theirs = int(record.ours[index, group]), int(record.theirs[index, group])
        threshold, is_strict = Outcome.NUMBER(value=self._score.common.middle[index]), True
        if record is not self._common:
            quantile, is_strict = OWN_THRESHOLDS[index]
            threshold = Outcome.OF_THE_REFERENCE(statistic=STATISTICS[quantile])

        outcome = Outcome.OVER if is_strict else Outcome.FROM
        if count + theirs > draws:  # the smaller side says more
            outcome = Outcome.NOT_OVER if is_strict else Outcome.UNDER
            count, theirs, is_frequent = draws - count, draws - theirs, not is_frequent
        problem = (Frequency.TOO_FREQUENT if is_frequent else Frequency.TOO_RARE)(
            outcome=outcome(score=self._score.name(), threshold=threshold),
            place=self._output.place(group, part),
            amount=Frequency.BESIDE_REFERENCE(count=count, draws=draws, share=count / draws, expected=theirs / draws),
        )
        return Suspicion(problem, (), self._histogram(index if record is self._common else None))

    def _histogram(self, at_fault: int | None) -> tuple[Bar, ...]:
        draws, edges = self._calls * self._output.size, self._score.common.middle
        ours, theirs = (1 - counts[:, 0] / draws for counts in (self._common.ours, self._common.theirs))
        chosen = np.searchsorted(theirs, np.arange(1, _BARS) / _BARS).clip(max=edges.size - 1)
        chosen = np.unique(chosen if at_fault is None else [*chosen, at_fault])
        shares = (np.diff(each[chosen], prepend=0, append=1).tolist() for each in (ours, theirs))
        ends = itertools.pairwise([-math.inf, *edges[chosen], math.inf])
        labels = (Outcome.BETWEEN(low=low, high=high) for low, high in ends)
        return tuple(bar for bar in map(Bar, labels, *shares) if bar.share or bar.expected)


def _over(scores: Array, edges: Array) -> Array:
    """For each call, how many of its scores are over each of the rising edges."""
    width = edges.size + 1
    cells = np.searchsorted(edges, scores) + width * np.arange(len(scores))[:, None]
    counts = np.bincount(cells.ravel(), minlength=len(scores) * width).reshape(-1, width)
    return np.asarray(scores.shape[1] - counts.cumsum(1)[:, :-1])


class Duels:
    def __init__(self, output: Output, first: Array, dtype: DType) -> None:
        """`first` has the reference's first draws, and `dtype` is the coarser of the two sides'."""
        self._output = output
        scores = of_values(output.of(first), dtype)
        self._familiarity = None if dtype.inexact else Familiarity(output.of(first))
        if self._familiarity:
            scores += self._familiarity.scores()
        self._duels = [_Duel(output, score) for score in scores]

    def add(self, batch: Array, reference: Array) -> None:
        values, theirs = self._output.of(batch), self._output.of(reference)
        for duel in self._duels:
            duel.add(values, theirs)
        if self._familiarity:  # only now, since a score must not know the draws that it is for
            self._familiarity.add(values, theirs)

    def families(self) -> Iterator[Family]:
        for duel in self._duels:
            yield from duel.families()
        if self._familiarity and not self._familiarity.has_shared_counters:
            yield self._by_class(self._familiarity)

    def resolution(self, shares: Shares) -> float:
        return max(duel.resolution(shares) for duel in self._duels)

    def _by_class(self, familiarity: Familiarity) -> Family:
        """A draw that both sides made, or that came before the counting, is half a win and half a loss."""
        seen, leads = familiarity.seen, familiarity.leads
        cells = np.flatnonzero(np.abs(leads) > 8)
        trials, lead = seen.reshape(-1)[cells], np.abs(leads.reshape(-1)[cells])

        def describe(at: int) -> Suspicion:
            element, index = divmod(int(cells[at]), familiarity.width)
            ours, theirs = (
                np.maximum(seen[element] + sign * leads[element], 0) / seen[element].sum() for sign in (1, -1)
            )
            wording = Frequency.TOO_FREQUENT if leads[element, index] > 0 else Frequency.TOO_RARE
            amount = Frequency.SHARES(share=ours[index], expected=theirs[index])
            problem = wording(outcome=Outcome.CLASS(index=index), place=self._output.place(element), amount=amount)
            return Suspicion(problem, (), histogram_of_classes(ours, theirs, index))

        return Family(evidence_of_wins((trials + lead) / 2, (trials - lead) / 2), describe, 2 * seen.size)
