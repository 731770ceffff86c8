"""Turns the breach of a rule into a finding, with its worst element and its likely cause."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.findings import Finding, wrong
from ..._numerics.grids import nearest, neighbours
from ..._report.words.quantizer import Cause, Quantizing, Rule
from .quantized import Quantized
from .rules import Breach, misrounded

_OF_BLOCKS = (Rule.FINITE_SCALE, Rule.NOT_ERASED, Rule.LARGE_ENOUGH, Rule.SMALL_ENOUGH, Rule.CENTRED)
_FN_OVER_FNUZ = 448 / 240


def finding_for(
    quantized: Quantized, breach: Breach, rounding: str, input_name: Any, *, has_fixed_scales: bool
) -> Finding:
    element = _element(quantized, breach)
    block, (low, high) = quantized.blocks.holding(element), quantized.levels[[0, -1]]
    scale, target, value = quantized.scales[block], quantized.targets[element], quantized.values[element]

    about_block = Quantizing.BLOCK(block=list(block), scale=scale)
    if quantized.zero_points is not None:
        about_block = Quantizing.BLOCK_WITH_ZERO_POINT(
            block=list(block), scale=scale, zero_point=quantized.zero_points[block]
        )
    about_element = Quantizing.ELEMENT(element=list(element), x=quantized.x[element], target=target, low=low, high=high)
    levels = [Quantizing.LEVEL(level=level) for level in _right_levels(quantized, breach, rounding, element)]
    wording = Quantizing.VALUE_FOR_SCALE if breach.rule in _OF_BLOCKS else Quantizing.VALUE

    notes = [about_block, about_element, wording(value=value, levels=levels)]
    is_stale = has_fixed_scales and breach.rule in (Rule.LARGE_ENOUGH, Rule.SMALL_ENOUGH)
    if cause := Cause.SAME_SCALES if is_stale else next(_causes(quantized, breach, rounding, element), None):
        notes.append(Quantizing.LIKELY_CAUSE(cause=cause()))
    count = np.count_nonzero(breach.where)
    return wrong(Quantizing.BREACH(rule=breach.rule(), input=input_name, count=count, size=quantized.x.size), *notes)


def _right_levels(quantized: Quantized, breach: Breach, rounding: str, element: tuple[int, ...]) -> list[float]:
    target = np.asarray(quantized.targets[element])
    below, above = map(float, neighbours(quantized.levels, target))
    if breach.rule is Rule.EVEN:
        return [below + above - quantized.values[element]]
    if rounding == "stochastic":
        return sorted({below, above})
    return [float(nearest(quantized.levels, target))]


def _element(quantized: Quantized, breach: Breach) -> tuple[int, ...]:
    """The first at fault or, for a block, the one that lies farthest out."""
    first = tuple(map(int, np.argwhere(breach.where)[0]))
    if breach.rule not in _OF_BLOCKS:
        return first
    is_block = np.zeros(quantized.blocks.grid, bool)
    is_block[quantized.blocks.holding(first)] = True
    outside = (
        np.abs(quantized.targets - quantized.levels[[0, -1]].mean())
        if breach.rule is Rule.CENTRED
        else np.abs(quantized.x)
    )
    position = np.where(quantized.blocks.spread(is_block), outside, -1).argmax()
    return tuple(map(int, np.unravel_index(position, quantized.x.shape)))


def _causes(quantized: Quantized, breach: Breach, rounding: str, element: tuple[int, ...]) -> Iterator[Cause]:
    def fits(**changes: Any) -> bool:
        return (
            bool(np.isfinite(quantized.values).all()) and not misrounded(replace(quantized, **changes), rounding).any()
        )

    rule, scales, block = breach.rule, quantized.scales, quantized.blocks.holding(element)
    largest = quantized.blocks.reduced(np.maximum, np.abs(quantized.x))[block]
    if not largest and rule in (Rule.FINITE_SCALE, Rule.FINITE_VALUE):
        yield Cause.ZERO_BLOCK
    if not fits():
        shifts = (np.roll(scales, shift, axis) for shift in (1, -1) for axis in (None, *range(scales.ndim)))
        if any(fits(scales=shifted) for shifted in shifts):
            yield Cause.SHIFTED_SCALES
        if scales.ndim > 1 and fits(scales=scales.reshape(*scales.shape[:-2], *scales.shape[:-3:-1]).swapaxes(-1, -2)):
            yield Cause.TRANSPOSED_SCALES
        if quantized.zero_points is not None and any(
            fits(zero_points=quantized.zero_points + step) for step in (1, -1)
        ):
            yield Cause.OTHER_ZERO_POINT
    if rule is Rule.NOT_ERASED:
        yield Cause.HIGH_FLOOR
    if rule is Rule.CENTRED:
        yield Cause.ZERO_POINT
    used = largest / abs(scales[block] * quantized.levels[-1])
    if rule is Rule.LARGE_ENOUGH:
        if quantized.levels[-1] == 240 and abs(used / _FN_OVER_FNUZ - 1) < 0.02:
            yield Cause.SCALE_FOR_FN
        signed = quantized.blocks.reduced(np.maximum, quantized.x)[block]
        if quantized.x[element] < 0 and abs(abs(signed / scales[block] / quantized.levels[-1]) - 1) < 0.02:
            yield Cause.SIGNED_MAXIMUM
        yield Cause.PARTIAL_MAXIMUM
    if rule is Rule.SMALL_ENOUGH:
        yield Cause.LARGE_SCALE
    if rule is Rule.FINITE_VALUE and not quantized.levels[0] <= quantized.targets[element] <= quantized.levels[-1]:
        yield Cause.OVERFLOW
    if rule is Rule.A_LEVEL:
        yield Cause.CODES
    if rule is Rule.EVEN:
        yield Cause.TIES
    if rule is Rule.ROUNDED:
        errors, quotients = (quantized.chosen - quantized.targets)[breach.where], quantized.quotients[breach.where]
        if (np.abs(errors) > (quantized.levels[-1] - quantized.levels[0]) / 2).all():
            yield Cause.WRAPS
        if (errors * quotients < 0).all() or (errors < 0).all():
            yield Cause.TRUNCATES
        yield Cause.OTHER_SCALE
