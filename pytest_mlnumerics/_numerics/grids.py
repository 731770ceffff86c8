"""The levels of a quantised format, and the blocks of an array that share a scale."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.arguments import unknown
from .._core.dtypes import NARROW_FLOATS, Array, as_dtype

FORMATS = ("int8", "uint8", "int4", "uint4", "int2", "uint2", *(x for x in NARROW_FLOATS if "e8m0" not in x))


def format_name(spelling: Any) -> str:
    """Of a name or a dtype. torch's packed float4 stands for its elements."""
    name = str(spelling).strip().lower().rpartition(".")[2].removesuffix("_x2")
    try:
        name = as_dtype(name if isinstance(spelling, str) or "torch" in str(spelling) else spelling).name
    except (TypeError, ValueError):
        name = ""
    if name not in FORMATS:
        raise ValueError(unknown("format", spelling, FORMATS))
    return name


def levels_of(name: str) -> Array:
    """The format's finite values in ascending order, as float64."""
    with np.errstate(invalid="ignore"):
        values = np.arange(2 ** _bits(name), dtype=np.uint8).view(as_dtype(name).numpy).astype(np.float64)
    return np.unique(values[np.isfinite(values)]) + 0.0


def _bits(name: str) -> int:
    return int(name.partition("_")[0][-1])


def neighbours(levels: Array, targets: Array) -> tuple[Array, Array]:
    """The levels below and above each target. Beyond the ends both are the last level."""
    above = np.searchsorted(levels, targets)
    return levels[np.maximum(above - 1, 0)], levels[np.minimum(above, levels.size - 1)]


def nearest(levels: Array, targets: Array) -> Array:
    below, above = neighbours(levels, targets)
    return np.where(targets - below < above - targets, below, above)


def checked_block(block: Any) -> int | tuple[int, ...] | None:
    sides = block if isinstance(block, tuple | list) else [] if block is None else [block]
    if any(isinstance(side, bool) or not isinstance(side, numbers.Integral) or int(side) < 1 for side in sides):
        raise ValueError(f"block must be None, a positive int, or a shape such as (128, 128), not {block!r}")
    return None if block is None else tuple(map(int, block)) if isinstance(block, tuple | list) else int(block)


@dataclass(frozen=True)
class Blocks:
    """The last block along an axis may be short."""

    shape: tuple[int, ...]  # of the array
    sides: tuple[int, ...]  # of one block

    @classmethod
    def of(cls, shape: tuple[int, ...], block: int | tuple[int, ...] | None) -> Blocks:
        """An int, or a shape with fewer axes, is for the last axes."""
        sides = shape if block is None else (block,)[: len(shape)] if isinstance(block, int) else block
        if len(sides) > len(shape):
            raise ValueError(f"block {block} has more axes than the shape {shape}")
        sides = (1,) * (len(shape) - len(sides)) + sides
        return cls(shape, tuple(max(1, min(side, size)) for side, size in zip(sides, shape, strict=True)))

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along each axis."""
        return tuple(-(-size // side) for size, side in zip(self.shape, self.sides, strict=True))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def reduced(self, operation: np.ufunc, values: Array) -> Array:
        """One value for each block."""
        for axis, (size, side) in reversed(list(enumerate(zip(self.shape, self.sides, strict=True)))):
            values = operation.reduceat(values, np.arange(0, size, side), axis) if side > 1 else values
        return values

    def spread(self, values: Array) -> Array:
        """Each block's value for each of its elements."""
        for axis, (size, side) in enumerate(zip(self.shape, self.sides, strict=True)):
            values = values.take(np.arange(size) // side, axis)
        return values

    def one_in_each(self, ranks: Array) -> Array:
        """A mask of the element with the highest rank in each block. No two ranks are equal."""
        return np.asarray(ranks == self.spread(self.reduced(np.maximum, ranks)))

    def holding(self, element: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(index // side for index, side in zip(element, self.sides, strict=True))
