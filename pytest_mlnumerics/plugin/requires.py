"""The `requires_*` markers and `--mlnumerics-require`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pytest

from .._capabilities import machine
from .._capabilities.requirements import BUILT_IN, Requirement, requirement
from .._core import scope
from .markers import IMPORTED, OWN_LABEL, Marks

_NEED_ARGUMENTS = ("dtype", "api")  # so only a test can say what is required of them


def read(marks: Marks) -> tuple[list[Requirement], list[Requirement]]:
    """What must be present, and what must be absent."""
    found: tuple[list[Requirement], list[Requirement]] = [], []
    for mark in (mark for name in marks if name.startswith("requires") for mark in marks[name]):
        try:
            absent, needed = _read_mark(mark)
        except (TypeError, ValueError) as error:
            if mark.name == "requires" and IMPORTED not in mark.kwargs:
                error.args = (f"{error}. {OWN_LABEL}",)
            raise
        found[absent].append(needed)
    return found


def _read_mark(mark: pytest.Mark) -> tuple[bool, Requirement]:
    args, kwargs = mark.args, {key: value for key, value in mark.kwargs.items() if key != IMPORTED}
    absent, reason = kwargs.pop("absent", False), kwargs.pop("reason", None)
    if not isinstance(absent, bool):
        raise TypeError(f"absent must be True or False, not {absent!r}")
    if not isinstance(reason, str | None):
        raise TypeError(f"reason must be a string, not {reason!r}")
    if mark.name != "requires":
        args = (mark.name.removeprefix("requires_"), *args)
    elif not args:
        args = (kwargs.pop("name", None),)
    if not isinstance(args[0], str):
        raise TypeError("the requires marker needs the name of a capability, as in requires('cuda')")
    return absent, replace(requirement(args[0], args[1:], kwargs), reason=reason)


def is_required(needed: Requirement, required: Sequence[str]) -> str | None:
    """The required capability for lack of which `needed` is not met. A T4 lacks bfloat16, but not CUDA."""
    own, *underlying = needed.capabilities
    if own in required:
        return own
    return next((name for name in underlying if name in required and unmet([name])), None)


def checked_names(required: Sequence[str]) -> list[str]:
    """The capabilities that `required` names, in whatever case."""
    known = {name.lower(): name for name in (*_custom(required), *BUILT_IN)}
    found = [name if name in known.values() else known.get(name.lower(), name) for name in required]
    for name in found:
        if name not in _NEED_ARGUMENTS:
            requirement(name)
    return found


def _custom(required: Sequence[str]) -> list[str]:
    return [] if BUILT_IN.keys() >= set(required) else list(scope.current.capabilities())


def unmet(required: Sequence[str]) -> list[str]:
    problems = {name: requirement(name).problem(machine.current) for name in required if name not in _NEED_ARGUMENTS}
    return [f"--mlnumerics-require={name} {problem}" for name, problem in problems.items() if problem]
