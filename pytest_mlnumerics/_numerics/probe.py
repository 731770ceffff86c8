"""The error model for a leaf as a whole, from a few of its elements. docs/error-model.md derives it."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from .._core.dtypes import FLOAT32, Array, DType, finite_size
from .budget import CANCELLED, ROUNDINGS, Limits, deviations, rounding_share

_GAIN_SIGMAS = 3  # the median of 16 gains varies by a third of their spread, so this is 9 of its own deviations
_DUST = 2.0**-14  # 500 float32 eps, since a reference may round to float32 inside
_UNSTEADY = 1 / 16  # the share of its power by which dust moves when its inputs move by 2%, and no live result does
_SIGMA_PER_MAD = 1.4826


class Gain(NamedTuple):
    """The error of a leaf as a whole, as a share of the truth."""

    error: float  # 0 unless the point and the samples agree on its sign
    limit: float
    measured: float  # the part of `limit` that is not the tolerance
    is_shared: bool  # by the baseline
    is_ours_alone: bool  # whether it stands clear of the samples' scatter, and of the baseline's gains


class Probe:
    """Samples of some elements that are spread over a leaf."""

    def __init__(self, truth: Array, error: Array) -> None:
        self.truth, self._error = truth, error
        self._samples: list[tuple[Array, Array, Array]] = []
        self._near: list[bool] = []
        self._terms, self._wide_noise = finite_size(truth), np.zeros(truth.size)
        self._loudest: list[float] = []

    def add(self, truth: Array, ours: Array, baseline_error: Array | None, *, near: bool) -> None:
        errors = (ours - truth, np.zeros_like(truth) if baseline_error is None else baseline_error)
        own, baseline = (np.where(np.isfinite(error), error, 0) for error in errors)
        self._samples.append((np.where(np.isfinite(truth), truth, self.truth), own, baseline))
        self._near.append(near)

    def add_terms(self, results: Array) -> None:
        np.maximum(self._terms, finite_size(results), out=self._terms)

    def add_wide_noise(self, noise: Array) -> None:
        np.maximum(self._wide_noise, finite_size(noise), out=self._wide_noise)
        self._loudest.append(float(finite_size(noise).max(initial=0)))

    def add_absorbed_noise(self, noise: Array) -> None:
        np.maximum(self._wide_noise, np.where(np.abs(noise) <= self._terms, np.abs(noise), 0), out=self._wide_noise)

    def keeping(self, kept: Array) -> Probe:
        """With the elements of a mask alone."""
        probe = Probe(self.truth[kept], self._error[kept])
        probe._samples = [(truth[kept], own[kept], baseline[kept]) for truth, own, baseline in self._samples]
        probe._near, probe._terms, probe._wide_noise = self._near, self._terms[kept], self._wide_noise[kept]
        return probe

    def limits(self, limits: Limits, size: float) -> Limits:
        """`limits` with what the probes tell. `size` is that of the largest result or argument."""
        # A lone rounding shows in only some elements, so each may have the noise of the upper quartile.
        if self.truth.size and not limits.has_baseline:
            limits = limits._replace(pooled_noise=float(np.quantile(self._wide_noise, 0.75)))
        if self._is_dust(size):
            # No result shows the size of terms that cancel identically. Allow half the digits of the others.
            eps = min(limits.dtype.eps, FLOAT32.eps) if limits.has_baseline else limits.dtype.eps
            return limits._replace(dust=max(math.sqrt(eps) * size, float(self._wide_noise.max(initial=0)) / CANCELLED))
        if not limits.has_baseline or not self.truth.any() or self.is_cancelled(limits):
            return limits
        own, baseline = (np.median(np.sqrt((errors**2).mean(axis=0))) for errors in self._scaled[1:])
        # Where terms cancel, a right method may be far noisier than a lucky one, as FlashAttention's backward pass is.
        cancels = np.median(self._wide_noise / self._scale) > limits.dtype.eps
        return limits._replace(is_noisier=bool(own > 2 * limits.factor * baseline and not cancels))

    def is_cancelled(self, limits: Limits) -> bool:
        terms = max(self._terms.max(initial=0), limits.pooled_noise / limits.dtype.eps / ROUNDINGS)
        return bool(np.abs(self.truth).max(initial=0) <= CANCELLED * terms)

    def gain(self, tolerance: float, limits: Limits) -> Gain:
        """The least-squares factor of the truth in the errors. Noise averages out of it, and a bug does not."""
        # An element that is noisy for the reference too, as at a jump or in a saturated tail, counts for less.
        noise = np.sqrt((self._scaled[2] ** 2).mean(axis=0)) if limits.has_baseline else self._wide_noise / self._scale
        noise = noise + limits.steady(np.maximum(self._terms - ROUNDINGS * np.abs(self.truth), 0)) / self._scale
        discount = 1 + noise / (ROUNDINGS * limits.dtype.eps)
        (truths, own, baseline), scale = self._scaled / discount, self._scale * discount
        point, terms = self.truth / scale, self._terms / scale
        power = float(point @ point)
        weights, powers = np.abs(point) / power, np.maximum((truths**2).sum(axis=1), power / 4)
        gains, shared = ((errors * truths).sum(axis=1) / powers for errors in (own, baseline))
        moves = (truths - point)[self._near] if any(self._near) else np.zeros((1, point.size))

        moved = math.sqrt(((moves @ point) ** 2).mean()) / power
        inherent = weights @ ((limits.steady(self._terms) + np.maximum(self._wide_noise, limits.pooled_noise)) / scale)
        # What is left of terms that cancel comes in steps, and is mostly the same, so that a median would see none.
        spread = min(
            gains.std() if self.is_cancelled(limits) else _spread(gains), max(2 * _spread(shared), moved, inherent)
        )

        # Noise that cuts a path, as at a relu, takes its own power from the gain.
        residues = (own - gains[:, None] * truths, 2 * (baseline - shared[:, None] * truths), moves)
        own_power, *allowed_powers = (float(np.median((residue**2).sum(axis=1))) for residue in residues)
        cut = min(own_power, max(allowed_powers)) / power

        # The tolerance covers the rounding of terms of about the truth's own size.
        excess = np.maximum(terms - ROUNDINGS * np.abs(point), 0)
        bias, ceiling = abs(float(np.median(shared))), rounding_share(limits.dtype) * (weights @ excess)
        steady = weights @ (limits.steady(excess * scale) / scale) + 2 * min(bias, max(ceiling, 2 * shared.std()))
        if np.abs(self.truth).max() <= rounding_share(limits.dtype) * self._terms.max():
            steady += 2  # all of it is under the rounding of its terms

        measured = float(limits.factor * (_GAIN_SIGMAS * spread + cut + steady))
        typical, here = float(np.median(gains)), float(point @ (self._error / scale)) / power
        error = typical if here * np.sign(typical) > tolerance else 0.0
        is_ours_alone = abs(error) > _GAIN_SIGMAS * (gains.std() + math.sqrt((shared**2).mean()))
        return Gain(error, tolerance + measured, measured, abs(error) <= tolerance + measured + 2 * bias, is_ours_alone)

    def bias(self, dtype: DType) -> tuple[float, float] | None:
        """The mean error and its limit, as shares of the truth, if chance and the baseline do not explain it.

        Truncation shows toward zero, and rounding down shows in the plain mean.
        """
        truths, own, baseline = self._scaled
        pairs = len(truths) // 2  # a sample and its mirror image may round alike, so each pair counts once
        for signs in (np.sign(truths), np.ones_like(truths)):
            means = ((errors * signs).sum(axis=1) / np.abs(truths).sum(axis=1) for errors in (own, baseline))
            ours, theirs = (mean[: 2 * pairs].reshape(pairs, 2).mean(axis=1) for mean in means)
            chance = deviations(2, pairs) * ours.std(ddof=1) / math.sqrt(pairs)
            limit = chance + 2 * abs(theirs.mean()) + dtype.eps / 64  # rounding to nearest has a bias of order eps**2
            if abs(ours.mean()) > limit:
                return float(ours.mean()), float(limit)
        return None

    @functools.cached_property
    def _scale(self) -> Array:
        """Large elements count no more than typical ones, and small ones less."""
        return np.asarray(np.abs(self.truth) + np.median(np.abs(self.truth[self.truth != 0])))

    @property
    def _scaled(self) -> Array:
        """The truths, our errors and the baseline's, by sample and element."""
        return np.asarray(np.array(self._samples).swapaxes(0, 1) / self._scale)

    def _is_dust(self, size: float) -> bool:
        """Whether the truth is zero at any input, or only what rounding leaves of its terms."""
        if not (largest := float(self._terms.max(initial=0))):
            return True
        if self._loudest and np.abs(self.truth).max() <= min(_DUST * size, float(np.median(self._loudest))):
            return True
        runs = np.array([self.truth, *(sample[0] for sample in self._samples)]) / largest
        return largest <= _DUST * size and bool(runs.var(axis=0).sum() >= _UNSTEADY * (runs**2).mean(axis=0).sum() > 0)


def _spread(values: Array) -> float:
    """A standard deviation that a few samples at a jump do not move."""
    return _SIGMA_PER_MAD * float(np.median(np.abs(values - np.median(values))))
