"""The `devices` and `dtypes` markers. Cases are collected as names, and become objects when they run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from .. import _backends
from .._capabilities import machine
from .._capabilities.requirements import Requirement, on_device, requirement
from .._core.arguments import check_keywords
from .._core.dtypes import FLOATS, as_dtype
from .markers import Marks, our_marks
from .running import Running
from .settings import as_usage_error, names

_NAMERS: dict[str, Callable[[Any], str]] = {"device": machine.device_name, "dtype": lambda dtype: as_dtype(dtype).name}


def wanted(config: pytest.Config) -> dict[str, list[str]]:
    """The names that the command line leaves of each axis. An empty list leaves all."""
    found = {}
    for axis, namer in _NAMERS.items():
        with as_usage_error(f"--mlnumerics-{axis}s", given := config.getoption(f"mlnumerics_{axis}s")):
            found[axis] = list(map(namer, names(given)))
    return found


def parametrize(metafunc: pytest.Metafunc, marks: Marks) -> None:
    for axis, namer in _NAMERS.items():
        if f"{axis}s" not in marks:
            continue
        mark, framework = marks[f"{axis}s"][0], _framework(marks, axis)
        listed = len(mark.args) == 1 and isinstance(mark.args[0], list | tuple)
        cases = list(map(namer, mark.args[0] if listed else mark.args))
        if listed and not cases:
            raise ValueError(f"the {axis}s marker got an empty list; name some {axis}s, or leave it bare")
        if axis in metafunc.fixturenames:
            metafunc.parametrize(axis, list(dict.fromkeys(cases or _defaults(metafunc.config, axis, framework))))
        elif mark in metafunc.definition.own_markers:  # on a class or module, it is for the tests that ask
            raise TypeError(f"{metafunc.definition.name} has the {axis}s marker; give it an argument `{axis}`")


def narrow(config: pytest.Config, items: list[pytest.Item]) -> None:
    asked = wanted(config)

    def is_wanted(item: pytest.Item) -> bool:
        return all(
            not asked[axis] or name in asked[axis] or name.partition(":")[0] in asked[axis]
            for axis, name in _case_names(item, our_marks(item)).items()
        )

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@dataclass(frozen=True)
class Case:
    """One test's place in the matrix."""

    device: str | None
    dtype: str | None
    device_framework: str | None
    dtype_framework: str | None

    @classmethod
    def of(cls, item: pytest.Item, marks: Marks) -> Case:
        found = _case_names(item, marks)
        in_test_case = hasattr(getattr(item, "cls", None), "assertEqual")
        for axis in _NAMERS:
            own = any(mark in item.own_markers for mark in marks.get(f"{axis}s", ()))
            on_class = any(mark in getattr(item.parent, "own_markers", ()) for mark in marks.get(f"{axis}s", ()))
            if in_test_case and (own or on_class):
                raise TypeError(f"pytest cannot parametrize a TestCase; use @given(strategies.{axis}s()) instead")
        return cls(found.get("device"), found.get("dtype"), *(_framework(marks, axis) for axis in _NAMERS))

    def requirements(self) -> list[Requirement]:
        found = [on_device(self.device, self.device_framework)] if self.device else []
        if self.dtype:
            found.append(requirement("dtype", (self.dtype, self.device or "cpu", self.dtype_framework)))
        return found

    def hand_over(self, item: Any, running: Running, x64: bool | None) -> None:
        """Swap the names for the framework's own objects."""
        __tracebackhide__ = True
        if self.dtype:
            name = machine.current.framework(self.dtype_framework).name
            switch = contextlib.nullcontext() if x64 is None else _backends.runtime("jax").x64(x64)
            try:
                with switch:
                    item.callspec.params["dtype"] = _backends.arrays(name).dtype_object(as_dtype(self.dtype))
            except ValueError as error:
                running.skip(self.requirements()[-1], f"needs {self.dtype}; found that {error}")
        if self.device:
            name = machine.current.framework(self.device_framework).name
            item.callspec.params["device"] = _backends.runtime(name).device_object(self.device)


def _case_names(item: pytest.Item, marks: Marks) -> dict[str, str]:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return {axis: namer(params[axis]) for axis, namer in _NAMERS.items() if f"{axis}s" in marks and axis in params}


def _framework(marks: Marks, axis: str) -> str | None:
    """The one that the axis's marker names, or else the other marker."""
    for name in (f"{axis}s", "devices", "dtypes"):
        keywords = marks[name][0].kwargs if name in marks else {}
        check_keywords(keywords, ["framework"], f"the {name} marker: ")
        if keywords.get("framework") is not None:
            return machine.current.framework(keywords["framework"]).name
    return None


def _defaults(config: pytest.Config, axis: str, framework: str | None) -> list[str]:
    if axis == "dtype":
        return list(FLOATS)
    # The one probe during collection, since the ids depend on it. It counts devices without starting CUDA.
    return wanted(config)["device"] or ["cpu", *machine.current.framework(framework).accelerators]
