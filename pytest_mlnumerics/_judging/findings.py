"""What results are held to, and what is found of each. Records only: `wording.py` turns them into text."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._backends.protocols import View
from .._compare.elements import Rule
from .._core.dtypes import Array, DType, widen
from .._core.tolerances import Tolerance
from .._execution.keys import Key, Results
from .._execution.leaves import Leaf
from .._execution.sampling import Run
from .._numerics.budget import GROSS, Budget, Choices


class Verdict(enum.Enum):
    """All but the first two are ways of being inconclusive."""

    OK = enum.auto()
    WRONG = enum.auto()
    SHARED_BIAS = enum.auto()
    ILL_CONDITIONED = enum.auto()
    NARROW_ROUNDING = enum.auto()
    TAIL = enum.auto()
    TIE = enum.auto()
    UNDEFINED = enum.auto()


class Allowance(NamedTuple):
    dtype: DType  # whose rounding the tolerance is meant for
    tolerance: Tolerance
    is_measured: bool = True  # or else the tolerance is the whole budget


@dataclass(frozen=True)
class Standard:
    allowance: Callable[[Leaf], Allowance]
    working: DType  # the coarsest of the arguments and the outputs
    precision: DType | None = None  # what the caller says that f may round to inside
    factor: float = 2.0
    equal_nan: bool = False
    outliers: Callable[[int], int] = lambda _: 0
    unbiased: bool = False
    is_autocast: bool = False  # then only matmuls and their kin use `precision`, and an overflow is wrong
    doubts_tails: bool = False  # whether digits that are lost in a tail are inconclusive, and not wrong


@dataclass(frozen=True)
class Expectation:
    """The results that are taken for the truth, and the run that gave them."""

    run: Run
    truth: Results
    is_f: bool = True  # whether it is the function under test itself, for want of a reference
    baseline: Callable[[Collection[Key]], Results] | None = None  # the reference in the arguments' own dtypes


@dataclass(frozen=True)
class Finding:
    actual: View
    expected: View
    rule: Rule
    verdict: Verdict
    used: float  # the largest error, as a share of its budget
    resolution: float  # the smallest common factor that would fail
    budget: Budget | Choices | None = None  # None if a NaN or an infinity is wrong, and nothing was measured

    def concluded(self, verdict: Verdict) -> Finding:
        """With what the budget has come to."""
        budget = self.budget
        if not isinstance(budget, Budget):
            return replace(self, verdict=verdict, used=min(self.used, 1.0) if verdict is Verdict.OK else self.used)
        used = float((budget.error / budget.bounds()).max()) if budget.missed.size else self.used
        if (gain := budget.statistics().get("gain")) is None or not 0 < gain.limit < GROSS:
            return replace(self, verdict=verdict, used=used)
        resolution = max(self.resolution, gain.limit)
        return replace(self, verdict=verdict, used=max(used, abs(gain.value) / gain.limit), resolution=resolution)

    def wrong_elements(self) -> Array:
        """Their row-major positions. Of a result that is wrong only as a whole, those with the largest errors."""
        if isinstance(budget := self.budget, Choices):
            return budget.missed[~budget.matched]
        if budget is None:
            actual, expected = (widen(view.data.reshape(-1)) for view in (self.actual, self.expected))
            is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected) & self.rule.equal_nan)
            return np.flatnonzero(~(is_same | (np.isfinite(actual) & np.isfinite(expected))))
        fault = budget.at_fault()
        return fault.positions if budget.elements_over() else fault.positions[fault.error >= fault.error.max() / 4]

    def extra(self) -> Array | None:
        """What rounding adds to the tolerance of each element."""
        if (budget := self.budget) is None or not budget.missed.size:
            return None
        added = (
            budget.bounds() - budget.tolerance if isinstance(budget, Budget) else np.where(budget.matched, np.inf, 0)
        )
        extra = np.full(self.expected.shape, float(np.median(added)) if isinstance(budget, Budget) else 0.0)
        extra.reshape(-1)[budget.missed] = added
        return extra


Findings = dict[Key, Finding]


def wrong(findings: Findings) -> Findings:
    return {key: found for key, found in findings.items() if found.verdict is Verdict.WRONG}


def not_passed(findings: Findings) -> Findings:
    return {key: found for key, found in findings.items() if found.verdict is not Verdict.OK}
