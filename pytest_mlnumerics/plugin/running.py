"""The plugin's side of the seam: what checks see of the running test."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from .._core import scope
from .._core.private import convenience
from .markers import Marks, our_marks

if TYPE_CHECKING:
    from .._capabilities.requirements import Requirement
    from .._core.dtypes import DType
    from .._core.tolerances import Layer


class Shared:
    """What all tests of a run have in common. No dataclass, which would add a millisecond to every start-up."""

    def __init__(self) -> None:
        self.ini_layers: list[tuple[str | None, Layer]] = []  # each with its kind of device
        self.check_dtype: bool | None = None
        self.framework: str | None = None
        self.required: list[str] = []
        self.capabilities: dict[Path | None, dict[str, Any]] = {}  # by test folder
        self.probes: dict[tuple[str, object], Callable[[], Any]] = {}


SHARED = pytest.StashKey[Shared]()
RUNNING = pytest.StashKey["Running"]()


def skipped(reason: str) -> BaseException:
    with convenience("report a skip at the test's own line"):
        return pytest.skip.Exception(reason, _use_item_location=True)
    return pytest.skip.Exception(reason)


class Running(scope.Scope):
    """`item` is None between tests, as during collection."""

    def __init__(self, config: pytest.Config, item: pytest.Item | None = None) -> None:
        super().__init__()
        self.config, self.item, self.shared = config, item, config.stash[SHARED]
        self.is_test, self.check_dtype = item is not None, self.shared.check_dtype
        self.framework = self.shared.framework
        self.recording = config.pluginmanager.has_plugin("mlnumerics-audit")
        self.test_name = getattr(item, "originalname", item.name) if item else ""
        self.test_module = getattr(getattr(item, "module", None), "__name__", None)
        if config.option.mlnumerics_audit or config.option.mlnumerics_audit_fail:
            self.audited_files = config.getini("python_files")
        self.marks: Marks = our_marks(item) if item else {}
        self.marker_layers: list[Layer] = []
        self.switches: list[contextlib.AbstractContextManager[Any]] = []  # not yet entered
        self.autocasts: list[contextlib.AbstractContextManager[Any]] = []
        self.goldens: dict[Path, bytes | None] = {}  # those that it has read, with any new content
        self.is_passing = True  # so far, and not as an xfail
        self.missing: str | None = None  # the capability for which the test was skipped
        self.device: str | None = None  # of its case in the matrix
        self.displaced: list[str] = []  # the project's fixtures in whose place the matrix stands
        self.must_fail = False  # even if the test is marked xfail
        self._in_hook = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, scope.current = scope.current, self
        try:
            yield
        finally:
            scope.current = outer

    @property
    def _hooks(self) -> Any:
        """Those of the conftest files above the test."""
        return self.item.ihook if self.item else self.config.hook

    def tolerance_layers(self, dtype: DType, device: str) -> Sequence[Layer]:
        from .tolerances import hook_layer

        layers = list(self.marker_layers)
        if not self._in_hook:  # the hook may ask `tolerance` for the value that it overrides
            self._in_hook = True
            try:
                answer = self._hooks.pytest_mlnumerics_tolerance(dtype=dtype.name, device=device)
            finally:
                self._in_hook = False
            layers += [] if answer is None else [hook_layer(answer)]
        return layers + [layer for kind, layer in self.shared.ini_layers if kind in (None, device)]

    def backend_for(self, kind: type) -> Any:
        return self.config.hook.pytest_mlnumerics_backend(array_type=kind)

    def patched(self) -> list[tuple[Any, Any, bool]]:
        if (patcher := (getattr(self.item, "funcargs", None) or {}).get("monkeypatch")) is None:
            return []
        attributes = [(target, name, False) for target, name, _ in patcher._setattr]
        return attributes + [(target, key, True) for target, key, _ in patcher._setitem]

    def capabilities(self) -> dict[str, Any]:
        folder, shared = self.item.path.parent if self.item else None, self.shared
        if folder is None or folder not in shared.capabilities:
            found = {}
            for answer in reversed(self._hooks.pytest_mlnumerics_capabilities(config=self.config)):
                if not isinstance(answer, Mapping):
                    raise TypeError(f"pytest_mlnumerics_capabilities must return a dict by name, not {answer!r}")
                for name, probe in answer.items():
                    # A hook makes its lambdas anew for each folder, but their code stays the same.
                    key = name, getattr(probe, "__code__", type(probe))
                    found[name] = shared.probes.setdefault(key, functools.cache(probe)) if callable(probe) else probe
            shared.capabilities[folder] = found
        return shared.capabilities[folder]

    def skip(self, needed: Requirement, reason: str) -> NoReturn:
        __tracebackhide__ = True
        from .requires import is_required

        if name := is_required(needed, self.shared.required):
            self.must_fail = True
            pytest.fail(f"{reason}. This is an error because --mlnumerics-require names {name}.", pytrace=False)
        self.missing = needed.capabilities[0]
        raise skipped(reason)

    def show_progress(self, text: str) -> None:
        terminal: Any = self.config.pluginmanager.get_plugin("terminalreporter")
        capture: Any = self.config.pluginmanager.get_plugin("capturemanager")
        if terminal is not None and terminal.isatty:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                super().show_progress(text)

    def record(self, check: str, margin: Any) -> None:
        plugin: Any = self.config.pluginmanager.get_plugin("mlnumerics-audit")
        plugin.record(check, margin, scope.caller())

    def record_at(self, check: str, margin: Any, lines: Any) -> None:
        """For a call on a rank."""
        plugin: Any = self.config.pluginmanager.get_plugin("mlnumerics-audit")
        plugin.record_at(check, margin, lines)
