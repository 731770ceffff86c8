"""What a quantiser owes each block and each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array, as_dtype
from ..._numerics.grids import nearest, neighbours
from ..._report.words.quantizer import Rule
from .quantized import Quantized
from .scales import Expectation, unsuitable


class Breach(NamedTuple):
    rule: Rule
    where: Array  # a mask over the elements


def first_breach(quantized: Quantized, rounding: str, expectation: Expectation) -> Breach | None:
    blocks = quantized.blocks
    points = 0 if quantized.zero_points is None else quantized.zero_points
    of_blocks = {Rule.FINITE_SCALE: ~np.isfinite(quantized.scales + points)} | unsuitable(quantized, expectation)
    for rule, where in of_blocks.items():
        if where.any():
            return Breach(rule, blocks.spread(where))
    counts = blocks.spread(quantized.scales != 0)  # with a scale of zero, any level stands for zero
    of_elements: dict[Rule, Callable[[], Array]] = {
        Rule.FINITE_VALUE: lambda: ~np.isfinite(quantized.values),
        Rule.A_LEVEL: lambda: (
            np.abs(quantized.values - quantized.chosen) > _table_error(quantized) * np.abs(quantized.chosen)
        ),
        Rule.ROUNDED: lambda: misrounded(quantized, rounding) & counts,
        Rule.EVEN: lambda: _odd_ties(quantized) if rounding == "nearest_even" else np.zeros((), bool),
    }
    return next((Breach(rule, where) for rule, test in of_elements.items() if (where := test()).any()), None)


def misrounded(quantized: Quantized, rounding: str) -> Array:
    """The values that are not the level of any target within the rounding of the division."""
    least, most = quantized.targets - quantized.slack, quantized.targets + quantized.slack
    if rounding == "stochastic":
        lowest, highest = -neighbours(-quantized.levels[::-1], -least)[1], neighbours(quantized.levels, most)[1]
    else:  # `nearest` takes the upper level at a tie, so its mirror image takes the lower
        lowest, highest = -nearest(-quantized.levels[::-1], -least), nearest(quantized.levels, most)
    if quantized.zero_points is None or not quantized.zero_points.any():  # a symmetric quantiser may stop at -127
        highest = np.maximum(highest, nearest(quantized.levels, -quantized.levels[-1:]))
    margin = _table_error(quantized) * np.abs(quantized.targets)
    is_near = np.abs(quantized.targets - (quantized.chosen + nearest(quantized.levels, quantized.targets)) / 2) < margin
    return np.asarray(((quantized.chosen < lowest) | (quantized.chosen > highest)) & ~is_near)


def exact_ties(quantized: Quantized) -> Array:
    """Those that no rounding of the division can have broken."""
    below, above = neighbours(quantized.levels, quantized.targets)
    return np.asarray(
        (below < above)
        & (quantized.targets == (below + above) / 2)
        & quantized.blocks.spread(quantized.is_power_of_two)
    )


def _odd_ties(quantized: Quantized) -> Array:
    """A zero point may be added before the rounding or after it, but not sometimes."""
    codes = np.searchsorted(quantized.levels, quantized.chosen) - np.searchsorted(quantized.levels, 0)
    shifted = codes if quantized.zero_points is None else codes - quantized.blocks.spread(quantized.zero_points)
    before, after = (exact_ties(quantized) & (x % 2 != 0) for x in (codes, shifted))
    return np.asarray(before if before.sum() < after.sum() else after)


def _table_error(quantized: Quantized) -> float:
    """A dtype's levels are exact. Those of a table are rounded to the dtype that holds them."""
    is_exact = np.array_equal(as_dtype("bfloat16").round(quantized.levels), quantized.levels)
    return 0.0 if is_exact else max(quantized.value_dtype.eps, as_dtype("float32").eps)
