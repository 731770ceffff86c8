"""Finds out how the reference runs: in which precision, whether in the arguments' own, and whether backward."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ... import _backends
from ..._core.dtypes import FLOAT64, DType, finite_size, largest_finite, widen
from ..._core.exceptions import Unsupported, attempt
from ..._execution.cotangents import cotangents_of
from ..._execution.keys import Kind, keyed
from ..._execution.leaves import Leaf, coarsest
from ..._execution.plan import Plan, is_random, wider_precisions
from ..._execution.program import Program
from ..._execution.runs import Call, Derivatives, call, differentiate
from ..._execution.sampling import Run
from .conversion import Converted
from .pairing import check_leaves, check_structure, output_names, quantized_parameters, renamed, with_partners
from .terms import Terms

_OTHER_DRAWS = "its random draws depend on the dtype"


@dataclass(frozen=True)
class Reference:
    run: Run  # in the widest precision that works
    true_call: Call
    true_backward: Derivatives | None
    base_call: Call | None  # in the arguments' own dtypes, if it takes those
    exact: list[str]  # the outputs that are no dense arrays, and have been found equal
    notes: list[str]
    skipped: dict[str, str]


def run_reference(plan: Plan, program: Program, terms: Terms) -> Reference:
    __tracebackhide__ = True
    ours, lacking = plan.program, ""
    if not ours.checked:
        lacking = "args hold nothing to differentiate"
    elif not (ours.autodiff.differentiates and program.autodiff.differentiates):
        lacking = "only torch and JAX differentiate"
    gradients = terms.grads is not False and not lacking
    program = Converted.of(program, ours, terms.parameters) if terms.parameters else program
    program, notes = with_partners(ours, renamed(program, terms.layers or {}), gradients=gradients)
    found, why_none = _widest(plan, program, terms, gradients=gradients)
    if (lacking := lacking or why_none) and terms.grads:
        raise ValueError(f"grads=True, but {lacking}")
    is_left_out = lacking and terms.grads is None and ours.checked and ours.autodiff.differentiates
    skipped = found.skipped | ({"gradients": f"{lacking}; pass grads=False if that is meant"} if is_left_out else {})
    if terms.grads is not False and (names := quantized_parameters(ours)):
        listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        skipped["some parameters"] = f"quantised weights have no gradient ({listed}); pass grads=False if none matters"
    return replace(found, notes=notes, skipped=skipped)


def _widest(plan: Plan, program: Program, terms: Terms, *, gradients: bool) -> tuple[Reference, str]:
    """The first precision that works with gradients or, failing that, without. And why it has none, if so."""
    __tracebackhide__ = True
    own = attempt(call, program)  # it may lack the arguments' dtype, as an FFT lacks bfloat16
    declined: dict[DType | None, Unsupported | str] = {}
    why_none = ""
    for precision in [*([] if terms.autocast else wider_precisions(program)), None]:
        # The differentiated run gives the floating outputs too, so a call is needed only for anything else.
        is_enough = gradients and isinstance(own, Call) and not (own.written or own.integers or is_random(program, own))
        called = own if is_enough or precision is None else attempt(call, program, precision)
        if isinstance(called, Unsupported) or _draws_differ(program, own, called.outputs):
            declined[precision] = called if isinstance(called, Unsupported) else _OTHER_DRAWS
            continue
        found = _paired(plan, Run(program, precision), called, own, declined.get(FLOAT64), terms)
        del called  # its graph takes much memory
        if not gradients:
            return found, ""
        cotangents = _vectors(plan, found, terms)
        run = attempt(differentiate, found.run.program, terms.mode, cotangents, precision)
        if isinstance(run, Unsupported):
            if program.autodiff.needs_forward_mode(run.error):
                raise run.error
            declined[precision] = run
            # A function that needs NumPy arrays cannot take the tracers that stand for them.
            if program.autodiff.lacks_mode(run.error) or any(x.backend is not program.arrays for x in program.inputs):
                why_none = f"the reference is not differentiable ({run})"
        elif precision and _draws_differ(program, own, run.outputs):
            declined[precision] = _OTHER_DRAWS
        elif not run.differentiable:
            why_none = "no output of the reference has a gradient"
        else:
            for name in cotangents.keys() & run.outputs.keys() - run.differentiable:
                cotangents[name] = replace(cotangents[name], values=np.zeros_like(cotangents[name].values))
            wide = found.run.with_vectors(terms.mode, cotangents)
            return replace(
                found, run=wide, true_call=replace(found.true_call, outputs=run.outputs), true_backward=run
            ), ""
    if why_none:
        return _widest(plan, program, terms, gradients=False)[0], why_none
    raise next(why.error for why in reversed(declined.values()) if isinstance(why, Unsupported))


def _vectors(plan: Plan, reference: Reference, terms: Terms) -> dict[str, Leaf]:
    """Like the reference's outputs, or in forward mode its inputs, and in f's dtypes, so that both get the same."""
    ours, theirs = plan.first.outputs, reference.true_call.outputs
    if terms.mode == "fwd":
        ours = theirs = {x.name: x for x in reference.run.program.inputs if x.checked}
    drawn = cotangents_of(ours, terms.seed)
    return {
        name: replace(theirs[name], values=u.values, dtype=u.dtype, layout=None, role=u.role)
        for name, u in drawn.items()
    }


def _paired(
    plan: Plan, run: Run, called: Call, own: Call | Unsupported, no_float64: Unsupported | str | None, terms: Terms
) -> Reference:
    """With its outputs named as f's are."""
    __tracebackhide__ = True
    exact = check_structure(terms, plan.first.tree, (own if isinstance(own, Call) else called).tree)
    names, skipped = output_names(plan.first, called), {}
    if no_float64:
        instead = run.precision or "the given dtypes"
        skipped["the float64 reference"] = (
            f"it does not run in float64 ({no_float64}), so its run in {instead} stands in; remove its casts"
        )
    if isinstance(own, Unsupported):
        skipped["the reference in the given dtypes"] = f"it does not support them ({own}); upcast inside the reference"

    def named(found: Call) -> Call:
        outputs, integers = ({names.get(n, n): y for n, y in part.items()} for part in (found.outputs, found.integers))
        return replace(found, tree=None, outputs=outputs, integers=integers)

    base_call = named(own) if isinstance(own, Call) else None
    check_leaves(terms.title, *(keyed(Kind.OUTPUT, x.outputs) for x in (plan.first, named(called))), dtypes=False)
    run = replace(run, program=replace(run.program, output_names=names))
    return Reference(run, named(called), None, base_call, exact, [], skipped)


def _draws_differ(program: Program, own: Call | Unsupported, wide: Mapping[str, Leaf]) -> bool:
    """Another dropout mask changes some elements by their own size. Rounding leaves at least half of their digits."""
    if isinstance(own, Unsupported) or own.outputs is wide:
        return False
    if not (is_known := is_random(program, own)) and program.framework != "jax":
        return False
    share = math.sqrt(coarsest([*program.inputs, *own.outputs.values()]).eps)
    if not any(
        finite_size(widen(x.values) - widen(y.values)).max(initial=0) > share * largest_finite(y.values)
        for x, y in zip(own.outputs.values(), wide.values(), strict=False)
    ):
        return False
    with program.running():
        arrays = program.build(program.values, None)
        return is_known or _backends.state("jax").draws(lambda given: list(program.outputs(given).values()), arrays)
