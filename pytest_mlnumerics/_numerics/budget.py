"""How far rounding may take one result from the truth, given the errors of the reference. See docs/error-model.md."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._core.blocks import sample_positions
from .._core.dtypes import Array, widen

GROSS = 0.2  # a relative error so large that a match within it says nothing
_STANDARD_ERRORS = 1.5  # times the default factor is three, which chance passes once in 400 results


class Limits(NamedTuple):
    factor: float  # of the reference's error that ours may be; 0 if the tolerance is the whole budget
    outliers: int
    unlucky: int  # how many elements may need the noise of the median one
    rtol: float  # the default for the dtype
    gain: float | None  # the common factor that needs no explanation, or None if there is no such test
    bias: float | None = None  # likewise the mean error, for `unbiased`


class Statistic(NamedTuple):
    """A weighted mean of the errors, as a share of the truth."""

    value: float
    limit: float
    baseline: float  # the same mean of the baseline's errors

    @property
    def is_over(self) -> bool:
        return abs(self.value) > self.limit and self.limit < GROSS


class Fault(NamedTuple):
    """Some elements of a flat result."""

    positions: Array
    truth: Array
    error: Array


class Budget:
    """It keeps the reference's errors at the elements that miss the tolerance, and at a few that stand for all."""

    def __init__(self, ours: Array, truth: Array, error: Array, tolerance: Array, largest: float, limits: Limits):
        """The arrays are flat and finite, and `error` is a size. Elements above `largest` are a mask's value."""
        self.limits, self.size, self._largest = limits, truth.size, largest
        self.is_measured = bool(limits.factor) or limits.bias is not None
        self.missed = np.flatnonzero(error > tolerance)
        self.error, self.tolerance, self._truth = error[self.missed], tolerance[self.missed], truth[self.missed]
        self._worst = np.zeros_like(self.error)
        self._bounds: Array | None = None
        self._probes = _probes(truth, largest)
        self._probed = widen(truth[self._probes])
        self.is_zero = not self._probed.any()
        self._ours = widen(ours[self._probes]) - self._probed
        self._baseline, self._samples = np.zeros_like(self._ours), list[Array]()
        self._power = _power(truth, truth, largest) if self.missed.size else 0.0
        self._error_power = _power(error, truth, largest) if self.missed.size else 0.0

    def add(self, values: Array, *, is_baseline: bool = False) -> None:
        """Take a run of the reference. Where that is not finite, it shows nothing."""
        error = np.abs(values.reshape(-1)[self.missed].astype(self._truth.dtype) - self._truth)
        np.maximum(self._worst, error, out=self._worst, where=error < np.inf)
        self._bounds = None
        if is_baseline:
            self._baseline = self._probe(values)
        else:
            self._samples.append(self._probe(values))

    def bounds(self) -> Array:
        """Another method has its worst luck at other elements, so each may have the noise of the median element."""
        if self._bounds is None:
            self._bounds = np.hypot(self.tolerance, self.limits.factor * self._worst)
            if self._probes.size and np.count_nonzero(self.error > self._bounds) <= self.limits.unlucky:
                floor = self.limits.factor * float(np.median(self._probed_worst()))
                self._bounds = np.maximum(self._bounds, np.hypot(self.tolerance, floor))
        return self._bounds

    def elements_over(self) -> int:
        return max(int(np.count_nonzero(self.error > self.bounds())) - self.limits.outliers, 0)

    def at_fault(self) -> Fault:
        """The elements that are over their bounds or, if the result fails only as a whole, those that stand for all."""
        if (over := self.error > self.bounds()).any():
            return Fault(self.missed[over], self._truth[over], self.error[over])
        return Fault(self._probes, self._probed, np.abs(self._ours))

    def misses(self) -> int:
        """A common factor that is far past its limit counts for all the elements that show it."""
        over = [abs(test.value) > 4 * test.limit for test in self.statistics().values() if test.is_over]
        return self.elements_over() + len(over) + any(over) * self._probes.size

    def statistics(self) -> dict[str, Statistic]:
        """The least-squares factor of the truth in our error and, if asked for, its mean toward zero and upward.

        Noise averages out of them and a wrong constant does not. A noisy element counts for less.
        """
        truth, limits, worst = self._probed, self.limits, self._probed_worst()
        if self.is_zero:
            return {}
        noise = np.hypot(
            limits.rtol * (np.abs(truth) + np.median(np.abs(truth))), 2 * np.maximum(worst, np.median(worst))
        )
        weights = np.where(np.isin(self._probes, self.missed[self._outliers()]), 0, 1 / noise)
        found = {}
        for name, direction, base in (
            ("gain", truth * weights, limits.gain),
            ("toward zero", np.sign(truth.real), limits.bias),
            ("upward", np.ones(truth.size), limits.bias),
        ):
            if base is None or not weights.any():
                continue
            shares = direction.conj() * weights / (np.abs(direction) @ np.abs(truth * weights))
            ours, baseline, *samples = (np.array([self._ours, self._baseline, *self._samples]) @ shares).real
            # A bias that all runs of the reference share is no noise, so only their scatter counts.
            scatter = self._baseline - baseline * truth if name == "gain" else self._ours
            spread = max(np.ptp(samples or [0]) / 2, _STANDARD_ERRORS * np.linalg.norm(scatter * shares))
            factor = limits.factor if name == "gain" else max(limits.factor, 2)
            found[name] = Statistic(float(ours), base + factor * float(spread), float(baseline))
        return found

    def rms_error(self) -> float:
        """Ours as a share of the truth, without the outliers that the caller allows."""
        if not self.missed.size:
            return self._share(self._ours)
        outliers = self._outliers()
        power = self._error_power - _power(self.error[outliers], self._truth[outliers], self._largest)
        return math.sqrt(power / self._power) if self._power and power > 0 else math.inf if power > 0 else 0.0

    def rms_error_of(self, values: Array) -> float:
        """That of a run of the reference, from the probes."""
        return self._share(self._probe(values))

    def follows_baseline(self) -> bool:
        """Whether our errors go with the baseline's, by three times as much as chance makes them."""
        products = (self._ours.conj() * self._baseline).real
        return bool(products.sum() > 3 * np.linalg.norm(products))

    def is_under(self, values: Array) -> bool:
        """Whether the truth is smaller, as a whole, than another result of the reference."""
        return self._share(self._probed + self._probe(values)) > 1

    def rms_error_of_samples(self) -> float:
        return float(np.median([*map(self._share, self._samples)] or [0]))

    def _share(self, errors: Array) -> float:
        error, size = (float(np.linalg.norm(x / (self._largest or 1))) for x in (errors, self._probed))
        return error / size if size else math.inf if error else 0.0

    def _outliers(self) -> Array:
        over: Array = self.error > self.bounds() if self.limits.outliers else np.zeros(0, bool)
        return np.flatnonzero(over) if np.count_nonzero(over) <= self.limits.outliers else np.zeros(0, int)

    def _probe(self, values: Array) -> Array:
        error = widen(values.reshape(-1)[self._probes]) - self._probed
        return np.where(np.isfinite(error), error, 0)

    def _probed_worst(self) -> Array:
        worst: Array = np.abs([self._baseline, *self._samples]).max(axis=0)
        return worst


class Choices:
    """The budget of an integer result, such as an index: it may be any value that the reference gave."""

    def __init__(self, ours: Array, truth: Array, missed: Array, outliers: int, is_measured: bool) -> None:
        self.is_measured = is_measured
        self.missed, self._ours, self._truth, self._outliers = missed, ours[missed], truth[missed], outliers
        self.size, (self.matched, self.varies) = truth.size, np.zeros((2, missed.size), bool)

    def add(self, values: Array, *, is_baseline: bool = False) -> None:
        found = values.reshape(-1)[self.missed]
        self.matched |= found == self._ours
        self.varies |= found != self._truth

    def misses(self) -> int:
        return max(int(np.count_nonzero(~self.matched)) - self._outliers, 0)


def _probes(truth: Array, largest: float) -> Array:
    """Positions spread over the nonzero elements, so that a sparse result is probed where it has values."""
    positions = sample_positions(truth.size)
    if not truth[positions].all() and (nonzero := np.flatnonzero(truth)).size:
        positions = nonzero[sample_positions(nonzero.size)]
    return positions[np.abs(truth[positions]) <= largest]


def _power(values: Array, truth: Array, largest: float) -> float:
    """The sum of squares, in units in which it cannot overflow."""
    scaled = np.abs(values) * (np.abs(truth) <= largest)
    scaled /= largest or 1
    return float(np.einsum("i,i", scaled, scaled, dtype=np.float64))
