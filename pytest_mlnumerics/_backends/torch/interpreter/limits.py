"""Tells what the interpreter cannot run from a fault of the kernel. The former skips the test."""

from __future__ import annotations

import functools
import os
import sys
import traceback
import unittest
from collections.abc import Callable
from types import CodeType
from typing import Any

from ...._core.exceptions import call_user, described
from ...._core.frames import first_users, is_users
from .patching import Patches

# Programs run one after another, so nothing can end the wait of one that has asked this often.
_LONGEST_WAIT = 2000


def install(patches: Patches) -> None:
    interpreter = patches.interpreter
    patches.wrap(interpreter.GridExecutor, "__call__", functools.partial(_launch, interpreter))
    patches.wrap(interpreter.InterpreterBuilder, "create_dot", _dot)
    _Conditions().install(patches)


def _dot(original: Callable[..., Any], builder: Any, left: Any, right: Any, total: Any, *more: Any) -> Any:
    """The compiler refuses this. The interpreter would go on with the accumulator's bytes under another type."""
    if left.data.dtype.itemsize > total.data.dtype.itemsize:
        raise AssertionError(f"tl.dot cannot add products of {left.dtype} to an accumulator of {total.dtype}")
    return call_user(original, builder, left, right, total, *more)


def _launch(interpreter: Any, original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    try:
        return call_user(original, executor, *args, **kwargs)
    except interpreter.InterpreterError as wrapped:
        error: BaseException = wrapped
        while isinstance(error, interpreter.InterpreterError) and error.__cause__:
            error = error.__cause__
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
        if frames[0][0].co_name == "_new_static_assert":  # as when it is compiled, so that an autotuner passes over it
            failure = sys.modules["triton.compiler.errors"].CompileTimeAssertionFailure(None, None, str(error))
            raise failure.with_traceback(wrapped.__traceback__) from error
        if "outside of the scope of a kernel" in str(error):
            raise RuntimeError(
                "Triton was imported before TRITON_INTERPRET was set, so its own functions are not interpreted."
                " Set it in the environment, or at the top of conftest.py"
            ) from error
        if (what := _lacking(interpreter, error, frames[0][0])) is None:
            raise
        line = first_users((code.co_filename, line) for code, line in frames)
        reason = f"Triton's interpreter cannot run {what}, at {line} in the kernel {executor.fn.__name__}"
        raise unittest.SkipTest(reason) from error


def _lacking(interpreter: Any, error: BaseException, raised_in: CodeType) -> str | None:
    is_interpreters = raised_in.co_filename.startswith((interpreter.__file__, os.path.dirname(__file__)))
    if isinstance(error, NotImplementedError) and is_interpreters:
        return str(error).removesuffix(" not supported in interpreter mode")
    if is_interpreters and raised_in.co_name.startswith("create_") and not isinstance(error, AssertionError):
        return f"{raised_in.co_name.removeprefix('create_')} ({described(error)})"  # the compiler has accepted it
    if not isinstance(error, AttributeError):
        return None
    if isinstance(error.obj, interpreter.InterpreterBuilder):
        return str(error.name).removeprefix("create_")
    if isinstance(error.obj, int | float) and error.name in ("to", "cast", "dtype"):  # a default, for example
        return f"`.{error.name}` on a number that it does not hold as a tensor"
    return None


class _Conditions:
    """Watches what a kernel tests with `if`, `while`, `and` and `or`."""

    def __init__(self) -> None:
        self._last_read: object = None
        self._same_reads = 0

    def install(self, patches: Patches) -> None:
        interpreter = patches.interpreter
        patches.wrap(interpreter, "_patch_lang_tensor", self._patch_tensor)
        patches.wrap(interpreter.InterpreterBuilder, "set_grid_idx", self._begin_program)
        for method in ("create_atomic_cas", "create_atomic_rmw", "create_masked_load"):
            patches.wrap(interpreter.InterpreterBuilder, method, self._read)

    def _begin_program(self, original: Callable[..., Any], *args: Any) -> Any:
        self._last_read = None
        return call_user(original, *args)

    def _read(self, original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
        result = call_user(original, builder, *args, **kwargs)
        read = None
        if result.data.size == 1:
            pointer = next(x for x in args if hasattr(x, "data"))
            read = (pointer.data.item(), result.data.tobytes())
        self._same_reads = self._same_reads + 1 if read and read == self._last_read else 0
        self._last_read = read
        return result

    def _patch_tensor(self, original: Callable[..., Any], tensor_class: Any, *scope: Any) -> None:
        call_user(original, tensor_class, *scope)
        truth_of = tensor_class.__bool__

        def truth(tensor: Any) -> Any:
            if self._same_reads > _LONGEST_WAIT:
                raise NotImplementedError("a program that waits for a later one, or for a lock that nobody releases")
            # It takes any block for true, so that `a and b` is `b`.
            data = tensor.handle.data
            if data.size > 1 and not data.all() and is_users(sys._getframe(1).f_code.co_filename):
                raise NotImplementedError(
                    "`and`, `or`, `not`, `min` or `max` on a block (use `&`, `|` or `tl.maximum`)"
                )
            return truth_of(tensor)

        tensor_class.__bool__ = truth  # the interpreter puts back the one that it replaced
