"""Reads from a test's source what becomes of the result of a call."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from typing import Any


def is_asserted(file: str, line: int) -> bool:
    """Whether the line is in an `assert` statement, or in one that calls something like `assertTrue`."""
    return any(
        isinstance(statement, ast.Assert) or any("assert" in name.lower() for name in _called(statement))
        for statement in _statements(file).get(line, ())
    )


def has_all(file: str, line: int) -> bool:
    return any("all" in _called(statement) for statement in _statements(file).get(line, ()))


def asserts_call(file: str, line: int, function: str) -> bool:
    """Whether the line asserts the very result of `function`, as in `assert isclose(a, b) and ...`."""

    def is_call(node: ast.AST) -> bool:
        if isinstance(node, ast.BoolOp):
            return isinstance(node.op, ast.And) and any(map(is_call, node.values))
        return isinstance(node, ast.Call) and name_of(node) == function

    for statement in _statements(file).get(line, ()):
        asserted = [statement.test] if isinstance(statement, ast.Assert) else []
        asserted += [x for call in calls_in(statement) if "assert" in name_of(call).lower() for x in call.args[:1]]
        if any(map(is_call, asserted)):
            return True
    return False


def calls_at(file: str, line: int) -> list[ast.Call]:
    """Those of the statements that the line is part of, the outermost first."""
    return [call for statement in _statements(file).get(line, ()) for call in calls_in(statement)]


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Call)]


def function_at(file: str, line: int) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """The innermost that holds the line."""
    holding = [x for x in _functions(file) if x.lineno <= line <= (x.end_lineno or x.lineno)]
    return max(holding, key=lambda function: function.lineno, default=None)


def is_dropped(file: str, line: int, function: str) -> bool:
    """Whether the line is in a statement that only computes the verdict of `function`."""
    return any(isinstance(x, ast.Expr) and _is_verdict(x.value, function) for x in _statements(file).get(line, ()))


def _is_verdict(node: ast.AST, function: str) -> bool:
    if isinstance(node, ast.Call):
        if name_of(node) != "all":
            return name_of(node) == function
        return any(_is_verdict(part, function) for part in (*node.args, getattr(node.func, "value", node.func)))
    is_passed_on = isinstance(node, ast.Compare | ast.UnaryOp | ast.Tuple)  # a tuple: `allclose(a, b), "message"`
    return is_passed_on and any(_is_verdict(part, function) for part in ast.iter_child_nodes(node))


def _called(statement: ast.AST) -> list[str]:
    return list(map(name_of, calls_in(statement)))


def name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


@functools.cache
def _tree(file: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already warned of an invalid escape
            return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the lines of a doctest or a notebook
        return ast.Module([], [])


@functools.cache
def _functions(file: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    return [node for node in ast.walk(_tree(file)) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


@functools.cache
def _statements(file: str) -> dict[int, list[ast.AST]]:
    """For each line, the simple statements and the conditions that it is part of."""
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(_tree(file)):
        is_simple = isinstance(node, ast.stmt) and not hasattr(node, "body") and not isinstance(node, ast.Match)
        part: Any = node.test if isinstance(node, ast.If | ast.While) else node
        if is_simple or part is not node:
            for line in range(part.lineno, (part.end_lineno or part.lineno) + 1):
                found.setdefault(line, []).append(part)
    return found
