"""How much of its tolerance one call used, and what else that tolerance would have let through."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._backends.protocols import View
from .._core.audit_limits import HEADROOM, LOOSE_ERROR, RTOLS
from .._core.dtypes import Array, widen
from .elements import Rule, compared_blocks
from .misses import matrix_shape

_COLUMN = np.array(RTOLS)[:, None]
_HEAT = (24, 48)


@dataclass
class Margin:
    """Gathered over all the arrays of one call."""

    used: float = 0.0
    failed: bool = False
    arrays: int = 0
    elements: int = 0  # those expected to be something other than NaN
    magnitude: float = math.inf  # the least, over the arrays that are not zero, of the largest finite expected value
    eps: float = 0.0
    zeros_pass: bool = False  # in place of some array that is not zero
    loose_error_passes: bool = False  # likewise
    has_only_nan: bool = False  # some expected array
    flaw: str | None = None  # why no tolerance could make this call check anything
    needed_atols: Array = field(default_factory=lambda: np.zeros(len(RTOLS)))
    tolerance: str = ""
    heat: list[list[float]] | None = None  # for the first failing array: the worst error of each region
    place: dict[str, Any] | None = None  # where a failure began, in plain values
    is_aliased: bool = False  # whether an array faces its own memory
    largest: float = 0.0  # of all finite expected values
    least_rtol: float = math.inf  # over the arrays
    least_atol: float = math.inf
    written: dict[str, Any] = field(default_factory=dict)  # the tolerances that the call was given, by keyword
    # Without those: the share of the default that would be used, if that was tried, and whether it allows more.
    default_used: float | None = None
    default_is_looser: bool = False

    def note_written(self, **tolerances: Any) -> None:
        self.written = {name: value for name, value in tolerances.items() if value is not None}

    def try_default(self, actual: View, expected: View, rule: Rule, default: Rule) -> None:
        for block in compared_blocks(actual, expected, default):
            used = float(np.where(block.error > 0, block.error / block.allowed, 0).max())
            self.default_used = max(self.default_used or 0.0, used)
            values = widen(block.expected)
            given, without = (each.allowed(values) * each.unit(values) for each in (rule, default))
            self.default_is_looser |= bool((without > given).any())

    @property
    def vacuous(self) -> bool:
        return bool(self.flaw or self.zeros_pass or self.has_only_nan)

    @property
    def is_empty(self) -> bool:
        return bool(self.arrays and not self.elements and not self.vacuous)

    def add(self, actual: View, expected: View, rule: Rule, passed: bool, extra: Array | None = None) -> None:
        """Each array is judged by itself, so that a large one does not hide a small one beside it."""
        self.arrays += 1
        self.is_aliased |= _is_same_memory(actual.data, expected.data)
        self.least_rtol, self.least_atol = min(self.least_rtol, rule.tolerance.rtol), min(self.least_atol, rule.atol)
        self.eps = max(self.eps, rule.dtype.eps)
        ulps = rule.tolerance.ulps
        rows, columns = matrix_shape(expected.shape)
        heat = None if passed or self.heat else np.zeros((min(rows, _HEAT[0]), min(columns, _HEAT[1])))
        position, used, largest, elements = 0, 0.0, 0.0, 0
        zeros_pass = loose_error_passes = True
        for block in compared_blocks(actual, expected, rule, extra):
            error, allowed = block.error.ravel(), block.allowed.ravel()
            ratio = np.where(error > 0, error / allowed, 0)
            used = max(used, float(ratio.max()))
            if heat is not None:
                row, column = np.divmod(np.arange(position, position + ratio.size), columns)
                np.maximum.at(heat, (row * len(heat) // rows, column * heat.shape[1] // columns), ratio)
            position += ratio.size
            size = np.abs(widen(block.expected.ravel()))
            elements += size.size
            if block.finite is not None:
                elements -= int(np.isnan(size).sum())
                finite = block.finite.ravel()
                zeros_pass &= bool(np.isfinite(size).all())
                size, error, allowed = size[finite], error[finite], allowed[finite]
            if ulps is not None:
                step = np.maximum(size * rule.dtype.eps, rule.dtype.subnormal or 1)
                error, allowed = error * step, allowed * step
            largest = max(largest, float(size.max(initial=0)))
            loose_error_passes = loose_error_passes and bool((LOOSE_ERROR * size <= allowed).all())
            zeros_pass = zeros_pass and loose_error_passes and bool((size <= allowed).all())
            if 0 < error.max(initial=0) < math.inf:
                needed = (HEADROOM * error - _COLUMN * size).max(axis=1)
                self.needed_atols = np.maximum(self.needed_atols, needed.astype(np.float64))
        self.elements += elements
        self.has_only_nan |= not elements
        if largest:
            self.magnitude, self.largest = min(self.magnitude, largest), max(self.largest, largest)
            self.zeros_pass |= zeros_pass
            self.loose_error_passes |= loose_error_passes
        if used >= self.used:
            self.used = used
            self.tolerance = f"rtol={rule.tolerance.rtol:g}, atol={rule.atol:.3g}" if ulps is None else f"{ulps=:g}"
        if heat is not None:
            self.heat = np.minimum(heat, 1e30).tolist()


def _is_same_memory(actual: Any, expected: Any) -> bool:
    """Arrays that nothing can write, as JAX's, are left out: for those, the same memory proves that nothing changed."""
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        # In this order, since NumPy may warn when it is asked whether a broadcast array is writeable.
        return actual.__array_interface__ == expected.__array_interface__ and actual.flags.writeable
    if isinstance(actual, np.ndarray) or isinstance(expected, np.ndarray):
        return False
    first, second = ((x.data_ptr(), x.stride(), x.dtype, x.device) for x in (actual, expected))
    return first == second
