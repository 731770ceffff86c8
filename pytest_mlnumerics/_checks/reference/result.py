"""Turns a comparison into a result, or into the exception that reports it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..._compare.engine import apply_rule
from ..._core import scope
from ..._core.errors import InconclusiveCheck
from ..._execution.checking import counted
from ..._judging import wording
from ..._judging.judge import OK, WRONG
from .comparison import Comparison, Terms
from .places import Places, find_places


@dataclass(frozen=True)
class ReferenceResult:
    """What a reference check covered, and how sharply."""

    checked: tuple[str, ...]  # every output, gradient, written argument and buffer that was compared
    resolution: float  # the smallest relative error of a whole leaf that would have failed, where that is largest
    used: float  # the largest error, as a share of its budget
    skipped: Mapping[str, str] = field(default_factory=dict, compare=False)  # what was left out, and why


def conclude(comparison: Comparison, terms: Terms) -> ReferenceResult:
    __tracebackhide__ = True
    findings = comparison.findings
    statuses = {found.status for found in findings.values()}
    places = find_places(comparison, terms) if WRONG in statuses else Places([], False, None)
    if (margin := terms.options.margin) is not None:
        for found in findings.values():
            if found.expected.data.size:
                apply_rule(found.actual, found.expected, found.rule, terms.options, found.extra())
        margin.failed, margin.place = bool(statuses - {OK}), places.record
        scope.current.record(terms.title.partition(" ")[0], margin)
    if statuses - {OK}:
        raise (AssertionError if WRONG in statuses else InconclusiveCheck)(_report(comparison, terms, places))
    cancelled = {
        f"the power to judge {name}": f"it is the small rest of terms that cancel. {found.remark}"
        for name, found in findings.items()
        if found.is_powerless
    }
    jumps = {
        f"elements at a jump in {name}": f"{found.at_jumps:,} are off where the reference jumps"
        for name, found in findings.items()
        if found.at_jumps
    }
    return ReferenceResult(
        (*findings, *comparison.exact),
        max((found.resolution for found in findings.values()), default=0.0),
        max((found.used for found in findings.values()), default=0.0),
        counted(comparison.skipped | cancelled | jumps),
    )


def _report(comparison: Comparison, terms: Terms, places: Places) -> str:
    findings = comparison.findings
    notes = [*comparison.notes, *(f"Left out: {what}, as {why}." for what, why in comparison.skipped.items())]
    if places.names_a_layer:  # nearly every row of the table would be wrong, and say nothing
        wrong = [name for name, found in findings.items() if found.status == WRONG]
        table, details = [f"wrong in the whole model: {', '.join(wrong[:3])}{', ...' if len(wrong) > 3 else ''}"], []
    else:
        table, details = wording.rows(findings, comparison.baseline()), wording.worst_in_detail(findings)
    lines = (f"  {line}".rstrip() for line in (*places.lines, *table, *notes))
    return "\n".join([f"{terms.title}: {wording.headline(findings)}", *lines, *details])


def merged(results: list[ReferenceResult]) -> ReferenceResult:
    return ReferenceResult(
        tuple(dict.fromkeys(name for result in results for name in result.checked)),
        max(result.resolution for result in results),
        max(result.used for result in results),
        {what: why for result in results for what, why in result.skipped.items()},
    )
