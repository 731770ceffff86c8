"""The exact rule for one element, applied a block at a time in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocols import View
from .._core.blocks import blocks
from .._core.dtypes import FLOAT64, Array, DType, widen
from .._core.tolerances import RESIDUE_CAP, Tolerance, scaled_atol, zero_atol
from .scale import largest_magnitude, typical_magnitude

_BLOCK = 1 << 15
PYTHON = "Python"  # the framework of a view of plain numbers


@dataclass(frozen=True)
class Rule:
    """A tolerance made concrete for one expected array."""

    dtype: DType
    tolerance: Tolerance
    atol: float
    scale: float | None = None  # set when `atol` was scaled
    equal_nan: bool = False

    @classmethod
    def of(
        cls, expected: View, dtype: DType, tolerance: Tolerance, equal_nan: bool = False, *, measured: bool = False
    ) -> Rule:
        """A check that has `measured` its rounding needs no absolute allowance for cancellation residue."""
        if tolerance.atol is not None or tolerance.ulps is not None:
            return cls(dtype, tolerance, tolerance.atol or 0.0, None, equal_nan)
        scale = typical_magnitude(expected, measured=measured)
        atol = scaled_atol(dtype, tolerance.rtol, scale, 0.0, measured=measured)
        if 0 < atol < RESIDUE_CAP and not measured:
            atol = scaled_atol(dtype, tolerance.rtol, scale, largest_magnitude(expected))
        elif not scale and tolerance.rtol and not measured and not largest_magnitude(expected):
            atol = zero_atol(dtype)
        if expected.framework == PYTHON and atol == dtype.subnormal:
            atol = min(atol, scale / 2)  # a number that is written out never means zero
        return cls(dtype, tolerance, atol, scale, equal_nan)

    @property
    def is_exact(self) -> bool:
        return not (self.tolerance.ulps or self.tolerance.rtol or self.atol)

    def allowed(self, expected: Array) -> Array:
        if self.tolerance.ulps is not None:
            return np.full(expected.shape, self.tolerance.ulps)
        allowed: Array = abs(expected)
        allowed *= self.tolerance.rtol
        allowed += self.atol
        return allowed

    def unit(self, expected: Array) -> Array | float:
        """The size of one unit of `allowed`."""
        if self.tolerance.ulps is None:
            return 1.0
        step = np.ldexp(self.dtype.eps / 2, np.frexp(np.abs(expected))[1]) * (expected != 0)
        return np.asarray(np.maximum(step, self.dtype.subnormal))

    def error(self, actual: Array, expected: Array) -> Array:
        """In the unit of `allowed`."""
        if self.tolerance.ulps is not None:
            return ulps_apart(actual, expected, self.dtype)
        return distance(actual, expected)


class Block(NamedTuple):
    """Part of a comparison. An equal pair of non-finite values has error 0, an unequal one infinity."""

    actual: Array
    expected: Array
    error: Array
    allowed: Array
    finite: Array | None  # None when every pair is finite


def compared_blocks(actual: View, expected: View, rule: Rule, extra: Array | None = None) -> Iterator[Block]:
    """Row-major blocks of at least one dimension. `extra` adds to what each element is allowed."""
    for index in blocks(expected.shape, _BLOCK):
        left, right = (as_numbers(view.storage.host(view.data[index or None])) for view in (actual, expected))
        error, allowed, finite = rule.error(left, right), rule.allowed(widen(right)), None
        if extra is not None:
            allowed += extra[index] / rule.unit(widen(right))
        if not math.isfinite(error.max()):
            finite = np.isfinite(left) & np.isfinite(right)
            same = left == right
            if rule.equal_nan:
                same |= np.isnan(left) & np.isnan(right)
            error = np.where(finite, error, np.where(same, 0, math.inf))
            allowed = np.where(finite, allowed, 0)
        yield Block(left, right, error, allowed, finite)


def distance(actual: Array, expected: Array) -> Array:
    if actual.dtype.kind in "iu" or expected.dtype.kind in "iu":
        (left_high, left_low), (right_high, right_low) = _halves(actual), _halves(expected)
        return np.abs((left_high - right_high) + (left_low - right_low))  # type: ignore[no-any-return]
    difference: Array = widen(actual) - widen(expected)
    return np.abs(difference, out=difference if difference.dtype.kind == "f" else None)


def ulps_apart(actual: Array, expected: Array, dtype: DType) -> Array:
    """How many steps of `dtype` lie between. A value that `dtype` does not hold is part of a step away."""
    if not dtype.inexact:
        return distance(actual, expected)
    actual, expected = widen(actual), widen(expected)
    if "c" in (actual.dtype.kind, expected.dtype.kind):
        parts = (ulps_apart(part(actual), part(expected), dtype) for part in (np.real, np.imag))
        return np.maximum(*parts)
    (left_base, left_rest), (right_base, right_rest) = _ordinal(actual, dtype), _ordinal(expected, dtype)
    return np.abs((left_base - right_base) + (left_rest - right_rest))  # type: ignore[no-any-return]


def _ordinal(values: Array, dtype: DType) -> tuple[Array, Array]:
    """A value's rank among those of `dtype`, as a sum of two parts, since float64's ranks need 63 bits."""
    lowest = math.frexp(dtype.smallest_normal or FLOAT64.smallest_normal)[1]
    exponent = np.where(values == 0, lowest, np.maximum(np.frexp(values)[1], lowest))
    return np.sign(values) * (exponent - lowest) / dtype.eps, np.ldexp(values, 1 - exponent) / dtype.eps


def _halves(values: Array) -> tuple[Array, Any]:
    """Two floats whose sum is exactly `values`, which one float64 cannot be for 64-bit integers."""
    if values.dtype.kind not in "iu":
        return widen(values), 0.0
    low = values & values.dtype.type(0x7FF)
    return widen(values - low), widen(low)


def as_numbers(values: Array) -> Array:
    return values if values.dtype.kind in "iu" and values.itemsize == 8 else widen(values)
