"""The error model: how far rounding may take a result from the truth. docs/error-model.md derives it.

All errors are observed in the dtype under test, and all bounds are proportional to the results.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._core.dtypes import FLOAT32, Array, DType, finite_size

FALSE_ALARMS = 1e-4  # the chance that Gaussian rounding takes any element of a leaf past its bound
COARSEST = 0.2  # a check that would miss a relative error of this size does not pass
ROUNDINGS = 4  # eps of its terms that a result may lose in its own dtype: 8 roundings that all go one way
ACCUMULATED = 64  # the same in a float32 accumulator: a random walk of 16,000 roundings
GAIN_SIGMAS = 3  # the median of 16 gains varies by a third of their spread, so this is 9 of its own deviations
CANCELLED = 1 / 16  # a result this far below its terms has lost four bits before any rounding
_DUST = 2.0**-14  # 500 float32 eps, since a reference may round to float32 inside
_UNSTEADY = 1 / 16  # the share of its power by which dust moves when its inputs move by 2%, and no live result does
_SIGMA_PER_MAD = 1.4826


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


class Moments:
    """The running mean and spread of each element. A sample that is not finite counts as 0."""

    def __init__(self, size: int) -> None:
        self.count, self.mean, self._squares = 0, np.zeros(size, np.float32), np.zeros(size, np.float32)

    def add(self, values: Array) -> None:
        values = np.clip(np.nan_to_num(values, posinf=0, neginf=0), -1e18, 1e18).astype(np.float32)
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


class Elements:
    """Samples of the errors of some elements. Each is kept in a `unit` of its own, so that float32 holds any."""

    def __init__(self, truth: Array, error: Array, unit: Array) -> None:
        self._truth, self._signs, self._unit = truth, np.sign(error).astype(np.int8), unit
        self._own, self._relative, self._baseline, self._moves = (Moments(truth.size) for _ in range(4))
        self._terms, self._wide_noise = finite_size(truth), np.zeros(truth.size, np.float32)
        self._recurs = self._flips = False

    def add(self, truth: Array, ours: Array, baseline_error: Array | None, *, near: bool) -> None:
        error = (ours - truth) / self._unit
        self._own.add(error)
        # A wrong factor on a truth that varies is no noise.
        self._relative.add(np.where(truth == 0, error, error * (self._truth / truth)))
        self._recurs |= bool((error * self._signs > 0).any())
        self._flips |= bool((error * self._signs < 0).any())
        if baseline_error is not None:
            self._baseline.add(baseline_error / self._unit)
        if near:
            self._moves.add((truth - self._truth) / self._unit)

    def add_terms(self, results: Array) -> None:
        np.maximum(self._terms, finite_size(results), out=self._terms)

    def add_wide_noise(self, noise: Array) -> None:
        np.maximum(self._wide_noise, np.minimum(finite_size(noise) / self._unit, 1e18), out=self._wide_noise)

    def bounds(self, tolerance: Array, z: float, limits: Limits) -> Bounds:
        """`z` comes from `deviations`."""
        baseline, own = self._baseline, self._own
        sensitivity = self._moves.rms / 2
        size, ceiling = np.abs(self._truth) / self._unit, rounding_share(limits.dtype) * self._terms / self._unit
        # An element that is smaller than the rounding of its terms may be lost, as in a saturated `1 - p`.
        steady = np.maximum(limits.steady(self._terms) / self._unit, np.where(size <= ceiling, 2 * size, 0))
        # Our own noise counts as far as a backward-stable method, or the rounding of the terms, could have it.
        noise = np.minimum(own.spread, np.where(self._truth == 0, np.inf, self._relative.spread))
        inherent = np.maximum(self._wide_noise, limits.pooled_noise / self._unit)
        noise = np.minimum(noise, np.maximum(np.maximum(sensitivity, inherent), steady / z))
        bias, tolerance = np.abs(baseline.mean), tolerance / self._unit
        steady += 2 * np.minimum(bias, np.maximum(ceiling, 2 * baseline.spread))
        # The tolerance is an allowance for noise too, so the two do not simply add.
        scatter = np.hypot(tolerance, limits.factor * z * np.maximum(baseline.spread, noise)) - tolerance
        explained = scatter + limits.factor * steady
        # An error that the samples do not have, where the truth jumps, is this element's bad luck alone.
        is_rare = own.rms <= tolerance + explained
        luck = limits.factor * np.maximum(z * sensitivity, ROUNDINGS * inherent)
        explained = np.where(is_rare, np.maximum(explained, luck), explained)
        if limits.dust:
            explained = np.maximum(explained, 2 * size)
        if limits.dust and (self._flips or not self._recurs):
            dust = np.where(np.abs(own.mean) <= 2 * own.spread, limits.factor * limits.dust / self._unit, 0)
            explained = np.maximum(explained, dust)
        return Bounds(explained * self._unit, (explained + 2 * limits.factor * bias) * self._unit)


class Limits(NamedTuple):
    """What holds for a whole leaf."""

    dtype: DType  # the coarsest in the computation
    factor: float  # 1 by default
    has_baseline: bool
    pooled_noise: float = 0.0  # see `Probe.wide_noise`
    dust: float = 0.0  # what may be left, if the truth is zero but for rounding

    def steady(self, terms: Array) -> Array:
        """Rounding that is the same in every sample, as in a saturated `1 - p`. A baseline shows most of it."""
        if self.has_baseline:
            return accumulator_share(self.dtype) * terms
        return rounding_share(self.dtype) * terms + ROUNDINGS * self.dtype.subnormal


class Gain(NamedTuple):
    """The error of a leaf as a whole, as a share of the truth."""

    error: float  # 0 unless the point and the samples agree on its sign
    limit: float
    measured: float  # the part of `limit` that is not the tolerance
    is_shared: bool  # by the baseline


@dataclass
class Probe:
    """Samples of some elements spread over a leaf, for what holds of the leaf as a whole."""

    truth: Array
    error: Array
    samples: list[tuple[Array, Array, Array, bool]] = field(default_factory=list)
    terms: Array = field(init=False)
    # The noise that the truth would have in our dtype. It is no budget, and only caps the noise that we are seen to have.
    wide_noise: Array = field(init=False)
    _loudest: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.terms, self.wide_noise = finite_size(self.truth), np.zeros(self.truth.size)

    def add(self, truth: Array, ours: Array, baseline_error: Array | None, *, near: bool) -> None:
        finite = np.isfinite(truth)
        errors = (ours - truth, truth * 0 if baseline_error is None else baseline_error)
        own, baseline = (np.where(np.isfinite(error), error, 0) for error in errors)
        self.samples.append((np.where(finite, truth, self.truth), own, baseline, near))

    def add_terms(self, results: Array) -> None:
        np.maximum(self.terms, finite_size(results), out=self.terms)

    def add_wide_noise(self, noise: Array) -> None:
        np.maximum(self.wide_noise, finite_size(noise), out=self.wide_noise)
        self._loudest.append(float(finite_size(noise).max(initial=0)))

    @property
    def pooled_noise(self) -> float:
        """A lone rounding shows in only some elements, so each may have the noise of the upper quartile."""
        return float(np.quantile(self.wide_noise, 0.75)) if self.wide_noise.size else 0.0

    def is_dust(self, size: float) -> bool:
        """Whether the truth is zero at any input, or only what its own rounding leaves of results of `size`."""
        if not (largest := float(self.terms.max(initial=0))):
            return True
        point = float(np.abs(self.truth).max(initial=0))
        if self._loudest and point <= min(_DUST * size, float(np.median(self._loudest))):
            return True  # it is less than our dtype would leave of its terms
        runs = np.array([self.truth, *(sample[0] for sample in self.samples)]) / largest
        return largest <= _DUST * size and bool(runs.var(axis=0).sum() >= _UNSTEADY * (runs**2).mean(axis=0).sum())

    def dust(self, size: float, limits: Limits) -> float:
        """What may be left where terms cancel identically, so that no result shows their size.

        It is half the digits of `size`, or what the truth's noise says of them.
        """
        eps = min(limits.dtype.eps, FLOAT32.eps) if limits.has_baseline else limits.dtype.eps
        return max(math.sqrt(eps) * size, float(self.wide_noise.max(initial=0)) / CANCELLED)

    def is_cancelled(self, dtype: DType) -> bool:
        terms = max(self.terms.max(initial=0), self.pooled_noise / dtype.eps / ROUNDINGS)
        return bool(np.abs(self.truth).max(initial=0) <= CANCELLED * terms)

    def gain(self, tolerance: float, limits: Limits) -> Gain:
        """The least-squares factor of the truth in the errors. Noise averages out of it, and a bug does not."""
        scale = np.abs(self.truth) + np.median(np.abs(self.truth))
        truths, own, baseline = (np.array([sample[i] for sample in self.samples]) / scale for i in range(3))
        point = self.truth / scale
        power = np.maximum((truths**2).sum(axis=1), point @ point / 4)
        gains, shared = ((errors * truths).sum(axis=1) / power for errors in (own, baseline))
        moves = (truths - point)[[sample[3] for sample in self.samples]]
        moved = math.sqrt(((moves @ point) ** 2).mean()) / (point @ point) if len(moves) else 0.0
        terms, weights = self.terms / scale, np.abs(point) / (point @ point)
        inherent = weights @ ((limits.steady(self.terms) + np.maximum(self.wide_noise, limits.pooled_noise)) / scale)
        # What is left of terms that cancel comes in steps, and is mostly the same, so that a median would see none.
        own_spread = gains.std() if self.is_cancelled(limits.dtype) else _spread(gains)
        spread = min(own_spread, max(2 * _spread(shared), moved, inherent))
        # Noise that cuts a path, as at a relu, takes its own power from the gain.
        residues = (own - gains[:, None] * truths, 2 * (baseline - shared[:, None] * truths), moves)
        own_power, *allowed_powers = (float(np.median((r**2).sum(axis=1))) if len(r) else 0.0 for r in residues)
        # The tolerance covers the rounding of terms of about the truth's own size.
        excess = np.maximum(terms - ROUNDINGS * np.abs(point), 0)
        bias, ceiling = abs(float(np.median(shared))), rounding_share(limits.dtype) * (weights @ excess)
        steady = weights @ (limits.steady(excess * scale) / scale) + 2 * min(bias, max(ceiling, 2 * shared.std()))
        measured = GAIN_SIGMAS * spread + min(own_power, max(allowed_powers)) / (point @ point) + steady
        limit, typical = tolerance + limits.factor * measured, float(np.median(gains))
        here = float(point @ (self.error / scale)) / (point @ point)
        error = typical if here * np.sign(typical) > tolerance else 0.0
        return Gain(error, limit, limit - tolerance, abs(error) <= limit + 2 * bias)

    def bias(self, dtype: DType) -> tuple[float, float] | None:
        """The mean error and its limit, as shares of the truth, if chance and the baseline do not explain it.

        Truncation shows toward zero, and rounding down shows in the plain mean.
        """
        scale = np.abs(self.truth) + np.median(np.abs(self.truth))
        truths, own, baseline = (np.array([sample[i] for sample in self.samples]) / scale for i in range(3))
        # A sample and its mirror image may round alike, so each pair counts once.
        pairs = len(truths) // 2
        for signs in (np.sign(truths), np.ones_like(truths)):
            means = ((errors * signs).sum(axis=1) / np.abs(truths).sum(axis=1) for errors in (own, baseline))
            ours, theirs = (mean[: 2 * pairs].reshape(pairs, 2).mean(axis=1) for mean in means)
            chance = deviations(2, pairs) * ours.std(ddof=1) / math.sqrt(pairs)
            limit = chance + 2 * abs(theirs.mean()) + dtype.eps / 64  # rounding to nearest has a bias of order eps**2
            if abs(ours.mean()) > limit:
                return float(ours.mean()), float(limit)
        return None


def _spread(values: Array) -> float:
    """A standard deviation that a few samples at a jump do not move."""
    return _SIGMA_PER_MAD * float(np.median(np.abs(values - np.median(values))))
