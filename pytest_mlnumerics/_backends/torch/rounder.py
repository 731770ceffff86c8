"""Rounds torch tensors at random, on their own device."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..rounding import DRAWS, Rounder, Rounding, Site

# On the CPU a block stays in cache. On an accelerator it is large enough to hide the cost of a launch.
_CPU_BLOCK = 1 << 14
_DEVICE_BLOCK = 1 << 22
_OFFSETS = 1 << 18  # into the table of draws, so that two small operations rarely get the same ones


class TorchRounder(Rounder):
    xp = torch

    def __init__(self, rounding: Rounding) -> None:
        self.rounding = rounding
        self._rng = random.Random(rounding.seed)

    def rounded(self, array: torch.Tensor, site: Site) -> torch.Tensor:
        if (grid := self.rounding.grid(site)) is None:
            return array

        def block_rounded(block: torch.Tensor, draws: torch.Tensor) -> Any:
            if not grid.smallest_normal:
                return self._onto_grid(block, grid, draws, _reinterpreted)
            offset = self._subnormal_offset(block, grid)
            return self._onto_grid(block + offset, grid, draws, _reinterpreted) - offset

        return self._in_blocks(array, block_rounded, torch.int64)

    def moved(self, array: torch.Tensor, site: Site) -> torch.Tensor:
        if not (noise := self.rounding.noise(site)):
            return array
        return self._in_blocks(array, lambda x, draws: self._times_noise(x, noise, draws, site), torch.float64)

    def uniform(self, like: torch.Tensor) -> torch.Tensor:
        """Random numbers between -1 and 1."""
        return self._in_blocks(like, lambda _, draws: (draws + 0.5) * (2 / DRAWS) - 1, torch.float64)

    def tosses_heads(self) -> bool:
        return self._rng.random() < 0.5

    def _in_blocks(self, array: torch.Tensor, change: Callable[[Any, Any], Any], dtype: torch.dtype) -> torch.Tensor:
        """`change` gets a flat real block, and a draw in `dtype` for each of its elements."""
        if array.is_complex():
            return torch.view_as_complex(self._in_blocks(torch.view_as_real(array.resolve_conj()), change, dtype))
        if array.dtype != torch.float64:
            return array
        size = _CPU_BLOCK if array.is_cpu else _DEVICE_BLOCK
        table, flat = _draws(size, array.device, dtype), array.resolve_neg().reshape(-1)
        if (count := flat.numel()) <= size:
            offset = self._rng.randrange(_OFFSETS)
            return change(flat, table[offset : offset + count]).view(array.shape)  # type: ignore[no-any-return]
        changed = torch.empty_like(flat)
        for start in range(0, count, size):
            block, offset = flat[start : start + size], self._rng.randrange(_OFFSETS)
            changed[start : start + size] = change(block, table[offset : offset + len(block)])
        return changed.view(array.shape)


def _reinterpreted(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    return tensor.view(getattr(torch, dtype))


@functools.cache
def _draws(block: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Drawing anew for each operation would take most of a sample's time."""
    return torch.from_numpy(np.random.default_rng(0).integers(DRAWS, size=block + _OFFSETS)).to(device, dtype)
