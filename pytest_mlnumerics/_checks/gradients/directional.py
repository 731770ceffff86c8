"""The directional test: does the rule's slope along a direction match that of finite differences?

It passes, or raises, or returns a resolution so poor that it cannot tell.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._core.dtypes import Array
from ..._numerics.differences import Slopes, direction, typical_size
from ..._report.words.gradients import Derivative, Direction
from ..._run.cotangents import random_factors
from . import search
from .failures import OnKink, wrong_formula
from .inputs import Inputs
from .point import dot, norm, one_hot
from .rules import Rule, Slope, negligible_miss

# The error of a sum over fewer outputs than this is itself unsure.
FEW_OUTPUTS = 8
# The worst of many outputs is past its estimated error by luck, but not by this factor.
WORST_LUCK = 3
# Nor, even with the worst of luck, by this one.
LONE_LUCK = 100


@dataclass(frozen=True)
class Reading:
    """Finite differences along one direction."""

    name: Direction
    along: Array
    slopes: Slopes

    @property
    def resolution(self) -> float:
        """The error of the differences relative to their size, where they are large."""
        signal = np.abs(self.slopes.value) + self.slopes.gap
        largest = float(signal.max())
        if not largest:
            return math.inf
        signal /= largest
        return dot(signal, np.minimum(self.slopes.error / largest, signal)) / dot(signal, signal)


class DirectionalTest:
    """Of some inputs that move together."""

    def __init__(self, inputs: Inputs, searches: search.Searches) -> None:
        self.inputs, self.point = inputs, inputs.point
        self.rules = [Rule(inputs, mode) for mode in self.point.modes]
        self.readings: list[Reading] = []
        self._searches = searches
        self.steps: list[float] = []  # those that have served the first direction

    @property
    def has_kinks(self) -> bool:
        return any(reading.slopes.gap.any() for reading in self.readings)

    @property
    def is_smooth(self) -> bool:
        return not self.has_kinks and all(np.isfinite(reading.slopes.error).all() for reading in self.readings)

    @property
    def is_flat(self) -> bool:
        return not any(reading.slopes.value.any() for reading in self.readings)

    def run(self) -> None:
        """Raise what is certainly wrong."""
        inputs, rng = self.inputs, self.inputs.settings.rng
        for relative in (True, False):
            self._test(Direction.RANDOM, inputs.direction(random_factors(rng, inputs.values), relative=relative))
        if self.is_smooth and (self.is_flat or not self.point.is_noisy):
            return
        # Where noise or kinks hide single elements, their errors must add up, as along the gradient's own signs.
        signs = np.full_like(inputs.values, 2.0)
        if self.rules[0].mode == "rev":
            signs[self.rules[0].product(self.point.weights) < 0] = -2
        self._test(Direction.GRADIENT_SIGNS, inputs.direction(signs, relative=False))
        if self.point.is_16_bit:
            # Norms and softmaxes are flat along these, so that a dropped term is all that a sum shows.
            self._test(Direction.RADIAL, inputs.direction(np.where(inputs.values < 0, -2.0, 2.0), relative=True))
            self._test(Direction.UNIFORM, inputs.direction(np.full_like(signs, 2.0), relative=False))

    def run_keeping_ties(self) -> None:
        """Each side of a tie may get any share of the gradient, but the shares must add up."""
        values = self.inputs.values
        if np.unique(values).size < values.size:
            self._test(Direction.TIES, direction(values, np.full_like(values, 2.0), self.inputs.dtype, relative=True))

    def test_element(self, rule: Rule, reading: Reading, position: int, weights: Array) -> None:
        """In a noisy function most suspects are innocent, which a few steps show."""
        if self.point.is_noisy:
            along = reading.along * one_hot(reading.along.size, position)
            slopes = self.inputs.slopes(along, self.steps)
            cotangents = search.cotangents_for_one_element(self.point, weights, slopes)
            if not any(self._misses(rule, rule.slope(each, along, slopes)) for each in cotangents):
                return
        search.test_element(rule, position, weights, self._searches)

    def resolutions(self) -> dict[int, float]:
        """For each input, the smallest relative error that would have shown. Its share of the noise is the rule's."""
        point, inputs = self.point, self.inputs
        best = min(self.readings, key=lambda reading: reading.resolution)
        resolution = best.resolution * (2 if point.size < FEW_OUTPUTS else 1)
        if len(inputs.indices) == 1:
            return {inputs.indices[0]: resolution}
        effects = {index: point.effect(index, part) for index, part in inputs.split(best.along).items()}
        total = math.hypot(*effects.values())
        return {index: resolution * total / effect if effect else math.inf for index, effect in effects.items()}

    def _test(self, name: Direction, along: Array) -> None:
        steps = self.steps or self.inputs.steps_for(along)
        reading = Reading(name, along, self.inputs.slopes(along, steps))
        self.readings.append(reading)
        self.steps = self.steps or _useful(steps, reading.slopes, is_noisy=self.point.is_noisy)
        for rule in self.rules:
            if len(self.readings) == 1 and self.point.has_uneven_weights:
                self._test_largest_outputs(rule, reading)
            for slope in self._slopes(rule, reading):
                if self._misses(rule, slope):
                    self._explain(rule, reading, slope)

    def _test_largest_outputs(self, rule: Rule, reading: Reading) -> None:
        """Under equal weights, as in training. A miss among the tiny outputs may be excused, and would hide theirs."""
        slopes, point = reading.slopes, self.point
        weights = np.sign(point.weights) * ((slopes.gap == 0) & np.isfinite(slopes.error))
        slope = rule.slope(point.cotangent(weights), reading.along, slopes)
        if self._misses(rule, slope) and slope.miss > self.inputs.settings.formula_rtol * norm(weights * slopes.value):
            position = search.bisect(rule, slope.weights, reading.along, slopes)
            self.test_element(rule, reading, position, point.weights)

    def _slopes(self, rule: Rule, reading: Reading) -> Iterator[Slope]:
        for weights, is_aligned in self._cotangents(rule, reading):
            weights = self.point.cotangent(weights)
            if weights.any():
                slope = rule.slope(weights, reading.along, reading.slopes)
                yield slope._replace(error=slope.bound) if is_aligned else slope

    def _cotangents(self, rule: Rule, reading: Reading) -> Iterator[tuple[Array, bool]]:
        """Weights for the outputs, and whether the errors of the differences may add up under them."""
        slopes, point = reading.slopes, self.point
        is_smooth, sizes = slopes.gap == 0, np.abs(point.weights)
        is_clear = is_smooth & (np.abs(slopes.value) > slopes.error)
        if rule.mode == "fwd":
            excess = np.abs(rule.product(reading.along) - slopes.value) - slopes.gap - WORST_LUCK * slopes.error
            excess = np.nan_to_num(sizes * excess, nan=-math.inf)
            if excess.max() > 0:
                yield sizes * one_hot(excess.size, int(excess.argmax())), False
        else:
            noise = sizes * slopes.error
            harmless = negligible_miss(self.inputs, reading.along) / math.sqrt(noise.size)
            evened = search.evened(point.weights, slopes.error, max(typical_size(noise), harmless))
            # The curvature's errors add up along these signs, and only in 16 bits does rounding outweigh them.
            yield evened * is_smooth, reading.name is Direction.GRADIENT_SIGNS and not point.is_16_bit
            if point.is_16_bit and reading is self.readings[0] and is_clear.any():
                quiet = search.quiet_level(point.weights, slopes)
                yield search.evened(point.weights, slopes.error, quiet) * is_clear, False
            yield point.weights * (~is_smooth & np.isfinite(slopes.error)), True

        if reading.name in (Direction.RADIAL, Direction.UNIFORM):
            signs = np.sign(point.base) if reading.name is Direction.RADIAL else 1.0
            yield signs * sizes * (is_smooth & np.isfinite(slopes.error)), True
        if is_clear.any() and (point.is_noisy or reading.name is Direction.TIES):
            effects = np.where(is_clear, sizes * slopes.value, 0)
            yield sizes * np.clip(effects / (typical_size(effects[is_clear]) or 1.0) / 2, -1, 1), True

    def _misses(self, rule: Rule, slope: Slope) -> bool:
        """Whether the miss is more than rounding on both sides is likely to cause."""
        if not slope.miss > slope.error:
            return False
        vector, other = rule.sides(slope.weights, slope.along)
        rounding = 4 * self.point.eps * norm(np.where(other != 0, other * rule.product(vector), 0))
        return not slope.miss <= slope.error + rounding + negligible_miss(self.inputs, slope.along) < math.inf

    def _explain(self, rule: Rule, reading: Reading, slope: Slope) -> None:
        """Raise if one element is certainly wrong, or else if their sum is."""
        if reading.name is not Direction.TIES and self._searches.take():
            position = search.bisect(rule, slope.weights, reading.along, reading.slopes)
            self.test_element(rule, reading, position, slope.weights)

        # Across several kinks the one-sided slopes do not bound a valid gradient, and a few outputs may be unlucky.
        count, size = np.count_nonzero(slope.weights), slope.weights.size
        is_lone = count == 1 < size or count < min(FEW_OUTPUTS, size / FEW_OUTPUTS)
        if slope.gap or (is_lone and self.point.is_noisy):
            return
        is_unsure = count < FEW_OUTPUTS or slope.bound > abs(slope.numeric) > 0
        slope = slope._replace(error=slope.bound * (LONE_LUCK if is_lone else 2 if is_unsure else 1))
        if not rule.is_refuted(slope):
            return
        keeps_ties = reading.name is Direction.TIES
        if not keeps_ties and self._searches.expects_kinks and search.jumps_nearby(rule, slope):
            raise OnKink
        where = Derivative.AT_TIES() if keeps_ties else Derivative.ALONG(direction=reading.name())
        raise wrong_formula(rule, slope, where)


def _useful(steps: list[float], slopes: Slopes, *, is_noisy: bool) -> list[float]:
    """The steps that served nearly all outputs, and a finer one that shows their noise."""
    chosen = np.sort(slopes.step[(slopes.step > 0) & ((slopes.value != 0) | (slopes.gap != 0))])
    if not chosen.size:
        return steps
    left_out = chosen.size // (8 if is_noisy else 50)
    finest, coarsest = steps.index(chosen[left_out]), steps.index(chosen[-1 - left_out])
    return steps[max(min(finest - 1, coarsest - 2), 0) : max(coarsest + 1, 3)]  # it takes several to tell a kink
