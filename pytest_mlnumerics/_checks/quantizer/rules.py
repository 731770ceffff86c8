"""What a quantiser owes each block and each element."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array, as_dtype
from ..._numerics.grids import nearest, neighbours
from .quantized import Quantized

# The MX rules leave a block's maximum between 2/7 and 4/3 of its scale times the top level.
_LEAST_USED, _MOST_USED = 0.25, 1.34
FLOOR = 4e-3  # of the range that a scale covers. The usual floors of a block's maximum lie from 1e-12 to 1/512
_SCALE_FORMAT = as_dtype("float8_e4m3fn")  # NVFP4 keeps its scales within this


class Rule(enum.Enum):
    FINITE_SCALE = enum.auto()
    LARGE_ENOUGH = enum.auto()
    SMALL_ENOUGH = enum.auto()
    CENTRED = enum.auto()
    FINITE_VALUE = enum.auto()
    A_LEVEL = enum.auto()
    ROUNDED = enum.auto()
    EVEN = enum.auto()


class Breach(NamedTuple):
    rule: Rule
    where: Array  # a mask over the elements


def first_breach(found: Quantized, rounding: str, *, has_own_scales: bool) -> Breach | None:
    """A quantiser with fixed scales is not asked for ones that suit an input of ours."""
    blocks = found.blocks
    points = 0 if found.zero_points is None else found.zero_points
    of_blocks = {Rule.FINITE_SCALE: ~np.isfinite(found.scales + points)} | (
        _unsuitable(found) if has_own_scales else {}
    )
    for rule, where in of_blocks.items():
        if where.any():
            return Breach(rule, blocks.spread(where))
    counts = blocks.spread(found.scales != 0)  # with a scale of zero, any level stands for zero
    of_elements: dict[Rule, Callable[[], Array]] = {
        Rule.FINITE_VALUE: lambda: ~np.isfinite(found.values),
        Rule.A_LEVEL: lambda: np.abs(found.values - found.chosen) > _table_error(found) * np.abs(found.chosen),
        Rule.ROUNDED: lambda: misrounded(found, rounding) & counts,
        Rule.EVEN: lambda: _odd_ties(found) if rounding == "nearest_even" else np.zeros((), bool),
    }
    return next((Breach(rule, where) for rule, test in of_elements.items() if (where := test()).any()), None)


def misrounded(found: Quantized, rounding: str) -> Array:
    """The values that are not the level of any target within the rounding of the division."""
    least, most = found.targets - found.slack, found.targets + found.slack
    if rounding == "stochastic":
        lowest, highest = -neighbours(-found.levels[::-1], -least)[1], neighbours(found.levels, most)[1]
    else:  # `nearest` takes the upper level at a tie, so its mirror image takes the lower
        lowest, highest = -nearest(-found.levels[::-1], -least), nearest(found.levels, most)
    if found.zero_points is None or not found.zero_points.any():  # a symmetric quantiser may stop at -127
        highest = np.maximum(highest, nearest(found.levels, -found.levels[-1:]))
    margin = _table_error(found) * np.abs(found.targets)
    is_near = np.abs(found.targets - (found.chosen + nearest(found.levels, found.targets)) / 2) < margin
    return np.asarray(((found.chosen < lowest) | (found.chosen > highest)) & ~is_near)


def exact_ties(found: Quantized) -> Array:
    """Those that no rounding of the division can have broken."""
    below, above = neighbours(found.levels, found.targets)
    return np.asarray(
        (below < above) & (found.targets == (below + above) / 2) & found.blocks.spread(found.is_power_of_two)
    )


def _odd_ties(found: Quantized) -> Array:
    """A zero point may be added before the rounding or after it, but not sometimes."""
    codes = np.searchsorted(found.levels, found.chosen) - np.searchsorted(found.levels, 0)
    shifted = codes if found.zero_points is None else codes - found.blocks.spread(found.zero_points)
    before, after = (exact_ties(found) & (x % 2 != 0) for x in (codes, shifted))
    return np.asarray(before if before.sum() < after.sum() else after)


def _table_error(found: Quantized) -> float:
    """A dtype's levels are exact. Those of a table are rounded to the dtype that holds them."""
    is_exact = np.array_equal(as_dtype("bfloat16").round(found.levels), found.levels)
    return 0.0 if is_exact else max(found.value_dtype.eps, as_dtype("float32").eps)


def _unsuitable(found: Quantized) -> dict[Rule, Array]:
    blocks, (low, high), scales = found.blocks, found.levels[[0, -1]], np.abs(found.scales)
    half = (high - low) / 2 if low < 0 or found.zero_points is not None else high
    largest = blocks.reduced(np.maximum, np.abs(found.x))
    over = blocks.reduced(np.maximum, found.targets) - high, low - blocks.reduced(np.minimum, found.targets)
    is_tiny = (largest <= FLOOR) & (scales < max(found.scale_dtype.smallest_normal, 1e-300))  # it has underflowed
    is_clipped = (np.maximum(*over) > (_MOST_USED - 1) * half) | ((scales == 0) & (largest > 0))
    is_floor = (scales * half <= FLOOR) | (
        scales <= scales.max() * _SCALE_FORMAT.smallest_normal / _SCALE_FORMAT.largest * 1.01
    )
    is_floor |= np.isin(scales, (found.dtype.eps, _SCALE_FORMAT.smallest_normal, _SCALE_FORMAT.subnormal))
    breaches = {
        Rule.LARGE_ENOUGH: is_clipped & ~is_tiny & (scales != _SCALE_FORMAT.largest),
        Rule.SMALL_ENOUGH: (largest > 0) & (largest < _LEAST_USED * scales * half) & ~is_floor,
    }
    if found.zero_points is not None:
        # The range that the scale leaves out may be cut from either end, and the zero point is rounded by half a step.
        allowed = np.maximum(over[0] + over[1], 0) + np.diff(found.levels).max() / 2
        allowed = allowed + blocks.reduced(np.maximum, found.slack)
        is_symmetric = np.abs(found.zero_points - (low + high) / 2) <= 0.5
        breaches[Rule.CENTRED] = (np.maximum(*over) > allowed) & ~is_symmetric & ~is_tiny
    return breaches
