"""The NumPy backend. Its storage also serves every other array that lies in host memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.blocks import blocks, memory_order, sample_positions
from .._core.dtypes import BOOL, Array, DType, as_dtype, widen
from .._core.layouts import Layout
from .._core.trees import Node
from .protocols import Arrays, Autodiff, Flat, View

_BLOCK = 1 << 16  # two inputs and two buffers of float32 stay in a 1 MB cache


class HostStorage:
    def host(self, data: Array) -> Array:
        return data

    def computable(self, data: Array) -> Array:
        return data if data.dtype.char == "f" else widen(data)

    def take(self, data: Array, positions: Array | None = None) -> Array:
        return data.flat[sample_positions(data.size) if positions is None else positions]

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


class NumpyArrays(Arrays):
    name = "numpy"

    def view(self, array: Any) -> View:
        if not array.dtype.itemsize:  # JAX's float0, the tangent of an integer, has only a shape
            return View(np.zeros(array.shape, bool), HOST, BOOL, array.shape, "numpy", label="float0")
        mask = None
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                mask = np.ma.getmaskarray(array)
                array = np.where(mask, np.zeros((), array.dtype), array.data)
            array = self.to_numpy(array)
        return View(array, HOST, as_dtype(array.dtype), array.shape, "numpy", "cpu", None, mask)

    def describe(self, array: Any) -> tuple[DType | None, str]:
        plain = array.dtype.itemsize and (type(array) is np.ndarray or isinstance(array, np.generic))
        return as_dtype(array.dtype) if plain else None, "cpu"

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array.toarray() if hasattr(array, "toarray") else array)

    def from_numpy(self, values: Array, device: str = "cpu", layout: Layout | None = None) -> Array:
        if device != "cpu":
            raise ValueError(f"NumPy has no device {device!r}; use 'cpu', or another framework")
        return np.array(values, order="C") if layout is None else layout.view(layout.fill(values))

    def dtype_object(self, dtype: DType) -> Any:
        if dtype.numpy.name != dtype.name:
            raise ValueError(f"NumPy has no {dtype}; use {dtype.numpy.name}")
        return dtype.numpy

    def literal(self, values: str, dtype: DType, device: str) -> str:
        return f"np.array({values}, dtype={dtype.name!r})"

    def layout(self, array: Any) -> Layout | None:
        if array.flags.c_contiguous or any(s < 0 or s % array.itemsize for s in array.strides):
            return None
        return Layout(array.shape, tuple(stride // array.itemsize for stride in array.strides))

    def open(self, value: Any) -> Node | None:
        """Arrays of objects, strings, dates or records are containers of their items."""
        if not isinstance(value, np.ndarray):
            return None
        keys = value.dtype.names or list(np.ndindex(value.shape))

        def rebuild(items: list[Any]) -> Array:
            clone = value.copy()
            for key, item in zip(keys, items, strict=True):
                clone[key] = item
            return clone

        return Node("ndarray", {key: value[key] for key in keys}, rebuild, static=value.shape)


class NoAutodiff(Autodiff):
    differentiates_numbers = True

    def vjp(self, function: Flat, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        raise NotImplementedError("NumPy cannot differentiate")

    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        raise NotImplementedError("NumPy cannot differentiate")

    def lacks_mode(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError)

    def is_differentiable(self, output: Any) -> bool:
        return False


HOST = HostStorage()
ARRAYS = NumpyArrays()
AUTODIFF = NoAutodiff()
