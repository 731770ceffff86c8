"""What surrounds the runs of a check: it has the process to itself, and shows its progress on a terminal."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from .. import _backends
from .._core import scope
from .._core.under_hypothesis import counted_example

_PATIENCE = 3.0  # seconds before a check shows that it is alive
# Checks swap a module's tensors and rewind the global generators, which a second thread would see.
_ONE_AT_A_TIME = threading.RLock()


@dataclass
class _Check:
    title: str
    start: float
    settings: contextlib.ExitStack
    applied: set[object] = field(default_factory=set)  # the frameworks' settings that it has entered
    undo: dict[Callable[[], None], None] = field(default_factory=dict)  # a set, in order
    runs: int = 0
    is_shown: bool = False


_running: list[_Check] = []
# The "calls" of user code and the "samples" of rounding that this process has made. The benchmarks record both.
work_done = collections.Counter[str]()


@contextlib.contextmanager
def running_check(title: str) -> Iterator[None]:
    __tracebackhide__ = True
    with _ONE_AT_A_TIME, counted_example(), np.errstate(all="ignore"), contextlib.ExitStack() as settings:
        check, depth = _Check(title, time.monotonic(), settings), len(_running)
        scope.current.shards = {}
        scope.current.has_used_ranks = False
        rewind = _backends.state("numpy").randomness().rewind
        try:
            _running.append(check)
            _apply_settings(check)
            yield
            rewind()
        except BaseException:  # an interrupt may have cut short what a run was restoring
            _uninterrupted([*reversed(check.undo), rewind])
            raise
        finally:
            del _running[depth:]
            if check.is_shown:
                scope.current.show_progress("")


def begin_run(undo: Callable[[], None]) -> None:
    """Count a run of the user's function. `undo` restores what it may change."""
    if not _running:
        return
    check = _running[-1]
    check.runs += 1
    work_done["calls"] += 1
    check.undo[undo] = None
    _apply_settings(check)  # the function may have loaded a framework, or its compiler
    if (seconds := time.monotonic() - check.start) > _PATIENCE:
        check.is_shown = True
        scope.current.show_progress(f" {check.title}: run {check.runs}, {seconds:.0f} s")


def current_run() -> str:
    return f"{_running[-1].title}, run {_running[-1].runs}" if _running else "a run"


def _apply_settings(check: _Check) -> None:
    for name in _backends.loaded():
        for setting in _backends.state(name).during_check():
            if not any(setting in each.applied for each in _running):
                check.applied.add(setting)
                check.settings.enter_context(setting())


def _uninterrupted(steps: list[Callable[[], None]]) -> None:
    """Each step can be repeated, and a second Ctrl-C must not leave a module with our tensors in it."""
    while steps:
        with contextlib.suppress(KeyboardInterrupt):
            steps[0]()
            del steps[0]
