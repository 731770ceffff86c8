"""The `devices` and `dtypes` markers. Cases are collected as names, and become objects when they run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from .. import _backends
from .._capabilities import machine
from .._capabilities.requirements import Requirement, on_device, requirement
from .._core.arguments import check_keywords
from .._core.dtypes import FLOATS, as_dtype
from .._core.private import convenience
from .markers import IMPORTED, OWN_LABEL, Marks, levels, our_marks
from .running import Running
from .settings import as_usage_error, names

_NAMERS: dict[str, Callable[[Any], str]] = {"device": machine.device_name, "dtype": lambda dtype: as_dtype(dtype).name}
_SCOPES = ("function", "class", "module", "package", "session")
_ParameterSet = type(pytest.param())


def wanted(config: pytest.Config) -> dict[str, list[str]]:
    """The names that the command line leaves of each axis. An empty list leaves all."""
    found = {}
    for axis, namer in _NAMERS.items():
        with as_usage_error(f"--mlnumerics-{axis}s", given := config.getoption(f"mlnumerics_{axis}s")):
            found[axis] = list(map(namer, names(given)))
    return found


def parametrize(metafunc: pytest.Metafunc, marks: Marks) -> None:
    test = metafunc.definition
    for axis, namer in _NAMERS.items():
        if not _is_ours(test, marks, axis):
            continue
        stacked = next(found for level in levels(test) if (found := [x for x in level if x.name == f"{axis}s"]))
        if len({_framework(marks | {f"{axis}s": [mark]}, axis) for mark in stacked if "framework" in mark.kwargs}) > 1:
            raise ValueError(f"two stacked {axis}s markers name different frameworks; write a test for each")
        cases: dict[str, Any] = {}
        for given in (case for mark in reversed(stacked) for case in _cases(mark, metafunc, marks, axis)):
            case = given if isinstance(given, _ParameterSet) else pytest.param(given)
            if len(case.values) != 1:
                raise ValueError(f"a pytest.param in the {axis}s marker takes one {axis}, not {case.values}")
            name = namer(case.values[0])
            earlier = cases.get(name, case._replace(marks=()))
            cases[name] = pytest.param(name, marks=[*earlier.marks, *case.marks], id=case.id or earlier.id)
        if axis in metafunc.fixturenames:
            metafunc.parametrize(axis, list(cases.values()), scope=_widest_scope(metafunc, axis))
        elif stacked[0] in test.own_markers:  # on a class or module, it is for the tests that ask
            raise TypeError(f"{test.name} has the {axis}s marker; give it an argument `{axis}`. {OWN_LABEL}")


def _cases(mark: pytest.Mark, metafunc: pytest.Metafunc, marks: Marks, axis: str) -> Sequence[Any]:
    given = mark.args
    if len(given) == 1 and isinstance(given[0], list | tuple) and not isinstance(given[0], _ParameterSet):
        if not given[0]:
            raise ValueError(f"the {axis}s marker got an empty list; name some {axis}s, or leave it bare")
        return given[0]
    is_used = axis in metafunc.fixturenames
    return given or (_defaults(metafunc.config, axis, _framework(marks, axis)) if is_used else ())


def _is_ours(item: pytest.Item, marks: Marks, axis: str) -> bool:
    """The matrix yields to a `parametrize` of the same argument."""
    for mark in item.iter_markers("parametrize"):
        given = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
        if axis in (given.replace(",", " ").split() if isinstance(given, str) else given):
            # Where ours is the closer one, pytest is left to refuse the two.
            return mark not in item.own_markers and any(x in item.own_markers for x in marks.get(f"{axis}s", ()))
    return f"{axis}s" in marks


def _widest_scope(metafunc: pytest.Metafunc, axis: str) -> Any:
    """That of the fixtures which take the argument. It must live as long as they do."""
    with convenience("serve fixtures of a wider scope from the matrix"):
        fixtures = (fixture for found in metafunc._arg2fixturedefs.values() for fixture in found)
        scopes = [x.scope for x in fixtures if axis in x.argnames]
        # Hypothesis takes our value for the project's fixture of that name, and refuses one of a function's scope.
        if axis in metafunc._arg2fixturedefs and getattr(metafunc.function, "is_hypothesis_test", False):
            scopes.append("class")
        return max(scopes, key=_SCOPES.index, default="function")
    return "function"


def displaced_fixtures(item: pytest.Item, marks: Marks) -> list[str]:
    with convenience("tell which fixtures the matrix displaces"):
        return [axis for axis in case_names(item, marks) if item.session._fixturemanager.getfixturedefs(axis, item)]
    return []


def narrow(config: pytest.Config, items: list[pytest.Item]) -> None:
    asked = wanted(config)

    def is_wanted(item: pytest.Item) -> bool:
        return all(
            not asked[axis] or name in asked[axis] or name.partition(":")[0] in asked[axis]
            for axis, name in case_names(item, our_marks(item)).items()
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
        found = case_names(item, marks)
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


def case_names(item: pytest.Item, marks: Marks) -> dict[str, str]:
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return {
        axis: namer(params[axis]) for axis, namer in _NAMERS.items() if axis in params and _is_ours(item, marks, axis)
    }


def _framework(marks: Marks, axis: str) -> str:
    """The one that the closest of the axis's markers names, or else one of the other markers, or else the default."""
    for name in (f"{axis}s", "devices", "dtypes"):
        for mark in marks.get(name, ()):
            check_keywords(mark.kwargs.keys() - {IMPORTED}, ["framework"], f"the {name} marker: ")
            if mark.kwargs.get("framework") is not None:
                return machine.current.framework(mark.kwargs["framework"]).name
    return machine.current.default_for_arrays()


def _defaults(config: pytest.Config, axis: str, framework: str | None) -> list[str]:
    if axis == "dtype":
        return list(FLOATS)
    # The one probe during collection, since the ids depend on it. It counts devices without starting CUDA.
    return wanted(config)["device"] or ["cpu", *machine.current.framework(framework).accelerators]
