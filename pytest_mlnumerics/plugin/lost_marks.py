"""Puts back the marks that `parameterized` drops, which are those above it, in absl and in its own package."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from collections.abc import Mapping
from typing import Any

import pytest

from .markers import NAMES


def restore(item: pytest.Item) -> None:
    """The object that held such a mark is gone, so the mark is read from the test's source."""
    function = getattr(item, "function", None)
    written = function and inspect.unwrap(getattr(function, "place_as", function))  # the package's name for it
    if not inspect.isfunction(written) or written is function:
        return
    code, names = written.__code__, {**written.__globals__, **vars(getattr(item, "cls", None) or object)}
    for node in reversed(_decorators(code.co_filename).get(code.co_firstlineno, [])):
        base = _looked_up(node.func if isinstance(node, ast.Call) else node, names)
        if isinstance(base, pytest.MarkDecorator) and base.name in NAMES:
            marker = eval(compile(ast.Expression(node), code.co_filename, "eval"), names)
            if marker.mark not in item.own_markers:
                item.add_marker(marker)


def is_leftover(item: pytest.Item) -> bool:
    """`parameterized.expand` returns None, and a marker that is called with that passes for a test."""
    found = getattr(getattr(item, "cls", None), item.name, None)
    return isinstance(found, pytest.MarkDecorator) and found.name in NAMES


def _looked_up(node: ast.expr, names: Mapping[str, Any]) -> Any:
    if not isinstance(node, ast.Attribute):
        return names.get(node.id) if isinstance(node, ast.Name) else None
    holder = _looked_up(node.value, names)
    # pytest.mark would warn of another name, or refuse it.
    return None if holder is pytest.mark and node.attr not in NAMES else getattr(holder, node.attr, None)


@functools.lru_cache(maxsize=1)
def _decorators(file: str) -> dict[int, list[ast.expr]]:
    """Those of each function that has several, by its first line."""
    linecache.checkcache(file)
    tree = ast.parse("".join(linecache.getlines(file)))
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return {node.decorator_list[0].lineno: node.decorator_list for node in functions if len(node.decorator_list) > 1}
