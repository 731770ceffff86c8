"""The first look at a result: which of its elements miss the tolerance."""

from __future__ import annotations

import numpy as np

from .._backends.numpy.storage import HOST
from .._backends.protocols import View
from .._compare.elements import Rule, as_numbers
from .._compare.scale import largest_magnitude
from .._core.dtypes import FLOAT32, Array, widen
from .._core.tolerances import Tolerance, default_rtol
from .._execution.keys import Key
from .._execution.leaves import Leaf
from .._numerics.budget import Budget, Choices, Limits
from .findings import Finding, Standard, Verdict


def first_look(key: Key, ours: Leaf, truth: Leaf, standard: Standard) -> Finding:
    """A finding that is OK unless a NaN or an infinity decides, with the budget that is still to be measured."""
    own, (dtype, tolerance, is_measured) = ours.dtype, standard.allowance(ours)
    actual, outliers = _view(own.store(ours.values), ours, ours.backend.name), standard.outliers(ours.values.size)
    if not own.inexact:
        return _of_integers(actual, _view(truth.values, truth, "the reference, as"), tolerance, is_measured, outliers)
    computable = own.in_precision(FLOAT32)
    found, held = computable.store(ours.values).reshape(-1), own.store(computable.store(truth.values))
    if standard.is_autocast and not own.is_complex:
        held = np.where(np.isfinite(truth.values), own.store(np.clip(held, -own.largest, own.largest)), held)
    true, verdict = computable.store(held).reshape(-1), Verdict.OK
    if not np.isfinite(found.sum() + true.sum()):
        if key.is_derivative and (undefined := np.isnan(true) & np.isfinite(found)).any():
            true, verdict = np.where(undefined, found, true), Verdict.UNDEFINED  # a number there is not wrong
            held = own.store(true).reshape(held.shape)
        finite = np.isfinite(found) & np.isfinite(true)
        same = (found == true) | (standard.equal_nan & np.isnan(found) & np.isnan(true))
        verdict = verdict if (finite | same).all() else Verdict.WRONG
        found, true = np.where(finite, found, 0), np.where(finite, true, 0)
    expected = _view(held, ours, "the reference, as")
    rule = Rule.of(expected, dtype, tolerance, standard.equal_nan, measured=True)
    if verdict is Verdict.WRONG:
        return Finding(actual, expected, rule, verdict, np.inf, 0.0)
    error, allowed = np.abs(found - true), rule.allowed(true)
    if tolerance.ulps is not None:
        error, allowed = rule.error(found, true) * rule.unit(true), allowed * rule.unit(true)
    flushed = own.in_precision(FLOAT32).smallest_normal if is_measured and tolerance.rtol else 0.0  # as GPUs and XLA do
    used = float(np.fmax.reduce(error / np.maximum(allowed, flushed, out=allowed), initial=0))
    largest, rtol = largest_magnitude(_view(true, ours, "")), default_rtol(dtype)
    at_largest = np.array([largest])
    resolution = float((rule.allowed(at_largest) * rule.unit(at_largest))[0]) / largest if largest else 0.0
    # A rounded constant is off by half an eps, which half the default rtol leaves room for twice.
    gain = rtol / 2 if tolerance == Tolerance(rtol) else resolution
    gain = max(gain, default_rtol(standard.precision) / 2) if standard.precision else gain
    bias = dtype.eps / 64 if standard.unbiased else None  # rounding to nearest has one of the order of eps squared
    # Under autocast the method is the same, so more than a row or two out of line have lost their digits.
    unlucky = max(8, true.size // 16) if standard.is_autocast else true.size
    limits = Limits(
        standard.factor * is_measured,
        outliers,
        unlucky,
        rtol,
        gain if is_measured and largest > flushed else None,
        bias,
    )
    budget = Budget(found, true, error, allowed, largest, limits)
    return Finding(actual, expected, rule, verdict, used, resolution, budget)


def _of_integers(actual: View, expected: View, tolerance: Tolerance, is_measured: bool, outliers: int) -> Finding:
    rule = Rule(actual.dtype, tolerance, tolerance.atol or 0.0)
    found, true = (as_numbers(view.data.reshape(-1)) for view in (actual, expected))
    error, allowed = rule.error(found, true), rule.allowed(widen(true))
    choices = Choices(found, true, np.flatnonzero(error > allowed), outliers, is_measured)
    return Finding(actual, expected, rule, Verdict.OK, float(np.fmax.reduce(error / allowed, initial=0)), 0.0, choices)


def _view(values: Array, like: Leaf, framework: str) -> View:
    return View(values, HOST, like.dtype, values.shape, framework, like.device or "cpu")
