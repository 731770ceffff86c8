"""Default tolerances, presets, and the order in which settings override them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .arguments import check_name, checked_number
from .dtypes import BOOL, FLOAT32, FLOAT64, DType, as_dtype

Amount: TypeAlias = float | Mapping[Any, float] | None

PRESETS = ("scaled", "exact", "torch", "jax")
_SCALED = {"float128": 1e-9, "float64": 1e-9, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
# Expected values in float64 often hold a literal or a float32 constant. A check measures, and needs no such room.
_COMPARED = {"float128": 1e-7, "float64": 1e-7}
_TORCH = {"float64": (1e-7, 1e-7), "float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}
_JAX = {"float128": 1e-15, "float64": 1e-15, "float32": 1e-6, "float16": 1e-3, "bfloat16": 1e-2}
_JAX |= {"float4_e2m1fn": 1.0, "float8_e8m0fnu": 1.0}
RESIDUE_CAP = 1e-5


@dataclass(frozen=True)
class Tolerance:
    """An element passes when `|actual - expected| <= atol + rtol * |expected|`.

        def pytest_mlnumerics_tolerance(dtype, device):
            return Tolerance(rtol=4e-3) if dtype == "float16" else None

    Attributes:
        rtol: The relative tolerance.
        atol: The absolute tolerance. None scales it to each expected array.
        ulps: A number of steps of the dtype, which replaces both if it is set.
        source: Where it was set, for reports.
    """

    rtol: float
    atol: float | None = None
    ulps: float | None = None
    source: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class Layer:
    """The tolerances set in one place: a call, a marker, a hook or an ini line."""

    source: str
    rtol: Amount = None
    atol: Amount = None
    ulps: Amount = None
    preset: str | None = None

    def __post_init__(self) -> None:
        for name in ("rtol", "atol", "ulps"):
            object.__setattr__(self, name, checked_amount(name, getattr(self, name)))
        if self.preset is not None:
            check_name("preset", self.preset, PRESETS)
        if isinstance(self.ulps, float) and float in (type(self.rtol), type(self.atol)):
            raise ValueError("ulps replaces rtol and atol; pass either ulps or those")


def checked_amount(name: str, amount: Amount) -> Amount:
    if amount is None:
        return None
    if isinstance(amount, Mapping):
        return {as_dtype(dtype): checked_number(name, value) for dtype, value in amount.items()}
    return checked_number(name, amount)


def amount_for(amount: Amount, dtype: DType) -> float | None:
    if isinstance(amount, Mapping):
        return amount.get(dtype, amount.get(dtype.part))
    return amount


def default_rtol(dtype: DType, *, measured: bool = True) -> float:
    """That of the checks, which measure rounding, or else that of the comparisons."""
    name = dtype.part.name
    return _SCALED.get(name, dtype.eps) if measured or name not in _COMPARED else _COMPARED[name]


def zero_atol(dtype: DType) -> float:
    """For an expected leaf that is all zeros, and so has no scale."""
    return _TORCH.get(dtype.part.name, (0.0, 0.0))[1]


def resolve(
    dtype: DType, device: str, layers: Iterable[Layer], *, measured: bool = False, strict: bool = False
) -> Tolerance:
    """Take `rtol` and `atol` each from the first layer that sets it. A preset settles what is left.

    With `strict`, the default is never looser than float32's.
    """
    if dtype is BOOL:
        return Tolerance(0.0, 0.0, source="booleans are exact")
    rtol = atol = None
    sources = []
    preset, origin = "scaled", f"the default for {dtype}"
    for layer in layers:
        ulps = amount_for(layer.ulps, dtype)
        if ulps is not None and rtol is None and atol is None:
            return Tolerance(ulps * dtype.eps, None, ulps, layer.source)
        if rtol is None and (rtol := amount_for(layer.rtol, dtype)) is not None:
            sources.append(f"rtol from {layer.source}")
        if atol is None and (atol := amount_for(layer.atol, dtype)) is not None:
            sources.append(f"atol from {layer.source}")
        if layer.preset is not None:
            preset, origin = layer.preset, f"preset {layer.preset!r} from {layer.source}"
            break
    base = _preset(preset, dtype, device, measured)
    if strict and preset == "scaled" and dtype.eps > FLOAT32.eps:
        base, origin = Tolerance(default_rtol(FLOAT32)), "the default for float32, which is the loosest here"
    if not sources:
        return Tolerance(base.rtol, base.atol, base.ulps, origin)
    if rtol is None or atol is None:
        sources.append(f"otherwise {origin}")
    return Tolerance(base.rtol if rtol is None else rtol, base.atol if atol is None else atol, None, ", ".join(sources))


def scaled_atol(dtype: DType, rtol: float, scale: float, largest: float, *, measured: bool = False) -> float:
    """The default `atol` of a leaf, from the typical and the largest magnitude of its ordinary values."""
    if not rtol or not scale:
        return 0.0
    eps = FLOAT64.eps if dtype.eps <= FLOAT64.eps else FLOAT32.eps
    residue = min(8 * eps * largest, RESIDUE_CAP)
    return max(scale * min(rtol, default_rtol(dtype, measured=measured)), dtype.subnormal, residue)


def _preset(name: str, dtype: DType, device: str, measured: bool) -> Tolerance:
    part = dtype.part.name
    if name == "exact" or not dtype.inexact:
        return Tolerance(0.0, 0.0)
    if name == "torch":
        return Tolerance(*_TORCH.get(part, (0.0, 0.0)))
    if name == "jax":
        both = 1e-3 if (part, device) == ("float32", "tpu") else _JAX.get(part, 1e-1)
        return Tolerance(both, both)
    return Tolerance(default_rtol(dtype, measured=measured), None, 1.0 if dtype.is_narrow else None)
