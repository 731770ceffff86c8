"""Views and builds NumPy arrays."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.dtypes import BOOL, Array, DType, as_dtype
from ..._core.layouts import Layout
from ..._core.trees import Node
from ..protocols import Arrays, View
from .storage import HOST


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

    def adopt(self, values: Array, device: str | None, layout: Layout | None = None, placement: Any = None) -> Array:
        return values if layout is None else layout.view(layout.fill(values))

    def replicas(self, arrays: Sequence[Any]) -> list[Any]:
        copies: dict[int, Array] = {}

        def replica(array: Any) -> Any:
            base = array if getattr(array, "base", None) is None else array.base
            if type(array) is not np.ndarray or type(base) is not np.ndarray or not (base.flags.forc and array.size):
                return copy.deepcopy(array)
            if id(base) not in copies:
                copies[id(base)] = base.flatten("K").view(np.uint8)
            offset = array.ctypes.data - base.ctypes.data
            return np.ndarray(array.shape, array.dtype, copies[id(base)], offset, array.strides)

        return list(map(replica, arrays))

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


ARRAYS = NumpyArrays()
