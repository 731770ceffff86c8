"""Checks each load, store and atomic of a Triton kernel that runs under the interpreter."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..._core.dtypes import Array
from ..._core.exceptions import call_user
from ..._core.frames import users_line
from ..._core.private import convenience

# For each of the interpreter's ways to touch memory: what it is called, and the places of its pointers and its mask.
_ACCESSES = {
    "create_masked_load": ("load", 0, 1),
    "create_masked_store": ("store", 0, 2),
    "create_atomic_rmw": ("atomic", 1, 3),
    "create_atomic_cas": ("atomic", 0, None),
}
_LOWEST_ADDRESS = 1 << 20  # an integer below this is no pointer


class InterpreterCheck:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._installed = False
        self._kernel = ""
        self._regions: list[tuple[int, int, str]] = []  # what the running kernel may touch
        self._faults: dict[str, str] = {}  # the first of each line
        self._scratch = np.zeros(2, np.uint64)

    def install(self) -> None:
        if self._installed or "triton" not in sys.modules or not os.environ.get("TRITON_INTERPRET"):
            return
        self._installed = True
        with convenience("check the accesses of an interpreted Triton kernel"):
            interpreter = importlib.import_module("triton.runtime.interpreter")
            self._wrap(interpreter.GridExecutor, "_init_args_hst", self._launch)
            for method, access in _ACCESSES.items():
                self._wrap(interpreter.InterpreterBuilder, method, functools.partial(self._access, *access))

    def remove(self) -> None:
        self._undo.close()
        self._installed = False

    def faults(self) -> list[str]:
        found, self._faults = list(self._faults.values()), {}
        return found

    def _wrap(self, holder: type, name: str, around: Callable[..., Any]) -> None:
        original = getattr(holder, name)
        self._undo.callback(setattr, holder, name, original)
        setattr(holder, name, lambda this, *args, **kwargs: around(original, this, *args, **kwargs))

    def _launch(self, original: Callable[..., Any], executor: Any, *given: Any) -> Any:
        args, kwargs = call_user(original, executor, *given)
        named = [*zip(executor.arg_names, args, strict=False), *kwargs.items()]
        tensors = [(name, tensor) for name, value in named for tensor in _tensors(value)]
        self._kernel = executor.fn.__name__
        self._regions = [(*_extent(tensor), name) for name, tensor in tensors]
        tables = [x.reshape(-1).numpy().view(np.int64) for _, x in tensors if x.dtype in (torch.int64, torch.uint64)]
        self._regions += _pointed_at(np.concatenate(tables)) if tables else []
        return args, kwargs

    def _access(
        self,
        kind: str,
        at: int,
        mask_at: int | None,
        original: Callable[..., Any],
        builder: Any,
        *given: Any,
        **more: Any,
    ) -> Any:
        args, pointers = list(given), given[at]
        addresses, width = pointers.data.astype(np.int64), max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        stray = (
            np.ones(addresses.shape, bool) if mask_at is None else np.broadcast_to(args[mask_at].data, addresses.shape)
        )
        for start, end, _ in self._regions:
            stray = stray & ((addresses < start) | (addresses + width > end))
        if stray.any():
            self._report(kind, addresses[stray], width)
            # It is not carried out: those lanes touch memory that is ours.
            args[at] = type(pointers)(
                np.where(stray, np.uint64(self._scratch.ctypes.data), pointers.data), pointers.dtype
            )
        return call_user(original, builder, *args, **more)

    def _report(self, kind: str, addresses: Array, width: int) -> None:
        line, first = users_line(), int(addresses[0])
        if line not in self._faults and self._regions:
            start, end, name = min(self._regions, key=lambda region: max(region[0] - first, first - region[1]))
            element, size = (first - start) // width, (end - start) // width
            self._faults[line] = (
                f"{line}, in the kernel {self._kernel}: a {kind} of {addresses.size:,} elements lies outside every"
                f" argument; the first is element {element:,} of {name}, which has {size:,}"
            )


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
