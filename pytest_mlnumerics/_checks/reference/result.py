"""Turns a comparison into a result, or into the exception that reports it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..._compare.engine import apply_rule
from ..._core import scope
from ..._core.errors import InconclusiveCheck
from ..._execution.checking import counted
from ..._judging import wording
from ..._judging.findings import Findings, not_passed, wrong
from ..._judging.hints import explaining_precision, looks_quantized
from .comparison import Comparison
from .places import Places, find_places
from .terms import Terms

_QUANTISED = (
    "The error looks like that of quantisation. If f quantises, no tolerance tells that from a fault:"
    " docs/quantization.md shows how to test it exactly."
)


@dataclass(frozen=True)
class ReferenceResult:
    """What a reference check covered, and how sharply.

        assert not check_reference(kernel, plain, (x,)).skipped

    Attributes:
        checked: Every output, gradient, written argument and buffer that was compared.
        resolution: The smallest relative error of a whole result that would have failed, where that is largest.
        used: The largest error, as a share of its budget.
        skipped: What was left out, each with its reason.
    """

    checked: tuple[str, ...]
    resolution: float
    used: float
    skipped: Mapping[str, str] = field(default_factory=dict, compare=False)


def conclude(comparison: Comparison, terms: Terms) -> ReferenceResult:
    __tracebackhide__ = True
    findings = comparison.findings
    places = find_places(comparison, terms) if wrong(findings) else Places([], False, None)
    if (margin := terms.options.margin) is not None:
        for found in findings.values():
            if found.expected.data.size:
                apply_rule(found.actual, found.expected, found.rule, terms.options, found.extra())
        margin.failed, margin.place = bool(not_passed(findings)), places.record
        scope.current.record(terms.check, margin)
    if not_passed(findings):
        raise (AssertionError if wrong(findings) else InconclusiveCheck)(_report(comparison, terms, places))
    return ReferenceResult(
        (*map(str, findings), *comparison.reference.exact),
        max((found.resolution for found in findings.values()), default=0.0),
        max((found.used for found in findings.values()), default=0.0),
        counted(comparison.skipped),
    )


def _report(comparison: Comparison, terms: Terms, places: Places) -> str:
    findings, baseline = comparison.findings, comparison.baseline()
    notes = wording.precision_hint(
        explaining_precision(comparison.ours, findings, comparison.expected, comparison.standard)
    )
    notes += [_QUANTISED] * looks_quantized(findings)
    notes += [
        *_ranks_at_fault(findings),
        *comparison.notes,
        *(f"Left out: {what}, as {why}." for what, why in comparison.skipped.items()),
    ]
    if places.names_a_layer:  # nearly every row of the table would be wrong, and say nothing
        names = list(map(str, wrong(findings)))
        table, details = [f"wrong in the whole model: {', '.join(names[:3])}{', ...' if len(names) > 3 else ''}"], []
    else:
        table, details = wording.rows(findings, baseline), wording.worst_in_detail(findings, baseline)
    lines = (f"  {line}".rstrip() for line in (*places.lines, *table, *notes))
    return "\n".join([f"{terms.title}: {wording.headline(findings)}", *lines, *details])


def _ranks_at_fault(findings: Findings) -> Iterator[str]:
    """For each output that `on_ranks` has concatenated, if only some of the ranks' parts are wrong."""
    for key, found in wrong(findings).items():
        axis, sizes = scope.current.shards.get(str(key), (0, []))
        if sizes and found.actual.shape[axis : axis + 1] == (sum(sizes),):
            indices = np.unravel_index(found.wrong_elements(), found.actual.shape)[axis]
            ranks = np.unique(np.searchsorted(np.cumsum(sizes), indices, side="right"))
            if len(ranks) < len(sizes):
                yield f"{key} is wrong only in the part from rank {' and '.join(map(str, ranks))}."


def merged(results: list[ReferenceResult]) -> ReferenceResult:
    return ReferenceResult(
        tuple(dict.fromkeys(name for result in results for name in result.checked)),
        max(result.resolution for result in results),
        max(result.used for result in results),
        {what: why for result in results for what, why in result.skipped.items()},
    )
