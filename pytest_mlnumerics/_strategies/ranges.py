"""The values of a dtype that lie within bounds, numbered in order."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.dtypes import Array, DType


@dataclass(frozen=True)
class Range:
    """The finite values of a real `dtype` whose ranks run from `first` to `last`. Both zeros have one rank."""

    dtype: DType
    first: int
    last: int

    @classmethod
    def within(cls, dtype: DType, low: Any, high: Any, exclude_low: bool, exclude_high: bool) -> Range:
        """Bounds are rounded inward. It is empty, with a `count` below 1, if no value lies between."""
        whole = cls(dtype, *_limits(dtype))
        first = whole.first if low is None else whole._inward(low, exclude_low, 1)
        last = whole.last if high is None else whole._inward(high, exclude_high, -1)
        return cls(dtype, first, last)

    @property
    def count(self) -> int:
        return self.last - self.first + 1

    @functools.cached_property
    def low(self) -> Any:
        return self._value(self.first)

    @functools.cached_property
    def high(self) -> Any:
        return self._value(self.last)

    def values(self, ranks: Array) -> Array:
        if not self.dtype.inexact:
            return ranks.astype(self.dtype.numpy)
        if self.dtype.numpy.itemsize <= 2:
            return _table(self.dtype)[ranks].astype(self.dtype.numpy)
        magnitudes = np.abs(ranks).astype(f"i{self.dtype.numpy.itemsize}").view(self.dtype.numpy)
        return np.where(ranks < 0, -magnitudes, magnitudes)

    def ranks(self, values: Array) -> Array:
        if not self.dtype.inexact:
            return values.astype(self.rank_type)
        if self.dtype.numpy.itemsize <= 2:
            return np.searchsorted(_table(self.dtype), values.astype(np.float64))
        magnitudes = np.abs(values).view(f"i{values.itemsize}").astype(np.int64)
        return np.where(values < 0, -magnitudes, magnitudes)

    @property
    def rank_type(self) -> Any:
        return np.uint64 if self.dtype.name == "uint64" else np.int64

    def without_subnormal_ends(self) -> Range:
        """Where subnormals are flushed, a bound just off zero would let in what counts as zero."""
        normal = self.dtype.smallest_normal
        low = normal if 0 < self.low < normal else 0 if -normal < self.low < 0 else self.low
        high = -normal if -normal < self.high < 0 else 0 if 0 < self.high < normal else self.high
        return Range.within(self.dtype, low, high, False, False)

    def _value(self, rank: int) -> Any:
        return float(self.values(np.array([rank]))[0]) if self.dtype.inexact else rank

    def _inward(self, bound: Any, exclude: bool, step: int) -> int:
        start, end = (self.first, self.last)[::step]
        if bound * step < self._value(start) * step:
            return start
        if bound * step > self._value(end) * step:
            return end + step
        if not self.dtype.inexact:
            nearest = math.ceil(bound) if step > 0 else math.floor(bound)
            return int(nearest + step * (exclude and nearest == bound))
        rank = int(self.ranks(np.array([float(bound)]).astype(self.dtype.numpy))[0])
        # A framework compares with the rounded bound, so an excluded bound excludes its nearest value too.
        return rank + step * (exclude or self._value(rank) * step < bound * step)


def _limits(dtype: DType) -> tuple[int, int]:
    if not dtype.inexact:
        bits = 1 if dtype.name == "bool" else int(dtype.name.lstrip("uint"))
        return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype.name.startswith("int") else (0, (1 << bits) - 1)
    if dtype.numpy.itemsize <= 2:
        return 0, _table(dtype).size - 1
    last = int(np.array(dtype.largest, dtype.numpy).view(f"i{dtype.numpy.itemsize}"))
    return -last, last


def every_value(dtype: DType) -> Array:
    """Of a narrow dtype, those that are finite, in order. If it has two zeros, the negative one comes first."""
    size = dtype.numpy.itemsize
    bits = {"float4": 4, "float6": 6}.get(dtype.name[:6], 8 * size)
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << bits).astype(f"u{size}").view(dtype.numpy)
        wide = values.astype(np.float64)
    order = np.lexsort((~np.signbit(wide), wide))
    return values[order[np.isfinite(wide[order])]]


@functools.cache
def _table(dtype: DType) -> Array:
    """The same in float64, with one zero."""
    return np.unique(every_value(dtype).astype(np.float64) + 0.0)
