"""The error model for one element: how far rounding may take it from the truth. docs/error-model.md derives it.

All errors are observed in the dtype under test, and all bounds are proportional to the results.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._core.dtypes import FLOAT32, Array, DType, finite_size

FALSE_ALARMS = 1e-4  # the chance that Gaussian rounding takes any element of a leaf past its bound
COARSEST = 0.2  # a check that would miss a relative error of this size does not pass
ROUNDINGS = 4  # eps of its terms that a result may lose in its own dtype: 8 roundings that all go one way
ACCUMULATED = 64  # the same in a float32 accumulator: a random walk of 16,000 roundings
CANCELLED = 1 / 16  # a result this far below its terms has lost four bits before any rounding
_HUGE = 1e18  # whose square float32 holds


def deviations(elements: int, samples: int) -> float:
    """How many estimated standard deviations all of `elements` stay within, but for `FALSE_ALARMS`.

    Student's t has `P(|t| > z) < (1 + z**2 / n) ** (-n / 2)`, for n degrees of freedom.
    """
    freedom = max(samples - 1, 1)
    return math.sqrt(freedom * ((max(elements, 1) / FALSE_ALARMS) ** (2 / freedom) - 1))


def accumulator_share(dtype: DType) -> float:
    return ACCUMULATED * min(dtype.eps, FLOAT32.eps)


def rounding_share(dtype: DType) -> float:
    """The share of its terms that rounding may leave in a result."""
    return max(ROUNDINGS * dtype.eps, accumulator_share(dtype))


def saturated_rounding(dtype: DType, size: Array, terms: Array) -> Array:
    """What an accumulator may leave in the small rest of `terms`, which shrunk inputs show smaller than they are."""
    return np.where(size <= CANCELLED * terms, accumulator_share(dtype) * terms / CANCELLED, 0)


class Limits(NamedTuple):
    """What holds for a whole leaf."""

    dtype: DType  # the coarsest in the computation
    factor: float  # 1 by default
    has_baseline: bool
    pooled_noise: float = 0.0  # the wide noise that any element may have
    dust: float = 0.0  # what may be left, if the truth is zero but for rounding
    is_noisier: bool = False  # than the baseline, over the whole leaf

    def steady(self, terms: Array) -> Array:
        """Rounding that is the same in every sample, as in a saturated `1 - p`. A baseline shows most of it."""
        if self.has_baseline:
            return accumulator_share(self.dtype) * terms
        return rounding_share(self.dtype) * terms + ROUNDINGS * self.dtype.subnormal

    @property
    def credit(self) -> float:
        """The share of this dtype's rounding that a kernel may have where its baseline does not.

        One that is noisier throughout has a narrow accumulator or the like, and gets float32's alone.
        """
        return min(1.0, FLOAT32.eps / self.dtype.eps) if self.is_noisier else 1.0


class Moments:
    """The running mean and spread of each element. A sample that is not finite counts as 0."""

    def __init__(self, size: int) -> None:
        self.count, self.mean, self._squares = 0, np.zeros(size, np.float32), np.zeros(size, np.float32)

    def add(self, values: Array) -> None:
        values = np.where(np.abs(values) < np.inf, np.clip(values, -_HUGE, _HUGE), 0).astype(np.float32)
        self.count += 1
        step = values - self.mean
        self.mean += step / self.count
        self._squares += step * (values - self.mean)

    @property
    def spread(self) -> Array:
        return np.sqrt(self._squares / max(self.count - 1, 1))

    @property
    def rms(self) -> Array:
        return np.sqrt(self._squares / max(self.count, 1) + self.mean**2)


class Bounds(NamedTuple):
    """What rounding may add to the tolerance of each element."""

    explained: Array
    with_bias: Array  # if all of the baseline's systematic error were rounding too
    at_jump: Array  # whether an error is gross, where a few eps of the inputs move the truth by more than rounding


class Elements:
    """Samples of the errors of some elements. Each is kept in a `unit` of its own, so that float32 holds any."""

    def __init__(self, truth: Array, error: Array, unit: Array) -> None:
        self._truth, self._error, self._unit = truth, (error / unit).astype(np.float32), unit
        self._own, self._relative, self._baseline, self._moves = (Moments(truth.size) for _ in range(4))
        self._terms = self._in_units(truth)
        self._at_jump = np.zeros(truth.size, bool)
        self._wide_noise, self._flips = np.zeros(truth.size, np.float32), False

    def add(self, truth: Array, ours: Array, baseline_error: Array | None, *, near: bool) -> None:
        error = (ours - truth) / self._unit
        self._own.add(error)
        self._relative.add(np.where(truth == 0, error, error * (self._truth / truth)))
        self._flips |= bool((error * self._error < 0).any())
        if baseline_error is not None:
            self._baseline.add(baseline_error / self._unit)
        if near:
            self._moves.add((truth - self._truth) / self._unit)

    def add_terms(self, results: Array) -> None:
        np.maximum(self._terms, self._in_units(results), out=self._terms)

    def add_wide_noise(self, noise: Array) -> None:
        """The noise that the truth would have in our dtype. It is no budget, but limits what we are seen to have."""
        np.maximum(self._wide_noise, self._in_units(noise), out=self._wide_noise)

    def add_absorbed_noise(self, noise: Array) -> None:
        """The same from a longer step. Noise beyond the terms is that of a float32 part of the truth."""
        noise = self._in_units(noise)
        np.maximum(self._wide_noise, np.where(noise <= self._terms, noise, 0), out=self._wide_noise)

    def add_mirrored(self, one: Array, other: Array) -> None:
        """The truth on both sides of the point. If it jumps to our value on one side alone, we only rounded there."""
        moves = [(truth - self._truth) / self._unit for truth in (one, other)]
        for there, back in (moves, moves[::-1]):
            self._at_jump |= np.maximum(np.abs(there - self._error), np.abs(back)) <= np.abs(self._error) / ROUNDINGS

    @property
    def are_steady(self) -> bool:
        """Whether most of the errors are much the same in every sample as at the point."""
        steady = self._own.mean * np.sign(self._error) > ROUNDINGS * self._own.spread
        return bool(2 * np.count_nonzero(steady) > steady.size)

    def bounds(self, tolerance: Array, z: float, limits: Limits) -> Bounds:
        """`z` comes from `deviations`."""
        own, baseline, terms, unit = self._own, self._baseline, self._terms, self._unit
        tolerance, size, bias = tolerance / unit, np.abs(self._truth) / unit, np.abs(baseline.mean)
        sensitivity = limits.credit * self._moves.rms / 2
        inherent = limits.credit * np.maximum(self._wide_noise, limits.pooled_noise / unit)
        ceiling = rounding_share(limits.dtype) * terms

        # The part of the error that is the same in every sample. An element under its terms' rounding may be lost.
        hidden = np.minimum(ROUNDINGS * self._wide_noise, ceiling / CANCELLED)
        hidden = limits.credit * np.maximum(hidden, np.where(size <= ceiling, 2 * size, 0))
        steady = np.maximum(limits.steady(terms * unit) / unit, hidden)

        # Our own noise counts as far as a backward-stable method, or the rounding of the terms, could have it.
        cap = np.maximum(np.maximum(sensitivity, inherent), steady / z)
        # Where terms cancel, another method may round each of them where the truth rounds only their sum.
        of_terms = np.maximum(limits.credit * ceiling, saturated_rounding(limits.dtype, size, terms))
        cap = np.maximum(cap, np.where(size <= CANCELLED * terms, of_terms, 0))
        cap = np.maximum(cap, np.where(inherent > limits.dtype.eps * size, ROUNDINGS * inherent, 0))
        is_factor = self._relative.mean * np.sign(self._error) > np.abs(self._error) / 2  # on a truth that varies
        noise = np.minimum(np.where(is_factor, np.minimum(own.spread, self._relative.spread), own.spread), cap)

        # The tolerance is an allowance for noise too, so the two do not simply add.
        scatter = np.hypot(tolerance, limits.factor * z * np.maximum(baseline.spread, noise)) - tolerance
        explained = scatter + limits.factor * (steady + 2 * np.minimum(bias, np.maximum(ceiling, 2 * baseline.spread)))

        # An error that the samples do not have, where the truth jumps, is this element's bad luck alone.
        jumps = self._moves.rms > ceiling
        luck = limits.factor * np.maximum(z * self._moves.rms / 2 * jumps, ROUNDINGS * inherent)
        explained = np.where(own.rms <= tolerance + explained, np.maximum(explained, luck), explained)
        explained = np.maximum(explained, self._at_jump * limits.factor * 2 * np.abs(self._error))
        if limits.dust:
            is_noise = np.abs(own.mean) <= (2 if self._flips else 0.5) * own.spread  # of either sign, or rare
            explained = np.maximum(explained, np.maximum(2 * size, is_noise * limits.factor * limits.dust / unit))
        at_jump = (jumps | self._at_jump) & (np.abs(self._error) > COARSEST * terms) & (not limits.dust)
        return Bounds(explained * unit, (explained + 2 * limits.factor * bias) * unit, at_jump)

    def _in_units(self, values: Array) -> Array:
        return np.minimum(finite_size(values) / self._unit, _HUGE).astype(np.float32)
