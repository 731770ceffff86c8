"""The memory that a launch may touch: the storages of its arguments, and those that its tables of pointers lead to."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...._core.dtypes import Array

_LOWEST_ADDRESS = 1 << 20  # an integer below this is no pointer


class Place(NamedTuple):
    name: str
    element: int
    size: int  # of the storage, in elements


class Regions:
    def __init__(self, arguments: Sequence[tuple[str, Any]]) -> None:
        tensors = [(name, tensor) for name, value in arguments for tensor in _tensors(value)]
        self._regions = [(*_extent(tensor), name) for name, tensor in tensors]
        tables = [x.reshape(-1).numpy().view(np.int64) for _, x in tensors if x.dtype in (torch.int64, torch.uint64)]
        self._regions += _pointed_at(np.concatenate(tables)) if tables else []

    def outside(self, addresses: Array, width: int) -> Array | None:
        """Which of `addresses` lie in no region, or None if all lie in one."""
        if not addresses.size:
            return None
        low, high = int(addresses.min()), int(addresses.max()) + width
        if any(start <= low and high <= end for start, end, _ in self._regions):
            return None
        is_outside = np.ones(addresses.shape, bool)
        for start, end, _ in self._regions:
            is_outside &= (addresses < start) | (addresses + width > end)
        return is_outside if is_outside.any() else None

    def place_of(self, address: int, width: int) -> Place | None:
        """In the nearest region, if there is any."""
        if not self._regions:
            return None
        start, end, name = min(self._regions, key=lambda region: max(region[0] - address, address + 1 - region[1], 0))
        return Place(name, (address - start) // width, (end - start) // width)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple):
        for part in value:
            yield from _tensors(part)
    elif isinstance(tensor := value if isinstance(value, torch.Tensor) else getattr(value, "base", None), torch.Tensor):
        yield tensor


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _pointed_at(integers: Array) -> list[tuple[int, int, str]]:
    """A kernel that is given a table of pointers may touch the tensors that they point into."""
    addresses = np.unique(integers[integers >= _LOWEST_ADDRESS])
    plain = (torch.Tensor, torch.nn.Parameter)
    live = (x for x in gc.get_objects() if type(x) in plain and x.is_cpu and x.layout == torch.strided)
    found = []
    for tensor in live if addresses.size else ():
        with contextlib.suppress(RuntimeError, NotImplementedError):  # it has no storage
            start, end = _extent(tensor)
            if np.searchsorted(addresses, start) < np.searchsorted(addresses, end):
                found.append((start, end, "a tensor in its table of pointers"))
    return found
