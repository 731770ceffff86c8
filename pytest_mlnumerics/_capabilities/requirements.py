"""What each `requires_*` marker needs, and whether a machine has it."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .._core import scope
from .._core.arguments import check_keywords, check_name, checked_int, checked_number
from .._core.dtypes import DType, as_dtype
from . import machine
from .machine import Framework, Machine, Missing, device_name

_GPUS = ("cuda", "rocm", "mps", "xpu")
# The compute capability from which NVIDIA cards compute in a dtype. The fnuz types are AMD's.
_NATIVE_FROM = {
    "bfloat16": (8, 0),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), (8, 9)),
    **dict.fromkeys(("float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"), (10, 0)),
}


@dataclass(frozen=True)
class Requirement:
    """`check` raises `Missing` on a machine that does not meet it."""

    capabilities: tuple[str, ...]  # the first names it; it cannot be met without the others
    needs: str
    check: Callable[[Machine], object]
    reason: str | None = None  # the test's own

    def problem(self, on: Machine) -> str | None:
        try:
            self.check(on)
        except Missing as found:
            return self.with_reason(f"needs {self.needs}; found {found}")
        return None

    def with_reason(self, text: str) -> str:
        return f"{text} ({self.reason})" if self.reason else text


def available(name: str, /, *args: Any, **kwargs: Any) -> bool:
    """Whether this machine has a capability, by the probes of the `requires_*` markers.

        device = "cuda" if available("cuda", memory_gb=16) else "cpu"

    Args:
        name: A marker's name without `requires_`, such as "cuda" or "dtype", or a capability of your own.
        *args: That marker's arguments.
        **kwargs: Its keywords.
    """
    return requirement(name, args, kwargs).problem(machine.current) is None


def requirement(name: str, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None) -> Requirement:
    """Check the arguments, without probing."""
    kwargs = kwargs or {}
    custom = {} if name in BUILT_IN else scope.current.capabilities()
    if name in custom:
        if args or kwargs:
            raise TypeError(f"the capability {name!r} takes no arguments")
        return Requirement((name,), name, lambda _: _check_custom(name, custom[name]))
    check_name("capability", name, [*BUILT_IN, *custom])
    signature = inspect.signature(BUILT_IN[name])
    check_keywords(kwargs, [*signature.parameters, "absent", "reason"])
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{error}; requires_{name} takes ({', '.join(signature.parameters)})") from None
    return BUILT_IN[name](*args, **kwargs)


def on_device(device: str, framework: str | None) -> Requirement:
    return Requirement(_implied(device, framework), device, lambda on: _check_device(on.framework(framework), device))


def autocast_dtype(spelling: Any) -> DType:
    dtype = as_dtype(spelling)
    if dtype.name not in ("float16", "bfloat16"):
        raise ValueError(f"autocast takes float16 or bfloat16, not {dtype}")
    return dtype


def _implied(device: str, framework: str | None) -> tuple[str, ...]:
    kind = device.partition(":")[0]
    kinds = () if kind == "cpu" else (kind, "gpu") if kind in _GPUS else (kind,)
    return (*kinds, machine.current.framework(framework).name)


def _library(name: str, version: str | None) -> Requirement:
    try:
        allowed = SpecifierSet("" if version is None else version, prereleases=True)
    except (InvalidSpecifier, TypeError, AttributeError):
        raise ValueError(f"{version!r} is not a version range; write one like '>=2.4,<3'") from None

    def check(on: Machine) -> None:
        found = on.framework(name).version
        # A nightly or a vendor's build of 2.4 counts as 2.4.
        release = re.match(r"[\d.]*\d", found)
        if not allowed.contains(release[0] if release else found):
            raise Missing(f"{name} {found}")

    return Requirement((name,), f"{name}{version or ''}", check)


def _torch(version: str | None = None) -> Requirement:
    return _library("torch", version)


def _jax(version: str | None = None) -> Requirement:
    return _library("jax", version)


def _cuda(
    *, count: int = 1, capability: Any = None, memory_gb: float | None = None, framework: str | None = None
) -> Requirement:
    allowed = None if capability is None else _capabilities(capability)
    memory = None if memory_gb is None else checked_number("memory_gb", memory_gb)
    counted = _accelerators("cuda", ("cuda",), count, framework)

    def check(on: Machine) -> None:
        counted.check(on)
        if allowed is None and memory is None:
            return  # reading the details would initialise CUDA
        devices = on.framework(framework).details("cuda")
        suitable = [
            d
            for d in devices
            if (allowed is None or _dotted(d.capability or (0, 0)) in allowed) and (d.memory_gb or 0) >= (memory or 0)
        ]
        if len(suitable) < count:
            raise Missing(
                ", ".join(f"{d.name} (capability {_dotted(d.capability)}, {d.memory_gb or 0:.0f} GB)" for d in devices)
            )

    extras = " and ".join(
        text
        for text, on in (
            (f"capability {str(allowed).removeprefix('>=')}", allowed is not None),
            (f"{memory_gb} GB", memory),
        )
        if on
    )
    return Requirement(counted.capabilities, f"{counted.needs} with {extras}" if extras else counted.needs, check)


def _gpu(*, count: int = 1, framework: str | None = None) -> Requirement:
    return _accelerators("gpu", _GPUS, count, framework)


def _mps() -> Requirement:
    return _accelerators("mps", ("mps",), 1, None)


def _xpu() -> Requirement:
    return _accelerators("xpu", ("xpu",), 1, None)


def _tpu() -> Requirement:
    return _accelerators("tpu", ("tpu",), 1, "jax")


def _accelerators(name: str, kinds: tuple[str, ...], count: Any, framework: str | None) -> Requirement:
    count = checked_int("count", count, 1, "; absent=True runs a test only without the device")

    def check(on: Machine) -> None:
        found = on.framework(framework)
        if sum(found.counts.get(kind, 0) for kind in kinds) < count:
            raise Missing(found.summary)
        found.open(next(kind for kind in kinds if kind in found.counts))

    return Requirement(_implied(name, framework), f"{count} {name.upper()} device{'s' * (count != 1)}", check)


def _amp(dtype: Any = "float16", device: Any = "cuda") -> Requirement:
    low, where = autocast_dtype(dtype), device_name(device)

    def check(on: Machine) -> None:
        torch = on.framework("torch")
        _check_dtype(torch, low, where)
        torch.probe(f"{low} autocast on {where}", lambda runtime: runtime.try_amp(low, where))

    return Requirement(("amp", *_implied(where, "torch")), f"{low} AMP on {where}", check)


def _dtype(dtype: Any, device: Any = "cpu", framework: str | None = None) -> Requirement:
    wanted, where = as_dtype(dtype), device_name(device)
    return Requirement(
        ("dtype", *_implied(where, framework)),
        f"native {wanted} on {where}",
        lambda on: _check_dtype(on.framework(framework), wanted, where),
    )


def _api(name: str) -> Requirement:
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is not a dotted name; write one like 'torch.Tensor.detach_'")

    return Requirement(("api",), name, lambda _: _look_up(name))


def _look_up(name: str) -> None:
    """Only a name that is not there is `Missing`. A module that fails to import is the suite's news."""
    found, parts = None, name.split(".")
    for count, part in enumerate(parts, 1):
        so_far = ".".join(parts[:count])
        if count > 1 and hasattr(found, part):
            found = getattr(found, part)
        elif count > 1 and not hasattr(found, "__path__"):
            raise Missing(f"that there is no {so_far}")
        else:
            try:
                found = importlib.import_module(so_far)
            except ModuleNotFoundError as error:
                if not f"{so_far}.".startswith(f"{error.name}."):
                    raise
                raise Missing(f"that there is no {so_far}") from None


BUILT_IN: dict[str, Callable[..., Requirement]] = {
    build.__name__[1:]: build for build in (_torch, _jax, _cuda, _gpu, _mps, _xpu, _tpu, _amp, _dtype, _api)
}


def _check_custom(name: str, probe: Any) -> None:
    try:
        found = bool(probe() if callable(probe) else probe)
    except Exception as error:
        raise Missing(f"that its probe fails with {type(error).__name__}: {error}") from None
    if not found:
        raise Missing(f"that the probe for {name} says no")


def _check_device(framework: Framework, device: str) -> None:
    kind, _, index = device.partition(":")
    if kind == "cpu":
        framework.probe(f"opening {device}", lambda runtime: runtime.device_object(device))
    elif framework.counts.get(kind, 0) + (kind == "cuda") * framework.counts.get("rocm", 0) <= int(index or 0):
        raise Missing(framework.summary)
    else:
        framework.open(kind)


def _check_dtype(framework: Framework, dtype: DType, device: str) -> None:
    _check_device(framework, device)
    kind, _, index = device.partition(":")
    framework.probe(f"making a {dtype} array on {device}", lambda runtime: runtime.try_dtype(dtype, device))
    # Older NVIDIA cards and TPUs take these dtypes, but only emulate them.
    least = _NATIVE_FROM.get(dtype.name)
    if dtype.is_narrow and not least and kind == "cuda" and "cuda" in framework.counts:
        raise Missing(f"an NVIDIA card, on which {dtype} is not native")
    if least and kind == "cuda" and "cuda" in framework.counts:
        card = framework.details("cuda")[int(index or 0)]
        if (card.capability or (0, 0)) < least:
            raise Missing(f"{card.name} with capability {_dotted(card.capability)}; {dtype} needs {_dotted(least)}")
    if kind == "tpu" and dtype.part.name in ("float64", "float16"):
        raise Missing(f"a TPU, which emulates {dtype}")


def _capabilities(value: Any) -> SpecifierSet:
    """The lowest that works, or a range."""
    text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    parts = [re.fullmatch(r"\s*([<>=!]=|[<>])?\s*([12]?\d)(\.[\d*])?\s*", part) for part in text.split(",")]
    if all(part and (part[1] or len(parts) == 1) for part in parts):
        with contextlib.suppress(InvalidSpecifier):
            return SpecifierSet(",".join(f"{x[1] or '>='}{x[2]}{x[3] or '.0'}" for x in filter(None, parts)))
    raise ValueError(
        f"{value!r} is not a compute capability; write the lowest that works, like (8, 0) or '8.0',"
        " or a range like '>=9.0,<10'"
    )


def _dotted(capability: tuple[int, int] | None) -> str:
    return "unknown" if capability is None else f"{capability[0]}.{capability[1]}"
