"""The two ways in which a gradient check does not pass. Neither is changed once raised: `report.py` words them."""

from __future__ import annotations

from dataclasses import dataclass

from ..._core.dtypes import DType


@dataclass(eq=False)
class WrongDerivative(Exception):
    mode: str  # "" if the function's own outputs are at fault
    headline: str
    lines: tuple[str, ...] = ()
    index: int | None = None  # of the input whose formula is wrong
    is_zero: bool = False  # whether the rule gives nothing there, as if it were detached
    explained_by: DType | None = None  # the `precision=` with which it would pass


@dataclass(eq=False)
class CannotTell(Exception):
    reason: str
    is_infinite: bool = False
