"""Finds out how the reference runs: in which precision, whether in the arguments' own, and whether backward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ..._core.dtypes import DType, finite_size, widen
from ..._execution.leaves import Leaf
from ..._execution.plan import described, is_random, widest
from ..._execution.program import Program
from ..._execution.runs import Backward, Call
from ..._judging.variants import Variant

_ANOTHER_DRAW = 0.25  # the share of an output's size by which rounding never moves it, and another mask does


@dataclass(frozen=True)
class Reference:
    truth: Variant
    true_call: Call
    baseline: Variant | None
    base_call: Call  # the truth's, if there is no baseline
    notes: list[str]
    skipped: dict[str, str]
    cotangents: dict[str, Leaf] = field(default_factory=dict)
    true_backward: Backward | None = None
    no_gradients: str = ""  # why there are none


class _NotDifferentiable(Exception):
    pass


def run_reference(
    program: Program, notes: list[str], cotangents_for: Callable[[Call], dict[str, Leaf] | None], *, widened: bool
) -> Reference:
    """`cotangents_for` gives None if no gradients are wanted, or if the outputs do not pair up."""
    __tracebackhide__ = True
    baseline = Variant(program)
    own: Call | Exception
    try:
        own = baseline.call()
    except Exception as error:  # it may lack the arguments' dtype, as an FFT lacks bfloat16
        own = error

    def attempt(precision: DType | None, *, gradients: bool) -> Reference:
        __tracebackhide__ = True
        truth = Variant(program, precision)
        called = own if precision is None else truth.call()
        if isinstance(called, Exception):
            raise called
        if isinstance(own, Call) and is_random(program, own) and _differ_grossly(own, called):
            raise ValueError("its random draws depend on the dtype")
        base = called if isinstance(own, Exception) else own
        called = replace(called, tree=None)  # its arrays are copied, and its graph takes much memory
        found = Reference(truth, called, baseline, base, notes, {})
        if not gradients or (cotangents := cotangents_for(called)) is None:
            return found
        try:
            run = truth.backward({name: u.values for name, u in cotangents.items()}, known=called.outputs)
        except Exception as error:
            # A function that needs NumPy arrays cannot take the tracers that stand for them.
            needs_numpy = any(leaf.backend is not program.arrays for leaf in program.inputs)
            if program.autodiff.lacks_mode(error) or needs_numpy:
                raise _NotDifferentiable(f"the reference is not differentiable ({described(error)})") from error
            raise
        if not run.differentiable:
            raise _NotDifferentiable("no output of the reference has a gradient")
        for name in cotangents.keys() - run.differentiable:
            cotangents[name] = replace(cotangents[name], values=np.zeros_like(cotangents[name].values))
        return replace(found, cotangents=cotangents, true_backward=run)

    def best(*, gradients: bool) -> tuple[Reference, dict[str, Exception]]:
        __tracebackhide__ = True
        if not widened:
            return attempt(None, gradients=gradients), {}
        found, refusals = widest(program, lambda precision: attempt(precision, gradients=gradients))
        lacking = [error for error in refusals.values() if isinstance(error, _NotDifferentiable)]
        if found is None and lacking and isinstance(own, Exception):
            raise lacking[0]
        return found or attempt(None, gradients=gradients), refusals

    try:
        found, refusals = best(gradients=True)
    except _NotDifferentiable as error:
        found, refusals = best(gradients=False)
        found = replace(found, no_gradients=str(error))
    if refusals:
        precision = found.truth.precision or "the given dtypes"
        why = (
            f"the reference refuses float64 ({described(refusals['float64'])}), so the truth is its run in {precision}"
        )
        found = replace(found, skipped={"a float64 truth": why})
    if isinstance(own, Exception):
        why = f"the reference refuses the arguments' dtypes ({described(own)})"
        found = replace(found, baseline=None, skipped=found.skipped | {"the baseline": why})
    return found


def _differ_grossly(own: Call, wide: Call) -> bool:
    for name, leaf in wide.outputs.items():
        true = widen(leaf.values)
        if finite_size(widen(own.outputs[name].values) - true).sum() > _ANOTHER_DRAW * finite_size(true).sum():
            return True
    return False
