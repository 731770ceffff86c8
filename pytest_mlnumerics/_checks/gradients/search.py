"""Finds the element behind a miss, and tests it alone."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from ..._core.dtypes import Array
from ..._core.exceptions import Unsupported, attempt
from ..._numerics.differences import Slopes, direction, stencils
from ..._report.words.gradients import Derivative, Undecided
from .failures import OnKink, cannot_tell, wrong_formula
from .inputs import Inputs
from .point import Point, dot, flat, one_hot, unflat
from .rules import Rule, Slope

# A claim that depends on a convention at a kink changes at most of this many points nearby.
NEARBY_POINTS = 6
# A central difference is enough for a step whose curvature adds at most this many times its rounding.
CURVATURE_EPS = 64
# The quieter outputs are this share of them.
QUIET_SHARE = 0.1
# One element is tested against the largest response of each of this many outputs.
OUTPUTS_TRIED = 4


@dataclass
class Searches:
    """Bounds the searches at one point, so that no verdict takes much longer than a pass."""

    left: int
    expects_kinks: bool  # false at a point that was moved off them

    def take(self) -> bool:
        self.left -= 1
        return self.left >= 0


def quiet_level(weights: Array, slopes: Slopes) -> float:
    """The noise of the quieter outputs. Small elements, which move little, count only at that level."""
    noise = np.abs(weights * slopes.error)[np.abs(slopes.value) > slopes.error]
    return float(np.quantile(noise, QUIET_SHARE)) if noise.size else 0.0


def evened(weights: Array, error: Array, level: float) -> Array:
    """`weights`, lowered so that no output's noise is over `level`, and drowns the rest."""
    return np.where(np.isfinite(error), weights * np.fmin((level or math.inf) / (np.abs(weights) * error), 1), 0)


def typical_step(slopes: Slopes, weights: Array) -> float:
    """The step that served the outputs which carry the signal."""
    importance = np.abs(weights) * np.where(slopes.step > 0, np.abs(slopes.value) + slopes.gap + slopes.error, 0)
    order = np.argsort(slopes.step)
    total = np.cumsum(importance[order])
    return float(slopes.step[order][np.searchsorted(total, total[-1] / 2)]) or float(slopes.step.max())


def bisect(rule: Rule, weights: Array, along: Array, slopes: Slopes) -> int:
    """The element of a direction that is most to blame for its miss."""
    inputs = rule.inputs
    step = typical_step(slopes, weights) or inputs.steps_for(along)[0]  # none serves a function that is all noise
    has_kinks = bool(dot(np.abs(weights), slopes.gap))

    def differences(part: Array) -> tuple[Array, Array]:
        if has_kinks or step**2 > CURVATURE_EPS * rule.point.eps / step:
            stencil = next(stencils(functools.partial(inputs.moved, part), rule.point.base, [step]))
            slope, bend = stencil.slope, np.abs(stencil.bend) * has_kinks
        else:
            slope, bend = (inputs.moved(part, step) - inputs.moved(part, -step)) / (2 * step), np.zeros(1)
        return np.nan_to_num(slope, posinf=0, neginf=0), np.nan_to_num(bend, posinf=0)

    # One step serves all outputs here, so leave out those that needed another.
    whole, _ = differences(along)
    miss = abs(rule.claim(weights, along) - dot(weights, slopes.value))
    allowed = np.maximum(miss / math.sqrt(whole.size) / 4, 4 * np.abs(weights) * slopes.error)
    suited = weights * (np.abs(weights * (whole - slopes.value)) <= allowed)
    if (suited != weights).any() and abs(rule.claim(suited, along) - dot(suited, slopes.value)) > miss / 4:
        weights = suited

    def miss_of(elements: Array) -> tuple[float, float]:
        """With its sign, and how much of it kinks explain."""
        part = np.zeros_like(along)
        part[elements] = along[elements]
        slope, bend = differences(part)
        return rule.claim(weights, part) - dot(weights, slope), float((np.abs(weights) * bend).sum())

    def size_of(miss: tuple[float, float]) -> float:
        return math.inf if math.isnan(miss[0]) else abs(miss[0]) - miss[1]

    elements, total = np.flatnonzero(along), rule.claim(weights, along) - dot(weights, whole)
    while elements.size > 1:
        first, second = np.array_split(elements, 2)
        of_first = miss_of(first)
        # The misses of two halves add up, unless kinks lie between them.
        of_second = miss_of(second) if has_kinks or not math.isfinite(total) else (total - of_first[0], 0.0)
        elements, total = (first, of_first[0]) if size_of(of_first) >= size_of(of_second) else (second, of_second[0])
    return int(elements[0])


def cotangents_for_one_element(point: Point, weights: Array, slopes: Slopes) -> list[Array]:
    """One output at a time reads best. Leaving out the outputs that did not move leaves out their noise."""
    is_resolved = np.isfinite(slopes.error) & np.isfinite(point.base)
    response = np.where(is_resolved, np.abs(slopes.value) + slopes.gap, 0)
    singles = [span.start + int(response[span].argmax()) for span in point.spans if response[span].any()]
    cotangents = [point.weights * one_hot(response.size, single) for single in singles[:OUTPUTS_TRIED]]
    if np.count_nonzero(response > slopes.error) > 1:
        cotangents.append(weights * (response > slopes.error))
    return list(filter(np.any, map(point.cotangent, [*cotangents, weights * is_resolved])))


def test_element(rule: Rule, position: int, weights: Array, searches: Searches) -> None:
    """Move one element alone, and raise if the rule's value for it is certainly wrong."""
    inputs, position = rule.inputs.holder_of(position)
    rule, point = Rule(inputs, rule.mode), rule.point
    value, along = inputs.values[position], np.zeros_like(inputs.values)
    along[position] = size = direction(np.array([value]), np.array([2.0]), inputs.dtype, relative=True)[0]
    if not size:
        return
    slopes = inputs.slopes(along)
    for cotangent in cotangents_for_one_element(point, weights, slopes):
        slope = rule.slope(cotangent, along, slopes)
        if math.isnan(slope.claimed) and np.isinf(rule.product(weights if rule.mode == "rev" else along)).any():
            continue  # an infinite slope times a weight of zero
        if not rule.is_refuted(slope):
            continue
        name = inputs.element_name(position)
        if math.isinf(slope.claimed) and abs(slope.numeric / size) * 2 > inputs.dtype.largest:
            raise cannot_tell(Undecided.OVERFLOW(name=name))
        if searches.expects_kinks and math.isfinite(slope.claimed):
            # An element that is broadcast may lie on many kinks, whose conventions its two slopes do not bound.
            # If the output is flat on one side, they all open the same way, and the bound holds.
            has_flat_side = abs(abs(slope.numeric) - slope.gap) <= slope.error
            is_broadcast = slope.gap and point.values[inputs.indices[0]].size < point.largest_array
            if (is_broadcast and not has_flat_side) or jumps_nearby(rule, slope, keeps=position):
                raise OnKink
        raise wrong_formula(rule, slope, Derivative.AT_ELEMENT(name=name, value=value), size)


def jumps_nearby(rule: Rule, slope: Slope, keeps: int | None = None) -> bool:
    """Whether the claim changes by about its miss when the other elements move a little, as at a tie in a sort."""
    point, rng = rule.point, np.random.default_rng(0)
    everything = Inputs(point, point.movable, rule.inputs.settings)
    vector, other = rule.sides(slope.weights, slope.along)
    for _ in range(NEARBY_POINTS):
        along = everything.direction(rng.uniform(-2, 2, everything.values.size), relative=True)
        along *= rng.integers(1, 5, along.size) * max(everything.dtype.eps, 2.0**-30)
        if keeps is not None:
            along[everything.spans[rule.inputs.indices[0]].start + keeps] = 0
        values = point.values.copy()
        for index, part in everything.split(along).items():
            values[index] = unflat(point.kept_inside(index, flat(values[index]), part), values[index])
        product = attempt(rule.multiply, vector, values)
        if not isinstance(product, Unsupported) and abs(dot(other, product) - slope.claimed) > slope.miss / 4:
            return True
    return False
