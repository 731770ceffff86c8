"""The `autocast`, `default_dtype`, `x64` and `tf32` markers."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pytest

from .. import _backends
from .._capabilities import machine
from .._capabilities.requirements import Requirement, autocast_dtype, requirement
from .._core.dtypes import FLOATS, DType, as_dtype
from .markers import Marks, arguments


@dataclass(frozen=True)
class Switches:
    """None leaves a setting as it is."""

    x64: bool | None
    tf32: bool | None
    default_dtype: DType | None
    autocast: DType | None
    device: str | None  # for autocast; None means wherever the test puts its tensors

    @classmethod
    def of(cls, marks: Marks, device: str | None) -> Switches:
        x64, tf32 = (_enabled(marks[name][0]) if name in marks else None for name in ("x64", "tf32"))
        default_dtype = _default_dtype(marks["default_dtype"][0]) if "default_dtype" in marks else None
        return cls(
            x64,
            tf32,
            default_dtype,
            *(_autocast(marks["autocast"][0], device) if "autocast" in marks else (None, None)),
        )

    def requirements(self) -> list[Requirement]:
        # Without the device torch only warns, and runs the test in float32.
        found = [requirement("amp", (self.autocast, device)) for device in self._autocast_devices()]
        found += [requirement("torch")] if self.default_dtype else []
        return found if self.x64 is None else [*found, requirement("jax")]

    def global_switches(self) -> list[AbstractContextManager[Any]]:
        found = [] if self.x64 is None else [_backends.runtime("jax").x64(self.x64)]
        found += [_backends.runtime("torch").default_dtype(self.default_dtype)] if self.default_dtype else []
        if self.tf32 is not None:
            working = (name for name in ("torch", "jax") if not requirement(name).problem(machine.current))
            found += [_backends.runtime(name).tf32(self.tf32) for name in working]
        return found

    def autocasts(self) -> list[AbstractContextManager[Any]]:
        return [_backends.runtime("torch").autocast(self.autocast, device) for device in self._autocast_devices()]

    def _autocast_devices(self) -> list[str]:
        if self.autocast is None:
            return []
        return [self.device] if self.device else ["cpu", *machine.current.framework("torch").accelerators]


def _enabled(mark: pytest.Mark) -> bool:
    enabled = arguments(mark, ["enabled"], positional=1).get("enabled", True)
    if not isinstance(enabled, bool):
        raise TypeError(f"the {mark.name} marker takes True or False, not {enabled!r}")
    return enabled


def _default_dtype(mark: pytest.Mark) -> DType:
    given = arguments(mark, ["dtype"], positional=1)
    if "dtype" not in given or as_dtype(given["dtype"]).name not in FLOATS:
        raise ValueError(f"the default_dtype marker takes one of {', '.join(FLOATS)}")
    return as_dtype(given["dtype"])


def _autocast(mark: pytest.Mark, device: str | None) -> tuple[DType, str | None]:
    # torch.autocast takes the device first, so accept that order too.
    device_first = bool(mark.args) and str(mark.args[0]).partition(":")[0] in machine.KINDS
    given = arguments(mark, ["device", "dtype"] if device_first else ["dtype", "device"], positional=2)
    named = None if given.get("device") is None else machine.device_name(given["device"])
    dtype = autocast_dtype(given.get("dtype", "bfloat16" if named in (None, "cpu") else "float16"))
    return dtype, named or device
