"""Runs a function beside its reference, and judges the outputs, the writes and the gradients."""

from __future__ import annotations

import contextlib
import functools
import unittest
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._core.dtypes import FLOAT16
from ..._core.exceptions import Unsupported, attempt, first_supported, is_unsupported
from ..._execution.connection import require_connection
from ..._execution.cotangents import LaidOut, in_each_layout
from ..._execution.keys import Key, Kind, Results, change, keyed
from ..._execution.leaves import Leaf, same_bits
from ..._execution.plan import Plan
from ..._execution.prepare import Request, Way, prepare
from ..._execution.program import Program
from ..._execution.runs import Backward, Call, backward
from ..._judging.findings import Expectation, Findings, Standard, not_passed, wrong
from ..._judging.judge import judge
from ..._judging.wording import layout_crash
from .pairing import check_dtypes_without_baseline, check_leaves, compared_writes
from .terms import Terms
from .truth import Reference, run_reference

_NO_BACKWARD = "If f has no backward pass, pass grads=False."
_LOSS_SCALES = [2.0**power for power in range(16, -9, -2)]  # from GradScaler's first


@dataclass(frozen=True)
class Comparison:
    findings: Findings
    skipped: dict[str, str]
    notes: list[str]
    program: Program  # f's
    cotangents: Mapping[str, Leaf]  # f's, with any loss scale
    ours: Results
    reference: Reference
    expected: Expectation
    standard: Standard

    def baseline(self) -> Results:
        """The reference's results in the arguments' own dtypes, for a report."""
        return self.expected.baseline(self.expected.truth) if self.expected.baseline else {}


def run_comparison(plan: Plan, theirs: Request, their_ways: Sequence[Way], terms: Terms) -> Comparison:
    __tracebackhide__ = True

    def compared(plan: Plan, ways: Sequence[Way]) -> Comparison:
        __tracebackhide__ = True
        return compare(plan, first_supported(ways, lambda way: run_reference(plan, prepare(theirs, way), terms)), terms)

    comparison = compared(plan, their_ways)
    if not (comparison.reference.true_backward and plan.program.has_aliases):
        return comparison
    # Gradients that are swapped between two arguments add up to the right one.
    apart = compared(plan.unaliased(), [replace(way, unaliased=True) for way in their_ways]).findings
    gradients = {key._replace(when=f"{key.when}, passed apart"): x for key, x in apart.items() if key.is_derivative}
    return replace(comparison, findings=comparison.findings | gradients)


def compare(plan: Plan, reference: Reference, terms: Terms) -> Comparison:
    __tracebackhide__ = True
    run, true_backward = reference.run, reference.true_backward
    program = plan.program if true_backward else plan.program.checking(set())
    base_call = reference.base_call or reference.true_call
    written, skipped = compared_writes(program, plan.first, run.program, base_call, terms.mutates)
    # A step may be far under the tolerance of what it is added to. A running statistic's may be under its rounding.
    changed = [x.name for x in run.program.inputs if x.name in written and x.name in reference.true_call.written]
    changed = [
        x.name for x in program.inputs if x.name in changed and x.role != "buffer" and terms.allowance(x).is_measured
    ]
    ours, truth, base = (
        _results(side, called, written, changed)
        for side, called in ((program, plan.first), (run.program, reference.true_call), (run.program, base_call))
    )
    if not ours and not reference.exact:
        raise ValueError(
            f"{terms.title}: the reference returns nothing to compare; return its results, even in-place ones"
        )
    if terms.options.check_dtype and not terms.autocast and not reference.base_call:
        check_dtypes_without_baseline(terms.title, plan.first.outputs, reference.true_call.outputs, program)
    check_leaves(
        terms.title, ours, base, dtypes=terms.options.check_dtype and not terms.autocast and bool(reference.base_call)
    )
    check_leaves(terms.title, ours, truth, dtypes=False)

    standard, notes, cotangents = terms.standard([*program.inputs, *plan.first.outputs.values()]), [], run.cotangents
    strided: Findings = {}
    if true_backward:
        truth |= keyed(Kind.GRADIENT, true_backward.gradients)
        with blaming(f"{terms.title}: the backward pass", program):
            scale, plain = _with_loss_scale(program, run.cotangents, _LOSS_SCALES if terms.autocast is FLOAT16 else [1])
        cotangents, notes = (
            _scaled(cotangents, scale),
            [] if plain.differentiable else [f"No output of f has a gradient. {_NO_BACKWARD}"],
        )
        differing = {n: y for n, y in plain.outputs.items() if not same_bits(y.values, plan.first.outputs[n].values)}
        ours |= keyed(Kind.OUTPUT, differing, " when differentiated") | keyed(
            Kind.GRADIENT, _scaled(plain.gradients, 1 / scale)
        )
        for laid_out in in_each_layout(program, cotangents, plain.gradients):
            if not wrong(strided):
                strided |= _judge_layout(laid_out, scale, reference, standard, terms)
    expected = _expectation(reference, truth, base, terms)
    findings = judge(ours, expected, standard) | strided
    if true_backward and not not_passed(findings):
        # Without a record of connections that takes other inputs, at which only the reference may run.
        require_connection(
            *((program, plain) if program.autodiff.records_connections else (run.program, true_backward)), of_some=False
        )
    skipped = plan.skipped | reference.skipped | skipped
    return Comparison(
        findings, skipped, reference.notes + notes, program, cotangents, ours, reference, expected, standard
    )


def _judge_layout(laid_out: LaidOut, scale: float, reference: Reference, standard: Standard, terms: Terms) -> Findings:
    """The reference gets the cotangents in the same layout, for which it may have a kernel that rounds more."""
    __tracebackhide__ = True
    layout, cotangents, gradients, _ = laid_out
    if isinstance(gradients, Unsupported):
        raise AssertionError(f"{terms.title}: {layout_crash(layout, gradients)}") from gradients.error
    found = keyed(Kind.GRADIENT, _scaled(gradients, 1 / scale), f", for a strided cotangent ({layout})")
    run = replace(reference.run, cotangents=_scaled(cotangents, 1 / scale))
    if isinstance(truth := attempt(run.results, [key.plain for key in found]), Unsupported):
        run = replace(run, cotangents={name: replace(u, layout=None) for name, u in run.cotangents.items()})
        truth = run.results([key.plain for key in found])
    return judge(found, _expectation(replace(reference, run=run), truth, {}, terms), standard)


@contextlib.contextmanager
def blaming(what: str, differentiated: Program | None = None) -> Iterator[None]:
    """The other side got through this step, so an exception is a finding."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        if isinstance(error, AssertionError | unittest.SkipTest) or not is_unsupported(error):
            raise
        hint = f"\n{_NO_BACKWARD}" if differentiated else ""
        if differentiated and differentiated.autodiff.lacks_mode(error):
            hint = f"\nf is not differentiable, but the reference is.{hint}"
        raise AssertionError(f"{what} raises {type(error).__name__}: {error}{hint}") from error


def _results(program: Program, called: Call, written: Collection[str], changed: Collection[str]) -> Results:
    before = {leaf.name: leaf for leaf in program.leaves}
    after = before | called.written
    found = keyed(Kind.OUTPUT, called.outputs | called.integers) | keyed(Kind.WRITTEN, {n: after[n] for n in written})
    return found | keyed(Kind.CHANGE, {name: change(before[name], after[name]) for name in changed})


def _expectation(reference: Reference, truth: Results, base: Results, terms: Terms) -> Expectation:
    """`base` has the results of the reference's call in the arguments' own dtypes."""
    run = reference.run
    if terms.autocast or not reference.base_call:
        return Expectation(run, truth, is_f=terms.autocast is not None)

    @functools.cache
    def gradients() -> Results | Unsupported:
        wanted = [key for key in truth if key.is_derivative]
        return attempt(replace(run, precision=None).results, wanted) if run.precision else truth

    def baseline(keys: Collection[Key]) -> Results:
        found = gradients() if any(key.is_derivative for key in keys) else {}
        return {} if isinstance(found, Unsupported) else found | base

    return Expectation(run, truth, False, baseline)


def _with_loss_scale(
    program: Program, cotangents: Mapping[str, Leaf], scales: Sequence[float]
) -> tuple[float, Backward]:
    """As GradScaler does it: start high, and back off while a gradient overflows."""
    __tracebackhide__ = True
    for scale in scales:
        found = backward(program, _scaled(cotangents, scale))
        if scale == scales[-1] or all(np.isfinite(leaf.values).all() for leaf in found.gradients.values()):
            break
    return scale, found


def _scaled(leaves: Mapping[str, Leaf], scale: float) -> dict[str, Leaf]:
    return {
        n: x if scale == 1 else replace(x, values=x.dtype.store(x.values * np.float32(scale)))
        for n, x in leaves.items()
    }
