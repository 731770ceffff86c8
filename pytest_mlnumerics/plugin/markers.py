"""Registers our markers, and tells them from a project's own markers of the same name."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import pytest

from .._core.arguments import check_keywords
from .marker_help import BY_NAME, MARKERS

Marks: TypeAlias = dict[str, list[pytest.Mark]]

IMPORTED = "mlnumerics"  # the keyword by which a marker that was imported from us is known, whoever registers its name
OWN_LABEL = (
    "If this marker is a label of your own, register it under `markers` in the ini file, and leave out -p mlnumerics"
)
NAMES = frozenset(BY_NAME) - {"needs_gpu"}
_PLUGIN_NAMES = {"mlnumerics", "pytest_mlnumerics", "pytest_mlnumerics.plugin"}


def pytest_configure(config: pytest.Config) -> None:
    for line in MARKERS:
        config.addinivalue_line("markers", line)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [
        f"mlnumerics: the marker {name!r} is the project's own; -p mlnumerics would make it ours"
        for name in sorted(_left_to_project(config))
    ]


def our_marks(item: pytest.Item) -> Marks:
    """By name, the closest to the test first."""
    found: Marks = {}
    for mark in (mark for level in levels(item) for mark in level):
        found.setdefault(mark.name, []).append(mark)
    return found


def levels(item: pytest.Item) -> list[list[pytest.Mark]]:
    """Our marks, by the place where they were written: the test's case, the test, each class, the module."""
    if not any(mark.name in NAMES for mark in item.iter_markers()):
        return []
    theirs, found = _left_to_project(item.config), []
    for node in reversed(item.listchain()):
        rest = [mark for mark in node.own_markers if mark.name in NAMES]
        rest = [mark for mark in rest if mark.name not in theirs or IMPORTED in mark.kwargs]
        # pytest lists a case's marks after the test's, and a class's after those of its base.
        closer = [node.callspec.marks] if hasattr(node, "callspec") else []
        if isinstance(node, pytest.Class):
            closer = [_declared(kind) for kind in node.obj.__mro__]
        for written in closer:
            found.append([mark for mark in rest if id(mark) in map(id, written)])
            rest = [mark for mark in rest if id(mark) not in map(id, written)]
        found.append(rest)
    return found


def _declared(kind: type) -> list[pytest.Mark]:
    given = vars(kind).get("pytestmark", [])
    return [
        x.mark if isinstance(x, pytest.MarkDecorator) else x for x in (given if isinstance(given, list) else [given])
    ]


def refuse_contradictions(item: pytest.Item) -> None:
    """Of two marks in one place that set one thing, one would be lost."""
    for first, second in (pair for level in levels(item) for pair in itertools.combinations(level, 2)):
        if first.name != second.name or first.name.startswith(("requires", "devices", "dtypes")):
            continue
        if first.name in ("tolerance", "gradcheck"):  # their keywords add up, and so do tolerances by dtype
            pairs = [(value, second.kwargs.get(key, value)) for key, value in first.kwargs.items()]
            differ = any(
                a != b and not (isinstance(a, dict) and isinstance(b, dict) and not a.keys() & b) for a, b in pairs
            )
            differ |= any(a != b for a, b in zip(first.args, second.args, strict=False))
        else:
            differ = first != second
        if differ:
            raise ValueError(
                f"two stacked {first.name} markers disagree; keep one, or use pytest.param(marks=...) for each"
            )


def arguments(mark: pytest.Mark, names: Sequence[str], positional: int = 0) -> dict[str, Any]:
    """A mark's arguments by name. The first `positional` may be given without theirs."""
    check_keywords(mark.kwargs, names, f"the {mark.name} marker: ")
    if len(mark.args) > positional or mark.kwargs.keys() & names[: len(mark.args)]:
        raise TypeError(f"the {mark.name} marker got {mark.args}; use its keywords: {', '.join(names)}")
    return {**dict(zip(names, mark.args, strict=False)), **mark.kwargs}


def _left_to_project(config: pytest.Config) -> frozenset[str]:
    asked = {*(config.option.plugins or ()), *os.environ.get("PYTEST_PLUGINS", "").split(",")}
    if asked & _PLUGIN_NAMES or config.pluginmanager.has_plugin("pytest_mlnumerics"):
        return frozenset()
    others = (line for line in config.getini("markers") if line not in MARKERS)
    return NAMES.intersection(re.split("[:(]", line)[0].strip() for line in others)
