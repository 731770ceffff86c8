"""Decides which literal tolerances a `.patch` report deletes or replaces."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

from .._core.audit_limits import HEADROOM
from .sites import Site
from .written import WrittenCall, written_call

if TYPE_CHECKING:
    from .._compare.margin import Margin

_OURS = ("assert_close", "allclose")
# Theirs have no default to fall back on, and take `rtol` and `atol` in the same sense.
_THEIRS = ("allclose", "assert_allclose", "assert_close", "isclose", "assert_trees_all_close")


@dataclass
class Candidate:
    """All calls from one place in the source. Plain values only, so that xdist can carry it."""

    literals: dict[str, float]
    site: Site
    tests: set[str]  # without their parameters
    default_used: float
    default_is_looser: bool
    largest: float
    rtol: float  # the least that a call has had
    atol: float

    def merge(self, other: Candidate) -> None:
        self.site.merge(other.site)
        self.tests |= other.tests
        self.default_used = max(self.default_used, other.default_used)
        self.default_is_looser |= other.default_is_looser
        self.largest = max(self.largest, other.largest)
        self.rtol, self.atol = min(self.rtol, other.rtol), min(self.atol, other.atol)

    def new_literals(self) -> dict[str, float] | None:
        """None to leave the call alone. No edit may let anything pass that fails now."""
        site = self.site
        if site.failed:
            return None
        if self.literals and self.default_used <= 1 / HEADROOM and not self.default_is_looser:
            return {}
        if not site.vacuous or site.flaw or "ulps" in self.literals or (suggestion := site.suggestion()) is None:
            return None
        rtol, atol = suggestion
        is_tighter = atol <= self.atol and rtol * self.largest + atol <= self.rtol * self.largest + self.atol
        return {"rtol": rtol, "atol": atol} if is_tighter else None


class Edits:
    def __init__(self) -> None:
        self._candidates: dict[WrittenCall, Candidate] = {}
        self._unclear: set[tuple[str, int]] = set()  # lines with a call that could not be traced to its literals
        self._unfinished: set[str] = set()  # tests with a case that did not run to its end, such as one for a GPU

    def record(self, check: str, margin: Margin, frame: FrameType, test: str) -> None:
        is_theirs = check.partition(".")[0] in ("numpy", "torch", "jax", "chex") and check.endswith(_THEIRS)
        if check not in _OURS and not is_theirs:
            return
        call = written_call(frame, check, margin.written)
        if not isinstance(call, WrittenCall):
            self.note_unclear(call)
            return
        candidate = Candidate(
            margin.written,
            Site.of(call.file, call.line, check, test, margin, None),
            {_without_parameters(test)},
            math.inf if margin.default_used is None else margin.default_used,
            margin.default_is_looser,
            margin.largest,
            margin.least_rtol,
            margin.least_atol,
        )
        self._add(call, candidate)

    def note_unclear(self, line: tuple[str, int]) -> None:
        self._unclear.add(line)

    def note_unfinished(self, test: str) -> None:
        self._unfinished.add(_without_parameters(test))

    def __iter__(self) -> Iterator[tuple[WrittenCall, dict[str, float], dict[str, float] | None]]:
        """Each call that was measured, with its literals and with those that it should have."""
        for call, candidate in sorted(self._candidates.items()):
            is_known = call[:2] not in self._unclear and candidate.tests.isdisjoint(self._unfinished)
            yield call, candidate.literals, candidate.new_literals() if is_known else None

    def packed(self) -> dict[str, Any]:
        candidates = [(tuple(call), asdict(candidate)) for call, candidate in self._candidates.items()]
        return {"candidates": candidates, "unclear": self._unclear, "unfinished": self._unfinished}

    def add_packed(self, packed: dict[str, Any]) -> None:
        self._unclear |= packed["unclear"]
        self._unfinished |= packed["unfinished"]
        for call, fields in packed["candidates"]:
            self._add(WrittenCall(*call), Candidate(**fields | {"site": Site(**fields["site"])}))

    def _add(self, call: WrittenCall, candidate: Candidate) -> None:
        if (known := self._candidates.setdefault(call, candidate)) is not candidate:
            known.merge(candidate)


def _without_parameters(test: str) -> str:
    file, _, name = test.partition("::")
    return f"{file}::{name.partition('[')[0]}"
