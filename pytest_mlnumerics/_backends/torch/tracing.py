"""Shows an observer each of torch's operators that meets or makes a NaN or an infinity."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from ..._core.frames import first_users, stack
from ..protocols import Flat
from ..watching import Observer, Operation, Origins, Site
from .arrays import ARRAYS
from .modes import each_operator

_OVERWRITING = frozenset(("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "set_", "resize_"))


def trace(
    function: Flat, inputs: Sequence[Any], origins: Sequence[Origins], observer: Observer, layers: Mapping[int, str]
) -> list[tuple[Any, Origins]]:
    mode = _Tracing(observer, layers)
    for array, own in zip(inputs, origins, strict=True):
        if _is_floating(array):
            mode.origins[array.untyped_storage()] = own
    with each_operator(mode.operator):
        results = function(inputs)
    return [(result, mode.origins_of(result, None) if _is_bad(result) else frozenset()) for result in results]


class _Tracing:
    def __init__(self, observer: Observer, layers: Mapping[int, str]) -> None:
        self._observer, self._layers, self._count = observer, layers, 0
        self.origins: weakref.WeakKeyDictionary[Any, Origins] = weakref.WeakKeyDictionary()
        self._finite_since: weakref.WeakKeyDictionary[Any, tuple[int, Site]] = weakref.WeakKeyDictionary()
        self._forward_sites: dict[int, Site] = {}  # by the number of the autograd node

    def operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.__name__.partition(".")[0]
        if getattr(func, "is_view", False):
            return func(*args, **kwargs)
        self._count += 1
        site, node = self._site()
        read = _flat([*args[name in _OVERWRITING :], *(x for key, x in kwargs.items() if key != "out")])
        inherited = frozenset().union(*(self.origins_of(x, site) for x in read if _is_bad(x)))
        operands = [x.clone() if name.endswith("_") and x is args[0] else x for x in read]
        result = func(*args, **kwargs)
        for tensor in filter(_is_floating, _flat([result])):
            storage = tensor.untyped_storage()
            if "empty" in name:  # what it happens to hold is no op's doing
                tensor.zero_()
            if not _is_bad(tensor):
                self._finite_since[storage] = self._count, site
                continue
            values = [ARRAYS.to_numpy(x) if isinstance(x, torch.Tensor) else x for x in operands if _is_number(x)]
            label = name.strip("_") if func.namespace == "aten" else f"{func.namespace}::{name}"
            operation = Operation(self._count, label, site, values, ARRAYS.to_numpy(tensor), *_forward_of(node))
            found, heals = self._observer(operation, inherited)
            kept = self.origins.get(storage, frozenset()) if name.endswith("_") else frozenset()
            self.origins[storage] = found | kept
            if heals:
                tensor.nan_to_num_(1.0, 1.0, -1.0)
        return result

    def origins_of(self, tensor: torch.Tensor, site: Site | None) -> Origins:
        storage = tensor.untyped_storage()
        if storage not in self.origins and storage in self._finite_since:
            number, since = self._finite_since[storage]
            # Triton's interpreter shows its launch. Other code outside the operators shows only what it left.
            is_launch = any("triton" in file for file, _ in stack(sys._getframe()))
            where = site if site and is_launch else since._replace(line=f"after {since.line}")
            opaque = Operation(number, "a kernel", where, [], ARRAYS.to_numpy(tensor), is_opaque=True)
            self.origins[storage] = self._observer(opaque, frozenset())[0]
        return self.origins.get(storage, frozenset())

    def _site(self) -> tuple[Site, Any]:
        line, node = first_users(stack(sys._getframe(2))), torch._C._current_autograd_node()
        if node is None:
            site = Site(line, self._layer(sys._getframe(2)))
            self._forward_sites.setdefault(torch.autograd._get_sequence_nr() - 1, site)
            return site, None
        forward = self._forward_sites.get(node._sequence_nr(), Site(None))
        # A backward pass written in Python has lines of its own.
        return Site(line or forward.line, forward.layer), None if line else node

    def _layer(self, frame: FrameType | None) -> str:
        while frame is not None:
            if frame.f_code.co_name == "_call_impl" and id(frame.f_locals.get("self")) in self._layers:
                return self._layers[id(frame.f_locals["self"])]
            frame = frame.f_back
        return ""


def _forward_of(node: Any) -> tuple[str | None, Any]:
    """The operator that an autograd node differentiates, and the values that it was given or, failing that, gave."""
    if node is None:
        return None, None
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])).lower()
    for saved in ("_saved_self", "_saved_result") if name == "sqrt" else ("_saved_self",):
        with contextlib.suppress(AttributeError, RuntimeError):
            return name, ARRAYS.to_numpy(getattr(node, saved))
    return name, None


def _flat(values: Sequence[Any]) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, tuple | list) else (value,))]


def _is_floating(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not ARRAYS.is_plain(value) or value.is_meta or value.is_nested:
        return False
    return value.is_floating_point() or value.is_complex()


def _is_number(value: Any) -> bool:
    return _is_floating(value) or type(value) in (int, float)


def _is_bad(value: Any) -> bool:
    return _is_floating(value) and not bool((value.float() if value.itemsize == 1 else value).isfinite().all())


TRACING = trace
