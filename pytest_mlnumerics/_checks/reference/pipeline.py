"""From a plan and a reference to a comparison."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..._execution.leaves import Leaf
from ..._execution.plan import Plan, first_that_works
from ..._execution.prepare import Request, prepare
from ..._execution.program import Program
from ..._execution.runs import Call
from .comparison import Comparison, Terms, compare, gradients_only
from .pairing import output_names, renamed, shared_cotangents, with_partners
from .truth import Reference, run_reference


def run_comparison(plan: Plan, theirs: Request, their_ways: Sequence[dict[str, Any]], terms: Terms) -> Comparison:
    """`their_ways` has the keywords of `prepare` for each way in which the reference may be called."""
    __tracebackhide__ = True

    def reference_for(plan: Plan, **options: Any) -> Reference:
        return first_that_works(
            their_ways, lambda way: paired_reference(plan, prepare(theirs, **way, **options), terms)
        )

    comparison = compare(plan, reference_for(plan), terms)
    if comparison.reference.true_backward and plan.program.has_aliases:
        # Gradients that are swapped between two arguments add up to the right one.
        apart = plan.apart()
        separate = gradients_only(compare(apart, reference_for(apart, apart=True), terms))
        comparison = replace(comparison, findings=comparison.findings | separate)
    return comparison


def paired_reference(plan: Plan, program: Program, terms: Terms) -> Reference:
    __tracebackhide__ = True
    ours, lacking = plan.program, ""
    if not ours.checked:
        lacking = "args hold nothing to differentiate"
    elif not (ours.autodiff.differentiates and program.autodiff.differentiates):
        lacking = "only torch and JAX differentiate"
    gradients = terms.grads is not False and not lacking
    program, notes = with_partners(ours, renamed(program, terms.layers or {}), gradients=gradients)

    def cotangents_for(true: Call) -> dict[str, Leaf] | None:
        if not gradients or len(true.outputs) != len(plan.first.outputs):
            return None
        names = output_names(plan.first.outputs, true.outputs)
        return shared_cotangents({names.get(name, name): y for name, y in plan.first.outputs.items()}, true.outputs)

    found = run_reference(program, notes, cotangents_for, widened=not terms.autocast)
    lacking = lacking or found.no_gradients
    if lacking and terms.grads:
        raise ValueError(f"grads=True, but {lacking}")
    if lacking and terms.grads is None and ours.checked and ours.autodiff.differentiates:
        return replace(found, skipped=found.skipped | {"gradients": lacking})
    return found
