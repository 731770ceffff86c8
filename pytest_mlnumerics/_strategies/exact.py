"""Values that a block quantiser passes through without loss."""

from __future__ import annotations

import math

import numpy as np

from .._core.dtypes import Array, DType
from .._numerics.grids import Blocks, levels_of, nearest

_BINADES = 5  # of the blocks' maxima, from 1 up. Their scales then fit float8, and stay above the usual floors


def check_dtype(name: str, dtype: DType) -> None:
    if not dtype.inexact or dtype.is_complex or dtype.is_narrow:
        raise ValueError(f"exact_in={name!r} needs a real floating dtype of 16 bits or more, not {dtype}")


def build(name: str, blocks: Blocks, dtype: DType, seed: int, *, all_levels: bool) -> Array:
    """Each block holds the top level, times a power of two.

    Dividing its maximum by the top level gives that power, and so does each of the MX rules but one. That one rounds
    the maximum up to a power of two, and so doubles the scale. For its sake only levels whose half is one too are used.
    """
    rng, levels = np.random.default_rng(seed), levels_of(name)
    top = levels[-1]
    smallest_scale = 2.0 ** -math.ceil(math.log2(top))
    usable = (np.abs(levels) <= top) & (dtype.round(levels * smallest_scale) == levels * smallest_scale)
    if "float" in name and not all_levels:
        usable &= np.isin(levels / 2, levels)
    levels, shape = levels[usable], blocks.shape
    if not math.prod(shape):
        return np.zeros(shape, dtype.numpy)
    # Most of a float format's levels are tiny, and a fault in those alone would not show.
    bell = nearest(levels, rng.normal(0, top / 3, shape) if levels[0] < 0 else rng.uniform(0, top, shape))
    values = np.where(rng.random(shape) < 0.75, bell, rng.choice(levels, shape))
    ranks = rng.permutation(math.prod(shape)).reshape(shape)
    if levels[0] == 0:  # a quantiser with zero points needs both ends
        values = np.where(blocks.one_in_each(-ranks), 0, values)
    values = np.where(blocks.one_in_each(ranks), np.copysign(top, values), values)
    return dtype.store(values * blocks.spread(smallest_scale * 2.0 ** rng.integers(_BINADES, size=blocks.grid)))
