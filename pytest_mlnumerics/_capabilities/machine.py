"""What this machine has. Each probe runs once, when something first asks."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _backends
from .._backends.protocols import Device, Runtime
from .._core import scope
from .._core.arguments import check_name, unknown

KINDS = ("cpu", "cuda", "mps", "xpu", "tpu")
_T = TypeVar("_T")


class Missing(Exception):
    """Says what was found in place of what was needed."""


def device_name(device: Any) -> str:
    """A device as `kind` or `kind:index`, from that or from a framework's own object."""
    if not isinstance(device, str):
        names = (_backends.runtime(name).device_name(device) for name in _backends.loaded())
        if (device_text := next(filter(None, names), None)) is None:
            raise TypeError(f"{device!r} is not a device; pass a name such as 'cuda'")
        device = device_text
    name = str(device).strip().lower()
    if not re.fullmatch(rf"({'|'.join(KINDS)})(:\d+)?", name):
        raise ValueError(unknown("device", device, KINDS))
    return name


class Framework:
    """One framework's view of the machine. A probe that crashes raises `Missing` with its cause."""

    def __init__(self, name: str, load: Callable[[], Runtime] | None) -> None:
        self.name, self._load = name, load
        self._answers: dict[str, Any] = {}

    def probe(self, what: str, ask: Callable[[Runtime], _T]) -> _T:
        """`what` describes the probe, and keys its cached answer."""
        if self._load is None:
            raise Missing(f"that {self.name} is not installed")
        runtime = self._once(f"importing {self.name}", self._load)
        return self._once(what, lambda: ask(runtime))

    @property
    def installed(self) -> bool:
        return self._load is not None

    @property
    def version(self) -> str:
        return self.probe("reading its version", lambda runtime: runtime.version())

    @property
    def counts(self) -> dict[str, int]:
        return self.probe(f"listing {self.name}'s devices", lambda runtime: runtime.counts())

    def open(self, kind: str) -> None:
        """A device may be counted and yet not work."""
        self.probe(f"opening the {kind} device", lambda runtime: runtime.try_open(kind))

    def details(self, kind: str) -> list[Device]:
        return self.probe(f"reading the {kind} devices", lambda runtime: runtime.details(kind))

    @property
    def accelerators(self) -> list[str]:
        """The device names that work here. ROCm's is "cuda"."""
        with contextlib.suppress(Missing):
            return ["cuda" if kind == "rocm" else kind for kind in self.counts]
        return []

    @property
    def summary(self) -> str:
        try:
            devices = ", ".join(f"{count} {kind} device{'s' * (count > 1)}" for kind, count in self.counts.items())
            return f"{self.name} {self.version} with {devices or 'no accelerator'}"
        except Missing as missing:
            return str(missing)

    def _once(self, what: str, ask: Callable[[], _T]) -> _T:
        if what not in self._answers:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._answers[what] = ask()
            except Exception as error:
                self._answers[what] = Missing(f"that {what} fails with {type(error).__name__}: {error}")
        answer: _T = self._answers[what]
        if isinstance(answer, Missing):
            raise Missing(*answer.args)
        return answer


class Machine:
    def __init__(self, load: Callable[[str], Runtime], installed: Callable[[str], bool]) -> None:
        self._load, self._installed = load, installed
        self._frameworks: dict[str, Framework] = {}

    def framework(self, name: str | None) -> Framework:
        """None means the suite's setting, or else torch if it is installed, else JAX."""
        name = scope.current.framework if name is None else name
        if name is None:
            name = "jax" if self.framework("jax").installed and not self.framework("torch").installed else "torch"
        check_name("framework", name, _backends.FRAMEWORKS)
        if name not in self._frameworks:
            load = functools.partial(self._load, name) if self._installed(name) else None
            self._frameworks[name] = Framework(name, load)
        return self._frameworks[name]

    def default_for_arrays(self) -> str:
        """That of `framework(None)`, or NumPy if there is no other."""
        is_chosen = scope.current.framework is not None or self.framework(None).installed
        return self.framework(None).name if is_chosen else "numpy"


current = Machine(_backends.runtime, _backends.installed)
