"""One result beside its expected value, with the budget that it was held to."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._compare.elements import Rule
from .._compare.scale import typical_magnitude
from .._core.blocks import sample_positions
from .._core.dtypes import Array, DType, widen
from .._run.leaves import Leaf
from .budget import GROSS_ERROR, Budget, Trend
from .choices import Choices


class Test(enum.Flag):
    """How a result is judged."""

    FORMULA = enum.auto()  # each element of a wide run, within `formula_rtol`
    WHOLE = enum.auto()  # the precision of the real result and of its rows
    ELEMENTS = enum.auto()  # each element of the real result, within its tolerance and its own noise


class WorstElement(NamedTuple):
    position: int  # row-major
    actual: complex
    expected: complex
    allowed: float
    among: int  # the number of wrong elements


@dataclass(frozen=True, eq=False)
class Measurement:
    actual: Leaf
    expected: Leaf  # a floating one is rounded to the dtype of `actual`
    rule: Rule
    budget: Budget | Choices | None  # None if a NaN or an infinity is wrong, so that nothing had to be measured
    used: float  # the largest error, as a share of its budget
    resolution: float = 0.0  # the smallest common factor that would fail
    has_undefined: bool = False  # whether an expected derivative is NaN where the actual one is a number
    baseline: Leaf | None = None  # the reference's result in the arguments' own dtypes, for a report
    test: Test = Test.ELEMENTS
    run_in: DType | None = None  # if a formula is judged by a real run and not by a replay, the dtype of that run
    formula_rtol: float | None = None  # within which the formula of this real result has passed

    def with_final_figures(self) -> Measurement:
        """With `used` and `resolution` as they are after sampling."""
        budget = self.budget
        if isinstance(budget, Choices) and not budget.misses():
            return replace(self, used=min(self.used, 1.0))
        if not isinstance(budget, Budget):
            return self

        used = float((budget.error / budget.bounds()).max()) if budget.missed.size else self.used
        if budget.whole:
            used = max(used if budget.judges_elements else 0.0, budget.whole.used())
        resolution, gain = self.resolution, budget.statistics().get(Trend.GAIN)
        if gain is not None and 0 < gain.limit < GROSS_ERROR:
            used, resolution = max(used, abs(gain.value) / gain.limit), max(resolution, gain.limit)
        if self.formula_rtol is not None and not budget.judges_elements:
            resolution = 2 * self.formula_rtol  # of an element, and of a typical one
        return replace(self, used=used, resolution=resolution)

    @property
    def typical(self) -> float:
        return typical_magnitude(self.expected.view(), measured=True)

    def wrong_elements(self) -> Array:
        """Their row-major positions. For a result that is wrong only as a whole, those with the largest errors."""
        budget = self.budget
        if isinstance(budget, Choices):
            return budget.missed[~budget.matched]
        if budget is None:
            actual, expected = widen(self.actual.values.reshape(-1)), widen(self.expected.values.reshape(-1))
            is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected) & self.rule.equal_nan)
            return np.flatnonzero(~(is_same | (np.isfinite(actual) & np.isfinite(expected))))
        fault = budget.at_fault()
        if budget.elements_over():
            return fault.positions
        return np.compress(fault.error >= fault.error.max() / 4, fault.positions)

    def worst_element(self) -> WorstElement:
        """The element that is farthest past its bound. A NaN is farther than any number."""
        positions = self._candidates()
        actual, expected = widen(self.actual.take(positions)), widen(self.expected.take(positions))
        allowed = self.allowed_at(positions)
        errors = np.where(actual == expected, 0, np.abs(actual - expected))
        worst = int(np.where(errors == 0, 0, errors / allowed).argmax())
        return WorstElement(int(positions[worst]), actual[worst], expected[worst], allowed[worst], positions.size)

    def allowed_at(self, positions: Array) -> Array:
        """The largest difference that passes at each of these elements."""
        expected = widen(self.expected.take(positions))
        allowed = np.asarray(self.rule.allowed(expected) * self.rule.unit(expected))
        if isinstance(self.budget, Budget) and self.budget.missed.size:
            _, here, there = np.intersect1d(positions, self.budget.missed, assume_unique=True, return_indices=True)
            allowed[here] = self.budget.bounds()[there]
        return allowed

    def added_by_samples(self) -> Array | None:
        """What sampling has added to the tolerance of each element, in the result's shape."""
        budget = self.budget
        if budget is None or not budget.missed.size:
            return None
        if isinstance(budget, Budget):
            added = budget.bounds() - budget.tolerance
            everywhere = np.full(self.expected.shape, float(np.median(added)))
        else:
            added = np.where(budget.matched, np.inf, 0)
            everywhere = np.zeros(self.expected.shape)
        everywhere.reshape(-1)[budget.missed] = added
        return everywhere

    def _candidates(self) -> Array:
        """The wrong elements of a result that is wrong, and else those that miss the tolerance, or else some."""
        if self.budget is None or self.budget.misses():
            return self.wrong_elements()
        if self.budget.missed.size:
            return self.budget.missed
        return sample_positions(self.expected.size)
