"""The events by which a sampler is compared with a reference sampler: that some score of a draw passes a threshold.

The thresholds come from the reference's first draws, which are not counted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, Array, DType, coarser
from ..._core.messages import Wording
from ..._core.tolerances import default_rtol
from ..._report.words.distribution import Outcome
from .draws import typical_sizes

# Each element has thresholds at these quantiles of its own first draws. It is tested just under each, or just over.
OWN_THRESHOLDS = ((0, False), (0, True), (0.25, True), (0.5, True), (0.75, False), (1, False), (1, True))
_TAIL = 2 ** -np.arange(6.0, 19)
_COMMON = np.concatenate([[0], _TAIL[::-1], np.arange(1, 32) / 32, 1 - _TAIL, [1]])
_SEEN = np.array([0, 1, 2, 4, 8, 16, 32])  # a class that was seen so few times is rare
_SHARES_SEEN = 2 ** -np.arange(6.0, 0, -0.5)
_HEAVY_SHARE = 0.01
_MOST_COUNTERS = 1 << 24


class Thresholds(NamedTuple):
    """A draw of f is counted if it is over `middle`.

    The two sides may round differently. So the same draw of the reference is surely over `low`, and possibly not over
    `high`.
    """

    low: Array
    middle: Array
    high: Array

    @classmethod
    def around(cls, values: Array, slack: Array, *, over: bool) -> Thresholds:
        """Many draws may equal `values`, as a dropped element's zero does, so those must not lie in between."""
        start = values if over else np.nextafter(values, -np.inf) - 2 * slack
        return cls(start, start + slack, start + 2 * slack if over else np.nextafter(values, -np.inf))


class Score(NamedTuple):
    """A number for each draw, with thresholds that all elements have in common, and some that are each one's own."""

    of: Callable[[Array], Array]
    name: Wording
    common: Thresholds  # each is a rising vector
    own: Thresholds | None = None  # each has a row for each threshold
    doubtful: float = 0.0  # the share of the first draws that rounding could move past their element's median


def of_values(first: Array, dtype: DType) -> list[Score]:
    """Dropout makes half of its elements larger and half smaller, which cancels in all but their magnitudes."""
    rtol = 0.0 if not dtype.inexact or _is_only_rounded(first, dtype) else default_rtol(coarser(dtype, FLOAT32))
    sizes = typical_sizes(first)
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
    scores = [_score(_finite, Outcome.VALUES, first, rtol, typical)]
    if (first < 0).any():
        scores.append(_score(lambda values: np.abs(_finite(values)), Outcome.MAGNITUDES, first, rtol, typical))
    return scores


def _finite(values: Array) -> Array:
    return np.nan_to_num(values, nan=1e301, posinf=1e300, neginf=-1e300)


def _is_only_rounded(first: Array, dtype: DType) -> bool:
    """As in stochastic rounding, where one step of the grid is all that there is to test."""
    spread = first.max(0) - first.min(0)
    return bool(spread.any() and (spread <= np.maximum(dtype.eps * np.abs(first).max(0), dtype.subnormal)).all())


def _score(of: Callable[[Array], Array], name: Wording, first: Array, rtol: float, typical: float) -> Score:
    def around(values: Array, over: bool) -> Thresholds:
        return Thresholds.around(values, rtol * np.maximum(np.abs(values), typical), over=over)

    ordered = np.sort(of(first), axis=0)
    common = _common(np.sort(ordered, axis=None), around)

    own, doubtful = [], 0.0
    for quantile, over in OWN_THRESHOLDS:
        each = around(ordered[round(quantile * (len(ordered) - 1))], over)
        shares = ((ordered > each.low) & (ordered <= each.high)).mean(0)
        doubtful = float(shares.mean()) if quantile == 0.5 else doubtful
        # An element whose draws are that near each other would only add doubt to the sums.
        own.append(np.where(shares > 1 / 4, np.inf, np.stack(each)))
    return Score(of, name, common, Thresholds(*np.stack(own, axis=1)), doubtful)


def _common(pooled: Array, around: Callable[[Array, bool], Thresholds]) -> Thresholds:
    """Just under and just over some quantiles of all first draws, which are in order."""
    values = np.unique(pooled[np.rint(_COMMON * (pooled.size - 1)).astype(int)])
    edges = np.concatenate([np.stack(around(values, over)) for over in (False, True)], axis=1)

    # A value that many draws have, as a dropped element's zero, has thresholds of its own. Others beside it say less.
    shares = (pooled.searchsorted(values, "right") - pooled.searchsorted(values)) / pooled.size
    is_between = (edges[0, :, None] < values) & (values <= edges[2, :, None])
    is_heavier = shares > np.maximum(np.tile(shares, 2), _HEAVY_SHARE)[:, None]
    edges = edges[:, ~(is_between & is_heavier).any(1)]

    # Each vector must rise. Widening an interval only makes its test safer.
    low, middle, high = edges[:, np.argsort(edges[1], kind="stable")]
    return Thresholds(np.minimum.accumulate(low[::-1])[::-1], middle, np.maximum.accumulate(high))


class Familiarity:
    """Scores an index by how often either side has given it before, for that element.

    Indices have no order of their own. This puts them in order of their probability, with a masked one at the bottom.
    It treats the two sides alike, so each stays as likely to win.
    """

    def __init__(self, first: Array) -> None:
        elements = first.shape[1]
        self.width = int(min(2 * np.abs(first).max() + 2, _MOST_COUNTERS // elements, 1 << 19))
        self.seen, self.leads = np.zeros((2, elements, self.width), np.int32)  # the latter are f's less the reference's
        self.has_shared_counters = False
        self._calls = 0
        self._count(first)

    def add(self, values: Array, reference: Array) -> None:
        for side, sign in (values, 1), (reference, -1):
            np.add.at(self.leads.reshape(-1), self._count(side), np.int32(sign))

    def scores(self) -> list[Score]:
        def times(values: Array) -> Array:
            return np.asarray(self.seen.reshape(-1)[self._cells(values)])

        return [
            Score(times, Outcome.TIMES_SEEN, Thresholds(_SEEN, _SEEN, _SEEN)),
            Score(lambda values: times(values) / self._calls, Outcome.SHARE_SEEN, Thresholds(*[_SHARES_SEEN] * 3)),
        ]

    def _cells(self, values: Array) -> Array:
        return np.asarray(np.arange(values.shape[1]) * self.width + values.astype(np.int64) % self.width)

    def _count(self, values: Array) -> Array:
        np.add.at(self.seen.reshape(-1), cells := self._cells(values).ravel(), np.int32(1))
        self.has_shared_counters |= bool(values.min() < 0 or values.max() >= self.width)
        self._calls += len(values)
        return cells
