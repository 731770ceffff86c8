"""Screens large tensors on their own device."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._core.blocks import blocks, memory_order, sample_positions
from ..._core.dtypes import Array, DType

# On the CPU a block stays in cache. On an accelerator it is large enough to hide the cost of a launch.
_CPU_BLOCK_BYTES = 1 << 21
_DEVICE_BLOCK_BYTES = 1 << 27


class TensorStorage:
    xp: Any = torch

    def cast(self, data: torch.Tensor, dtype: DType) -> torch.Tensor:
        return data.to(getattr(torch, dtype.name))

    def positions(self, mask: torch.Tensor, *, sampled: bool = False) -> Array:
        positions = mask.reshape(-1).nonzero().reshape(-1)
        return self.host(self.take(positions) if sampled else positions)

    def sum_of_squares(self, data: torch.Tensor) -> float:
        return float(data.square().sum(dtype=torch.float32 if data.is_mps else torch.float64))

    def row_norms(self, rows: torch.Tensor) -> Array:
        return self.host(torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32 if rows.is_mps else torch.float64))

    def host(self, data: torch.Tensor) -> Array:
        if data.is_floating_point() and data.itemsize < 4:
            data = data.float()
        return data.numpy(force=True)

    def computable(self, data: torch.Tensor) -> torch.Tensor:
        return data if data.is_complex() or data.dtype == torch.float64 else data.float()

    def take(self, data: torch.Tensor, positions: Array | None = None) -> torch.Tensor:
        size, device = data.numel(), data.device
        index = _sample_positions(size, device) if positions is None else torch.from_numpy(positions).to(device)
        bits = data.view(torch.uint8) if data.is_floating_point() and data.itemsize == 1 else data
        # MPS has no `take`. Flattening copies a strided tensor, so other devices keep it.
        found = bits.reshape(-1).index_select(0, index) if device.type == "mps" else bits.take(index)
        return found if bits is data else found.view(data.dtype)

    def sort(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts)).sort().values

    def excess(self, actual: torch.Tensor, expected: torch.Tensor, rtol: float, equal_nan: bool) -> float:
        if not (expected.is_floating_point() or expected.is_complex()):
            return 0.0 if torch.equal(actual, expected) else math.inf
        dtype = torch.float32 if expected.itemsize == 1 else torch.promote_types(actual.dtype, expected.dtype)
        worst = -math.inf
        for left, right, error in _excesses(actual, expected, rtol, dtype):
            excess = error.amax().item()
            if excess != excess:
                left, right = left.to(dtype), right.to(dtype)
                error.masked_fill_(left == right, 0)
                if equal_nan:
                    error.masked_fill_(left.isnan() & right.isnan(), 0)
                excess = error.amax().item()
            if not excess < math.inf:
                return math.inf
            worst = max(worst, excess)
        return worst


def _excesses(
    actual: torch.Tensor, expected: torch.Tensor, rtol: float, dtype: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Each block of both tensors, and `|actual - expected| - rtol * |expected|` for it."""
    on_cpu, size = actual.is_cpu, actual.numel()
    limit = (_CPU_BLOCK_BYTES if on_cpu else _DEVICE_BLOCK_BYTES) // dtype.itemsize
    pairs = iter([(actual, expected)])
    if size > limit:
        axes, also_along = memory_order(expected.shape, expected.stride(), actual.stride())
        actual, expected = actual.permute(axes), expected.permute(axes)
        pairs = ((actual[i], expected[i]) for i in blocks(actual.shape, limit, also_along if on_cpu else None))
    if on_cpu and size > limit and not dtype.is_complex:
        buffers = torch.empty((2, limit), dtype=dtype, device="cpu")
        for left, right in pairs:
            error, allowed = buffers[:, : left.numel()].view(2, *left.shape)
            packed = _packed(right, allowed)
            torch.sub(_packed(left, error), packed, out=error).abs_()
            yield left, right, error.sub_(torch.abs(packed, out=allowed), alpha=rtol)
        return
    for left, right in pairs:
        wide = right.to(dtype)
        yield left, right, (left.to(dtype) - wide).abs().sub_(wide.abs(), alpha=rtol)


def _packed(block: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    """`block`, or its copy in `buffer` where that is quicker to compute with."""
    across = next((axis for axis in range(block.ndim - 1) if block.stride(axis) == 1 and block.shape[axis] >= 64), None)
    if across is not None:
        # Transposing straight from memory thrashes the cache. Go through a copy whose rows are no power of two long.
        rows = block.movedim(across, -1)
        staged = rows.new_empty((*rows.shape[:-1], rows.shape[-1] + 16))[..., :-16]
        block = staged.copy_(rows).movedim(-1, across)
    elif block.dtype == buffer.dtype and (block.stride(-1) == 1 or block.itemsize >= 4):
        return block  # only 16-bit kernels are so slow on strided data that a copy pays
    return buffer.copy_(block)


@functools.lru_cache(maxsize=32)
def _sample_positions(size: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(sample_positions(size)).to(device)


TENSORS = TensorStorage()
