"""Rounds the results of one operation at random, by the same rule in every framework. See docs/error-model.md."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import FLOAT32, FLOAT64, TF32, Array, DType, as_dtype, coarser
from .._core.exceptions import Unsupported, attempt
from .protocols import Flat

_NOISE = 0.625  # eps. Rounding to nearest moves by up to 0.5, and a sample must be able to flip whatever that can
_FLOAT32_NOISE = 4 * FLOAT32.eps  # a kernel's long sums and approximate functions lose more than one rounding
_FLOAT64_NOISE = 2.0**-40  # float64's default rtol is far wider in eps than float32's, and so is this
_OPERAND_SHARE = 0.5  # of that noise. The result gets all of it, and the operands only show what cancels
_PRODUCT_SHARE = 0.35  # of that noise for each of two factors, which is as much as rounding their product
_SUMS_OF_PRODUCTS = re.compile(r"(add|badd)?(b?mm|mv)|dot(_general)?|convolution(_backward)?|conv_general_dilated")
_LUCKY = 32  # elements, which may all be exact by luck in one sample and not in the next
_FIRST_LOOK = 1024  # elements, which nearly always show that an array is not in some dtype
_SHORTEST_TABLE = 1 << 16  # of random numbers, so that two small operations rarely get the same ones


class Exactness(enum.Enum):
    EXACT = enum.auto()  # it selects, moves or doubles values
    INEXACT = enum.auto()
    CANCELS = enum.auto()  # it gives exact zeros, where another method would leave a residue
    OPAQUE = enum.auto()  # it cannot be run in another dtype, to find out


@dataclass(frozen=True, eq=False)
class Rounding:
    """How a series of samples is rounded. Every inexact operation gets the noise of its own dtype at least."""

    dtype: DType = FLOAT64  # what an operation on the arguments is rounded to, if that is coarser than its own
    pointwise: bool = True  # whether that holds for pointwise operations too
    only: DType | None = None  # or only for the operations in this dtype
    breaks_ties: bool = True  # either way, as another kernel may
    narrow_attention: bool = False  # whether a fused attention rounds inside to its arguments' dtype, as kernels do
    keeps_losses: bool = False  # whether a 16-bit operation keeps its own error, where that is more than a rounding
    lossy: set[str] = field(default_factory=set)  # the operations that did
    exactness: dict[tuple[int, str], Exactness] = field(default_factory=dict)  # found once for the whole series
    sums: dict[tuple[int, str], Any] = field(default_factory=dict)  # as the last sample had them
    seen: set[DType] = field(default_factory=set)  # the dtypes in which the function computed on its arguments

    @property
    def coarsest(self) -> DType:
        """float8 is only stored, and computed with in 16 bits."""
        return functools.reduce(coarser, (dtype for dtype in self.seen if not dtype.is_narrow), FLOAT64)

    @property
    def saw_sums_of_products(self) -> bool:
        return any(_SUMS_OF_PRODUCTS.fullmatch(name) for _, name in self.exactness)

    def rounds_products(self, operation: Operation) -> bool:
        """A 16-bit kernel may multiply and then sum, or add two halves of the sum, where a matmul rounds only once."""
        is_narrow = self.dtype.eps > FLOAT32.eps and self.pointwise and self.only is None
        return is_narrow and not operation.is_constant and bool(_SUMS_OF_PRODUCTS.fullmatch(operation.name))


class Operation(NamedTuple):
    name: str
    operands: Sequence[Any]  # the floating ones, as they were before it ran
    rerun: Callable[[Sequence[Any], DType | None], Sequence[Any]]  # its results for other operands, in another dtype
    is_pointwise: bool
    is_constant: bool  # it depends on no floating argument, as a rotary table does not
    is_ordering: bool = False  # its integer results say which operand is the largest, or in what order they come
    is_opaque: bool = False


def noise_of(dtype: DType) -> float:
    """The largest relative move of a result in `dtype`."""
    return _FLOAT64_NOISE if dtype.eps <= FLOAT64.eps else max(_NOISE * dtype.eps, _FLOAT32_NOISE)


class Rounder:
    """Takes one sample. This base class computes in NumPy, and sees no operations by itself."""

    xp: Any = np

    def __init__(self, rounding: Rounding, seed: int) -> None:
        self.rounding, self._count, self._rng = rounding, 0, np.random.default_rng(seed)
        self._table: Any = np.zeros(0, np.float32)

    def evaluate(self, function: Flat, arrays: Sequence[Any], constant: Sequence[bool]) -> list[Any]:
        """`function(arrays)`, with each of its operations rounded."""
        return function(arrays)

    def dtype_of(self, array: Any) -> DType:
        return as_dtype(array.dtype)

    def cast(self, array: Any, dtype: DType) -> Any:
        return dtype.store(array)

    def scaled(self, array: Any, factors: Array, noise: float) -> Any:
        return array + array * (factors * noise)

    def moved(self, array: Any, noise: float) -> Any:
        """Each element times a random factor within `noise` of 1. `array` has 32 bits or more."""
        size = math.prod(array.shape)
        if len(self._table) < size + _SHORTEST_TABLE // 2:  # drawing for each operation would take most of the time
            self._table = self._rng.random(size + _SHORTEST_TABLE, np.float32) * 2 - 1
        start = self._rng.integers(len(self._table) - size)
        new = self.scaled(array, self._table[start : start + size].reshape(tuple(array.shape)), noise)
        is_real = size and not self.dtype_of(array).is_complex
        # A probability or a cosine stays one.
        return new.clip(-1, 1) if is_real and array.max() <= 1 and array.min() >= -1 else new

    def rounded(self, operation: Operation, results: Sequence[Any]) -> list[Any]:
        """What to go on with in place of `results`."""
        self._count += 1
        results, dtypes = list(results), [self.dtype_of(y) for y in results]
        if operation.is_ordering:
            other = (self.rounding.breaks_ties and self._near(operation, FLOAT64, FLOAT64)) or results
            return [y if dtype.inexact else new for y, dtype, new in zip(results, dtypes, other, strict=True)]
        floats = [index for index, dtype in enumerate(dtypes) if dtype.inexact and 0 not in results[index].shape]
        if not floats:
            return results
        own, key = dtypes[floats[0]], (self._count, operation.name)
        target = self._target(operation, own)
        if not operation.is_constant:
            self.rounding.seen.update(dtypes[index].part for index in floats)
        if operation.name in ("sum", "reduce_sum") and self._is_residue(key, results[0]):
            return [0 * results[0]]
        exactness = self.rounding.exactness.get(key) or self._exactness(operation, own, target)
        if exactness is not Exactness.EXACT or math.prod(results[0].shape) > _LUCKY:
            self.rounding.exactness[key] = exactness
        if exactness is Exactness.EXACT:
            return results
        near: Sequence[Any] | None = None
        accumulator = None if exactness is Exactness.OPAQUE else FLOAT64 if target.part is FLOAT64 else FLOAT32
        if exactness is Exactness.CANCELS or not operation.is_pointwise:
            # Exact zeros hide the rounding of every step before, where another method has a residue.
            share = 1.0 if exactness is Exactness.CANCELS else _OPERAND_SHARE
            near = self._near(operation, target if target is not own else FLOAT64, accumulator, share)
        elif own.eps > FLOAT32.eps:  # its result before it was rounded
            near = self._near(operation, None, accumulator)
        for index in floats:
            is_alike = near is not None and near[index].shape == results[index].shape
            exact = near[index] if near and is_alike else results[index]
            if self.rounding.keeps_losses and self._is_lossy(results[index], exact):
                self.rounding.lossy.add(operation.name)
                exact = results[index]
            results[index] = self._stored(exact, results[index], self._target(operation, dtypes[index]))
        return results

    def _is_residue(self, key: tuple[int, str], total: Any) -> bool:
        """Half of the time, whether a sum is all noise. A kernel leaves it out, as it does the gradient of a softmax's
        maximum, and then lacks the correction that the reference happens to get from it.
        """
        now = self.cast(total.reshape(-1)[:_FIRST_LOOK], self.dtype_of(total).in_precision(FLOAT32)) + 0
        before, self.rounding.sums[key] = self.rounding.sums.get(key, now), now
        is_noise = before.shape == now.shape and bool(abs(now - before).sum() > abs(now).sum() / 2)
        return is_noise and bool(self._rng.integers(2))

    def _is_lossy(self, result: Any, exact: Any) -> bool:
        """Whether a 16-bit operation lost more than one rounding can, as it does if it sums in 16 bits."""
        eps = self.dtype_of(result).eps
        return eps > FLOAT32.eps and bool(abs(result - exact).sum() > eps / 2 * abs(exact).sum())

    def _target(self, operation: Operation, own: DType) -> DType:
        rounding = self.rounding
        is_spared = operation.is_constant or (operation.is_pointwise and not rounding.pointwise)
        return own if is_spared or rounding.only not in (None, own.part) else coarser(own, rounding.dtype)

    def _exactness(self, operation: Operation, own: DType, target: DType) -> Exactness:
        """An operation is exact if operands that `target` holds give results that it holds."""
        if operation.is_opaque:
            return Exactness.OPAQUE
        grid = coarser(target, FLOAT32)  # nothing is wider than float64, so that is tried as float32 is
        # An operand of another dtype stays as it is, since a cast is just where its rounding happens.
        operands = [self._held(x, grid) if self.dtype_of(x) is own else x for x in operation.operands]
        wide = FLOAT64 if grid.part is FLOAT32 else FLOAT32
        found = attempt(operation.rerun, [self.cast(x, self.dtype_of(x).with_parts(wide)) for x in operands], wide)
        if isinstance(found, Unsupported):
            return Exactness.OPAQUE
        floats = [y for y in found if self.dtype_of(y).inexact]
        if not any(y.any() for y in floats):
            return Exactness.CANCELS
        return Exactness.EXACT if all(self._holds(y, grid) for y in floats) else Exactness.INEXACT

    def _near(
        self, operation: Operation, narrow: DType | None, accumulator: DType | None, share: float = 1.0
    ) -> Sequence[Any] | None:
        """The results in `accumulator`, for operands that are rounded to `narrow` if that does not hold them.

        The others get `share` of an accumulator's noise, which shows where terms cancel inside the operation.
        """
        operands = []
        for x in operation.operands:
            own = self.dtype_of(x)
            held = own.with_parts(accumulator or own.part)
            if narrow is not None:
                is_narrowed = narrow.eps > own.eps and not self._holds(x, narrow, 4 * _FLOAT32_NOISE)
                noise = (
                    noise_of(narrow) if is_narrowed else noise_of(coarser(own, narrow).in_precision(FLOAT32)) * share
                )
                if self.rounding.rounds_products(operation):
                    noise = max(noise, noise_of(self.rounding.dtype) * _PRODUCT_SHARE)
                x = self.moved(self.cast(x, held.in_precision(FLOAT32)), noise)
            operands.append(self.cast(x, held))
        found = attempt(operation.rerun, operands, accumulator)
        return None if isinstance(found, Unsupported) else found

    def _stored(self, exact: Any, result: Any, target: DType) -> Any:
        own, wide = self.dtype_of(result), self.dtype_of(exact).in_precision(FLOAT32)
        new = self.moved(self.cast(exact, wide), noise_of(target))
        new = self.cast(new if target in (own, TF32) else self._held(new, target), own)
        # Rounding makes no NaN and no overflow here.
        if self.xp.isfinite(self.cast(new, wide).sum()):
            return new
        return self.xp.where(self.xp.isfinite(self.cast(new, wide)), new, result)

    def _held(self, array: Any, grid: DType) -> Any:
        """`array` with the nearest values that `grid` holds. TF32 has bfloat16's range, and is tried as that."""
        own, grid = self.dtype_of(array), as_dtype("bfloat16") if grid is TF32 else grid.part
        return array if grid.eps <= own.eps else self.cast(self.cast(array, own.with_parts(grid)), own)

    def _holds(self, array: Any, grid: DType, rtol: float = 0.0) -> bool:
        if math.prod(array.shape) > _FIRST_LOOK and not self._holds(array.reshape(-1)[:_FIRST_LOOK], grid, rtol):
            return False
        held = self._held(array, grid)
        differs = abs(held - array) > rtol * abs(array) if rtol else held != array
        return not differs.any() or not (differs & self.xp.isfinite(held)).any()
