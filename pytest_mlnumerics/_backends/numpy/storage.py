"""Screens arrays that lie in host memory, whichever framework made them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.blocks import SAMPLE, blocks, memory_order, sample_positions
from ..._core.dtypes import Array, DType, widen

_BLOCK = 1 << 16  # two inputs and two buffers of float32 stay in a 1 MB cache


class HostStorage:
    xp: Any = np

    def cast(self, data: Array, dtype: DType) -> Array:
        return dtype.store(data)

    def positions(self, mask: Array, *, sampled: bool = False) -> Array:
        positions = np.flatnonzero(mask)
        return positions[sample_positions(positions.size)] if sampled else positions

    def sum_of_squares(self, data: Array) -> float:
        return float(np.einsum("i,i", data, data, dtype=np.float64))

    def row_norms(self, rows: Array) -> Array:
        norms: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
        return norms

    def host(self, data: Array) -> Array:
        return data

    def computable(self, data: Array) -> Array:
        return data if data.dtype.char == "f" else widen(data)

    def take(self, data: Array, positions: Array | None = None) -> Array:
        if positions is None:
            return data.ravel() if data.size <= SAMPLE else data.flat[sample_positions(data.size)]
        return data.flat[positions]

    def sort(self, parts: Sequence[Array]) -> Array:
        values = np.concatenate(parts)
        values.sort()
        return values

    def excess(self, actual: Array, expected: Array, rtol: float, equal_nan: bool) -> float:
        if actual.size <= _BLOCK:
            if not actual.ndim:
                actual, expected = actual[None], expected[None]
            return _block_excess(actual, expected, rtol, equal_nan)
        axes, also_along = memory_order(expected.shape, expected.strides, actual.strides)
        actual, expected = actual.transpose(axes), expected.transpose(axes)
        buffers = np.empty((2, _BLOCK), np.result_type(_unpacked(actual[:0]), _unpacked(expected[:0])))
        worst = -math.inf
        for index in blocks(actual.shape, _BLOCK, also_along):
            left, right = actual[index], expected[index]
            scratch = () if buffers.dtype.kind != "f" else buffers[:, : left.size].reshape(2, *left.shape)
            if also_along is not None:  # read the tile in its own order first, and transpose it in cache
                left = left.copy(order="K")
            excess = _block_excess(left, right, rtol, equal_nan, *scratch)
            if not excess < math.inf:
                return math.inf
            worst = max(worst, excess)
        return worst


def _unpacked(values: Array) -> Array:
    narrow = values.itemsize < 4 and values.dtype.kind not in "biu"
    return values.astype(np.float32) if narrow else values


def _block_excess(
    actual: Array, expected: Array, rtol: float, equal_nan: bool, error: Any = None, allowed: Any = None
) -> float:
    if expected.dtype.kind in "biu":
        return 0.0 if (actual == expected).all() else math.inf
    if actual.itemsize < 4 or expected.itemsize < 4:
        actual, expected = _unpacked(actual), _unpacked(expected)
    error = np.abs(np.subtract(actual, expected, error), error)
    allowed = np.abs(expected, allowed)
    allowed *= rtol
    error -= allowed
    # argmax finds a NaN first, and on a small array it costs a fraction of max.
    worst = float(error.item(error.argmax()) if error.size < 4096 else error.max())
    if worst != worst:
        error[actual == expected] = 0
        if equal_nan:
            error[np.isnan(actual) & np.isnan(expected)] = 0
        worst = float(error.max())
    return worst


HOST = HostStorage()
