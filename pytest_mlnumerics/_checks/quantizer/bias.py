"""Whether stochastic rounding is unbiased."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..._numerics.grids import neighbours
from .quantized import Quantized

ENOUGH = 1 << 17  # elements, in which a bias of 0.6% of a step shows
_STANDARD_ERRORS = 5  # which chance passes once in a million tests
_QUARTERS = 4
_MOST_SLACK = 0.02  # of a step. An element whose division is less exact says little


class Bias:
    """Sums the errors, in steps, by the target's sign and by the quarter of its step in which it lies.

    Rounding to nearest is unbiased on the whole, but not within a quarter.
    """

    def __init__(self) -> None:
        self._sums = np.zeros((4, 2, _QUARTERS))  # counts, errors, variances and slack

    @property
    def count(self) -> int:
        return int(self._sums[0].sum())

    @property
    def resolution(self) -> float:
        """About the smallest bias that would show."""
        return _STANDARD_ERRORS * math.sqrt(1 / 6 / max(self.count, 1))

    def add(self, found: Quantized) -> None:
        below, above = neighbours(found.levels, found.targets)
        counts = (below < above) & (found.slack <= _MOST_SLACK * (above - below))
        steps, targets = (above - below)[counts], found.targets[counts]
        places = (targets - below[counts]) / steps
        cells = (found.quotients[counts] > 0) * _QUARTERS + np.minimum(places * _QUARTERS, _QUARTERS - 1).astype(int)
        terms = None, (found.chosen[counts] - targets) / steps, places * (1 - places), found.slack[counts] / steps
        self._sums += np.reshape([np.bincount(cells, weights, 2 * _QUARTERS) for weights in terms], self._sums.shape)

    def worst(self) -> str | None:
        """Describes the largest bias that chance does not explain."""
        signs = {"": (1, 1), " for negative values": (1, 0), " for positive values": (0, 1), " away from zero": (-1, 1)}
        quarters = {"": np.ones(_QUARTERS)} | {
            f" in quarter {i + 1} of a step": row for i, row in enumerate(np.eye(_QUARTERS))
        }
        found = []
        for (of_sign, sign), (of_quarter, quarter) in itertools.product(signs.items(), quarters.items()):
            weights = np.outer(sign, quarter)
            count, _, variance, slack = (self._sums * np.abs(weights)).sum(axis=(1, 2))
            # The last term is for a few rare events, which no normal distribution describes.
            error, limit = (self._sums[1] * weights).sum(), _STANDARD_ERRORS * math.sqrt(variance) + slack + 4
            if abs(error) > limit:
                text = f"{error / count:+.3f} steps{of_sign}{of_quarter}; chance explains {limit / count:.3f}"
                found.append((abs(error) / limit, f"over {count:,.0f} elements the mean error is {text}"))
        return max(found)[1] if found else None
