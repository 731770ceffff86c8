"""One call of a quantiser, read into float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._backends import NUMPY, owner
from ..._core.dtypes import FLOAT16, FLOAT32, Array, DType, as_dtype, coarser
from ..._core.exceptions import call_user
from ..._core.layouts import Layout
from ..._numerics.grids import Blocks, nearest
from ..._run.checking import work_done
from ..._run.leaves import Leaf

_ROUNDINGS = 3  # of the scale, of its reciprocal and of the product. Each is half an eps


class WrongShapes(ValueError):
    """What the quantiser returned does not fit its input and the block."""


@dataclass(frozen=True)
class Quantized:
    x: Array
    values: Array
    scales: Array  # one for each block, as are the zero points
    zero_points: Array | None
    blocks: Blocks
    levels: Array
    dtype: DType  # of x
    scale_dtype: DType
    value_dtype: DType
    offsets: Array | None = None  # as they were returned, if the zero points stem from them
    offset_dtype: DType = FLOAT32

    @functools.cached_property
    def quotients(self) -> Array:
        """Zero where the scale is."""
        scales = self.blocks.spread(self.scales)
        return np.where(scales == 0, 0, self.x / scales)

    @functools.cached_property
    def targets(self) -> Array:
        """What each value would be without rounding."""
        return self.quotients if self.zero_points is None else self.quotients + self.blocks.spread(self.zero_points)

    @property
    def arithmetic(self) -> DType:
        """The dtype in which it may divide. A scale in float8 is only stored."""
        return coarser(coarser(self.dtype, FLOAT32), FLOAT32 if self.scale_dtype.is_narrow else self.scale_dtype)

    @functools.cached_property
    def is_power_of_two(self) -> Array:
        return np.asarray(np.abs(np.frexp(self.scales)[0]) == 0.5)

    @functools.cached_property
    def quotient_error(self) -> Array:
        """For each block, by what share rounding may move a quotient. A power of two divides exactly."""
        stored = 0 if self.scale_dtype.is_narrow else self.scale_dtype.subnormal / np.abs(self.scales)
        share = _ROUNDINGS * self.arithmetic.eps / 2 + stored
        # A scale in 16 bits may have been rounded to a power of two after it was used.
        return np.where(
            self.is_power_of_two, (self.arithmetic is self.scale_dtype) * self.arithmetic.eps / 2 + stored, share
        )

    @functools.cached_property
    def slack(self) -> Array:
        """How far rounding may move each target."""
        slack: Array = self.blocks.spread(self.quotient_error) * np.abs(self.quotients)
        if self.zero_points is None:
            return slack
        # A zero point that is no whole number stems from a minimum, which was rounded when it was stored.
        eps = coarser(self.arithmetic, self.offset_dtype).eps
        of_minimum = eps * np.abs(self.zero_points) * (self.zero_points % 1 != 0)
        return slack + self.arithmetic.eps / 2 * np.abs(self.targets) + self.blocks.spread(of_minimum)

    @functools.cached_property
    def chosen(self) -> Array:
        """The level that each value stands for, since a table may have been rounded to the values' dtype."""
        return nearest(self.levels, self.values)


@dataclass(frozen=True)
class Quantizer:
    function: Callable[[Any], Any]
    like: Leaf
    block: int | tuple[int, ...] | None
    levels: Array
    has_offsets: bool  # whether a third result is added to the scaled values, or is a zero point
    scale_dtype: DType | None = None  # if the scales are known to be rounded to less than they are returned in

    def __call__(self, x: Array, layout: Layout | None = None) -> Quantized:
        __tracebackhide__ = True
        x, blocks = self.like.dtype.store(x), Blocks.of(x.shape, self.block)
        work_done["calls"] += 1
        returned = call_user(self.function, self.like.array(self.like.backend, x, None, layout))
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            what = f"{len(returned)} results" if isinstance(returned, tuple | list) else type(returned).__name__
            raise WrongShapes(f"quantize must return (values, scales) or (values, scales, zero_points), not {what}")
        values, value_dtype = _read(returned[0])
        if values.shape != x.shape:
            raise WrongShapes(f"the values must be unpacked, in x's shape {x.shape}, and have shape {values.shape}")
        scales, scale_dtype = _per_block("scales", returned[1], blocks)
        dtypes = self.like.dtype, self.scale_dtype or scale_dtype, value_dtype
        quantized = Quantized(x.astype(np.float64), values, scales, None, blocks, self.levels, *dtypes)
        if len(returned) == 2 or returned[2] is None:
            if self.has_offsets:
                raise WrongShapes("with affine='offset', quantize must return (values, scales, offsets)")
            return quantized
        third, dtype = _per_block("zero_points", returned[2], blocks)
        if not self.has_offsets:
            return replace(quantized, zero_points=third)
        zero_points = np.where(scales == 0, 0 * third, -third / scales)
        return replace(quantized, zero_points=zero_points, offsets=third, offset_dtype=coarser(dtype, FLOAT32))


def rounded_to(quantized: Quantized) -> DType | None:
    """Scales that were rounded to 16 bits may be returned in more. A power of two fits any dtype, and shows nothing."""
    scales = quantized.scales
    if quantized.scale_dtype.eps > FLOAT32.eps or not (np.abs(np.frexp(scales)[0]) * 16 % 1).any():
        return None
    holding = (dtype for dtype in (as_dtype("bfloat16"), FLOAT16) if np.array_equal(dtype.round(scales), scales))
    return next(holding, None)


def _read(array: Any) -> tuple[Array, DType]:
    values = (owner(array) or NUMPY).to_numpy(array if owner(array) else np.asarray(array, np.float64))
    return values.astype(np.float64), as_dtype(values.dtype)


def _per_block(name: str, array: Any, blocks: Blocks) -> tuple[Array, DType]:
    values, dtype = _read(array)
    if name == "zero_points" and values.size == 1:
        values = np.full(blocks.grid, values.item())
    if values.size != blocks.count:
        raise WrongShapes(
            f"x of shape {blocks.shape} has {blocks.count} blocks of shape {blocks.sides}, so {name} must have as many"
            f" elements, and has {values.size}, in shape {values.shape}. Does block= describe the quantiser?"
        )
    return values.reshape(blocks.grid), dtype
