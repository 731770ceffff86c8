"""Reads from a test's source what becomes of the result of a call."""

from __future__ import annotations

import ast
import functools
import linecache
from typing import Any


def is_asserted(file: str, line: int) -> bool:
    """Whether the line is in an `assert` statement, or in one that calls something like `assertTrue`."""
    return any(
        isinstance(statement, ast.Assert) or any("assert" in name.lower() for name in _called(statement))
        for statement in _statements(file).get(line, ())
    )


def has_all(file: str, line: int) -> bool:
    return any("all" in _called(statement) for statement in _statements(file).get(line, ()))


def is_dropped(file: str, line: int, function: str) -> bool:
    """Whether the line is in a statement that only computes the verdict of `function`."""
    return any(isinstance(x, ast.Expr) and _is_verdict(x.value, function) for x in _statements(file).get(line, ()))


def _is_verdict(node: ast.AST, function: str) -> bool:
    if isinstance(node, ast.Call):
        if _name(node) != "all":
            return _name(node) == function
        return any(_is_verdict(part, function) for part in (*node.args, getattr(node.func, "value", node.func)))
    is_passed_on = isinstance(node, ast.Compare | ast.UnaryOp | ast.Tuple)  # a tuple: `allclose(a, b), "message"`
    return is_passed_on and any(_is_verdict(part, function) for part in ast.iter_child_nodes(node))


def _called(statement: ast.AST) -> list[str]:
    return [_name(node) for node in ast.walk(statement) if isinstance(node, ast.Call)]


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


@functools.cache
def _statements(file: str) -> dict[int, list[ast.AST]]:
    """For each line, the simple statements and the conditions that it is part of."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the lines of a doctest or a notebook
        return {}
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(tree):
        is_simple = isinstance(node, ast.stmt) and not hasattr(node, "body") and not isinstance(node, ast.Match)
        part: Any = node.test if isinstance(node, ast.If | ast.While) else node
        if is_simple or part is not node:
            for line in range(part.lineno, (part.end_lineno or part.lineno) + 1):
                found.setdefault(line, []).append(part)
    return found
