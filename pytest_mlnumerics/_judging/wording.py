"""Words the findings on a set of results as a table, with the worst in detail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .._compare.engine import ArrayMismatch
from .._compare.misses import find_misses
from .._compare.report import details, summary, table
from .._core.dtypes import widen
from .._execution.leaves import Leaf
from .judge import BIASED_BASELINE, OK, TOO_NOISY, UNDEFINED, WRONG, Finding

_ROWS = 24  # of a table, before those that passed are left out
_DOUBTS = {
    BIASED_BASELINE: "The results are within the baseline's error, but rounding does not explain that error."
    " The reference behaves differently in this dtype (a default eps, random draws, a stalled sum, an underflow):"
    " fix that, or pass rtol and atol",
    TOO_NOISY: "Rounding is so large here that a result 20% off could pass. Have the reference upcast where a good"
    " kernel would, use arguments nearer to 1 and away from jumps, or pass rtol and atol",
    UNDEFINED: "The reference's gradient is NaN; use other arguments",
}


def headline(findings: Mapping[str, Finding]) -> str:
    statuses = [found.status for found in findings.values()]
    if WRONG in statuses:
        return f"{statuses.count(WRONG)} of {len(statuses)} results are wrong"
    return "inconclusive. " + next(_DOUBTS[status] for status in statuses if status != OK)


def rows(findings: Mapping[str, Finding], baseline: Mapping[str, Leaf]) -> list[str]:
    shown = list(findings)
    if len(shown) > _ROWS:
        shown = [name for name in shown if findings[name].status != OK][:_ROWS]
    found = [["at the worst element of", "dtype", "our error", "baseline's", "budget", ""]]
    for name in shown:
        status = {OK: "ok", WRONG: "WRONG"}.get(findings[name].status, "unclear")
        found.append([name, str(findings[name].actual.dtype), *_errors(findings[name], baseline.get(name)), status])
    rest = [f"and {len(findings) - len(shown)} more"] if len(shown) < len(findings) else []
    return [*table(found), *rest]


def worst_in_detail(findings: Mapping[str, Finding], most: int = 2) -> list[str]:
    failing = [name for name, found in findings.items() if found.status == WRONG]
    lines: list[str] = []
    for name in (failing or [name for name, found in findings.items() if found.status != OK])[:most]:
        found = findings[name]
        mismatch = mismatch_of(found)
        if mismatch.misses.count:
            budget = "plus the rounding that was measured" if found.explained.size else "and no measured budget"
            lines += ["", f"{name}: {summary(mismatch)}", *details(mismatch, budget)]
        elif found.remark:
            lines += ["", f"{name}:"]
        lines += _indented([found.remark] if found.remark else [])
    return lines


def mismatch_of(found: Finding) -> ArrayMismatch:
    """The elements that miss their budget or, if the leaf fails only as a whole, their tolerance."""
    misses = find_misses(found.actual, found.expected, found.rule, found.extra())
    if not misses.count:
        misses = find_misses(found.actual, found.expected, found.rule)
    return ArrayMismatch(found.actual, found.expected, found.rule, misses, 0)


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _errors(found: Finding, baseline: Leaf | None) -> list[str]:
    if not found.expected.data.size:
        return ["-"] * 3
    # Only the misses can be the worst, and without any a first block is enough to give an idea.
    positions = found.missed if found.missed.size else np.arange(min(found.expected.data.size, 1 << 16))
    ours, truth = (widen(view.data.reshape(-1)[positions]) for view in (found.actual, found.expected))
    rule = found.rule
    budget = rule.allowed(truth) + (found.explained / rule.unit(truth) if found.explained.size else 0)
    error = np.where(ours == truth, 0, rule.error(ours, truth))
    worst = int(np.where(error == 0, 0, error / budget).argmax())  # NaN counts as the worst
    theirs = "-"
    if baseline is not None:
        theirs = f"{rule.error(widen(baseline.values.reshape(-1)[positions]), truth)[worst]:.3g}"
    return [f"{error[worst]:.3g}", theirs, f"{budget[worst]:.3g}"]
