"""Fills an array from a seed and a few edits. Hypothesis draws those, so it can replay and shrink them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from .._core.dtypes import Array, DType
from .ranges import Range
from .unique import made_unique

SMALLEST, LARGEST = 1e-3, 10.0  # the magnitudes of typical values
_LONG = 100  # elements
_KINDS = 8  # of typical floats
_WHOLE = 100  # and the largest typical integer
# The lowest seeds, where shrinking ends, repeat plain values. The shrinker always tries 0 and 1.
_PLAIN = ((1,), (-1,), (1, 2, 3), (1, -1), (1, -2, 3, -4, 5), (0.5,), (LARGEST,), (-LARGEST,))


@functools.cache
def spread_seed(number: int) -> int:
    """The seeds whose typical floats are bell-shaped with a spread near 1, or fill the room between two bounds."""
    seeds = (seed for seed in itertools.count(len(_PLAIN)) if _plan(seed).integers(_KINDS) == 0)
    return next(itertools.islice(seeds, number, None))


def _plan(seed: int) -> Generator:
    """What kind of array a seed makes must not depend on its size, or a failure would not survive shrinking."""
    return np.random.default_rng([seed, 1])


@dataclass(frozen=True)
class Elements:
    """What an array's elements may be. `range` holds each part of a complex number."""

    dtype: DType
    range: Range
    edge: bool
    non_finite: tuple[float, ...]
    unique: bool
    bounded: tuple[bool, bool]  # below and above, by the caller

    @property
    def ends(self) -> list[Any]:
        """Of the range, where the caller has set them."""
        return list(itertools.compress((self.range.low, self.range.high), self.bounded))

    @functools.cached_property
    def window(self) -> tuple[Any, Any]:
        """Where typical values lie: up to each bound that was given, and else near zero or the other bound."""
        low, high = self.range.low, self.range.high
        anchor = min(max(0, low), high)
        reach = max(LARGEST, 9 * abs(anchor)) if self.dtype.inexact else _WHOLE
        reach = reach if abs(anchor) > 1 else reach - abs(anchor)
        return low if self.bounded[0] else max(low, anchor - reach), high if self.bounded[1] else min(
            high, anchor + reach
        )

    @functools.cached_property
    def specials(self) -> list[Any]:
        """The edge values in range, simplest first."""
        dtype, low, high = self.range.dtype, self.range.low, self.range.high
        if not dtype.inexact:
            return [
                x for x in dict.fromkeys((0, 1, -1, high, low, high - 1, low + 1, high // 2 + 1)) if low <= x <= high
            ]
        tiny, huge = math.sqrt(dtype.smallest_normal) * dtype.eps, 2 * math.sqrt(dtype.largest)
        sizes = (0.0, 1.0, 100.0, 1000.0, huge, dtype.largest, dtype.eps, tiny, dtype.smallest_normal, dtype.subnormal)
        signed = [sign * size for size in sizes for sign in (1, -1)]
        return [x for x in (*signed, low, high) if low <= x <= high]

    def build(self, shape: tuple[int, ...], seed: int, edits: Mapping[int, Any]) -> Array:
        """`edits` sets single elements, by row-major position."""
        rng = np.random.default_rng(seed)
        with np.errstate(all="ignore"):
            values = self._real(shape, seed, rng, edits)
            if self.dtype.is_complex:
                real, values = values, np.empty(values.shape, self.dtype.numpy)
                values.real, values.imag = real, self._real(shape, seed, rng, {})
        return values.reshape(shape)

    def _real(self, shape: tuple[int, ...], seed: int, rng: Generator, edits: Mapping[int, Any]) -> Array:
        size, inexact = math.prod(shape), self.dtype.inexact
        if not size:
            return np.zeros(0, self.range.dtype.numpy)
        if seed < len(_PLAIN):
            pattern = [self._nearest(x if inexact else int(x)) for x in _PLAIN[seed]]
            values = np.resize(np.array(pattern, np.float64 if inexact else self.range.rank_type), size)
        else:
            plan = _plan(seed)
            values = self._typical_floats(size, plan, rng) if inexact else self._typical_integers(size, rng)
            if self.edge:
                values = self._with_edges(values.astype(np.float64) if inexact else values, shape, plan, rng)
        for position, value in edits.items():
            if math.isfinite(value):
                values[position] = value
        if inexact:
            values = np.clip(values, self.range.low, self.range.high, out=values)
        values = values.astype(self.range.dtype.numpy, copy=False)
        if self.unique:
            values = made_unique(values, self.range, self._pools(size), rng)
        for value in self.non_finite if self.edge and seed >= len(_PLAIN) and not self.unique else ():
            values[rng.random(size) < rng.choice([0, 0, 0, 0.1])] = value
        once = {str(value): position for position, value in edits.items()}
        for position, value in edits.items():
            if not math.isfinite(value) and (not self.unique or once[str(value)] == position):
                values[position] = value
        return values

    def _nearest(self, value: Any) -> Any:
        low, high = self.window
        return next((x for x in (value, -value) if low <= x <= high), min(max(value, low), high))

    def _typical_floats(self, size: int, plan: Generator, rng: Generator) -> Array:
        # float32 is twice as fast, and enough unless the dtype has more digits or the bounds need its range.
        low, high = self.window
        single = self.dtype.eps > 1e-10
        uniform = functools.partial(rng.random, size, np.float32 if single else np.float64)
        centred = np.asarray(uniform())
        centred -= 0.5
        kind = plan.integers(_KINDS)
        values: Array
        if kind < 3:  # bell-shaped, at a scale from tiny to large
            centred += uniform()
            centred -= 0.5
            values = centred * (2.5, LARGEST, float(10 ** plan.uniform(-2, 1)))[kind]
        elif kind < 5:  # spread evenly over the decades
            values = np.copysign(SMALLEST * np.exp(np.abs(centred) * (2 * math.log(LARGEST / SMALLEST))), centred)
        elif kind == 5:  # small enough for an epsilon to matter
            values = centred * (16 * SMALLEST)
        else:  # of one sign, with a mean that is large beside the spread
            values = (centred * float(plan.choice([0.4, 2])) + 1) * float(plan.choice([-4, -0.5, 0.5, 4]))
        values += np.copysign(values.dtype.type(SMALLEST), values)
        if any(self.bounded) and max(-low, high) > LARGEST and plan.random() < 0.4:  # at the bounds' own scale
            values = values.astype(np.float64) / LARGEST * max(-low, high)
        if any(self.bounded) or low > -LARGEST or high < LARGEST:
            values = np.where((values < low) | (values > high), -values, values)
            outside = (values < low) | (values > high)
            share = rng.random(size)
            # Beside a bound, and now and then anyway, use all the room that the bounds leave.
            values = np.where(outside | (kind == 0), low * (1 - share) + high * share, values)
        return np.asarray(np.clip(values, low, high, out=values))

    def _typical_integers(self, size: int, rng: Generator) -> Array:
        low, high = self.window
        return rng.integers(low, high, size, self.range.rank_type, endpoint=True)

    def _with_edges(self, values: Array, shape: tuple[int, ...], plan: Generator, rng: Generator) -> Array:
        """Each feature comes by itself often enough that another does not mask the bug that it would show."""
        specials = np.array(self.specials, values.dtype)
        rows = values.reshape(-1, shape[-1] if shape else 1)
        row = rng.integers(len(rows))
        for feature in plan.choice(8, plan.choice([1, 1, 2, 3])):
            if feature == 0:
                chosen = rng.random(values.size) < plan.choice([0.02, 0.3])
                values[chosen] = rng.choice(specials, chosen.sum())
            elif feature == 1:
                rows[row] = specials[0]
            elif feature == 2:
                rows[row] = plan.choice([rows[row, 0], plan.choice(specials)])
            elif feature == 3:
                values[:] = rng.choice(values[:3], values.size)
            elif feature == 4:
                values[rng.random(values.size) < 0.5] = specials[0]
            elif feature == 7 and self.dtype.inexact:
                values[:] = self._far_from_zero(values.size, plan, rng)
            elif self.dtype.inexact:
                dtype = self.dtype
                large = (30, 1000, 2 * math.sqrt(dtype.largest))
                small = (1e-4, math.sqrt(dtype.smallest_normal) * dtype.eps, dtype.smallest_normal)
                factor = plan.choice(large if feature == 5 else small) / (np.abs(values).mean() or 1)
                values[:] = np.nan_to_num(values * factor)
        # A long array has room for the binades beside its features, and so gets them more often.
        if self.dtype.inexact and plan.random() < (0.7 if values.size >= _LONG else 0.1):
            binades = self._one_in_each_binade(rng)[: values.size]
            values[values.size - binades.size :] = binades
        return values

    def _one_in_each_binade(self, rng: Generator) -> Array:
        """Of either sign, in random order."""
        dtype = self.range.dtype
        powers = 2.0 ** np.arange(math.log2(dtype.subnormal), math.frexp(dtype.largest)[1])
        starts = np.concatenate([powers, -powers])
        # Each binade, as far as it lies in range.
        ends = np.clip([starts, np.nan_to_num(starts * (2 - dtype.eps))], self.range.low, self.range.high)
        near, far = ends[:, (ends[0] != ends[1]) | (ends[0] == starts)]
        return rng.permutation(near + (far - near) * rng.random(near.size))

    def _far_from_zero(self, size: int, plan: Generator, rng: Generator) -> Array:
        """With a mean of hundreds of times their spread, at which a variance in one pass loses its digits."""
        low, high = self.range.low, self.range.high
        means = [mean for mean in (1, -1, 300, -300, 3000) if low <= 1.1 * mean <= high and low <= 0.9 * mean <= high]
        mean = float(plan.choice(means or [low / 2 + high / 2]))
        return rng.normal(mean, abs(mean) / plan.choice([200, 500, 900]), size)

    def _pools(self, size: int) -> list[Range]:
        """Where to find further unique values, the most typical first."""
        dtype, (low, high) = self.range.dtype, self.window
        if not dtype.inexact:
            wider = Range(dtype, max(self.range.first, low - size), min(self.range.last, high + size))
            return [Range(dtype, low, high), wider]
        signed = ((max(low, SMALLEST), high), (low, min(high, -SMALLEST)), (low, high))
        return [Range.within(dtype, start, end, False, False) for start, end in signed]
