"""Words the findings on a set of results as a table, with the worst in detail."""

from __future__ import annotations

import numpy as np

from .._compare.engine import ArrayMismatch
from .._compare.misses import find_misses
from .._compare.report import details, summary, table
from .._core.dtypes import TF32, DType, widen
from .._core.exceptions import Unsupported
from .._execution.cotangents import Form
from .._execution.keys import Results
from .._execution.leaves import Leaf
from .._numerics.budget import GROSS, Budget
from .findings import Finding, Findings, Verdict, not_passed, wrong

_ROWS = 24  # of a table, before those that passed are left out
_NO_SHARE = 1e4  # an error this many times the truth is not worth giving as a share of it
DOUBTS = {
    Verdict.SHARED_BIAS: "f is as far from the float64 reference as the reference itself is in this dtype, but rounding"
    " does not explain that. The reference behaves differently here (a default eps, random draws, a stalled sum, an"
    " underflow): fix that, or pass rtol and atol",
    Verdict.ILL_CONDITIONED: f"The result is ill-conditioned: rounding is so large that one which is {GROSS:.0%} wrong"
    " could pass. Upcast in the reference where a good kernel would, use arguments at which less saturates or cancels,"
    " or pass rtol and atol",
    Verdict.NARROW_ROUNDING: "The error is large, and is explained only if f rounds to a narrow dtype where the"
    ' reference upcasts. If that is meant, pass that dtype as precision=. If not, pass precision="float32"',
    Verdict.TAIL: "f differs only in a tail, where the result is tiny, and by no more than the rounding of the larger"
    " results at smaller arguments. Many kernels lose those digits. Use smaller arguments or, if the tail must be"
    " exact, pass rtol and atol=0",
    Verdict.TIE: "f differs only where values tie or lie exactly on a kink, and any choice there is a convention."
    " Use distinct, nonzero values, or leave the result out with outputs= or wrt=",
    Verdict.UNDEFINED: "The reference's gradient is NaN; use other arguments",
}


def headline(findings: Findings) -> str:
    if count := len(wrong(findings)):
        return f"{count} of {len(findings)} results are wrong"
    return "inconclusive. " + DOUBTS[next(iter(not_passed(findings).values())).verdict]


def rows(findings: Findings, baseline: Results) -> list[str]:
    shown = list(findings) if len(findings) <= _ROWS else list(not_passed(findings))[:_ROWS]
    found = [["at the worst element of", "dtype", "f's error", "reference's", "budget", ""]]
    for key in shown:
        verdict = {Verdict.OK: "ok", Verdict.WRONG: "WRONG"}.get(findings[key].verdict, "unclear")
        errors = _errors(findings[key], baseline.get(key.plain))
        found.append([str(key), str(findings[key].actual.dtype), *errors, verdict])
    rest = [f"and {len(findings) - len(shown)} more"] if len(shown) < len(findings) else []
    return [*table(found), *rest]


def worst_in_detail(findings: Findings, baseline: Results, most: int = 2) -> list[str]:
    lines: list[str] = []
    for key, found in list((wrong(findings) or not_passed(findings)).items())[:most]:
        mismatch, said = mismatch_of(found), [f"  {line}" for line in remarks(found, baseline.get(key.plain))]
        name = f"{key}" if found.actual.dtype.inexact else f"{key} must match{' exactly' * found.rule.is_exact}"
        if mismatch.misses.count:
            is_measured = isinstance(found.budget, Budget) and found.budget.limits.factor
            budget = "plus the rounding that was measured" if is_measured else "and no measured budget"
            lines += ["", f"{name}: {summary(mismatch)}", *said, *details(mismatch, budget)]
        elif said:
            lines += ["", f"{name}:", *said]
    return lines


def remarks(found: Finding, baseline: Leaf | None = None) -> list[str]:
    """On the result as a whole."""
    if not isinstance(budget := found.budget, Budget):
        return []
    lines = [f"RMS error: {_percent(budget.rms_error())}"]
    if budget.rms_error() > _NO_SHARE:
        lines = ["The result should be zero, or next to it."]
    elif baseline is not None:
        lines[0] += f", where the reference in {baseline.dtype} has {_percent(budget.rms_error_of(baseline.values))}"
    elif sampled := budget.rms_error_of_samples():
        lines[0] += f", where rounding at random gives {_percent(sampled)}"
    for name, test in budget.statistics().items():
        if test.is_over and name == "gain":
            lines.append(
                f"As a whole it is {1 + test.value:.7g} times the reference; rounding explains {test.limit:.2g}."
            )
        elif test.is_over:
            lines.append(
                f"Its errors are biased {name}: their mean is {test.value:.2g}; chance explains {test.limit:.2g}."
            )
    return lines


def precision_hint(dtype: DType | None) -> list[str]:
    if dtype is TF32:
        return ['TF32 would explain this: if f may use it, pass precision="tf32", and else mark the test tf32(False).']
    return (
        [f'Rounding to {dtype} inside f would explain this: if that is meant, pass precision="{dtype}".']
        if dtype
        else []
    )


def form_name(form: Form) -> str:
    if form.absent:
        return f"no incoming gradient for {', '.join(form.absent[:3])}{', ...' * (len(form.absent) > 3)}"
    return "a second backward pass" if form.is_repeat else f"a strided cotangent (layout {form.layout!r})"


def broken_form(form: Form, outcome: Findings | Unsupported) -> str:
    advice = "Call .contiguous() on the incoming gradient."
    if form.absent:
        advice = "With set_materialize_grads(False), a backward pass gets None for an output that is not used."
    elif form.is_repeat:
        advice = "Does it overwrite what the forward pass saved? If that is meant, use check_reference."
    if isinstance(outcome, Unsupported):
        return f"the backward pass raises for {form_name(form)}: {outcome}\n  {advice}"
    headline = f"the {next(iter(outcome))} changes for {form_name(form)}"
    return "\n".join([headline, f"  {advice}", *worst_in_detail(outcome, {}, 1)])


def mismatch_of(found: Finding) -> ArrayMismatch:
    """The elements that miss their budget or, if the result fails only as a whole, their tolerance."""
    misses = find_misses(found.actual, found.expected, found.rule, found.extra())
    if not misses.count:
        misses = find_misses(found.actual, found.expected, found.rule)
    return ArrayMismatch(found.actual, found.expected, found.rule, misses, 0)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _errors(found: Finding, baseline: Leaf | None) -> list[str]:
    if not found.expected.data.size:
        return ["-"] * 3
    # Only the misses can be the worst, and without any a first block is enough to give an idea.
    budget, rule = found.budget, found.rule
    has_misses = budget is not None and budget.missed.size
    size = found.expected.data.size
    positions = budget.missed if budget and has_misses else np.arange(min(size, 1 << 16) if budget else size)
    ours, truth = (widen(view.data.reshape(-1)[positions]) for view in (found.actual, found.expected))
    allowed = budget.bounds() / rule.unit(truth) if isinstance(budget, Budget) and has_misses else rule.allowed(truth)
    error = np.where(ours == truth, 0, rule.error(ours, truth))
    worst = int(np.where(error == 0, 0, error / allowed).argmax())  # NaN counts as the worst
    theirs = "-"
    if baseline is not None and baseline.values.size == size:
        theirs = f"{rule.error(widen(baseline.values.reshape(-1)[positions]), truth)[worst]:.3g}"
    return [f"{error[worst]:.3g}", theirs, f"{allowed[worst]:.3g}"]
