"""The marks that others go by, added at collection. It loads no NumPy, since the tests may be deselected."""

from __future__ import annotations

from typing import Any

import pytest

from .markers import Marks

_ACCELERATORS = ("cuda", "gpu", "mps", "xpu", "tpu")


def label(item: pytest.Item, marks: Marks) -> None:
    case: dict[str, str] = {}
    if hasattr(item, "callspec") and ("devices" in marks or "dtypes" in marks):
        from .matrix import case_names

        case = case_names(item, marks)
    # Hypothesis gives each case its own saved examples, and its own instance of a class, only if it sees this mark.
    if case and not item.get_closest_marker("parametrize"):
        item.add_marker(pytest.mark.parametrize([], []))
    needed = [device for found in marks.values() for mark in found for device in _devices(mark)]
    if any(str(device).strip().lower().startswith(_ACCELERATORS) for device in (case.get("device"), *needed)):
        item.add_marker(pytest.mark.needs_gpu)


def _devices(mark: pytest.Mark) -> list[Any]:
    """What may name a device that the mark needs. A mistake in it is left for the test's setup to report."""
    name, args = mark.name.removeprefix("requires_"), mark.args
    if mark.kwargs.get("absent"):
        return []
    if name == "requires":
        name, args = (args[0], args[1:]) if args else (mark.kwargs.get("name", ""), ())
    if name == "amp" and len(args) < 2:
        return [mark.kwargs.get("device", "cuda")]
    if name in ("amp", "dtype", "autocast"):
        return [*args, mark.kwargs.get("device")]
    return [name] if name in _ACCELERATORS else []
