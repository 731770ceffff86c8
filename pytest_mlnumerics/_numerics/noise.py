"""Estimates a function's rounding from a table of differences, as Moré and Wild do (docs/error-model.md)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._core.dtypes import FLOAT64, Array, finite_size

# Uneven, since even steps of nearly a whole number of ULPs all round alike, and show no noise.
_OFFSETS = (-47, -41, -28, -21, -10, 0)
_STEP = 2.0**-20 / 10  # of one offset: a fourth difference of anything smooth is then under 1e-20
_GRID = 4  # ULPs. Inputs on it stay exact across a power of two


def noise(evaluate: Callable[[Sequence[Array]], Array], values: Sequence[Array], rng: np.random.Generator) -> Array:
    """About one standard deviation of each output's rounding, for float64 `values`."""

    def on_grid(x: Array) -> Array:
        # Moves on a grid add up exactly, so that the inputs add no noise of their own.
        if x.dtype.kind == "c":
            return np.asarray(on_grid(x.real) + 1j * on_grid(x.imag))
        unit = np.ldexp(_GRID * FLOAT64.eps / 2, np.frexp(x)[1])
        moved = np.round(x * _STEP * rng.uniform(-1, 1, x.shape) / unit) * unit
        return np.where(np.isfinite(moved), moved, 0)

    centres, moves = [x + on_grid(x) for x in values], [on_grid(x) for x in values]
    runs = {t: evaluate([x + t * d for x, d in zip(centres, moves, strict=True)]) for t in _OFFSETS}

    def fourth_difference(offsets: Sequence[int]) -> Array:
        weights = {t: 1 / math.prod(t - other for other in offsets if other != t) for t in offsets}
        total = sum(weight * (runs[t] - runs[offsets[2]]) for t, weight in weights.items())
        return np.asarray(np.abs(total) / math.hypot(*weights.values()))

    return finite_size(np.fmax(fourth_difference(_OFFSETS[:-1]), fourth_difference(_OFFSETS[1:])))
