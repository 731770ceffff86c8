"""The budget of an integer result, such as an index."""

from __future__ import annotations

import numpy as np

from .._compare.elements import as_numbers
from .._core.dtypes import Array
from .._run.leaves import Leaf


class Choices:
    """An element may be any value that a sample gave there, so a tie may go either way."""

    def __init__(self, actual: Leaf, truth: Leaf, missed: Array, outliers: int, is_measured: bool) -> None:
        self.size = truth.size
        self.is_measured = is_measured
        self.missed = missed
        self.matched = np.zeros(missed.size, bool)  # some sample gave the actual value
        self.varies = np.zeros(missed.size, bool)  # some sample gave another value than the true one
        self._actual = as_numbers(actual.take(missed))
        self._truth = as_numbers(truth.take(missed))
        self._outliers = outliers

        # Either of two tied indices may come first in a top-k, but neither may come twice.
        axes = [axis for axis, side in enumerate(truth.shape) if side > 1 and missed.size]
        self._distinct_axes = [axis for axis in axes if not _is_repeated(truth.values, axis).any()]
        self.repeats = self._repeats(actual)

    def add(self, sample: Leaf, *, is_baseline: bool = False) -> None:
        values = sample.take(self.missed)
        is_match = values == self._actual
        if self.repeats.any():
            is_match &= ~self.repeats | self._repeats(sample)
        self.matched |= is_match
        self.varies |= values != self._truth

    def misses(self) -> int:
        return max(int(np.count_nonzero(~self.matched)) - self._outliers, 0)

    def _repeats(self, result: Leaf) -> Array:
        """For each missed element, whether its value comes again along an axis on which no true value does."""
        repeats = np.zeros(self.missed.size, bool)
        for axis in self._distinct_axes:
            repeats |= _is_repeated(result.values, axis).reshape(-1)[self.missed]
        return repeats


def _is_repeated(values: Array, axis: int) -> Array:
    lanes = np.moveaxis(values, axis, -1)
    order = np.argsort(lanes, axis=-1)
    ordered = np.take_along_axis(lanes, order, -1)
    equals_next = ordered[..., 1:] == ordered[..., :-1]
    in_order, repeated = np.zeros(lanes.shape, bool), np.zeros(lanes.shape, bool)
    in_order[..., 1:] |= equals_next
    in_order[..., :-1] |= equals_next
    np.put_along_axis(repeated, order, in_order, -1)
    return np.moveaxis(repeated, -1, axis)
