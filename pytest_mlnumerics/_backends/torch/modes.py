"""Sees each operator that a torch function calls, and leaves no mark on what is compiled later."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._core.exceptions import call_user
from .arrays import ARRAYS

Handler = Callable[[Any, Any, dict[str, Any]], Any]  # from an operator and its arguments to its result


class _EachOperator(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in here, and importing dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and calls operators on plain tensors
        if func.namespace == "higher_order":
            return call_user(func, *args, **(kwargs or {}))
        return self._handler(func, args, kwargs or {})


@contextlib.contextmanager
def each_operator(handler: Handler) -> Iterator[None]:
    with eagerly(), _EachOperator(handler):
        yield


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Code that dynamo first meets under a dispatch mode would otherwise stay uncompiled for good."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose values lie in its own memory."""
    if not isinstance(value, torch.Tensor) or value.is_meta or value.is_nested or value._is_zerotensor():
        return False
    return ARRAYS.is_plain(value) and torch._C._has_storage(value)
