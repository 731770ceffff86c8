"""Guesses why two arrays differ. A guess is offered only when it accounts for the errors."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .._backends.protocols import View
from .._core.blocks import sample_positions
from .._core.dtypes import Array, as_dtype, widen
from .._core.tolerances import default_rtol
from .engine import ArrayMismatch
from .misses import matrix_shape
from .scale import largest_magnitude

_LOWER = {"float32": "float32", "float16": "float16 or TF32", "bfloat16": "bfloat16"}
_GROSS_ERROR = 0.02  # relative. A step in bfloat16 loses less


def likely_cause(found: ArrayMismatch) -> str | None:
    size = math.prod(found.expected.shape)
    positions, actual, expected = _sample(found)
    looks_zero = not actual.any() and not any(found.misses.nans + found.misses.infinities)
    if looks_zero and (found.actual.dtype.inexact or size > 1) and not largest_magnitude(found.actual):
        return "actual is all zeros"
    if (region := _region(found)) and _is_gross(found, actual, expected):
        return region
    usable = np.isfinite(actual) & np.isfinite(expected)
    if found.misses.non_finite or np.unique(expected[usable]).size < 3:
        return None  # too little variety to tell one pattern from another
    positions, actual, expected = positions[usable], actual[usable], expected[usable]
    fits = [
        text
        for text, predicted in _predictions(found, positions, actual, expected)
        if _explains(found, actual, expected, predicted)
    ]
    return ", or ".join(fits) or _rounding(found, actual, expected)


def typed_decimals(found: ArrayMismatch) -> str | None:
    """Whether `expected` was copied from a printout, and is off by no more than its last digit."""
    _, actual, expected = _sample(found)
    if found.misses.non_finite or not found.rule.dtype.inexact:
        return None
    actual, expected = actual[np.isfinite(expected)], expected[np.isfinite(expected)]
    largest = np.abs(expected).max()
    rounding = found.expected.dtype.eps * largest
    decimals = next((d for d in range(13) if np.abs(expected - expected.round(d)).max() <= rounding), 0)
    last_digit = 10.0**-decimals
    # With under three digits, or all that the dtype has, any values would look typed.
    if decimals and 8 * rounding < last_digit <= largest / 100 and np.abs(actual - expected).max() <= last_digit:
        return f"expected seems to be typed to {decimals} decimals; pass atol={last_digit:g}"
    return None


def _sample(found: ArrayMismatch) -> tuple[Array, Array, Array]:
    """Positions that include the worst ones, and the values of both sides there."""
    worst = [miss.position for miss in found.misses.worst]
    positions = np.union1d(sample_positions(math.prod(found.expected.shape)), worst)
    return positions, _take(found.actual, positions), _take(found.expected, positions)


def _take(view: View, positions: Array) -> Array:
    return widen(view.storage.host(view.storage.take(view.data, positions)))


def _explains(found: ArrayMismatch, actual: Array, expected: Array, predicted: Array) -> bool:
    known = np.isfinite(predicted)
    if np.unique(predicted[known]).size < 3:
        return False
    left_over, error = np.abs(actual - predicted)[known], np.abs(actual - expected)[known]
    magnitude = np.abs(predicted[known])
    rounding = default_rtol(found.rule.dtype, measured=False) * (magnitude + np.median(magnitude))
    return bool((left_over <= rounding).all() and left_over.sum() < 0.2 * error.sum())


def _predictions(found: ArrayMismatch, positions: Array, actual: Array, expected: Array) -> Iterator[tuple[str, Array]]:
    nonzero = expected != 0
    factor = float(np.median((actual[nonzero] / expected[nonzero]).real))
    if abs(factor + 1) <= default_rtol(found.rule.dtype, measured=False):
        yield "the sign is flipped", -expected
    else:
        yield f"actual is expected times a constant factor of {factor:.6g}", factor * expected
    offset = float(np.median((actual - expected).real))
    yield f"actual is expected plus a constant offset of {offset:.6g}", expected + offset
    if expected.dtype.kind == "c":
        yield "actual is the complex conjugate", expected.conj()
    shape = found.expected.shape
    index = list(np.unravel_index(positions, shape))
    if len(shape) >= 2 and shape[-1] == shape[-2]:
        swapped = np.ravel_multi_index((*index[:-2], index[-1], index[-2]), shape)
        yield "the last two axes are transposed", _take(found.expected, swapped)
    for axis, side in enumerate(shape):
        for shift in (1, -1) if side > 2 else ():
            source = index[axis] - shift
            moved = np.ravel_multi_index((*index[:axis], source, *index[axis + 1 :]), shape, mode="wrap")
            predicted = np.where((source >= 0) & (source < side), _take(found.expected, moved), np.nan)
            yield f"actual is shifted by one ({shift:+}) along axis {axis}", predicted


def _region(found: ArrayMismatch) -> str | None:
    rows, columns = matrix_shape(found.expected.shape)
    first_row, first_column = found.misses.first
    tails = [("row", rows - first_row, rows, columns), ("column", columns - first_column, columns, rows)]
    for name, tail, side, breadth in tails:
        if 2 * tail <= side and found.misses.count >= max(2, 0.75 * tail * breadth):
            name = name if len(found.expected.shape) > 1 else "element"
            which = f"{name} is" if tail == 1 else f"{tail:,} {name}s are"
            return f"only the last {which} wrong, as when a loop or a block misses its tail"
    return None


def _is_gross(found: ArrayMismatch, actual: Array, expected: Array) -> bool:
    """Whether the misses are off by more than rounding can do, as elements that were never written are."""
    errors = np.abs(actual - expected)
    is_missed = errors > found.rule.allowed(expected) * found.rule.unit(expected)
    if found.misses.non_finite or not found.rule.dtype.inexact or not is_missed.any():
        return True
    least = min(max(_GROSS_ERROR, 16 * found.rule.dtype.eps), 0.25)
    return bool(np.median(errors[is_missed]) >= least * np.median(np.abs(expected[is_missed])))


def _rounding(found: ArrayMismatch, actual: Array, expected: Array) -> str | None:
    if not found.rule.dtype.inexact or actual.size < 16 or 5 * found.misses.count < found.misses.finite:
        return None
    error = (actual - expected) / (np.abs(expected) + np.median(np.abs(expected[expected != 0])))
    typical, largest = float(np.median(np.abs(error))), float(np.abs(error).max())
    unbiased = abs(np.mean(error * np.sign(expected.real))) < 0.5 * np.abs(error).mean()
    for name, label in _LOWER.items():
        eps = as_dtype(name).eps
        if unbiased and eps > found.rule.dtype.eps and eps / 24 < typical < eps / 3 and largest < 4 * eps:
            return f"the error is the size of {label} rounding; some step may run in that lower precision"
    return None
