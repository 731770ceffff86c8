"""How much of its tolerance one call used, and what else that tolerance would have let through."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._core.dtypes import Array, widen
from .._core.findings import LOOSE_ERROR, RTOLS
from .elements import Block, Rule
from .misses import matrix_shape

_HEADROOM = 1.7  # a suggestion leaves the worst error under 60% of the tolerance
_COLUMN = np.array(RTOLS)[:, None]
_HEAT = (24, 48)


@dataclass
class Margin:
    """Gathered over all the arrays of one call."""

    used: float = 0.0
    failed: bool = False
    arrays: int = 0
    elements: int = 0  # those expected to be something other than NaN
    largest: float = 0.0  # of the finite expected magnitudes
    eps: float = 0.0
    zeros_pass: bool = True
    loose_error_passes: bool = True
    needed_atols: Array = field(default_factory=lambda: np.zeros(len(RTOLS)))
    tolerance: str = ""
    heat: list[list[float]] | None = None  # for the first failing array: the worst error of each region
    place: dict[str, Any] | None = None  # where a failure began, in plain values

    @property
    def vacuous(self) -> bool:
        return (self.zeros_pass and self.largest > 0) or (self.arrays > 0 and not self.elements)

    @property
    def loose(self) -> bool:
        return self.loose_error_passes and self.largest > 0

    def add(self, blocks: Iterable[Block], rule: Rule, shape: tuple[int, ...], passed: bool) -> None:
        self.arrays += 1
        self.eps = max(self.eps, rule.dtype.eps)
        ulps = rule.tolerance.ulps
        rows, columns = matrix_shape(shape)
        heat = None if passed or self.heat else np.zeros((min(rows, _HEAT[0]), min(columns, _HEAT[1])))
        position, used = 0, 0.0
        for block in blocks:
            error, allowed = block.error.ravel(), block.allowed.ravel()
            ratio = np.where(error > 0, error / allowed, 0)
            used = max(used, float(ratio.max()))
            if heat is not None:
                row, column = np.divmod(np.arange(position, position + ratio.size), columns)
                np.maximum.at(heat, (row * len(heat) // rows, column * heat.shape[1] // columns), ratio)
            position += ratio.size
            expected = widen(block.expected.ravel())
            self.elements += expected.size
            if block.finite is not None:
                self.elements -= int(np.isnan(expected).sum())
                finite = block.finite.ravel()
                self.zeros_pass &= bool(np.isfinite(expected).all())
                expected, error, allowed = expected[finite], error[finite], allowed[finite]
            if ulps is not None:
                step = np.maximum(np.abs(expected) * rule.dtype.eps, rule.dtype.subnormal or 1)
                error, allowed = error * step, allowed * step
            self._add_finite(np.abs(expected), error, allowed)
        if used >= self.used:
            self.used = used
            self.tolerance = f"rtol={rule.tolerance.rtol:g}, atol={rule.atol:.3g}" if ulps is None else f"{ulps=:g}"
        if heat is not None:
            self.heat = np.minimum(heat, 1e30).tolist()

    def _add_finite(self, magnitude: Array, error: Array, allowed: Array) -> None:
        if not magnitude.size:
            return
        self.largest = max(self.largest, float(magnitude.max()))
        if self.loose_error_passes:
            self.loose_error_passes = bool((LOOSE_ERROR * magnitude <= allowed).all())
        self.zeros_pass = self.zeros_pass and self.loose_error_passes and bool((magnitude <= allowed).all())
        if 0 < error.max() < math.inf:
            needed = (_HEADROOM * error - _COLUMN * magnitude).max(axis=1)
            self.needed_atols = np.maximum(self.needed_atols, needed.astype(np.float64))
