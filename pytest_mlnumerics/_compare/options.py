"""What one call of a comparison or a check asks for."""

from __future__ import annotations

import inspect
import math
import numbers
from dataclasses import dataclass, field, replace
from typing import Any

from .._core import scope
from .._core.arguments import check_keywords, checked_flag, checked_number
from .._core.dtypes import DType
from .._core.tolerances import Amount, Layer, Tolerance, amount_for, resolve
from .ignoring import Ignored
from .margin import Margin

_NOTHING_SET = Layer("the call")


@dataclass(slots=True)
class Options:
    layer: Layer
    outliers: float = 0
    equal_nan: bool = False
    check_dtype: bool = True
    check_device: bool = False
    strict: bool = False  # about types, and `==` for all but floating arrays
    margin: Margin | None = None
    resolved: dict[Any, Tolerance] = field(default_factory=dict)
    ignored: Ignored | None = None
    measured: bool = False  # by a check, which takes none of the comparisons' guesses at rounding

    def for_check(self) -> Options:
        return replace(self, measured=True, resolved={})

    def for_equality(self) -> Options:
        return replace(self, strict=True, check_dtype=True, check_device=True, resolved={})

    def without_own_tolerance(self) -> Options:
        return replace(self, layer=Layer("the call", preset=self.layer.preset), resolved={})

    def tolerance(self, dtype: DType, device: str) -> Tolerance:
        found = self.resolved.get((dtype, device))
        if found is None:
            kind = device.partition(":")[0]
            layers = (self.layer, *scope.current.tolerance_layers(dtype, kind))
            found = resolve(dtype, kind, layers, measured=self.measured, strict=self.strict)
            self.resolved[dtype, device] = found
        return found

    def outliers_among(self, count: int) -> int:
        """How many of `count` finite elements may miss. It is always under half."""
        share = self.outliers if isinstance(self.outliers, int) else self.outliers * count
        return max(0, min(math.floor(share * (1 + 1e-12)), (count - 1) // 2))

    def is_explicit(self, dtype: DType) -> bool:
        """Whether the call itself set a tolerance for `dtype`."""
        amounts = self.layer.rtol, self.layer.atol, self.layer.ulps
        return any(amount_for(amount, dtype) is not None for amount in amounts)


def make_options(
    rtol: Amount = None,
    atol: Amount = None,
    ulps: Amount = None,
    outliers: float = 0,
    preset: str | None = None,
    equal_nan: bool = False,
    check_dtype: bool | None = None,
    check_device: bool = False,
) -> Options:
    """Check a call's arguments."""
    if outliers != 0:
        amount = checked_number("outliers", outliers)
        if isinstance(outliers, numbers.Integral):
            outliers = int(outliers)
        elif amount >= 0.5:
            raise ValueError(f"outliers={outliers} is a share and must be below 0.5; pass an int for a count")
    running = scope.current
    if rtol is None and atol is None and ulps is None and preset is None:
        layer, resolved = _NOTHING_SET, running.resolved
    else:
        layer, resolved = Layer("the call", rtol, atol, ulps, preset), {}
    margin = Margin() if running.recording else None
    if margin is not None:
        margin.note_written(rtol=rtol, atol=atol, ulps=ulps)
    if check_dtype is None:
        check_dtype = running.check_dtype is not False
    if not type(equal_nan) is type(check_dtype) is type(check_device) is bool:
        for name, flag in (("equal_nan", equal_nan), ("check_dtype", check_dtype), ("check_device", check_device)):
            checked_flag(name, flag)
    return Options(layer, outliers, equal_nan, check_dtype, check_device, False, margin, resolved)


def options_from_keywords(closeness: dict[str, Any]) -> tuple[Options, str]:
    """The options and the `err_msg` of a check that passes `assert_close`'s keywords on."""
    check_keywords(closeness, [*inspect.signature(make_options).parameters, "err_msg"])
    return make_options(**{k: v for k, v in closeness.items() if k != "err_msg"}), closeness.get("err_msg", "")
