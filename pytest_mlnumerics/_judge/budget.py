"""How far rounding may take one result from the truth, given samples of the expected side's errors.

docs/error-model.md explains the method.
"""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from .._backends.numpy.storage import HOST
from .._backends.protocols import Storage
from .._core.blocks import sample_positions
from .._core.dtypes import FLOAT32, Array, widen
from .._run.leaves import Leaf
from .whole import Whole

# A relative error this large is never rounding, and a match within it says nothing.
GROSS_ERROR = 0.2
# A statistic may be `factor` times this many standard errors. With the default factor of 2 that makes 3 standard
# errors, which a correct result exceeds about once in 400 times. Many results share that rate among them.
STANDARD_ERRORS = 1.5


class Limits(NamedTuple):
    factor: float  # an error may be this many times the largest sampled one. With 0, the tolerance is the whole budget
    outliers: int
    unlucky: int  # how many elements may need the noise of the median element
    rtol: float  # the default for the dtype
    gain: float | None  # the common factor that needs no explanation. None leaves out that test
    bias: float | None = None  # likewise the mean error, for `unbiased=True`
    results: int = 1  # how many the comparison judges


class Trend(enum.Enum):
    """A direction in which the errors of all elements may lean."""

    GAIN = enum.auto()  # along the truth, as for a wrong constant factor
    TOWARD_ZERO = enum.auto()
    UPWARD = enum.auto()


class Statistic(NamedTuple):
    """A weighted mean of the errors, as a share of the truth."""

    value: float
    limit: float
    baseline: float  # the same mean of the baseline's errors

    @property
    def is_over(self) -> bool:
        return abs(self.value) > self.limit and self.limit < GROSS_ERROR


class Elements(NamedTuple):
    """Some elements of a flat result."""

    positions: Array
    truth: Array
    error: Array


class Budget:
    """The bounds of a floating result, which grow with each sample.

    It keeps only the elements that miss the tolerance, and a few thousand probes that stand for all. So a large
    result stays on its device.
    """

    def __init__(self, actual: Leaf, truth: Leaf, error: Leaf, tolerance: Leaf, largest: float, limits: Limits) -> None:
        """The leaves are flat and finite, and lie together. A true value above `largest` is a mask's fill."""
        self.limits = limits
        self.size = truth.size
        self.is_measured = bool(limits.factor) or limits.bias is not None
        self.whole: Whole | None = None  # the test of precision, if it is asked
        self.judges_elements = True  # or else `whole` alone bounds them
        self.largest = largest
        self._waives_up_to = 0.0

        self.missed = truth.storage.positions(error.data > tolerance.data)
        self.error = error.take(self.missed)
        self.tolerance = tolerance.take(self.missed)
        self._truth = truth.take(self.missed)
        self._worst_sampled = np.zeros_like(self.error)
        self._bounds: Array | None = None
        self._statistics: dict[Trend, Statistic] | None = None

        self._probes = _probe_positions(truth, largest)
        self._probed_truth = widen(truth.take(self._probes))
        self._probed_errors = widen(actual.take(self._probes)) - self._probed_truth
        # A kernel's float32 holds no digits under this, however exact the samples are.
        self._underflow = float(tolerance.take(self._probes).min(initial=FLOAT32.smallest_normal))
        self._baseline_errors = np.zeros_like(self._probed_errors)
        self._sample_errors: list[Array] = []
        self.is_zero = not self._probed_truth.any()

        self._truth_power = self._error_power = 0.0
        if self.missed.size:
            self._truth_power = self._power(truth.data, truth.data, truth.storage)
            self._error_power = self._power(error.data, truth.data, truth.storage)

    def add(self, sample: Leaf, *, is_baseline: bool = False) -> None:
        """Take in a run of the expected side. Its elements that are not finite show nothing."""
        error = np.abs(sample.take(self.missed).astype(self._truth.dtype) - self._truth)
        np.maximum(self._worst_sampled, error, out=self._worst_sampled, where=error < np.inf)
        self._bounds = self._statistics = None
        if self.whole:
            self.whole.add(sample)
        if is_baseline:
            self._baseline_errors = self._errors_at_probes(sample)
        else:
            self._sample_errors.append(self._errors_at_probes(sample))
        if self._waives_up_to:
            self.settle_for_elements(self._waives_up_to)

    def bounds(self) -> Array:
        """The largest error that is allowed at each of the `missed` elements."""
        if self.whole and not self.judges_elements:
            return np.maximum(self.tolerance, self.whole.largest_allowed)
        return self._element_bounds()

    def has_each_element_within_its_bound(self) -> bool:
        return bool(np.count_nonzero(self.error > self._element_bounds()) <= self.limits.outliers)

    def settle_for_elements(self, up_to: float) -> None:
        """From now on, waive a miss of the whole by up to this factor once each element is within its own bound."""
        self._waives_up_to = up_to
        if self.whole and self.whole.used() <= up_to and self.has_each_element_within_its_bound():
            self.whole.is_waived, self.judges_elements = True, True

    def _element_bounds(self) -> Array:
        if self._bounds is None:
            bounds = np.hypot(self.tolerance, self.limits.factor * self._worst_sampled)
            # Another method has its worst luck at other elements, so each may have the noise of the median element.
            if self._probes.size and np.count_nonzero(self.error > bounds) <= self.limits.unlucky:
                floor = self.limits.factor * float(np.median(self._worst_at_probes()))
                bounds = np.maximum(bounds, np.hypot(self.tolerance, floor))
            self._bounds = bounds
        return self._bounds

    def elements_over(self) -> int:
        return max(int(np.count_nonzero(self.error > self.bounds())) - self.limits.outliers, 0)

    def at_fault(self) -> Elements:
        """The elements that are over their bounds, or else those of the rows that are, or else the probes."""
        is_over = self.error > self.bounds()
        if not is_over.any():
            is_over = self.error > self._element_bounds()
        if is_over.any():
            return Elements(self.missed[is_over], self._truth[is_over], self.error[is_over])
        if self.whole and (rows := self.whole.rows_over()).size:
            return Elements(*self.whole.elements_of(rows))
        return Elements(self._probes, self._probed_truth, np.abs(self._probed_errors))

    def misses(self) -> int:
        """How many elements and statistics fail. A statistic that is far past its limit counts for every probe."""
        failing = [statistic for statistic in self.statistics().values() if statistic.is_over]
        count = self.elements_over() + len(failing) + (self.whole.misses() if self.whole else 0)
        if any(abs(statistic.value) > 4 * statistic.limit for statistic in failing):
            count += self._probes.size
        return count

    def statistics(self) -> dict[Trend, Statistic]:
        """The trends of the errors that the limits ask for. Noise averages out of them, and a wrong constant stays."""
        if self._statistics is None:
            self._statistics = self._computed_statistics()
        return self._statistics

    def _computed_statistics(self) -> dict[Trend, Statistic]:
        if self.is_zero:
            return {}
        weights = self._weights()
        if not weights.any():
            return {}

        truth, limits = self._probed_truth, self.limits
        statistics = {}
        if limits.gain is not None:
            statistics[Trend.GAIN] = self._statistic(Trend.GAIN, truth * weights, weights, limits.gain)
        if limits.bias is not None:
            for trend, direction in ((Trend.TOWARD_ZERO, np.sign(truth.real)), (Trend.UPWARD, np.ones(truth.size))):
                statistics[trend] = self._statistic(trend, direction, weights, limits.bias)
        return statistics

    def _weights(self) -> Array:
        """A noisy probe counts for less, and an outlier that the caller allows counts for nothing."""
        sizes, worst = np.abs(self._probed_truth), self._worst_at_probes()
        noise = np.hypot(self.limits.rtol * (sizes + np.median(sizes)), 2 * np.maximum(worst, np.median(worst)))
        weights: Array = 1 / np.maximum(noise, self._underflow)
        if self.limits.outliers:
            weights[np.isin(self._probes, self.missed[self._outliers()])] = 0
        return weights

    def _statistic(self, trend: Trend, direction: Array, weights: Array, always_allowed: float) -> Statistic:
        shares = direction.conj() * weights / (np.abs(direction) @ np.abs(self._probed_truth * weights))
        errors = np.array([self._probed_errors, self._baseline_errors, *self._sample_errors])
        value, baseline, *sampled = (errors @ shares).real

        # A bias that all runs of the expected side share is no noise, so only their scatter counts.
        if trend is Trend.GAIN:
            scatter, factor = self._baseline_errors - baseline * self._probed_truth, self.limits.factor
        else:
            scatter, factor = self._probed_errors, max(self.limits.factor, 2)
        spread = max(
            np.ptp(sampled or [0]) / 2, standard_errors(self.limits.results) * np.linalg.norm(scatter * shares)
        )
        return Statistic(float(value), always_allowed + factor * float(spread), float(baseline))

    def rms_error(self) -> float:
        """The result's error as a share of the truth, without the outliers that the caller allows."""
        if not self.missed.size:
            return self._relative(self._probed_errors)
        outliers = self._outliers()
        power = self._error_power - self._power(self.error[outliers], self._truth[outliers], HOST)
        if not power > 0:
            return 0.0
        return math.sqrt(power / self._truth_power) if self._truth_power else math.inf

    def rms_error_of(self, sample: Leaf) -> float:
        return self._relative(self._errors_at_probes(sample))

    def median_rms_error_of_samples(self) -> float:
        return float(np.median([self._relative(errors) for errors in self._sample_errors] or [0]))

    def is_smaller_than(self, sample: Leaf) -> bool:
        """Whether the truth, as a whole, is smaller than another result of the expected side."""
        return self._relative(self._probed_truth + self._errors_at_probes(sample)) > 1

    def _relative(self, errors: Array) -> float:
        unit = self.largest or 1  # so that no square overflows
        error, size = float(np.linalg.norm(errors / unit)), float(np.linalg.norm(self._probed_truth / unit))
        if size:
            return error / size
        return math.inf if error else 0.0

    def _power(self, values: Any, truth: Any, storage: Storage) -> float:
        """The sum of squares without the masked elements, in units in which it cannot overflow."""
        scaled = abs(values) * (abs(truth) <= self.largest)
        scaled /= self.largest or 1
        return storage.sum_of_squares(scaled)

    def _outliers(self) -> Array:
        """Indices into `missed`. If more elements are over their bounds than may be, none is an outlier."""
        if self.limits.outliers:
            over = np.flatnonzero(self.error > self.bounds())
            if over.size <= self.limits.outliers:
                return over
        return np.zeros(0, int)

    def _errors_at_probes(self, sample: Leaf) -> Array:
        errors = widen(sample.take(self._probes)) - self._probed_truth
        return np.where(np.isfinite(errors), errors, 0)

    def _worst_at_probes(self) -> Array:
        worst: Array = np.abs([self._baseline_errors, *self._sample_errors]).max(axis=0)
        return worst


def standard_errors(results: int) -> float:
    """A normal tail falls as `exp(-z**2 / 2)`, and the default factor makes z twice this number."""
    return math.sqrt(STANDARD_ERRORS**2 + math.log(results) / 2)


def _probe_positions(truth: Leaf, largest: float) -> Array:
    """Positions spread over the nonzero elements, so that a sparse result is probed where it has values."""
    positions = sample_positions(truth.size)
    if not truth.take(positions).all():
        nonzero = truth.storage.positions(truth.data != 0, sampled=True)
        if nonzero.size:
            positions = nonzero
    return positions[np.abs(truth.take(positions)) <= largest]
