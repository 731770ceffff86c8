"""Derivatives that finite differences cannot be held against: those that are not finite, and those that are zero."""

from __future__ import annotations

import math

import numpy as np

from ..._core.dtypes import Array
from ..._report.words.gradients import Derivative, Undecided
from . import search
from .directional import DirectionalTest
from .failures import cannot_tell, wrong_in
from .point import norm
from .rules import Rule

# A line that was too shallow to see shows at one of these steps.
HUGE_STEPS = (2.0**4, 2.0**12, 2.0**28, 2.0**60)


def require_finite(rule: Rule) -> None:
    inputs, point = rule.inputs, rule.point
    along = inputs.direction(np.full_like(inputs.values, 2.0), relative=False)
    product = rule.product(point.weights if rule.mode == "rev" else along)
    is_broken = ~np.isfinite(product)
    if not is_broken.any():
        return
    claimed = product[is_broken][0]
    position = int(is_broken.argmax()) if rule.mode == "rev" else _spoiling_element(rule, along)

    # An infinite output has a weight of zero, which times an infinite slope is NaN.
    is_masked = np.isinf(point.base)
    if rule.mode == "rev" and is_masked.any() and math.isinf(rule.product(point.weights + is_masked)[position]):
        claimed = math.inf
    else:
        search.test_element(rule, position, point.weights, search.Searches(0, expects_kinks=False))
    element = {"name": inputs.element_name(position), "value": inputs.values[position]}
    if math.isinf(claimed):
        raise cannot_tell(Undecided.INFINITE_SLOPE(**element))
    name = inputs.holder_of(position)[0].leaves[0].name
    raise wrong_in(rule.mode, Derivative.NAN(name=name), Derivative.AT_ELEMENT(**element))


def _spoiling_element(rule: Rule, along: Array) -> int:
    elements = np.arange(along.size)
    while elements.size > 1:
        first, second = np.array_split(elements, 2)
        part = np.zeros_like(along)
        part[first] = along[first]
        elements = second if np.isfinite(rule.product(part)).all() else first
    return int(elements[0])


def is_zero(test: DirectionalTest) -> bool:
    """Whether the derivative is zero for all that this precision can express, and not just hidden by noise."""
    point, readings = test.point, test.readings
    if not all(np.isfinite(reading.slopes.error).all() for reading in readings):
        return False
    if point.rounding.is_residue.all():
        return True  # the outputs are all rounding, which a huge step would only magnify
    if point.is_noisy and any((np.abs(each.slopes.value) > 2 * each.slopes.error).any() for each in readings):
        return False
    along, error = readings[1].along, readings[1].slopes.error
    if not all(rule.is_rounding(rule.sides(point.weights, along)[0]) for rule in test.rules):
        return False
    if norm(error) > norm(point.rounding.terms) / 8 > 0:
        return False  # not even a slope of the outputs' own size would have shown
    for step in HUGE_STEPS:
        far = test.inputs.slopes(along, [step])
        if ((10 * far.error < np.abs(far.value)) & (np.abs(far.value) < 4 * error)).any():
            return False
    return True
