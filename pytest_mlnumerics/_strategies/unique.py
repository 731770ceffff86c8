"""Makes an array's elements distinct, also on hardware that reads subnormals as zero."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._core.dtypes import Array
from .ranges import Range


def capacity(allowed: Range) -> int:
    """How many distinct values an array can have."""
    return allowed.count - sum(part.count for part in _avoided(allowed))


def made_unique(values: Array, allowed: Range, pools: Sequence[Range], rng: np.random.Generator) -> Array:
    """Keep each value in its first place. Fill the others from the first pool that has values to spare."""
    ranks, avoided = allowed.ranks(values), _avoided(allowed)

    def usable(found: Array) -> Array:
        mask = np.ones(found.size, bool)
        for part in avoided:
            mask &= (found < part.first) | (found > part.last)
        return mask

    keep = np.zeros(values.size, bool)
    order = np.argsort(ranks, kind="stable")
    keep[order[_is_new(ranks[order])]] = True
    keep &= usable(ranks)
    for pool in (*pools, *_normal_parts(allowed, avoided)):
        exhausted = pool.count <= 0
        while not exhausted and (missing := np.flatnonzero(~keep)).size:
            if exhausted := pool.count <= 8 * values.size:
                drawn = np.arange(pool.count, dtype=ranks.dtype) + ranks.dtype.type(pool.first)
            else:
                drawn = np.sort(rng.integers(pool.first, pool.last, 2 * missing.size + 8, ranks.dtype, endpoint=True))
                drawn = drawn[_is_new(drawn)]
            free = usable(drawn)
            kept = np.sort(ranks[keep])
            places = np.minimum(np.searchsorted(drawn, kept), drawn.size - 1)
            free[places[drawn[places] == kept]] = False
            fresh = rng.permutation(drawn[free])[: missing.size]
            ranks[missing[: fresh.size]], keep[missing[: fresh.size]] = fresh, True
            exhausted |= not fresh.size
    return allowed.values(ranks)


def _is_new(ordered: Array) -> Array:
    """Sorting and this take the place of `np.unique` and `np.isin`, which are slow on millions of integers."""
    return np.concatenate([np.ones(min(ordered.size, 1), bool), ordered[1:] != ordered[:-1]])


def _avoided(allowed: Range) -> list[Range]:
    """The subnormals on either side of zero, unless the range holds nothing else."""
    dtype, normal = allowed.dtype, allowed.dtype.smallest_normal
    if not 0 < normal < 1e-30 or max(-allowed.low, allowed.high) < normal:
        return []
    sides = (Range.within(dtype, low, high, True, True) for low, high in ((-normal, 0), (0, normal)))
    parts = [Range(dtype, max(side.first, allowed.first), min(side.last, allowed.last)) for side in sides]
    return [part for part in parts if part.count > 0]


def _normal_parts(allowed: Range, avoided: list[Range]) -> list[Range]:
    starts = [allowed.first, *(part.last + 1 for part in avoided)]
    ends = [*(part.first - 1 for part in avoided), allowed.last]
    return [Range(allowed.dtype, *pair) for pair in zip(starts, ends, strict=True)]
