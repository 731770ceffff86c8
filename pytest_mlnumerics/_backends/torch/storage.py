"""Screens large tensors on their own device."""

from __future__ import annotations

import math

import torch

from ..._core.blocks import blocks, memory_order
from ..._core.dtypes import Array

# On the CPU a block stays in cache. On an accelerator it is large enough to hide the cost of a launch.
_CPU_BLOCK_BYTES = 1 << 21
_DEVICE_BLOCK_BYTES = 1 << 27


class TensorStorage:
    def host(self, data: torch.Tensor) -> Array:
        if data.is_floating_point() and data.itemsize < 4:
            data = data.float()
        return data.numpy(force=True)

    def take(self, data: torch.Tensor, positions: Array) -> Array:
        if data.is_floating_point() and data.itemsize == 1:
            return self.host(torch.take(data.view(torch.uint8), _on(data, positions)).view(data.dtype))
        return self.host(torch.take(data, _on(data, positions)))

    def excess(self, actual: torch.Tensor, expected: torch.Tensor, rtol: float, equal_nan: bool) -> float:
        if not (expected.is_floating_point() or expected.is_complex()):
            return 0.0 if torch.equal(actual, expected) else math.inf
        actual, expected = torch.atleast_1d(actual, expected)
        axes, also_along = memory_order(expected.shape, expected.stride(), actual.stride())
        actual, expected = actual.permute(axes), expected.permute(axes)
        on_cpu = actual.is_cpu
        dtype = torch.float32 if expected.itemsize == 1 else torch.promote_types(actual.dtype, expected.dtype)
        limit = min((_CPU_BLOCK_BYTES if on_cpu else _DEVICE_BLOCK_BYTES) // dtype.itemsize, actual.numel())
        buffers = torch.empty((2, limit), dtype=dtype, device=actual.device)
        worst = -math.inf
        for index in blocks(actual.shape, limit, also_along if on_cpu and limit >= 256 else None):
            left, right = actual[index].to(dtype), expected[index].to(dtype)
            error, allowed = buffers[:, : left.numel()].view(2, *left.shape)
            torch.sub(left, right, out=error)
            if dtype.is_complex:
                error, allowed = error.abs(), right.abs()
            else:
                error, allowed = error.abs_(), torch.abs(right, out=allowed)
            excess = error.sub_(allowed, alpha=rtol).amax().item()
            if excess != excess:
                error.masked_fill_(left == right, 0)
                if equal_nan:
                    error.masked_fill_(left.isnan() & right.isnan(), 0)
                excess = error.amax().item()
            if not excess < math.inf:
                return math.inf
            worst = max(worst, excess)
        return worst


def _on(data: torch.Tensor, positions: Array) -> torch.Tensor:
    return torch.from_numpy(positions).to(data.device)


TENSORS = TensorStorage()
