"""Finds the elements of a result that miss the tolerance. It computes where the result lies."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .._compare.elements import Rule, as_numbers
from .._compare.scale import largest_magnitude
from .._core.dtypes import FLOAT32, widen
from .._core.keys import Key
from .._core.tolerances import Tolerance, default_rtol
from .._run.elements import differing_positions
from .._run.leaves import Leaf
from .budget import Budget, Limits
from .choices import Choices
from .measurement import Measurement, Test
from .pairs import Allowance, Comparison
from .whole import Floor, Floors, Whole

# A row's RMS error needs no explanation up to this many eps of the row.
ROW_EPS = 4


def first_look(
    key: Key, actual: Leaf, expected: Leaf, allowance: Allowance, comparison: Comparison, test: Test
) -> Measurement:
    """A measurement whose budget has no samples yet."""
    if not actual.dtype.inexact:
        return _measure_integers(actual, expected, allowance, comparison)

    actual = actual.cast(actual.dtype)  # the data of a change are still wide
    if allowance.tolerance.ulps is not None:  # only NumPy counts ULPs
        actual = actual.on_host()
    exact = expected
    expected = _rounded_like(actual, expected, saturates=comparison.policy.autocast is not None)
    closeness = comparison.policy.closeness
    equal_nan = closeness is None or closeness.equal_nan  # a function that is compared with itself may return NaN

    xp = actual.storage.xp
    values, truth = actual.computable().reshape(-1), expected.computable().reshape(-1)
    has_undefined, has_wrong_special, is_finite = False, False, None
    if not math.isfinite(abs(values.sum() + truth.sum())):
        is_undefined = xp.isnan(truth) & xp.isfinite(values)
        if key.is_derivative and is_undefined.any():  # a number is not wrong there
            has_undefined, truth = True, xp.where(is_undefined, values, truth)
            expected = replace(expected, data=truth.reshape(expected.shape)).cast(actual.dtype)
        is_finite = xp.isfinite(values) & xp.isfinite(truth)
        is_same = (values == truth) | (xp.isnan(values) & xp.isnan(truth) & equal_nan)
        has_wrong_special = not (is_finite | is_same).all()
        values, truth = xp.where(is_finite, values, 0), xp.where(is_finite, truth, 0)

    rule = Rule.of(expected.view(), allowance.dtype, allowance.tolerance, equal_nan, measured=True)
    if has_wrong_special:
        return Measurement(actual, expected, rule, None, used=math.inf)
    budget, used, resolution = _measure_floats(actual, values, truth, rule, allowance, comparison, test)
    if Test.WHOLE in test and actual.size and budget.limits.factor:
        budget.whole = _whole(actual, exact, abs(truth) > budget.largest, is_finite, budget, rule)
        budget.judges_elements = Test.ELEMENTS in test
    return Measurement(actual, expected, rule, budget, used, resolution, has_undefined, test=test)


def _whole(actual: Leaf, exact: Leaf, is_masked: Any, is_finite: Any, budget: Budget, rule: Rule) -> Whole:
    """In 16 bits only one rounding needs no explanation, and in wider dtypes the tolerance."""
    dtype = actual.dtype.in_precision(FLOAT32)
    data = exact.cast(dtype).beside(actual).data.reshape(-1)
    truth = replace(actual, data=data, dtype=dtype)

    ignored = is_masked if is_finite is None else is_masked | ~(is_finite & actual.storage.xp.isfinite(data))
    if budget.limits.outliers:
        ignored[budget.missed[np.argsort(-budget.error)[: budget.limits.outliers]]] = True

    tolerance = Floor(rule.tolerance.rtol, max(rule.atol, dtype.smallest_normal))
    floors = Floors(tolerance, tolerance, tolerance)
    if (eps := rule.dtype.eps) > FLOAT32.eps:
        typical = rule.scale or 0.0
        least = max(default_rtol(FLOAT32) * typical, rule.dtype.subnormal, FLOAT32.smallest_normal)
        floors = Floors(Floor(eps, least), Floor(ROW_EPS * eps, least), Floor(ROW_EPS * eps, least + eps * typical))
    ignored = ignored if ignored.any() else None
    return Whole(actual, truth, ignored, budget.largest, floors, budget.limits.factor)


def _rounded_like(actual: Leaf, expected: Leaf, *, saturates: bool) -> Leaf:
    """`expected` in the dtype and the place of `actual`. With `saturates`, a finite value stays finite."""
    dtype = actual.dtype
    rounded = expected.cast(dtype.in_precision(FLOAT32)).cast(dtype).beside(actual)
    if not saturates or dtype.is_complex:
        return replace(actual, data=rounded.data)
    xp, data = actual.storage.xp, rounded.computable()
    was_finite = xp.isfinite(expected.beside(actual).data)
    return replace(actual, data=xp.where(was_finite, data.clip(-dtype.largest, dtype.largest), data)).cast(dtype)


def _measure_floats(
    like: Leaf, values: Any, truth: Any, rule: Rule, allowance: Allowance, comparison: Comparison, test: Test
) -> tuple[Budget, float, float]:
    """The budget of two flat and finite arrays, the share of the tolerance that they use, and its resolution."""
    if rule.tolerance.ulps is None:
        error, allowed = abs(values - truth), rule.allowed(truth)
    else:
        error, allowed = rule.error(values, truth) * rule.unit(truth), rule.allowed(truth) * rule.unit(truth)

    flushed = 0.0  # GPUs and XLA flush subnormal numbers to zero
    if allowance.is_measured and rule.tolerance.rtol:
        flushed = like.dtype.in_precision(FLOAT32).smallest_normal
        like.storage.xp.clip(allowed, flushed, None, out=allowed)

    leaves = [replace(like, data=data) for data in (values, truth, error, allowed)]
    largest = largest_magnitude(leaves[1].view())
    resolution = 0.0
    if largest:
        at_largest = np.array([largest])
        resolution = float((rule.allowed(at_largest) * rule.unit(at_largest))[0]) / largest

    limits = _limits(like.size, resolution, allowance, comparison)
    if test is Test.FORMULA:
        limits = limits._replace(unlucky=like.size, rtol=rule.tolerance.rtol, gain=resolution, bias=None)
    if largest <= flushed:
        limits = limits._replace(gain=None)
    budget = Budget(leaves[0], leaves[1], leaves[2], leaves[3], largest, limits)
    return budget, _largest_ratio(error, allowed), resolution


def _limits(size: int, resolution: float, allowance: Allowance, comparison: Comparison) -> Limits:
    policy, rtol = comparison.policy, default_rtol(allowance.dtype)

    # A rounded constant is off by half an eps. Half the default rtol leaves room for two such constants.
    gain = rtol / 2 if allowance.tolerance == Tolerance(rtol) else resolution
    if comparison.precision:
        gain = max(gain, default_rtol(comparison.precision) / 2)

    return Limits(
        factor=policy.factor if allowance.is_measured else 0.0,
        outliers=_allowed_outliers(size, comparison),
        # Under autocast both sides use one method, so more than a row or two that are out of line have lost digits.
        unlucky=max(8, size // 16) if policy.autocast else size,
        rtol=rtol,
        gain=gain if allowance.is_measured else None,
        # Rounding to nearest has a bias of the order of eps squared.
        bias=allowance.dtype.eps / 64 if policy.unbiased else None,
        results=len(comparison.pair.keys or comparison.pair.actual),
    )


def _measure_integers(actual: Leaf, expected: Leaf, allowance: Allowance, comparison: Comparison) -> Measurement:
    rule = Rule(actual.dtype, allowance.tolerance, allowance.tolerance.atol or 0.0)
    differing = differing_positions(actual, expected)
    values, truth = as_numbers(actual.take(differing)), as_numbers(expected.take(differing))
    error, allowed = rule.error(values, truth), rule.allowed(widen(truth))
    outliers = _allowed_outliers(actual.size, comparison)
    choices = Choices(actual, expected, differing[error > allowed], outliers, allowance.is_measured)
    return Measurement(actual, expected, rule, choices, _largest_ratio(error, allowed))


def _allowed_outliers(size: int, comparison: Comparison) -> int:
    closeness = comparison.policy.closeness
    return closeness.outliers_among(size) if closeness else 0


def _largest_ratio(error: Any, allowed: Any) -> float:
    if not len(error):
        return 0.0
    ratios = error / allowed
    if math.isnan(largest := float(ratios.max())):  # an error of zero where none is allowed
        ratios[ratios != ratios] = 0
        return float(ratios.max())
    return largest
