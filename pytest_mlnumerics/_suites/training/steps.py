"""`check_steps`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..._checks.reference.checks import reference_policy, reference_styles
from ..._checks.reference.comparison import compare_with_reference
from ..._checks.reference.pairing import Pairing
from ..._core.findings import Finding, Report, Stop, Verdict, inconclusive, wrong
from ..._core.keys import Kind
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._judge.budget import GROSS_ERROR, Budget
from ..._judge.hints import explanation
from ..._judge.policy import Policy
from ..._report.conclusion import checking, conclude
from ..._report.words.common import Difference
from ..._report.words.skips import Part
from ..._report.words.training import Steps
from ..._run.elements import is_all_zero, rms_size, same_bits
from ..._run.leaves import Leaf
from ..._run.plan import make_plan
from ..._run.prepare import Request
from .trajectory import Selection, changes, output_name


def check_steps(
    f: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    reference_in: str | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
    err_msg: str = "",
) -> CheckResult:
    """Check a training loop against a plain one, by how each step changes the state.

        check_steps(train, plain_train, (weight, gradients))

    Args:
        f: Yields a tree before the first step and after each one, or returns a list of those.
        reference: A plain loop with the same arguments, which yields the same trees.
        args: The arguments of both, as a tuple of arrays or trees, or one array.
        kwargs: Their keyword arguments, which are treated like `args`.
        reference_in: The framework of the reference, if its arguments must be converted: "numpy", "torch" or "jax".
        precision: The dtype that `f` may round to inside, or "tf32".
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        err_msg: Text for the first line of a failure.

    Returns:
        The leaves that were checked.

    Raises:
        AssertionError: If a step is wrong, or rounding loses over a fifth of a leaf's change.
        InconclusiveCheck: If the steps change nothing.
    """
    __tracebackhide__ = True
    policy = steps_policy("check_steps", err_msg, precision, formula_rtol)
    loops = Loops(Request.of(f, args, kwargs), Request.of(reference, args, kwargs), reference_in)
    return judge_steps(loops, Selection(), policy)


def steps_policy(check: str, err_msg: str, precision: Any, formula_rtol: float | None) -> Policy:
    return reference_policy(check, {"err_msg": err_msg}, grads=False, precision=precision, formula_rtol=formula_rtol)


class Loops(NamedTuple):
    ours: Request
    theirs: Request
    reference_in: str | None


def judge_steps(loops: Loops, selection: Selection, policy: Policy) -> CheckResult:
    __tracebackhide__ = True
    with checking(policy) as report:
        by_step = _findings(loops, selection, policy, report)
        wrong_steps = [step for step, findings in by_step.items() if any(x.is_wrong for x in findings)]
        if wrong_steps:
            step = min(wrong_steps)
            right = max((x for x in by_step if x < step and selection.is_whole(x)), default=step - 1)
            raise Stop(_first_wrong(loops, right, step, by_step[step], policy))

        # An early change may be too small to judge. The last one holds all the others.
        last = by_step.get(selection.length or 0, [])
        start = {x.key: x.measurement.expected for x in by_step.get(0, []) if x.measurement}
        for finding in last:
            if (share := _lost_share(finding, start.get(finding.key), selection.length or 0)) > GROSS_ERROR:
                raise Stop(wrong(Steps.LOST(key=finding.key, share=share, steps=selection.length), Steps.KEEP_WIDER()))
        # Short of that, a leaf with the reference's very bits is right, whatever both of them lose.
        report.findings += [Finding(Verdict.OK, key=x.key) if _equals_reference(x) else x for x in last]
        if failure := report.failure:
            raise Stop(
                inconclusive(Steps.AT_THE_END(problem=failure.problem), *_notes(last, selection.length or 0, policy))
            )
        results = [(x.measurement.expected, start.get(x.key)) for x in last if x.measurement]
        is_still = (is_all_zero(x) or (not x.dtype.inexact and old and same_bits(x, old)) for x, old in results)
        if all(is_still):
            raise Stop(inconclusive(Steps.NOTHING_CHANGES()))
        return conclude(policy, report)


def _findings(loops: Loops, selection: Selection, policy: Policy, report: Report) -> dict[int, list[Finding]]:
    """By step, each named after its leaf."""
    __tracebackhide__ = True
    ours, theirs = (replace(x, function=functools.partial(changes, x.function, selection)) for x in loops[:2])
    plan = make_plan(ours)
    styles = reference_styles(theirs, plan.program, loops.reference_in)
    compared = compare_with_reference(plan, theirs, styles, Pairing(), policy).report
    report.skips += [skip for skip in compared.skips if skip.part.topic not in (Part.WRITE, Part.ZEROS)]

    by_step: dict[int, list[Finding]] = {}
    for finding in compared.findings:
        if finding.key and finding.key.kind is Kind.OUTPUT:  # what a loop writes to its arguments, it also yields
            step, name = selection.names[finding.key.name]
            by_step.setdefault(step, []).append(replace(finding, key=finding.key._replace(name=name)))
    return by_step


def _first_wrong(loops: Loops, right: int, step: int, findings: list[Finding], policy: Policy) -> Finding:
    """It bisects between a step that is `right` as a whole, and a wrong one."""
    __tracebackhide__ = True
    while step - right > 1:
        middle = (right + step) // 2
        found = _findings(loops, Selection(only=middle), policy, Report()).get(middle, [])
        if any(finding.is_wrong for finding in found):
            step, findings = middle, found
        else:
            right = middle
    failed = Report(findings).wrong
    problem = Steps.FIRST_WRONG(step=step, names=failed) if step else Steps.OTHER_START(names=failed)
    return wrong(problem, *_notes(findings, step, policy))


def _notes(findings: list[Finding], step: int, policy: Policy) -> list[Message]:
    failed = Report(findings).wrong or Report(findings).not_passed
    in_run = [replace(x, key=x.key._replace(name=output_name(step, x.key.name))) for x in failed if x.key]
    notes = [Difference.TABLE(findings=findings), *explanation(in_run, policy)]
    if any(note.topic.name == "PRECISION" for note in notes):
        notes.append(Steps.KEEP_WIDER())
    return [*notes, Difference.IN_DETAIL(findings=failed[:1])]


def _equals_reference(finding: Finding) -> bool:
    measurement = finding.measurement
    return bool(measurement and measurement.baseline and same_bits(measurement.actual, measurement.baseline))


def _lost_share(finding: Finding, start: Leaf | None, steps: int) -> float:
    """Its error, up to what rounding the state at each step can cause. More comes from a default eps or the like."""
    measurement = finding.measurement
    if measurement is None or not isinstance(measurement.budget, Budget):
        return 0.0
    change = rms_size(measurement.expected)
    possible = steps * measurement.actual.dtype.eps * (change + (rms_size(start) if start else 0))
    return min(measurement.budget.rms_error(), possible / change, 1.0) if change else 0.0
