"""Makes the interpreter fit for a check, for as long as the check runs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from ...._core.exceptions import call_user
from ...._core.private import convenience
from . import arithmetic, libdevice, limits, loops, shortcuts
from .patching import Patches, work_done


def repaired() -> Patches:
    patches = Patches()
    for what, install in {
        "repair the arithmetic of Triton's interpreter": arithmetic.repair,
        "repair the loops of Triton's interpreter": loops.repair,
        "give Triton's interpreter the functions of libdevice": libdevice.repair,
        "autotune under Triton's interpreter": _repair_autotuner,
        "speed up Triton's interpreter": shortcuts.install,
        "tell what Triton's interpreter cannot run": limits.install,
        "count the work of Triton's interpreter": _count_operations,
    }.items():
        with convenience(what):
            install(patches)
    return patches


def _repair_autotuner(patches: Patches) -> None:
    """Without a GPU it has no clock. The first configuration that runs wins, after one trial run as on a GPU."""
    autotuner = sys.modules["triton.runtime.autotuner"]
    if _can_time(autotuner):
        return
    settled_call: object = None

    def time_once(call: Callable[[], None], quantiles: Any) -> list[float]:
        call_user(call)
        return [0.0] * len(quantiles)

    def bench(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal settled_call
        if tuner.nargs is settled_call:
            return [1.0] * 3
        with mock.patch.dict(vars(tuner), do_bench=time_once):
            times = call_user(original, tuner, *args, **kwargs)
        settled_call = tuner.nargs if times[0] == 0 else None
        return times

    patches.wrap(autotuner.Autotuner, "_bench", bench)


@functools.cache
def _can_time(autotuner: Any) -> bool:
    try:
        return autotuner.driver.active.get_benchmarker() is not None
    except RuntimeError:
        return False


def _count_operations(patches: Patches) -> None:
    def counted(original: Callable[..., Any], *args: Any) -> Any:
        work_done["operations"] += 1
        return call_user(original, *args)

    patches.wrap(patches.interpreter.InterpreterBuilder, "binary_op", counted)
