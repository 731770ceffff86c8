"""Finds the line of the running test that a call came from, through any wrappers."""

from __future__ import annotations

from types import FrameType
from typing import NamedTuple

_RUNNERS = ("_pytest.", "hypothesis.", "unittest.")


class CallLines(NamedTuple):
    """Each place is a file and a line."""

    called: tuple[str, int]
    in_test: tuple[str, int] | None
    is_by_runner: bool  # as when the gradcheck marker makes the call


def call_lines(frame: FrameType, test_name: str) -> CallLines:
    found = _frame_in_test(frame, test_name)
    # On a rank, only the worker's one-line program lies beyond our own frames.
    is_by_runner = frame.f_globals.get("__name__", "").startswith(_RUNNERS) or frame.f_code.co_filename == "<string>"
    in_test = found and (found.f_code.co_filename, found.f_lineno)
    return CallLines((frame.f_code.co_filename, frame.f_lineno), in_test, is_by_runner)


def _frame_in_test(frame: FrameType, test_name: str) -> FrameType | None:
    """The innermost frame in the source of the test, which may be that of a function defined inside it."""
    stack = []
    caller: FrameType | None = frame
    while caller is not None and not caller.f_globals.get("__name__", "").startswith("_pytest.runner"):
        stack.append(caller)
        caller = caller.f_back
    # A decorator's wrapper may have the test's name too, but it lies farther out.
    code = next((found.f_code for found in stack if found.f_code.co_name == test_name), None)
    if code is None:
        return None
    last = max(line for _, _, line in code.co_lines() if line)
    inside = (f for f in stack if f.f_code.co_filename == code.co_filename)
    return next(f for f in inside if f.f_code is code or code.co_firstlineno <= f.f_code.co_firstlineno <= last)
