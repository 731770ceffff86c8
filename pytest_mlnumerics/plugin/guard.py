"""The `guard_memory` marker and `--mlnumerics-guard`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import pytest

from .. import _backends
from .._backends.watching import Fills
from .._core import scope
from .._core.private import convenience

_POISON = Fills(0xFF, 0xFF)  # NaN in the usual floats
_REPORTED = 5


@contextlib.contextmanager
def guarding(*, is_marked: bool) -> Iterator[None]:
    """Around a test's call. A whole suite is guarded only once something has imported torch."""
    __tracebackhide__ = True
    guard = None
    with contextlib.ExitStack() as stack:
        if "torch" in sys.modules or (is_marked and _backends.installed("torch")):
            with convenience("guard torch's memory"):
                guard = _backends.guard("torch")(_POISON, of_a_test=True)
                stack.enter_context(guard.watching())
        try:
            yield
        finally:
            stack.close()
            if "torch" in sys.modules and (guard is None or guard.blind):
                why = guard.blind[0] if guard else "it could not be set up"
                scope.current.left_out["the memory guard"] = f"{why}; import torch 2.13 or later before the test"
            # Also if the test has failed: a stray access is the likelier cause.
            if guard is not None and (faults := [fault.text for fault in guard.faults()]):
                pytest.fail("\n".join(["the memory guard found a stray access:", *faults[:_REPORTED]]), pytrace=False)
