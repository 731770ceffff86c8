"""Finds the call whose literal tolerances a comparison has received, through any wrappers that pass them on."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections.abc import Mapping
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from .source import calls_at, function_at
from .watchers import Watcher

KEYWORDS = ("rtol", "atol", "ulps")


class WrittenCall(NamedTuple):
    file: str
    line: int
    column: int


def literals_of(call: ast.Call) -> dict[str, float] | None:
    """Its tolerances, unless one of them is, or may be, anything but a number that is written out."""
    literals: dict[str, float] = {}
    for keyword in call.keywords:
        value: Any = keyword.value.value if isinstance(keyword.value, ast.Constant) else None
        if keyword.arg is None or (keyword.arg in KEYWORDS and type(value) not in (int, float)):
            return None
        if keyword.arg in KEYWORDS:
            literals[keyword.arg] = value
    has_positional = len(call.args) > 2 or any(isinstance(argument, ast.Starred) for argument in call.args)
    return None if has_positional else literals


def written_call(frame: FrameType, check: str, received: Mapping[str, Any]) -> WrittenCall | tuple[str, int]:
    """`frame` has called `check`. If no edit is known to reach that, return the line at which the trail ends."""
    callee: CodeType | str = check
    while True:
        file, line = frame.f_code.co_filename, frame.f_lineno
        calls = [call for call in calls_at(file, line) if _is(_resolved(call.func, frame), callee)]
        if len(calls) == 1 and frame.f_back and _passes_on(file, calls[0]):
            frame, callee = frame.f_back, frame.f_code
            continue
        if all(type(value) in (int, float) for value in received.values()):
            calls = [call for call in calls if literals_of(call) == received]
            if len(calls) == 1:
                return WrittenCall(file, calls[0].lineno, calls[0].col_offset)
        return file, line


def _resolved(node: ast.expr, frame: FrameType) -> Any:
    """The value of a dotted name, without running any of the test's code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if not isinstance(node, ast.Attribute):
        return None
    holder = _resolved(node.value, frame)
    if type(holder) is ModuleType:
        return vars(holder).get(node.attr)
    with contextlib.suppress(AttributeError):
        return inspect.getattr_static(holder, node.attr)
    return None


def _is(value: Any, callee: CodeType | str) -> bool:
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return _is(value.__func__, callee)
    if isinstance(value, functools.partial):
        return not value.args and value.keywords.keys().isdisjoint(KEYWORDS) and _is(value.func, callee)
    if isinstance(value, Watcher):
        return value.name == callee
    if not inspect.isfunction(value):
        return False
    return value.__code__ is callee or (
        str(value.__module__).startswith("pytest_mlnumerics.") and value.__name__ == callee
    )


@functools.cache
def _passes_on(file: str, call: ast.Call) -> bool:
    """Whether the function around the call hands over its own caller's tolerances, and does nothing else with them."""
    if (function := function_at(file, call.lineno)) is None:
        return False
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    defaults = dict(zip((x.arg for x in reversed(positional)), reversed(signature.defaults), strict=False))
    defaults |= {
        x.arg: default for x, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if default
    }
    named = {x.arg for x in (*positional, *signature.kwonlyargs)}
    uses = [node.id for node in ast.walk(function) if isinstance(node, ast.Name)]
    passed = {keyword.arg: getattr(keyword.value, "id", None) for keyword in call.keywords}

    def is_passed_on(name: str) -> bool:
        if name not in passed:
            rest = signature.kwarg and signature.kwarg.arg
            return name not in named and bool(rest) and passed.get(None) == rest and uses.count(str(rest)) == 1
        is_optional = name in defaults and ast.dump(defaults[name]) == ast.dump(ast.Constant(None))
        return passed[name] == name and is_optional and uses.count(name) == 1

    return is_passed_on("rtol") and is_passed_on("atol") and ("ulps" not in passed or is_passed_on("ulps"))
