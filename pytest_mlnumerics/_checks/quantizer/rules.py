"""What a quantiser owes each block and each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array, as_dtype
from ..._numerics.grids import nearest, neighbours
from ..._report.words.quantizer import Rule
from .quantized import Quantized

# The MX rules leave a block's maximum between 2/7 and 4/3 of its scale times the top level.
_LEAST_USED, _MOST_USED = 0.25, 1.34
FLOOR = 4e-3  # of the range that a scale covers. The usual floors of a block's maximum lie from 1e-12 to 1/512
_SCALE_FORMAT = as_dtype("float8_e4m3fn")  # NVFP4 keeps its scales within this


class Breach(NamedTuple):
    rule: Rule
    where: Array  # a mask over the elements


def first_breach(quantized: Quantized, rounding: str, *, has_own_scales: bool) -> Breach | None:
    """A quantiser with fixed scales is not asked for ones that suit an input of ours."""
    blocks = quantized.blocks
    points = 0 if quantized.zero_points is None else quantized.zero_points
    of_blocks = {Rule.FINITE_SCALE: ~np.isfinite(quantized.scales + points)} | (
        _unsuitable(quantized) if has_own_scales else {}
    )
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


def _unsuitable(quantized: Quantized) -> dict[Rule, Array]:
    blocks, (low, high), scales = quantized.blocks, quantized.levels[[0, -1]], np.abs(quantized.scales)
    half = (high - low) / 2 if low < 0 or quantized.zero_points is not None else high
    largest = blocks.reduced(np.maximum, np.abs(quantized.x))
    over = blocks.reduced(np.maximum, quantized.targets) - high, low - blocks.reduced(np.minimum, quantized.targets)
    is_tiny = (largest <= FLOOR) & (scales < max(quantized.scale_dtype.smallest_normal, 1e-300))  # it has underflowed
    is_clipped = (np.maximum(*over) > (_MOST_USED - 1) * half) | ((scales == 0) & (largest > 0))
    is_floor = (scales * half <= FLOOR) | (
        scales <= scales.max() * _SCALE_FORMAT.smallest_normal / _SCALE_FORMAT.largest * 1.01
    )
    is_floor |= np.isin(scales, (quantized.dtype.eps, _SCALE_FORMAT.smallest_normal, _SCALE_FORMAT.subnormal))
    breaches = {
        Rule.LARGE_ENOUGH: is_clipped & ~is_tiny & (scales != _SCALE_FORMAT.largest),
        Rule.SMALL_ENOUGH: (largest > 0) & (largest < _LEAST_USED * scales * half) & ~is_floor,
    }
    if quantized.zero_points is not None:
        # The range that the scale leaves out may be cut from either end, and the zero point is rounded by half a step.
        allowed = np.maximum(over[0] + over[1], 0) + np.diff(quantized.levels).max() / 2
        allowed = allowed + blocks.reduced(np.maximum, quantized.slack)
        is_symmetric = np.abs(quantized.zero_points - (low + high) / 2) <= 0.5
        breaches[Rule.CENTRED] = (np.maximum(*over) > allowed) & ~is_symmetric & ~is_tiny
    return breaches
