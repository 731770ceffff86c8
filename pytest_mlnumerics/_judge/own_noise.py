"""Measures the rounding of a function that is compared with itself."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, TF32
from .._core.keys import Key
from .._run.elements import wide_data
from .._run.perturbing import with_noise, with_tables_rounded_anew
from .pairs import Comparison
from .sampling import Budgets, Sample, Sampler, Series


def sample_own_noise(budgets: Budgets, comparison: Comparison, sampler: Sampler) -> None:
    expected = comparison.pair.expected
    series = _series(comparison, sampler)
    is_more_exact = comparison.policy.autocast or expected.run.dtype not in (None, comparison.working_dtype)
    if is_more_exact:
        sampler.fill(budgets, series)
        return

    for key, budget in budgets.items():
        budget.add(expected[key])  # the expected run is no more exact than a sample, so it counts as one
    drifts = _drifts(budgets, comparison, sampler)

    def without_drift(keys: Collection[Key], seed: int) -> Sample:
        sample = dict(series(keys, seed))
        for key in sample.keys() & drifts.keys():
            if sample[key].shape == expected[key].shape:
                sample[key] = replace(sample[key], data=wide_data(sample[key]) - drifts[key])
        return sample

    sampler.fill(budgets, without_drift)


def _series(comparison: Comparison, sampler: Sampler) -> Series:
    """The function may be a kernel whose operations cannot be seen, so its inputs move too."""
    run, rounding = comparison.pair.expected.run, _rounding(comparison)
    dtype = comparison.precision or comparison.working_dtype

    def series(keys: Collection[Key], seed: int) -> Sample:
        moved = with_noise(run, dtype, seed)
        if comparison.pair.shifts_positions:
            moved = with_tables_rounded_anew(moved, run, seed)
        return sampler.take(moved, keys, rounding, seed)

    return series


def _rounding(comparison: Comparison) -> Rounding:
    policy, widened_to = comparison.policy, comparison.pair.expected.run.dtype
    if comparison.precision:
        # TF32 and autocast round only matmuls and their kin.
        rounds_pointwise = policy.precision not in (None, TF32)
        if policy.autocast and policy.precision:
            rounds_pointwise = rounds_pointwise and policy.precision.eps > FLOAT32.eps
        return Rounding(comparison.precision, pointwise=rounds_pointwise)
    if widened_to:  # what was widened goes back to the working dtype, and the function's own upcasts stay
        return Rounding(comparison.working_dtype, only=widened_to)
    return Rounding(narrow_attention=True)


def _drifts(keys: Collection[Key], comparison: Comparison, sampler: Sampler) -> dict[Key, Any]:
    """How the expected results have changed since they were computed.

    A fault that outlasts a call, such as a stale workspace, shifts all later runs alike. That shift is no noise.
    """
    expected = comparison.pair.expected
    drifts = {}
    for key, now in sampler.take(expected.run, keys, None, 0).items():
        if now.dtype.inexact and now.shape == expected[key].shape:
            drift = wide_data(now) - wide_data(expected[key].beside(now))
            if drift.any():
                drifts[key] = drift
    return drifts
