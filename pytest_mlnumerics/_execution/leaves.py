"""One array that goes into a program or comes out of it, and how a user selects some by name."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .._backends import NUMPY, owner
from .._backends.protocols import Arrays
from .._core.dtypes import FLOAT64, Array, DType, as_dtype, coarser
from .._core.layouts import Layout

Selectors: TypeAlias = Sequence[int | str] | int | str | None


@dataclass(frozen=True, eq=False)
class Leaf:
    name: str
    values: Array  # in `dtype`, and never written
    dtype: DType
    backend: Arrays = NUMPY
    device: str | None = None
    layout: Layout | None = None
    placement: Any = None
    role: str = "argument"  # or "parameter", "buffer", "vector" (of a JVP or a VJP), or for a Python float "number"
    checked: bool = False  # whether it is differentiated
    tracked: bool = False  # whether the caller's own array asks for a gradient
    original: Any = None  # that array, unless the leaf differs from it

    @classmethod
    def of(cls, name: str, array: Any, **fields: Any) -> Leaf:
        """With a copy of the values, which a later call cannot change."""
        backend = owner(array) or NUMPY
        dtype, device = backend.describe(array)
        values = backend.to_numpy(array)
        values = np.array(values, order="C") if backend.has_layouts else values.copy()
        return cls(
            name, values, dtype or as_dtype(values.dtype), backend, device, None, backend.placement(array), **fields
        )

    def described(self, precision: DType | None = None) -> str:
        layout = f" with strides {self.layout.strides} at offset {self.layout.offset}" if self.layout else ""
        return f"{self.name}: {self.dtype.in_precision(precision)} {self.values.shape}{layout}"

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


def same_bits(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    bits = f"u{min(first.itemsize, 8)}"
    left, right = (np.ascontiguousarray(x).reshape(-1).view(bits) for x in (first, second))
    return np.array_equal(left, right)


def differing_bits(found: Leaf, expected: Leaf, name: str | None = None) -> str | None:
    """Says which elements differ, unless none does. Any NaN is as good as another."""
    left, right, name = found.values, expected.values, name or expected.name
    if same_bits(left, right):
        return None
    if left.shape != right.shape or left.dtype != right.dtype:
        return f"{name} is {found.dtype} {left.shape}, not {expected.dtype} {right.shape}"
    differing = np.argwhere(np.atleast_1d((left != right) & ((left == left) | (right == right))))
    if not len(differing):
        return None
    first = tuple(map(int, differing[0]))
    new, old = (np.atleast_1d(side)[first] for side in (left, right))
    return f"{len(differing):,} of {left.size:,} elements of {name} change, first {list(first)} from {old} to {new}"


def selected(keyword: str, selectors: Any, names: Sequence[str]) -> set[str]:
    """The `names` that `selectors` pick: by position in args, by name, or by the name of a parent."""
    found: set[str] = set()
    for selector in [selectors] if isinstance(selectors, int | str) else selectors:
        if isinstance(selector, bool) or not isinstance(selector, int | str):
            raise TypeError(f"{keyword} takes positions in args, and names such as 'args[0]', not {selector!r}")
        parent = f"args[{selector}]" if isinstance(selector, int) else " ".join(selector.split()).replace('"', "'")
        picked = {name for name in names if name == parent or name.startswith(tuple(parent + c for c in ".[ "))}
        if not picked:
            known = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
            raise ValueError(f"{keyword}={selector!r} selects nothing. There are: {known or 'none'}")
        found |= picked
    return found
