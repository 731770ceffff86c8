"""Words a quantiser's fault, and finds its likely cause."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..._numerics.grids import nearest, neighbours
from .quantized import Quantized
from .rules import Breach, Rule, misrounded

_HEADLINES = {
    Rule.FINITE_SCALE: "a scale or a zero point is not finite",
    Rule.LARGE_ENOUGH: "a scale is too small for its block, whose largest elements are clipped",
    Rule.SMALL_ENOUGH: "a scale is too large for its block, which uses under a quarter of the levels' range",
    Rule.CENTRED: "a zero point clips one end of its block, and leaves room at the other",
    Rule.FINITE_VALUE: "a value is not finite",
    Rule.A_LEVEL: "a value is no level of the format",
    Rule.ROUNDED: "a value is the wrong level",
    Rule.EVEN: "a tie is not rounded to the even level",
}
_OF_BLOCKS = (Rule.FINITE_SCALE, Rule.LARGE_ENOUGH, Rule.SMALL_ENOUGH, Rule.CENTRED)
_FN_OVER_FNUZ = 448 / 240


def described(found: Quantized, breach: Breach, rounding: str, input_name: str) -> str:
    element = _element(found, breach)
    block, (low, high) = found.blocks.holding(element), found.levels[[0, -1]]
    scale, target, value = found.scales[block], found.targets[element], found.values[element]
    point = "" if found.zero_points is None else f", zero point {found.zero_points[block]:g}"
    right = f"{nearest(found.levels, np.asarray(target)):g}"
    if breach.rule is Rule.EVEN:
        right = f"{sum(neighbours(found.levels, np.asarray(target))) - value:g}"
    elif rounding == "stochastic":
        right = " or ".join(dict.fromkeys(f"{level:g}" for level in neighbours(found.levels, np.asarray(target))))
    count = np.count_nonzero(breach.where)
    lines = [
        f"{_HEADLINES[breach.rule]}, for {input_name} ({count:,} of {found.x.size:,} elements)",
        f"block {list(block)}: scale {scale:.6g}{point}",
        f"element {list(element)}: x is {found.x[element]:.6g}, or {target:.6g} on levels from {low:g} to {high:g}",
        f"the value is {value:g}, and the right level{' for this scale' * (breach.rule in _OF_BLOCKS)} is {right}",
    ]
    cause = next(_causes(found, breach, rounding, element), None)
    return "\n  ".join([*lines, *([f"likely cause: {cause}"] if cause else [])])


def _element(found: Quantized, breach: Breach) -> tuple[int, ...]:
    """The first at fault or, for a block, the one that lies farthest out."""
    first = tuple(map(int, np.argwhere(breach.where)[0]))
    if breach.rule not in _OF_BLOCKS:
        return first
    is_block = np.zeros(found.blocks.grid, bool)
    is_block[found.blocks.holding(first)] = True
    outside = np.abs(found.targets - found.levels[[0, -1]].mean()) if breach.rule is Rule.CENTRED else np.abs(found.x)
    position = np.where(found.blocks.spread(is_block), outside, -1).argmax()
    return tuple(map(int, np.unravel_index(position, found.x.shape)))


def _causes(found: Quantized, breach: Breach, rounding: str, element: tuple[int, ...]) -> Iterator[str]:
    def fits(**changes: Any) -> bool:
        return bool(np.isfinite(found.values).all()) and not misrounded(replace(found, **changes), rounding).any()

    rule, scales, block = breach.rule, found.scales, found.blocks.holding(element)
    largest = found.blocks.reduced(np.maximum, np.abs(found.x))[block]
    if not largest and rule in (Rule.FINITE_SCALE, Rule.FINITE_VALUE):
        yield "a block of zeros gives 0 / 0. Put a floor under its maximum"
    if not fits():
        shifts = (np.roll(scales, shift, axis) for shift in (1, -1) for axis in (None, *range(scales.ndim)))
        if any(fits(scales=shifted) for shifted in shifts):
            yield "the scales are shifted by one block"
        if scales.ndim > 1 and fits(scales=scales.reshape(*scales.shape[:-2], *scales.shape[:-3:-1]).swapaxes(-1, -2)):
            yield "the scales are transposed; they must be in row-major order"
        if found.zero_points is not None and any(fits(zero_points=found.zero_points + step) for step in (1, -1)):
            yield "the zero point that is returned is off by one from the one that was used"
    if rule is Rule.CENTRED:
        yield "the zero point is off by one, or is clamped in a block that does not reach zero"
    used = largest / abs(scales[block] * found.levels[-1])
    if rule is Rule.LARGE_ENOUGH:
        if found.levels[-1] == 240 and abs(used / _FN_OVER_FNUZ - 1) < 0.02:
            yield "the scale is for float8_e4m3fn, whose top level is 448. This format's is 240"
        signed = found.blocks.reduced(np.maximum, found.x)[block]
        if found.x[element] < 0 and abs(signed) <= 2 * abs(scales[block] * found.levels[-1]):
            yield "the maximum is taken with its sign, or over only a part of the block"
        yield "the maximum is taken over only a part of the block"
    if rule is Rule.SMALL_ENOUGH:
        yield "the scale is from a larger block than block= says, has a high floor, or is returned as its reciprocal"
    if rule is Rule.FINITE_VALUE and not found.levels[0] <= found.targets[element] <= found.levels[-1]:
        yield "the cast overflows. Clamp to the format's range before it"
    if rule is Rule.A_LEVEL:
        yield "the values are codes or indices, or of another format. Return the levels that they stand for"
    if rule is Rule.EVEN:
        yield "ties go away from zero or upward. If that is meant, pass rounding='nearest'"
    if rule is Rule.ROUNDED:
        errors, quotients = (found.chosen - found.targets)[breach.where], found.quotients[breach.where]
        if (np.abs(errors) > (found.levels[-1] - found.levels[0]) / 2).all():
            yield "the cast wraps around. Clamp to the format's range before it"
        if (errors * quotients < 0).all() or (errors < 0).all():
            yield "the values are truncated, not rounded"
        yield "the values were computed with another scale than the one returned, or in a narrower dtype than x's"
