"""The inputs on which quantisers go wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..._core.dtypes import FLOAT16, Array
from .quantized import Quantized, Quantizer

_LARGE = 3e4  # twice this fits float16, as the range of a block must
_SMALL, _SMALL_IN_FLOAT16 = 1e-6, 1e-2  # a scale in float16 underflows for less
_OUTLIER = 40
_MOST_CALLS = 32  # to reach every level, if x has few elements


class Inputs:
    def __init__(self, quantize: Quantizer, first: Quantized, seed: int) -> None:
        self._quantize, self._first, self._rng = quantize, first, np.random.default_rng(seed)
        self._is_signed = first.levels[0] < 0 or first.zero_points is not None

    def __iter__(self) -> Iterator[tuple[str, Array]]:
        blocks, rng = self._first.blocks, self._rng
        every_other = blocks.spread(np.arange(blocks.count).reshape(blocks.grid) % 2 == 0)
        yield "random values", self.random()
        yield "a block of zeros", np.where(every_other, 0, self.random())
        if self._is_signed:
            yield "a block that is all negative", np.where(every_other, -np.abs(self.random()), self.random())
            yield "a block that is all positive", np.where(every_other, 1 + np.abs(self.random()), self.random())
        order = np.arange(self._first.x.size).reshape(blocks.shape)
        for ranks, sign in ((order, 1), (-order, -1), *((rng.permutation(order.ravel()), sign) for sign in (1, -1))):
            outlier = _OUTLIER * (sign if self._is_signed else 1)
            yield "one outlier", np.where(blocks.one_in_each(ranks.reshape(order.shape)), outlier, self.random())
        sizes = 4.0 ** rng.permutation(np.arange(blocks.count) % 7 - 2).reshape(blocks.grid)
        yield "blocks of very different sizes", self.random() * blocks.spread(sizes)
        # The largest mantissas overflow under a scale that was rounded down to a power of two.
        yield "very large values", self._up_to(self._held(_LARGE))
        yield "maxima just under a power of two", self._up_to(7.96875)
        yield (
            "very small values",
            self._up_to(self._held(_SMALL_IN_FLOAT16 if self._first.dtype is FLOAT16 else _SMALL)),
        )
        levels = self._first.levels
        steps = np.diff(levels)
        for ends in self._exact_ends():
            yield from (("exact ties", x) for x in self._placed(levels[:-1] + steps / 2, *ends))
        beside = np.concatenate([levels[:-1] + steps / 4, levels[1:] - steps / 4])
        yield from (("values beside each level", x) for x in self._placed(beside, *self._exact_ends()[0]))

    def random(self, shape: tuple[int, ...] | None = None) -> Array:
        values = self._rng.normal(size=self._first.blocks.shape if shape is None else shape)
        return values if self._is_signed else np.abs(values)

    def with_short_last_block(self) -> Array | None:
        """None if x has one already, or no blocks along its last axis."""
        blocks = self._first.blocks
        if self._quantize.block is None or not blocks.shape or blocks.sides[-1] == 1:
            return None
        if blocks.shape[-1] % blocks.sides[-1]:
            return None
        shape = (*blocks.shape[:-1], blocks.shape[-1] - max(1, blocks.sides[-1] // 4))
        values = self.random(shape)
        values[..., -1] = _OUTLIER
        return values

    def _held(self, largest: float) -> float:
        """The nearest maximum whose scale is a normal number in the scales' dtype."""
        dtype, top = self._first.scale_dtype, self._first.levels[-1]
        if not dtype.inexact:
            return largest
        least = min(4 * top * dtype.smallest_normal, 1.0)
        return float(min(max(largest, least), top * dtype.largest / 4))

    def _up_to(self, largest: float) -> Array:
        blocks, values = self._first.blocks, self.random()
        return np.asarray(values / blocks.spread(blocks.reduced(np.maximum, np.abs(values))) * largest)

    def _exact_ends(self) -> list[tuple[float, float]]:
        """The least and the largest element of a block for which each usual rule gives a power of two as the scale."""
        low, high = self._first.levels[[0, -1]]
        if not self._is_signed:
            return [(0, high)]
        half, offset = (high - low) / 2, (high - low) // 3
        ends = [(-math.floor(half), math.floor(half)), (-half, half), (-offset, high - low - offset)]
        return list(dict.fromkeys(ends if np.all(np.diff(self._first.levels) == 1) else [(-high, high)]))

    def _placed(self, targets: Array, low: float, high: float) -> Iterator[Array]:
        """Inputs with these targets. A first call shows the scales, which stay, since each block keeps its ends."""
        blocks = self._first.blocks
        ranks = self._rng.permutation(self._first.x.size).reshape(blocks.shape)
        is_low, is_high = blocks.one_in_each(-ranks), blocks.one_in_each(ranks)
        values = np.where(is_high, high, np.where(is_low, low, 0)) * 2.0 ** (2 - math.ceil(math.log2(high)))
        quantized, is_free = self._quantize(values), ~(is_low | is_high)
        points = 0 if quantized.zero_points is None else blocks.spread(quantized.zero_points)[is_free]
        count, targets = int(is_free.sum()), self._rng.permutation(targets)
        for start in range(0, targets.size, max(count, 1))[:_MOST_CALLS]:
            placed = (np.resize(np.roll(targets, -start), count) - points) * blocks.spread(quantized.scales)[is_free]
            x = values.copy()
            x[is_free] = np.where((placed > values.min()) & (placed < values.max()), placed, 0)
            yield x
