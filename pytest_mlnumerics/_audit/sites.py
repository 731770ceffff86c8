"""Gathers the calls made from one line of code into one row, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.audit_limits import FINDINGS, LOOSE_ERROR, RTOLS, TIGHT_SHARE

if TYPE_CHECKING:
    from .._compare.margin import Margin


@dataclass
class Site:
    """Plain values only, so that xdist can carry it. `failed` to `aliased` count calls."""

    file: str
    line: int
    check: str
    test: str  # the one that made the most notable call, to which `tolerance` and `heat` belong too
    tolerance: str
    heat: list[list[float]] | None
    calls: int
    failed: int
    vacuous: int
    loose: int
    tight: int
    aliased: int
    empty: int  # calls that compared nothing
    used: float
    eps: float
    magnitude: float  # the least, over the calls' arrays, of the largest expected value
    needed_atols: list[float]
    via: tuple[str, int] | None = None  # the wrapper's own line, if the call came through one
    place: dict[str, Any] | None = None  # where a failure began
    flaw: str | None = None  # what no tolerance would mend

    @classmethod
    def of(cls, file: str, line: int, check: str, test: str, margin: Margin, via: tuple[str, int] | None) -> Site:
        passed = not margin.failed
        return cls(
            file,
            line,
            check,
            test,
            tolerance=margin.tolerance,
            heat=margin.heat,
            calls=1,
            failed=int(margin.failed),
            vacuous=int(passed and margin.vacuous),
            loose=int(passed and margin.loose_error_passes and not margin.vacuous),
            tight=int(passed and not margin.flaw and margin.used > TIGHT_SHARE),
            aliased=int(passed and margin.is_aliased and not margin.vacuous),
            empty=int(passed and margin.is_empty),
            used=float(margin.used),
            eps=margin.eps,
            magnitude=margin.magnitude,
            needed_atols=margin.needed_atols.tolist(),
            via=via,
            place=margin.place,
            flaw=margin.flaw,
        )

    def count(self, finding: str) -> int:
        """An empty case among others is an edge case. A line that has no other compares nothing."""
        if finding == "vacuous" and self.empty == self.calls:
            return self.calls
        return int(getattr(self, finding))

    @property
    def finding(self) -> str:
        return next((name for name in FINDINGS if self.count(name)), "sound")

    @property
    def rank(self) -> tuple[int, float]:
        """The most notable sorts first."""
        return (*FINDINGS, "sound").index(self.finding), -self.used

    @property
    def order(self) -> tuple[float, ...]:
        """In a report. A vacuous line that has sound calls too, or needs its tolerance, is likelier to be meant."""
        if self.finding == "vacuous":
            return self.rank[0], -self.count("vacuous") / self.calls, self.used
        return self.rank

    def merge(self, other: Site) -> None:
        if other.rank < self.rank:
            self.test, self.tolerance, self.heat = other.test, other.tolerance, other.heat
            self.via, self.place = other.via, other.place
        for name in ("calls", "empty", *FINDINGS):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.used, self.eps = max(self.used, other.used), max(self.eps, other.eps)
        self.magnitude, self.flaw = min(self.magnitude, other.magnitude), self.flaw or other.flaw
        self.needed_atols = list(map(max, self.needed_atols, other.needed_atols))

    def suggestion(self) -> tuple[float, float] | None:
        """An `rtol` and `atol` with which every call passes with room to spare, and none is loose."""
        fits = [(rtol, _round_up(atol)) for rtol, atol in zip(RTOLS, self.needed_atols, strict=True)]
        fits = [(rtol, atol) for rtol, atol in fits if rtol + atol / self.magnitude < 0.95 * LOOSE_ERROR]
        if self.magnitude == math.inf:  # only zeros were expected, or nothing
            return fits[0] if fits and fits[0][1] else None
        # The tightest that leaves room for another machine's rounding, and does not lean on its atol.
        balanced = (fit for fit in fits if fit[0] >= 2 * self.eps and fit[1] <= fit[0] * self.magnitude)
        return next(balanced, fits[-1] if fits else None)


class Sites:
    def __init__(self) -> None:
        self._sites: dict[tuple[str, int, str], Site] = {}

    def __iter__(self) -> Iterator[Site]:
        return iter(list(self._sites.values()))

    def add(self, site: Site) -> None:
        known = self._sites.setdefault((site.file, site.line, site.check), site)
        if known is not site:
            known.merge(site)


def _round_up(value: float) -> float:
    """To two digits."""
    if not 1e-300 < value < 1e300:
        return value
    exponent = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10.0**exponent)}e{exponent}")
