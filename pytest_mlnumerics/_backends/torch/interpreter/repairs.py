"""Makes the interpreter fit for a check, for as long as the check runs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from ...._core.exceptions import call_user
from ...._core.private import convenience
from . import arithmetic, libdevice, limits, loops
from .patching import Patches, work_done


def repaired() -> Patches:
    patches = Patches()
    for what, install in {
        "repair the arithmetic of Triton's interpreter": arithmetic.repair,
        "repair the loops of Triton's interpreter": loops.repair,
        "give Triton's interpreter the functions of libdevice": libdevice.repair,
        "autotune under Triton's interpreter": _repair_autotuner,
        "speed up Triton's interpreter": _drop_needless_work,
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


def _drop_needless_work(patches: Patches) -> None:
    """It changes no value. Most of a small kernel's time goes into these steps."""
    interpreter = patches.interpreter
    builder = interpreter.interpreter_builder

    # It builds a table of all dtypes for each operation.
    lookup, known = interpreter._get_np_dtype, dict[str, Any]()

    def numpy_dtype(triton_dtype: Any) -> Any:
        if (name := triton_dtype.scalar.name) not in known:
            known[name] = lookup(triton_dtype)
        return known[name]

    patches.replace(interpreter, "_get_np_dtype", numpy_dtype)

    # It repeats each integer operation in 64 bits, for an assertion that only debugging switches on.
    if not builder.options.debug:
        patches.replace(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # It patches the whole language again for each call of a function inside a kernel, such as `tl.sum`.
    patched_for: set[int] = set()

    def patch_language(original: Callable[..., Any], function: Any) -> Any:
        if sys._getframe(2).f_code is not interpreter.InterpretedFunction.__call__.__code__:  # a launch begins
            patched_for.clear()
        elif id(function.__globals__) in patched_for:
            return None
        patched_for.add(id(function.__globals__))
        return call_user(original, function)

    patches.wrap(interpreter, "_patch_lang", patch_language)

    # For each launch it asks `inspect` for all members of several modules, to find the builtins among them.
    def patch_builtins(holder: Any, *more: Any) -> None:
        for name in _functions_of(holder):
            if getattr(member := getattr(holder, name), interpreter.tl.core.TRITON_BUILTIN, False):
                interpreter._patch_attr(holder, name, member, *more)

    patches.replace(interpreter, "_patch_builtin", patch_builtins)


@functools.cache
def _functions_of(holder: Any) -> list[str]:
    return [name for name, _ in inspect.getmembers(holder, inspect.isfunction)]


def _count_operations(patches: Patches) -> None:
    def counted(original: Callable[..., Any], *args: Any) -> Any:
        work_done["operations"] += 1
        return call_user(original, *args)

    patches.wrap(patches.interpreter.InterpreterBuilder, "binary_op", counted)
