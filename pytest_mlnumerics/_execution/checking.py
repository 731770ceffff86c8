"""What surrounds every check: one at a time, its progress on a terminal, and the count of what it left out."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from .. import _backends
from .._core import scope
from .._core.under_hypothesis import counted_example

_PATIENCE = 3.0  # seconds before a check shows that it is alive
# Checks swap a module's tensors and rewind the global generators, which a second thread would see.
_ONE_AT_A_TIME = threading.RLock()


@dataclass
class _Progress:
    title: str
    start: float
    calls: int = 0
    shown: bool = False


_running: list[_Progress] = []


@contextlib.contextmanager
def checking(title: str) -> Iterator[None]:
    __tracebackhide__ = True
    with _ONE_AT_A_TIME, counted_example(), np.errstate(all="ignore"):
        _running.append(_Progress(title, time.monotonic()))
        randomness = _backends.autodiff("numpy").randomness(())
        try:
            yield
        finally:
            randomness.rewind()
            if _running.pop().shown:
                scope.current.show_progress("")


def count_call() -> None:
    for progress in _running[-1:]:
        progress.calls += 1
        if (seconds := time.monotonic() - progress.start) > _PATIENCE:
            progress.shown = True
            scope.current.show_progress(f" {progress.title}: run {progress.calls}, {seconds:.0f} s")


def counted(skipped: Mapping[str, str]) -> dict[str, str]:
    """`skipped`, once the running test knows of it."""
    left_out = scope.current.left_out
    for what in skipped:
        left_out[what] = left_out.get(what, 0) + 1
    return dict(skipped)
