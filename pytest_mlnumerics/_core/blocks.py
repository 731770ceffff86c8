"""Ways to visit a large array a little at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from .dtypes import Array

SAMPLE = 4096
Index = tuple[slice, ...]


def blocks(shape: Sequence[int], limit: int, also_along: int | None = None) -> Iterator[Index]:
    """Slices of at most `limit` elements that cover `shape`, each the next run in row-major order.

    With `also_along` they are tiles instead, which are long on that axis too.
    """
    extents = [1] * len(shape)
    if also_along is not None:
        extents[also_along] = min(shape[also_along], math.isqrt(limit))
        limit //= extents[also_along]
    for axis in reversed(range(len(shape))):
        if axis != also_along:
            extents[axis] = max(1, min(shape[axis], limit))
            limit //= extents[axis]
    runs = (
        [slice(start, start + extent) for start in range(0, side, extent)]
        for side, extent in zip(shape, extents, strict=True)
    )
    return itertools.product(*runs)


def memory_order(
    shape: Sequence[int], strides: Sequence[int], other_strides: Sequence[int]
) -> tuple[list[int], int | None]:
    """The axes that walk one array as it lies in memory, and where the other's fastest axis is, if not last."""
    axes = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
    moving = [axis for axis in axes if shape[axis] > 1 and other_strides[axis]]
    fastest = min(moving, key=lambda axis: abs(other_strides[axis]), default=axes[-1])
    return axes, None if fastest == axes[-1] else axes.index(fastest)


@functools.lru_cache(maxsize=32)
def sample_positions(size: int) -> Array:
    """Up to SAMPLE flat positions, one from each equal stretch. Irregular, so that no stride hides from them."""
    if size <= SAMPLE:
        return np.arange(size)
    edges = np.linspace(0, size, SAMPLE + 1).astype(np.int64)
    offsets = (np.arange(SAMPLE) * 0.6180339887498949) % 1
    positions: Array = edges[:-1] + (offsets * np.diff(edges)).astype(np.int64)
    return positions
