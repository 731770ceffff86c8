"""Rounds JAX tracers at random. How each site is rounded comes from tables, so one compilation serves all samples."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..rounding import DRAWS, Grid, Rounder, Rounding, Site

# The tables have a fixed length, since they are made before the sites are known. Sites differ by line and by dtype.
_MOST_SITES = 1 << 13
_GOLDEN_RATIO = 0x9E3779B9  # of 2^32, which spreads consecutive numbers evenly


class NoiseTables(NamedTuple):
    seed: Any
    grids: Grid  # each field has an entry for each site
    noise: Any


def noise_tables(rounding: Rounding, sites: Sequence[Site]) -> NoiseTables:
    grids = [rounding.grid(site) or Grid() for site in sites]
    columns = []
    for field, default in enumerate(Grid()):
        columns.append(np.full(_MOST_SITES, default, type(default)))
        columns[-1][: len(sites)] = [grid[field] for grid in grids]
    noise = np.zeros(_MOST_SITES)
    noise[: len(sites)] = [rounding.noise(site) for site in sites]
    return NoiseTables(np.random.default_rng(rounding.seed).integers(1 << 32, dtype=np.uint32), Grid(*columns), noise)


class JaxRounder(Rounder):
    xp = jnp

    def __init__(self, tables: NoiseTables, *, has_float16: bool) -> None:
        self.sites: dict[Site, int] = {}
        self.seed = tables.seed  # a loop changes it at each step
        self._tables, self._has_float16, self._count = tables, has_float16, 0

    def rounded(self, array: Any, site: Site) -> Any:
        grid = Grid(*(column[self._index(site)] for column in self._tables.grids))

        def part_rounded(part: Any) -> Any:
            offset = self._subnormal_offset(part, grid) if self._has_float16 else None
            lifted = part if offset is None else part + offset
            found = self._onto_grid(lifted, grid, self._draws(part).astype("int64"), jax.lax.bitcast_convert_type)
            return found if offset is None else found - offset

        return _by_parts(part_rounded, array)

    def moved(self, array: Any, site: Site) -> Any:
        noise = self._tables.noise[self._index(site)]
        return _by_parts(lambda x: self._times_noise(x, noise, self._draws(x).astype(x.dtype), site), array)

    def next_seed(self, seed: Any) -> Any:
        return _scrambled(seed + np.uint32(_GOLDEN_RATIO))

    def _index(self, site: Site) -> int:
        if site not in self.sites and len(self.sites) == _MOST_SITES:  # it then shares the entry of one of its kind
            return next(index for other, index in self.sites.items() if other[:3] == site[:3])
        return self.sites.setdefault(site, len(self.sites))

    def _draws(self, like: Any) -> Any:
        self._count += 1
        start = self.seed + np.uint32(self._count * _GOLDEN_RATIO % (1 << 32))
        return _draws(start, like.shape) + jnp.zeros_like(like, np.uint32)  # which gives them its sharding


def _by_parts(change: Callable[[Any], Any], array: Any) -> Any:
    if array.dtype == np.complex128:
        return jax.lax.complex(change(array.real), change(array.imag))
    return change(array) if array.dtype == np.float64 else array


@functools.partial(jax.jit, static_argnums=1)
def _draws(start: Any, shape: tuple[int, ...]) -> Any:
    """A hash of each position. JAX's own generator would take most of the time of compiling."""
    positions = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return _scrambled(positions + start) // np.uint32((1 << 32) // DRAWS)


def _scrambled(words: Any) -> Any:
    for _ in range(2):
        words = (words ^ (words >> 16)) * np.uint32(0x45D9F3B)
    return words
