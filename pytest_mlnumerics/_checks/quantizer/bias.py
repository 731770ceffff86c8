"""Whether stochastic rounding is unbiased."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..._core.dtypes import Array
from ..._core.messages import Message
from ..._numerics.grids import neighbours
from ..._report.words.quantizer import Among, Quantizing
from .quantized import Quantized

# In this many elements, a bias of 0.6% of a step shows.
ENOUGH_ELEMENTS = 1 << 17
# A mean error may be this many standard errors. Chance exceeds that in under one of a million tests, and a check
# makes twenty.
STANDARD_ERRORS = 5
# This many whole steps are allowed on top, for rare events, which no normal distribution describes.
RARE_EVENTS = 4
# An element says little if its division may be off by more than this share of a step.
MAX_SLACK = 0.02
# Elements may share their noise, and then only the scatter between this many calls shows what chance does.
ENOUGH_CALLS = 48
FINE_BIAS = 0.015  # of a step. With shared noise, calls go on until this would show
_QUARTERS = 4
# The weights of the negative and the positive values in each mean that is tested.
_SIGNS = {Among.ALL: (1, 1), Among.NEGATIVE: (1, 0), Among.POSITIVE: (0, 1), Among.AWAY_FROM_ZERO: (-1, 1)}


class Bias:
    """Sums the errors, in steps, by the target's sign and by the quarter of its step in which it lies.

    Rounding to nearest is unbiased on the whole, but not within a quarter.
    """

    def __init__(self) -> None:
        self._sums = np.zeros((4, 2, _QUARTERS))  # counts, errors, variances and slack
        self._errors: list[Array] = []  # of each call

    @property
    def count(self) -> int:
        return int(self._sums[0].sum())

    @property
    def resolution(self) -> float:
        """About the smallest bias that would show."""
        variance = max(self.count / 6, self._variance_between_calls(np.ones((2, _QUARTERS))))
        return STANDARD_ERRORS * math.sqrt(variance or 1) / max(self.count, 1)

    @property
    def has_enough(self) -> bool:
        return self.count >= ENOUGH_ELEMENTS and len(self._errors) >= ENOUGH_CALLS and self.resolution <= FINE_BIAS

    def _variance_between_calls(self, weights: Array) -> float:
        """Of the weighted sum of all errors."""
        sums = [(errors * weights).sum() for errors in self._errors]
        return len(sums) * float(np.var(sums, ddof=1)) if len(sums) > 1 else 0.0

    def add(self, quantized: Quantized) -> None:
        below, above = neighbours(quantized.levels, quantized.targets)
        counts = (below < above) & (quantized.slack <= MAX_SLACK * (above - below))
        steps, targets = (above - below)[counts], quantized.targets[counts]
        places = (targets - below[counts]) / steps
        cells = (quantized.quotients[counts] > 0) * _QUARTERS + np.minimum(places * _QUARTERS, _QUARTERS - 1).astype(
            int
        )
        terms = (
            None,
            (quantized.chosen[counts] - targets) / steps,
            places * (1 - places),
            quantized.slack[counts] / steps,
        )
        sums = np.reshape([np.bincount(cells, weights, 2 * _QUARTERS) for weights in terms], self._sums.shape)
        self._sums += sums
        self._errors.append(sums[1])

    def worst(self) -> Message | None:
        """The largest bias that chance does not explain."""
        quarters = [(Among.ALL(), np.ones(_QUARTERS))]
        quarters += [(Among.QUARTER(number=index + 1), row) for index, row in enumerate(np.eye(_QUARTERS))]
        worst, worst_ratio = None, 1.0
        for (of_sign, sign), (of_quarter, quarter) in itertools.product(_SIGNS.items(), quarters):
            weights = np.outer(sign, quarter)
            count, _, variance, slack = (self._sums * np.abs(weights)).sum(axis=(1, 2))
            error = (self._sums[1] * weights).sum()
            variance = max(variance, self._variance_between_calls(weights))
            limit = STANDARD_ERRORS * math.sqrt(variance) + slack + RARE_EVENTS
            if abs(error) / limit > worst_ratio:
                worst_ratio = abs(error) / limit
                facts = {"sign": of_sign(), "quarter": of_quarter, "limit": limit / count}
                worst = Quantizing.MEAN_ERROR(count=count, mean=error / count, **facts)
        return worst
