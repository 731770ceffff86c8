"""One array that goes into a program or comes out of it, and how a user selects some by name."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from .._backends import NUMPY, owner
from .._backends.numpy.storage import HOST
from .._backends.protocols import Arrays, Storage, View
from .._core.dtypes import FLOAT32, FLOAT64, Array, DType, as_dtype, coarser
from .._core.layouts import Layout

Selectors: TypeAlias = Sequence[int | str] | int | str | None


@dataclass(frozen=True, eq=False)
class Leaf:
    name: str
    data: Any  # never written. It is a NumPy array, except for a large result on an accelerator
    dtype: DType
    backend: Arrays = NUMPY
    device: str | None = None
    layout: Layout | None = None
    placement: Any = None
    role: str = "argument"  # or "parameter", "buffer", "vector" (of a JVP or a VJP), or for a Python float "number"
    checked: bool = False  # whether it is differentiated
    tracked: bool = False  # whether the caller's own array asks for a gradient
    original: Any = None  # the caller's own array, unless the leaf differs from it

    @classmethod
    def of(cls, name: str, array: Any, **fields: Any) -> Leaf:
        """With a copy of the values on the host, which a later call cannot change."""
        backend = owner(array) or NUMPY
        dtype, device = backend.describe(array)
        values = backend.to_numpy(array)
        values = np.array(values, order="C") if backend.has_layouts else values.copy()
        dtype = dtype or as_dtype(values.dtype)
        return cls(name, values, dtype, backend, device, placement=backend.placement(array), **fields)

    @classmethod
    def of_result(cls, name: str, array: Any, **fields: Any) -> Leaf:
        """As `of`, except that a large array on an accelerator is copied there."""
        backend = owner(array) or NUMPY
        dtype, device = backend.describe(array)
        if dtype is None or not backend.stays_on_device(array):
            return cls.of(name, array, **fields)
        return cls(name, backend.snapshot(array), dtype, backend, device, **fields)

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.data, np.ndarray | np.generic)

    @property
    def storage(self) -> Storage:
        """The operations that run where `data` lies."""
        return HOST if self.is_on_host else self.backend.device_storage

    @functools.cached_property
    def values(self) -> Array:
        """All of the data in NumPy. A passing comparison does not ask a result on an accelerator for this."""
        values: Array = self.data if self.is_on_host else self.backend.to_numpy(self.data)
        return values

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def size(self) -> int:
        return int(self.data.size if self.is_on_host else self.data.numel())

    def computable(self) -> Any:
        """The data where it lies, with 16-bit floats as float32."""
        return self.storage.cast(self.data, self.dtype.in_precision(FLOAT32))

    def take(self, positions: Array) -> Array:
        """The elements at some row-major positions, in NumPy."""
        if self.is_on_host:
            return np.asarray(self.data.reshape(-1)[positions])
        return self.backend.to_numpy(self.storage.take(self.data, positions))

    def cast(self, dtype: DType) -> Leaf:
        return replace(self, data=self.storage.cast(self.data, dtype), dtype=dtype)

    def on_host(self) -> Leaf:
        return self if self.is_on_host else replace(self, data=self.values)

    def beside(self, other: Leaf) -> Leaf:
        """The same values where those of `other` lie, so that the two can be combined."""
        if other.is_on_host:
            return self.on_host()
        if not self.is_on_host and self.device == other.device:
            return self
        moved = other.backend.from_numpy(self.values, other.device or "cpu")
        return replace(self, data=moved, backend=other.backend, device=other.device)

    def view(self, framework: str | None = None) -> View:
        """As the comparisons of `_compare` take it."""
        framework = self.backend.name if framework is None else framework
        return View(self.data, self.storage, self.dtype, self.shape, framework, self.device or "cpu")

    def described(self, precision: DType | None = None) -> str:
        layout = f" with strides {self.layout.strides} at offset {self.layout.offset}" if self.layout else ""
        return f"{self.name}: {self.dtype.in_precision(precision)} {self.shape}{layout}"

    def array(
        self, backend: Arrays, values: Array, precision: DType | None = None, layout: Layout | None = None
    ) -> Any:
        """`values` as a new array like this one."""
        if self.role == "number":
            return backend.from_number(values.item())
        is_copied = layout is not None and backend is self.backend and backend.has_layouts  # as it is laid out
        stored = np.asarray(values).astype(self.dtype.in_precision(precision).numpy, order="C", copy=not is_copied)
        if backend is not self.backend:
            return backend.adopt(stored, None)
        return backend.adopt(stored, self.device, layout, self.placement)


def coarsest(leaves: Iterable[Leaf]) -> DType:
    """The dtype whose rounding may reach whatever is computed from or into `leaves`."""
    return functools.reduce(coarser, (leaf.dtype for leaf in leaves), FLOAT64).part


def selected(keyword: str, selectors: Any, names: Sequence[str]) -> set[str]:
    """The `names` that `selectors` pick: by position in args, by name, or by the name of a parent."""
    chosen: set[str] = set()
    for selector in [selectors] if isinstance(selectors, int | str) else selectors:
        if isinstance(selector, bool) or not isinstance(selector, int | str):
            raise TypeError(f"{keyword} takes positions in args, and names such as 'args[0]', not {selector!r}")
        parent = f"args[{selector}]" if isinstance(selector, int) else " ".join(selector.split()).replace('"', "'")
        picked = {name for name in names if name == parent or name.startswith(tuple(parent + c for c in ".[ "))}
        if not picked:
            known = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
            raise ValueError(f"{keyword}={selector!r} selects nothing. There are: {known or 'none'}")
        chosen |= picked
    return chosen
