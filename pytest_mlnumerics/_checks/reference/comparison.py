"""Runs a function beside its reference, and judges the outputs, the writes and the gradients."""

from __future__ import annotations

import contextlib
import functools
import unittest
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ... import _backends
from ..._core.dtypes import FLOAT16
from ..._core.exceptions import Unsupported, attempt, first_supported, is_unsupported
from ..._execution.connection import require_connection
from ..._execution.cotangents import Deviation, in_each_form
from ..._execution.keys import Key, Kind, Results, change, keyed
from ..._execution.leaves import Leaf
from ..._execution.plan import Plan
from ..._execution.prepare import Request, Way, prepare
from ..._execution.program import Program
from ..._execution.runs import Call, Derivatives, changed_outputs, differentiate
from ..._judging import wording
from ..._judging.findings import Expectation, Findings, Standard, not_passed, wrong
from ..._judging.judge import judge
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

    def compared(plan: Plan, ways: Sequence[Way], terms: Terms) -> Comparison:
        __tracebackhide__ = True
        return compare(plan, first_supported(ways, lambda way: run_reference(plan, prepare(theirs, way), terms)), terms)

    modes = [terms, replace(terms, mode="fwd")]
    needs_forward_mode = _backends.autodiff("jax" if "jax" in _backends.loaded() else "numpy").needs_forward_mode
    comparison = first_supported(modes, lambda terms: compared(plan, their_ways, terms), needs_forward_mode)
    if not (comparison.cotangents and plan.program.has_aliases):
        return comparison
    # Gradients that are swapped between two arguments add up to the right one.
    apart = compared(plan.unaliased(), [replace(way, unaliased=True) for way in their_ways], terms).findings
    gradients = {key._replace(when=f"{key.when}, unaliased"): x for key, x in apart.items() if key.is_derivative}
    return replace(comparison, findings=comparison.findings | gradients)


def compare(plan: Plan, reference: Reference, terms: Terms) -> Comparison:
    __tracebackhide__ = True
    run, true_backward = reference.run, reference.true_backward
    program = plan.program if true_backward else plan.program.checking(set())
    base_call = reference.base_call or reference.true_call
    written, skipped = compared_writes(program, plan.first, run.program, base_call, terms.mutates)
    # A step may be far under the tolerance of what it is added to. A running statistic's may be under its rounding.
    stepped = {x.name for x in run.program.inputs if x.name in written and x.name in reference.true_call.written}
    changed = [
        x.name for x in program.inputs if x.name in stepped and x.role != "buffer" and terms.allowance(x).is_measured
    ]
    ours = _results(program, plan.first, written, changed)
    truth, base = (_results(run.program, called, written, changed) for called in (reference.true_call, base_call))
    if not ours and not reference.exact:
        raise ValueError(
            f"{terms.title}: the reference returns nothing to compare; return its results, even in-place ones"
        )
    checks_dtypes = terms.options.check_dtype and not terms.autocast
    if checks_dtypes and not reference.base_call:
        check_dtypes_without_baseline(terms.title, plan.first.outputs, reference.true_call.outputs, program)
    check_leaves(terms.title, ours, base, dtypes=checks_dtypes and reference.base_call is not None)
    check_leaves(terms.title, ours, truth, dtypes=False)

    standard, notes = terms.standard([*program.inputs, *plan.first.outputs.values()]), reference.notes
    cotangents, in_other_forms = dict[str, Leaf](), Findings()
    if true_backward:
        kind, scales = (
            Kind.GRADIENT if run.cotangents else Kind.TANGENT,
            _LOSS_SCALES if terms.autocast is FLOAT16 else [1],
        )
        with blaming(f"{terms.title}: the backward pass", program):
            scale, plain = _with_loss_scale(program, terms.mode, run.cotangents or run.tangents, scales)
        truth |= keyed(kind, true_backward.gradients)
        ours |= keyed(Kind.OUTPUT, changed_outputs(plan.first, plain), " when differentiated")
        ours |= keyed(kind, _scaled(plain.gradients, 1 / scale))
        notes = notes if plain.differentiable else [*notes, f"No output of f has a gradient. {_NO_BACKWARD}"]
        cotangents = _scaled(run.cotangents, scale)
        for deviation in in_each_form(program, cotangents, plain) if cotangents else ():
            in_other_forms |= {} if wrong(in_other_forms) else _judge_form(deviation, scale, reference, standard, terms)
    expected = _expectation(reference, truth, base, terms)
    findings = judge(ours, expected, standard) | in_other_forms
    if cotangents and true_backward and not not_passed(findings):
        # Without a record of connections that takes other inputs, at which only the reference may run.
        side = (program, plain) if program.autodiff.records_connections else (run.program, true_backward)
        require_connection(*side, of_some=False)
    skipped = ({} if terms.grads is False else plan.skipped) | reference.skipped | skipped
    return Comparison(findings, skipped, notes, program, cotangents, ours, reference, expected, standard)


def _judge_form(deviation: Deviation, scale: float, reference: Reference, standard: Standard, terms: Terms) -> Findings:
    """The reference gets the cotangents in the same layout, for which it may have a kernel that rounds more."""
    __tracebackhide__ = True
    form, gradients, _ = deviation
    if isinstance(gradients, Unsupported):
        raise AssertionError(f"{terms.title}: {wording.broken_form(form, gradients)}") from gradients.error
    found = keyed(Kind.GRADIENT, _scaled(gradients, 1 / scale), f", for {wording.form_name(form)}")
    run, keys = replace(reference.run, cotangents=_scaled(form.cotangents, 1 / scale)), [key.plain for key in found]
    if isinstance(truth := attempt(run.results, keys), Unsupported):
        run = replace(run, cotangents={name: replace(u, layout=None) for name, u in run.cotangents.items()})
        truth = run.results(keys)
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
        if differentiated and differentiated.autodiff.needs_forward_mode(error):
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
    program: Program, mode: str, vectors: Mapping[str, Leaf], scales: Sequence[float]
) -> tuple[float, Derivatives]:
    """As GradScaler does it: start high, and back off while a gradient overflows."""
    __tracebackhide__ = True
    for scale in scales:
        found = differentiate(program, mode, _scaled(vectors, scale))
        if scale == scales[-1] or all(np.isfinite(leaf.values).all() for leaf in found.gradients.values()):
            break
    return scale, found


def _scaled(leaves: Mapping[str, Leaf], scale: float) -> dict[str, Leaf]:
    return {
        n: x if scale == 1 else replace(x, values=x.dtype.store(x.values * np.float32(scale)))
        for n, x in leaves.items()
    }
