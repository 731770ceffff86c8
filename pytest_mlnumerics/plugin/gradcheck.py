"""The `gradcheck` marker."""

from __future__ import annotations

import contextlib
import functools
import inspect
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from .._checks.gradients.checks import OPTIONS, check_grads, checked_options
from .markers import OWN_LABEL, arguments
from .running import Running


def marker_options(marks: Sequence[pytest.Mark]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for mark in reversed(marks):
        try:
            options |= arguments(mark, list(OPTIONS), positional=5)
            checked_options("gradcheck", "", **(OPTIONS | options))
        except (TypeError, ValueError) as error:
            error.args = (f"{error}. {OWN_LABEL}",)
            raise
    return options


@contextlib.contextmanager
def checking(item: Any, running: Running) -> Iterator[None]:
    """Around the call of a marked test: check what it returns, and fail if nothing was checked."""
    __tracebackhide__ = True
    running.gradient_checks = 0
    handle = getattr(getattr(item, "obj", None), "hypothesis", None)
    holder, name = (item, "obj") if handle is None else (handle, "inner_test")
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(holder, name) and not inspect.iscoroutinefunction(getattr(holder, name)):
            patch.setattr(holder, name, _checking_result(getattr(holder, name)))
        yield
    if not running.gradient_checks:
        pytest.fail(
            "this test has the gradcheck marker, but checked nothing."
            f" Return (f, args), or call check_grads; an async test must call it. {OWN_LABEL}.",
            pytrace=False,
        )


def _checking_result(test: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(test)
    def checked(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        returned = test(*args, **kwargs)
        if returned is None:
            return
        if not (isinstance(returned, tuple | list) and len(returned) == 2 and callable(returned[0])):
            raise TypeError(f"a gradcheck test must return (f, args) or None, not {reprlib.repr(returned)}")
        check_grads(*returned)

    return checked
