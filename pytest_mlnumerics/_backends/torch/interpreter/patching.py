"""Changes parts of the interpreter for a while."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from ...._core.exceptions import call_user

work_done = collections.Counter[str]()  # the "operations" that it has made in checks


def is_in_use() -> bool:
    """Triton loads its interpreter with the first kernel for it, which a function may define in its first call."""
    is_asked_for = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    return "triton.runtime.interpreter" in sys.modules or (is_asked_for and _is_installed())


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


class Patches(contextlib.ExitStack):
    """Closing it undoes them."""

    def __init__(self) -> None:
        super().__init__()
        self.interpreter: Any = importlib.import_module("triton.runtime.interpreter")

    def replace(self, holder: Any, name: str, value: Any) -> None:
        self.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)

    def wrap(self, holder: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` takes the original function or method, and then that one's arguments."""
        original, is_open = getattr(holder, name), True

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if is_open else call_user(original, *args, **kwargs)

        @self.callback
        def unwrap() -> None:
            nonlocal is_open
            is_open = False
            if getattr(holder, name) is wrapper:  # a test's guard may have wrapped it in turn, and outlive a check
                setattr(holder, name, original)

        setattr(holder, name, wrapper)
