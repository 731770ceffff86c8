"""Whether each scale suits its block."""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array, as_dtype
from ..._report.words.quantizer import Rule
from .quantized import Quantized

# The MX rules leave a block's maximum between 2/7 and 4/3 of its scale times the top level.
_LEAST_USED, _MOST_USED = 0.25, 1.34
# Any other scale may leave this share of the range unused, as 127 for 128 does, or an eps that is added to it.
_SPARE = 1 / 128
_COARSEST_SCALE = 0.1  # the most that its own rounding may cost, for the caller's x
FLOOR = 4e-3  # of the range that a scale covers. The usual floors of a block's maximum lie from 1e-12 to 1/512
_SCALE_FORMAT = as_dtype("float8_e4m3fn")  # NVFP4 keeps its scales within this
_SCALE_STEPS = (63, 127, 255)  # or scales are whole multiples of the largest over one of these


class Scales(enum.Enum):
    FROM_THE_BLOCK = enum.auto()
    FIXED = enum.auto()  # they were calibrated on other data
    ANY = enum.auto()  # they are searched for, or fixed and met by an input of ours


class Expectation(NamedTuple):
    scales: Scales
    is_callers_x: bool  # which no floor or limit may spoil


def unsuitable(quantized: Quantized, expectation: Expectation) -> dict[Rule, Array]:
    """For each rule, the blocks that break it."""
    blocks, scales, (low, high) = quantized.blocks, np.abs(quantized.scales), quantized.levels[[0, -1]]
    largest = blocks.reduced(np.maximum, np.abs(quantized.x))
    has_underflowed = (largest <= FLOOR) & (scales < max(quantized.scale_dtype.smallest_normal, 1e-300))
    is_spared = has_underflowed & (not expectation.is_callers_x)
    breaches = {Rule.NOT_ERASED: _is_erased(quantized) & ~is_spared}
    if expectation.scales is Scales.ANY:
        return breaches if expectation.is_callers_x else {}

    over = blocks.reduced(np.maximum, quantized.targets) - high, low - blocks.reduced(np.minimum, quantized.targets)
    half = (high - low) / 2 if low < 0 or quantized.zero_points is not None else high
    if expectation.scales is Scales.FIXED or _are_quantised(quantized):
        is_small, is_large = np.maximum(*over) > (_MOST_USED - 1) * half, largest < _LEAST_USED * scales * half
    else:
        is_small, is_large = _off_the_top_level(quantized, is_callers_x=expectation.is_callers_x)
    if not expectation.is_callers_x:
        is_small &= ~has_underflowed & (scales != _SCALE_FORMAT.largest)
        is_large &= ~_is_at_a_floor(quantized, largest, half)
    counts = (largest > 0) & (scales > 0)
    breaches |= {Rule.LARGE_ENOUGH: is_small & counts, Rule.SMALL_ENOUGH: is_large & counts}

    if quantized.zero_points is not None:
        # The range that the scale leaves out may be cut from either end, and the zero point is rounded by half a step.
        allowed = np.maximum(over[0] + over[1], 0) + np.diff(quantized.levels).max() / 2
        allowed = allowed + blocks.reduced(np.maximum, quantized.slack)
        breaches[Rule.CENTRED] = (np.maximum(*over) > allowed) & ~_is_symmetric(quantized) & counts & ~has_underflowed
    return breaches


def _is_erased(quantized: Quantized) -> Array:
    """Under a scale of zero each value stands for zero, or for the offset."""
    blocks, offsets = quantized.blocks, 0 if quantized.offsets is None else quantized.blocks.spread(quantized.offsets)
    eps = 0 if quantized.offsets is None else max(quantized.offset_dtype.eps, quantized.arithmetic.eps)
    is_lost = np.abs(quantized.x - offsets) > eps * np.abs(quantized.x)
    return np.asarray((quantized.scales == 0) & blocks.reduced(np.logical_or, is_lost))


def _are_quantised(quantized: Quantized) -> bool:
    """Whether the scales are powers of two, are float8, or are float8 or integers times a scale of the whole tensor."""
    scales = np.unique(np.abs(quantized.scales[quantized.scales != 0]))
    if quantized.scale_dtype.is_narrow or (np.frexp(scales)[0] == 0.5).all():
        return True
    if scales.size < 2:
        return False
    # The largest may lie a level under the top, and is then still a level.
    shares, tolerance = scales / scales[-1], 4 * as_dtype("float32").eps
    for top in 448, 416, 384, 352, 320, 288, 256, 240:
        if np.allclose(_SCALE_FORMAT.round(shares * top), shares * top, tolerance, 0):
            return True
    return any(np.allclose(np.round(shares * steps), shares * steps, tolerance, 0) for steps in _SCALE_STEPS)


def _off_the_top_level(quantized: Quantized, *, is_callers_x: bool) -> tuple[Array, Array]:
    """The blocks whose scale is too small under each usual convention, and the others that fit none."""
    blocks, levels = quantized.blocks, quantized.levels
    most, least = blocks.reduced(np.maximum, quantized.quotients), blocks.reduced(np.minimum, quantized.quotients)
    largest, step = np.maximum(most, -least), np.diff(levels).min()
    error = np.minimum(quantized.quotient_error, _COARSEST_SCALE) if is_callers_x else quantized.quotient_error

    # Each is what the block takes up in steps of its scale, and the least and the most that this may be.
    conventions: list[tuple[Array, float, float]] = []
    if quantized.zero_points is None:
        ends = sorted([-levels[0], levels[-1]]) if levels[0] < 0 else [levels[-1], levels[-1] + step]
        conventions.append((largest, ends[0], ends[1]))
    else:
        span = levels[-1] - levels[0]
        # The range with zero in it, and without. A narrow range far from zero has the rounding of its ends.
        conventions.append((np.maximum(most, 0) - np.minimum(least, 0), span - step, span + step))
        own = np.clip(span, most - least - 2 * error * largest, most - least + 2 * error * largest)
        conventions.append((own, span - step, span + step))
        symmetric = np.where(_is_symmetric(quantized), largest, np.nan)
        conventions.append((symmetric, (span - step) / 2, (span + step) / 2))

    fits = [(size >= low * (1 - error - _SPARE)) & (size <= high * (1 + error)) for size, low, high in conventions]
    is_off = ~np.any(fits, axis=0)
    is_small = is_off & np.any([size > high for size, _, high in conventions[-2:]], axis=0)
    return is_small, is_off & ~is_small


def _is_symmetric(quantized: Quantized) -> Array:
    assert quantized.zero_points is not None
    return np.asarray(np.abs(quantized.zero_points - quantized.levels[[0, -1]].mean()) <= 0.5)


def _is_at_a_floor(quantized: Quantized, largest: Array, half: float) -> Array:
    """One under a block's maximum or under its scale, or a small number that is added to either."""
    scales = np.abs(quantized.scales)
    is_floor = scales * half <= FLOOR + largest * (largest <= FLOOR / _SPARE)
    is_floor |= scales <= scales.max() * _SCALE_FORMAT.smallest_normal / _SCALE_FORMAT.largest * 1.01
    usual = quantized.dtype.eps, _SCALE_FORMAT.smallest_normal, _SCALE_FORMAT.subnormal
    return np.asarray(is_floor | np.isin(scales, usual))
