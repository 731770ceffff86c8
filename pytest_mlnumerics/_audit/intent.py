"""Reads from the source what a comparison is meant for, where its values alone would mislead the audit."""

from __future__ import annotations

import ast
import functools
import re
from typing import TYPE_CHECKING

from .attribution import CallLines
from .source import calls_at, calls_in, function_at, name_of

if TYPE_CHECKING:
    from .._compare.margin import Margin

_COMPARISON = re.compile("assert|check|close|compare|equal|near", re.IGNORECASE)
_CONSTRUCTORS = ("array", "asarray", "tensor", "empty", "zeros", "ones")


def read_intent(margin: Margin, lines: CallLines) -> None:
    for line in filter(None, (lines.called, lines.in_test)):
        if margin.is_aliased and not margin.flaw:
            margin.flaw = _mistake_in_aliases(*line)
    # The arguments of a wrapper need not be those of the comparison, so only the call itself may excuse it.
    if margin.zeros_pass and _expects_zero_first(*lines.called):
        margin.zeros_pass = margin.loose_error_passes = False
    if margin.is_empty and _tests_a_shape(*lines.called):
        margin.arrays = 0


@functools.cache
def _expects_zero_first(file: str, line: int) -> bool:
    """As in `assert_allclose(0, residual)`."""
    sides = _sides(file, line)
    return sides is not None and getattr(sides[0], "value", None) == 0 and not _is_written_out(sides[1])


@functools.cache
def _tests_a_shape(file: str, line: int) -> bool:
    """As in `assert_allclose(f(x), np.zeros((0, 3)))`."""
    sides = _sides(file, line)
    if sides is None or isinstance(sides[1], ast.Constant | ast.UnaryOp):  # a number has no shape
        return False
    return _is_written_out(sides[1]) and not _is_written_out(sides[0])


def _is_written_out(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and name_of(node) in _CONSTRUCTORS:
        return all(map(_is_written_out, node.args))
    return not _holders(node)


@functools.cache
def _mistake_in_aliases(file: str, line: int) -> str | None:
    """A test of an accessor or of a view also has an array face its own memory, and is no mistake."""
    if (sides := _sides(file, line)) is None:
        return None
    if ast.dump(sides[0]) == ast.dump(sides[1]):
        return "both sides are the same expression"
    function = function_at(file, line)
    origins = [_state_dicts(side, function, set()) for side in sides]
    is_kept = any(call.lineno < min(side.lineno for side in sides) for calls in origins for call in calls)
    # Two entries of one state dict share their memory if the weights are tied, and a test may well be about that.
    if is_kept and origins[0] != origins[1]:
        return "a state_dict() shares its memory with the model, and is no snapshot; deepcopy it"
    return None


def _sides(file: str, line: int) -> list[ast.expr] | None:
    """The first two arguments of the outermost call that is named like a comparison."""
    for call in calls_at(file, line):
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if len(arguments) >= 2 and _COMPARISON.search(name_of(call)) and name_of(call) != "assertTrue":
            return arguments[:2]
    return None


def _state_dicts(expression: ast.AST, function: ast.AST | None, seen: set[str]) -> set[ast.Call]:
    """The calls of `state_dict` from which the value may stem, through the function's assignments and loops."""
    calls = {call for call in calls_in(expression) if name_of(call) == "state_dict"}
    if function is None or not (names := _holders(expression) - seen):
        return calls
    for node in ast.walk(function):
        if isinstance(node, ast.Assign) and any(names & _holders(target) for target in node.targets):
            calls |= _state_dicts(node.value, function, seen | names)
        elif isinstance(node, ast.For | ast.comprehension) and names & _holders(node.target):
            calls |= _state_dicts(node.iter, function, seen | names)
    return calls


def _holders(node: ast.AST) -> set[str]:
    """The names whose memory the value may share. A key, or a method's argument, only selects."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Subscript):
        return _holders(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _holders(node.func)
    return {name for part in ast.iter_child_nodes(node) for name in _holders(part)}
