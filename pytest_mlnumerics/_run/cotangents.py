"""Draws the incoming gradients of a backward pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._core.dtypes import Array, DType, as_dtype
from .elements import non_finite_positions
from .leaves import Leaf

# A large array is picked from a table of this many random values. That takes a fraction of the time of drawing each.
_TABLE_SIZE = 1024


def random_factors(rng: np.random.Generator, like: Array) -> Array:
    """Random signs, with sizes from 0.5 to 2: never so small that they hide an element."""
    return _factors(rng, like.shape, as_dtype("complex128" if like.dtype.kind == "c" else "float64"), positive=0.5)


def cotangents_of(outputs: Mapping[str, Leaf], seed: int | np.random.Generator) -> dict[str, Leaf]:
    """They have both signs, so that little cancels, and a mean, so that a lost sum over a wide row shows.

    The cotangent of an element that is not finite is zero.
    """
    rng = np.random.default_rng(seed)
    cotangents = {}
    for name, output in outputs.items():
        values = _factors(rng, output.shape, output.dtype, positive=0.75)
        values.reshape(-1)[non_finite_positions(output)] = 0
        role = "number" if output.role == "number" else "vector"
        cotangents[name] = replace(output, data=values, role=role, layout=None)
    return cotangents


def _factors(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType, positive: float) -> Array:
    """`positive` is the share of the factors that are above zero."""
    size = math.prod(shape)
    draws = rng.random((1 + dtype.is_complex, min(size, _TABLE_SIZE)))
    parts = np.where(draws < positive, 0.5 + 1.5 * draws / positive, 1.5 * (draws - 1) / (1 - positive) - 0.5)
    table = dtype.store(parts[0] + 1j * parts[1] if dtype.is_complex else parts[0])
    if size > _TABLE_SIZE:
        table = table[rng.integers(0, _TABLE_SIZE, size, np.uint16)]
    return table.reshape(shape)
