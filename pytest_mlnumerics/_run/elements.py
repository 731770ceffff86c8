"""Questions about the elements of leaves, which are answered where the data lie."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .._core.blocks import sample_positions
from .._core.dtypes import FLOAT32, FLOAT64, Array, finite_size, largest_finite, widen
from .._core.keys import Key
from .._core.messages import Message
from .._report.words.common import Difference
from .leaves import Leaf


def same_bits(first: Leaf, second: Leaf) -> bool:
    if not _stored_alike(first, second):
        return False
    if first.is_on_host and second.is_on_host:
        return np.array_equal(_bits(first.data), _bits(second.data))
    return not _differing(first, second).any()


def has_equal_values(first: Leaf, second: Leaf) -> bool:
    """Whatever their dtypes are. Any NaN equals any other."""
    if first.shape != second.shape:
        return False
    first, second = _together(first, second)
    return not _differing(replace(first, data=wide_data(first)), replace(second, data=wide_data(second))).any()


def differing_positions(first: Leaf, second: Leaf) -> Array:
    """The row-major positions at which two leaves of one shape differ. Any NaN equals any other."""
    storage = second.storage if first.is_on_host else first.storage
    return storage.positions(_differing(first, second))


def difference(key: Key, actual: Leaf, expected: Leaf) -> Message | None:
    """How `actual` differs from `expected`, unless they are equal."""
    if not _stored_alike(actual, expected):
        return Difference.DTYPE_OR_SHAPE(
            key=key,
            dtype=actual.dtype,
            shape=actual.shape,
            expected_dtype=expected.dtype,
            expected_shape=expected.shape,
        )
    if same_bits(actual, expected):
        return None
    positions = differing_positions(actual, expected)
    if not positions.size:
        return None
    index = [int(i) for i in np.unravel_index(positions[0], actual.shape or (1,))]
    old, new = expected.take(positions[:1])[0], actual.take(positions[:1])[0]
    return Difference.BITS(key=key, count=positions.size, size=actual.size, index=index, old=old, new=new)


def non_finite_positions(leaf: Leaf) -> Array:
    return leaf.storage.positions(~leaf.storage.xp.isfinite(leaf.data))


def has_nan(leaf: Leaf) -> bool:
    return bool(leaf.storage.xp.isnan(leaf.data).any())


def is_all_zero(leaf: Leaf) -> bool:
    return not leaf.data.any()


def zeros_like(leaf: Leaf) -> Leaf:
    return replace(leaf, data=leaf.storage.xp.zeros_like(leaf.data))


def scaled(leaf: Leaf, factor: float) -> Leaf:
    if factor == 1:
        return leaf
    return replace(leaf, data=leaf.storage.cast(leaf.computable() * factor, leaf.dtype))


def picked(leaf: Leaf, mask: Array) -> Leaf:
    """The entries that a mask over the first axes selects, along one axis."""
    return replace(leaf, data=leaf.data[np.ascontiguousarray(mask).copy()])


def wide_data(leaf: Leaf) -> Any:
    """The data where it lies, in the widest float dtype that its device has."""
    if leaf.is_on_host:
        return widen(leaf.data)
    return leaf.storage.cast(leaf.data, FLOAT64 if leaf.backend.has_float64(leaf.device) else FLOAT32)


def largest_finite_size(leaf: Leaf) -> float:
    if leaf.is_on_host:
        return largest_finite(widen(leaf.data))
    sizes = abs(wide_data(leaf))
    return _largest(leaf.storage.xp.where(sizes < math.inf, sizes, 0))


def largest_size(leaf: Leaf) -> float:
    """A NaN counts as infinite."""
    return _largest(abs(wide_data(leaf)))


def largest_distance(first: Leaf, second: Leaf) -> float:
    """Equal infinities and two NaNs are at a distance of 0, and a NaN and a number at an infinite one."""
    first, second = _together(first, second)
    distances = abs(wide_data(first) - wide_data(second))
    return _largest(first.storage.xp.where(_differing(first, second), distances, 0))


def rms_size(leaf: Leaf) -> float:
    """Over the usual sample of its finite elements."""
    return _rms(widen(leaf.take(sample_positions(leaf.size))))


def rms_distance(first: Leaf, second: Leaf) -> float:
    """Over the usual sample of the elements that are finite in both."""
    positions = sample_positions(first.size)
    return _rms(widen(first.take(positions)) - widen(second.take(positions)))


def shifted(leaf: Leaf, start: Leaf, end: Leaf) -> Leaf:
    """`leaf`, moved by as much as leads from `start` to `end` wherever both are finite. It is wide."""
    shift = wide_data(end.beside(leaf)) - wide_data(start.beside(leaf))
    xp = leaf.storage.xp
    return replace(leaf, data=wide_data(leaf) + xp.where(xp.isfinite(shift), shift, 0), dtype=leaf.dtype.widened)


def change(before: Leaf, after: Leaf) -> Leaf:
    """What a call added to an argument. An optimizer's step may be far under the tolerance of the weights.

    The data stay wide, since a small step would not survive rounding to `after`'s dtype.
    """
    step = wide_data(after) - wide_data(before.beside(after))
    xp = after.storage.xp
    return replace(after, data=xp.where(xp.isfinite(step), step, 0))


def _stored_alike(first: Leaf, second: Leaf) -> bool:
    """NumPy has no complex32, so an array that was built for such a leaf comes back as complex64."""
    return first.shape == second.shape and first.dtype.numpy == second.dtype.numpy


def _together(first: Leaf, second: Leaf) -> tuple[Leaf, Leaf]:
    if first.is_on_host:
        return first.beside(second), second
    return first, second.beside(first)


def _differing(first: Leaf, second: Leaf) -> Any:
    left, right = (leaf.data for leaf in _together(first, second))
    return (left != right) & ((left == left) | (right == right))


def _largest(sizes: Any) -> float:
    if not math.prod(sizes.shape):
        return 0.0
    largest = float(sizes.max())
    return math.inf if math.isnan(largest) else largest


def _rms(values: Array) -> float:
    sizes = finite_size(values)
    unit = sizes.max(initial=0)
    return float(unit * np.sqrt(np.mean((sizes / unit) ** 2))) if unit else 0.0


def _bits(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(f"u{min(values.itemsize, 8)}")
