"""Collects the suites of a module that pytest would pass over for their names, or for having none."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import pytest

DECLARED = "_mlnumerics_suites"  # in a module: the line and the class of each `op_suite` at its top level


def lost_suites(module: pytest.Module, declared: Iterable[tuple[int, type]]) -> Iterator[pytest.Class]:
    classes = {name: value for name, value in vars(module.obj).items() if inspect.isclass(value)}
    collected = [value for name, value in classes.items() if module.istestclass(value, name)]
    collected += [value for outer in collected for value in vars(outer).values() if inspect.isclass(value)]
    for line, suite in declared:
        if any(issubclass(value, suite) for value in collected):
            continue
        name = next((name for name, value in classes.items() if value is suite), None) or _new_name(module.obj, line)
        setattr(module.obj, name, suite)
        yield pytest.Class.from_parent(module, name=name)


def _new_name(module: Any, line: int) -> str:
    name, number = f"op_suite_at_line_{line}", 1
    while hasattr(module, name):  # it was declared in a loop
        number += 1
        name = f"op_suite_{number}_at_line_{line}"
    return name
