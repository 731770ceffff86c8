"""Puts fences around torch's allocations, and poisons those that are not initialised."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._core.exceptions import call_user
from ..._core.frames import users_line
from ..._core.private import convenience
from ..watching import Fills, Guard, Misuse
from . import draws
from .interpreter.accesses import AccessWatch

_EMPTY = frozenset(("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"))
_FILLED = frozenset(
    (
        *(f"{name}{like}" for name in ("zeros", "ones", "full", "rand", "randn", "randint") for like in ("", "_like")),
        *("new_zeros", "new_ones", "new_full", "arange", "linspace", "eye", "randperm", "clone", "_to_copy"),
    )
)
# A fence is as long as its tensor, within these limits. Both are multiples of any alignment.
_SHORTEST, _LONGEST = 1 << 12, 1 << 16
_BACKEND_KEYS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU"}  # on MPS a pointer is an object, and cannot be offset


@dataclass
class _Fenced:
    name: str
    whole: torch.Tensor  # the bytes of both fences, and the tensor's between them
    length: int  # of a fence
    fill: int

    def damage(self) -> str | None:
        if not self.whole.is_cpu:  # a kernel on another stream may still be writing
            torch.get_device_module(self.whole.device).synchronize(self.whole.device)
        fences = {"before the start": self.whole[: self.length].flip(0), "past the end": self.whole[-self.length :]}
        for side, fence in fences.items():
            if (hit := (fence != self.fill).nonzero()).numel():
                fence = self.whole[: self.length] if side.startswith("before") else fence
                fence.fill_(self.fill)  # so that it is reported once
                first, last = int(hit[0]) + 1, int(hit[-1]) + 1
                return f"{len(hit):,} bytes were written {side} of {self.name}, from {first:,} to {last:,} bytes away"
        return None


class TorchGuard(Guard):
    sees_memory = True

    def __init__(self, fills: Fills | None, *, of_a_test: bool = False, finds_races: bool = False) -> None:
        self._of_a_test = of_a_test
        self._fills, self._interpreter = fills, AccessWatch(finds_races=finds_races)
        self._live: dict[int, _Fenced] = {}  # by the address of the tensor's first byte
        self._dead: list[int] = []
        self._faults: list[str] = []
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.blind: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._interpreter.remove)
            self._interpreter.install()
            stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", lambda *args: self._resize(*args)))
            stack.enter_context(_Mode(self))
            yield

    def adopt(self, array: Any, name: str) -> None:
        if self._fills is not None and _has_memory(array):
            with _disable_current_modes():
                # Code that takes a repeated element for a whole row must land in the fence too.
                self._fence(array, name, array.numel() * array.itemsize)

    def faults(self) -> list[Misuse]:
        with _disable_current_modes():
            self._bury()
            damage = [*self._faults, *filter(None, map(_Fenced.damage, self._live.values()))]
        self._faults.clear()
        self.saw_kernel = self._interpreter.has_seen_a_kernel
        return [*self._interpreter.faults(), *(Misuse("bounds", text) for text in damage)]

    def saw(self, array: Any) -> bool:
        return array.untyped_storage() in self._seen if _has_memory(array) else not getattr(array, "is_mps", False)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """One of torch's own operators. A tensor that it must enlarge moves anyway, and so leaves its fences."""
        if not getattr(getattr(func, "_schema", None), "is_mutable", False):
            return call_user(func, *args, **kwargs)
        views = [(x, x.storage_offset(), x.shape, x.stride()) for x in _flat(args, kwargs) if _has_memory(x)]
        try:
            return call_user(func, *args, **kwargs)
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
        for tensor, *view in views:
            if self._release(storage := tensor.untyped_storage()):
                torch.ops.aten.set_.source_Storage_storage_offset(
                    tensor, storage, *view
                )  # the attempt may have reshaped it
        return call_user(func, *args, **kwargs)

    def draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        """One of torch's random operators."""
        if self._of_a_test:
            return self.run(func, args, kwargs)
        result = draws.in_index_order(self.run, func, args, kwargs)
        self.saw_draws, self.saw_seed = True, self.saw_seed or draws.may_be_seed(result)
        return result

    def _release(self, storage: Any) -> bool:
        if storage.data_ptr() not in self._live:
            return False
        storage._swap_data_ptr_(storage.clone())
        return True

    def _resize(self, storage: torch.UntypedStorage, size: int) -> Any:
        with _disable_current_modes():
            self._release(storage)
        return torch._C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]

    def note(self, name: str, result: Any, arguments: Sequence[Any]) -> None:
        """Take the result of one of torch's own operators."""
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if not _has_memory(tensor) or not _is_new(tensor, arguments):
                continue
            self._seen.add(tensor.untyped_storage())
            if self._fills is not None and (name in _EMPTY or name in _FILLED or not self._of_a_test):
                self._interpreter.install()  # Triton may have been imported since
                self._fence(tensor, f"the {tuple(tensor.shape)} tensor that {users_line()} allocated", 0)
                if name in _EMPTY:
                    _bytes(tensor.untyped_storage()).fill_(_fill_for(tensor, self._fills.empty))

    def _fence(self, tensor: torch.Tensor, name: str, reach: int) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return  # a CUDA graph forbids the wait for its fences
        self._bury()
        storage = tensor.untyped_storage()
        self._seen.add(storage)
        size, known = storage.nbytes(), self._live.get(storage.data_ptr())
        length = max(min(max(size, _SHORTEST), _LONGEST), reach if reach > size else 0)
        length += -length % _SHORTEST
        if known is not None and known.length >= length:
            known.name = name
            return
        if self._fills is None or (tensor.is_cpu and (tensor.is_pinned() or tensor.is_shared())):
            return
        fill = _fill_for(tensor, self._fills.fence)
        whole = torch.empty(size + 2 * length, dtype=torch.uint8, device=tensor.device)
        whole[:length] = whole[-length:] = fill
        whole[length:-length] = _bytes(storage)
        with convenience("put fences around tensors"):
            # The storage keeps its identity, so the tensor has no offset, and its views follow.
            storage._swap_data_ptr_(whole.untyped_storage()[length : length + size])  # type: ignore[attr-defined]
            self._live[storage.data_ptr()] = _Fenced(name, whole, length, fill)
            weakref.finalize(storage, self._dead.append, storage.data_ptr()).atexit = False
            return
        self.blind.append("this version of torch cannot move a tensor between fences")

    def _bury(self) -> None:
        """Check the fences of the tensors that have been freed, and free those too."""
        while self._dead:
            if (fenced := self._live.pop(self._dead.pop(), None)) and (damage := fenced.damage()):
                self._faults.append(damage)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, guard: TorchGuard) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._guard = guard

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("aten", "prims", "profiler", "higher_order"):
            result = (self._guard.draw if draws.is_draw(func) else self._guard.run)(func, args, kwargs)
            self._guard.note(func.__name__.partition(".")[0], result, _flat(args, kwargs))
            return result
        if (key := _backend_key(func, types, _flat(args, kwargs))) is None:
            return call_user(func, *args, **kwargs)
        with self:  # a mode is off inside the operator that it handles, which is where a kernel allocates
            return call_user(func.redispatch, torch._C.DispatchKeySet(key), *args, **kwargs)


def _flat(args: Any, kwargs: Any) -> list[Any]:
    return [x for given in (*args, *kwargs.values()) for x in (given if isinstance(given, tuple | list) else (given,))]


def _is_new(tensor: torch.Tensor, arguments: Sequence[Any]) -> bool:
    """Memory that an operator was given may be shared with NumPy or another process, and must stay where it is."""
    given = (x.untyped_storage() if _has_memory(x) else x for x in arguments)
    plain = all(_has_memory(x) or not x.numel() for x in arguments if isinstance(x, torch.Tensor))
    return plain and not any(x is tensor.untyped_storage() for x in given)


def _backend_key(func: Any, types: Any, arguments: Sequence[Any]) -> Any:
    """The kernel that a registered operator would run, or None if that is not plain."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if types or not tensors or any(x.layout != torch.strided or x.is_quantized or x.is_nested for x in tensors):
        return None
    kind = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
    return getattr(torch._C.DispatchKey, _BACKEND_KEYS[kind]) if kind in _BACKEND_KEYS else None


def _has_memory(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.device.type not in _BACKEND_KEYS or tensor.is_quantized:
        return False
    try:
        return bool(tensor.untyped_storage().nbytes() and tensor.data_ptr())
    except (RuntimeError, NotImplementedError):  # a wrapper of functorch's
        return False


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _fill_for(tensor: torch.Tensor, fill: int) -> int:
    """A large integer, used as an index, would reach past any fence. A boolean must stay 0 or 1."""
    if tensor.is_floating_point() or tensor.is_complex() or not fill:
        return fill
    return 0xFF if fill == 0xFF and tensor.dtype != torch.bool else 1


GUARD = TorchGuard
