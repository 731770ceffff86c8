"""A sparse tensor as the holder of one dense array, its values, which can be widened and differentiated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._core.exceptions import call_user
from ..protocols import Module, Slot


class SparseTensor(Module):
    """The gradient is that of the stored elements, as with `masked=True` in torch's gradcheck."""

    def __init__(self, value: torch.Tensor) -> None:
        self.value, data = value, value.detach()
        self.is_array = not isinstance(value, torch.nn.Parameter)
        if value.layout == torch.sparse_coo:
            self._indices, values = [data._indices()], data._values()
        elif value.layout in (torch.sparse_csr, torch.sparse_bsr):
            self._indices, values = [data.crow_indices(), data.col_indices()], data.values()
        else:
            self._indices, values = [data.ccol_indices(), data.row_indices()], data.values()
        self.slots = {"values": Slot(values.detach().requires_grad_(value.requires_grad), True, value.requires_grad)}

    def holding(self, arrays: Mapping[str, Any]) -> tuple[Any, Callable[[], Mapping[str, Any]]]:
        like, values, indices = self.value, arrays["values"], [index.clone() for index in self._indices]
        options: dict[str, Any] = {"size": like.shape, "device": values.device, "check_invariants": False}
        if like.layout == torch.sparse_coo:
            found = call_user(torch.sparse_coo_tensor, indices[0], values, is_coalesced=like.is_coalesced(), **options)
        else:
            found = call_user(torch.sparse_compressed_tensor, *indices, values, layout=like.layout, **options)
        return found, lambda: arrays
