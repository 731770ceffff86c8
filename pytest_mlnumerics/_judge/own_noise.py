"""Measures the rounding of a function that is compared with itself, element by element."""

from __future__ import annotations

from dataclasses import replace

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, TF32, coarser
from .pairs import Comparison
from .repeats import add_repeats
from .sampling import Budgets
from .truth import Truth


def sample_own_noise(budgets: Budgets, comparison: Comparison, truth: Truth) -> None:
    """`truth` is the expected run as it is. Its inputs move too, which is all that shows a kernel's rounding."""
    __tracebackhide__ = True
    if not any(budget.misses() for budget in budgets.values()):
        return
    if comparison.is_symmetric and comparison.pair.expected.run.dtype in (None, comparison.working_dtype):
        for key, budget in budgets.items():
            budget.add(truth.leaves[key])  # the expected run is no more exact than a sample, so it counts as one
    rounding = replace(_rounding(comparison), moves_inputs=comparison.precision or comparison.working_dtype)
    if comparison.pair.shifts_positions:
        rounding = replace(rounding, moves_constants=truth.side.constants)
    truth.sampler.fill(budgets, lambda keys, seed: truth.as_stored(truth.sample(keys, replace(rounding, seed=seed))))

    # A wide run has no such noise, so then it is the narrow one that is repeated.
    pair = comparison.pair
    run = pair.expected.run if comparison.is_symmetric else pair.actual.run
    add_repeats(budgets, run, truth.leaves, truth.sampler)


def _rounding(comparison: Comparison) -> Rounding:
    policy, widened_to = comparison.policy, comparison.pair.expected.run.dtype
    if comparison.pair.replayed:  # which must not excuse its own downcast
        return Rounding(widened_to=coarser(comparison.precision or FLOAT32, comparison.working_dtype))
    if precision := comparison.precision:
        # TF32 and autocast round only matmuls and their kin.
        rounds_pointwise = policy.precision not in (None, TF32)
        if policy.autocast and policy.precision:
            rounds_pointwise = rounds_pointwise and policy.precision.eps > FLOAT32.eps
        return Rounding(everything=precision, spares_pointwise=not rounds_pointwise, factors=precision)
    if widened_to:  # what was widened goes back to the working dtype, and the function's own upcasts stay
        return Rounding(everything=comparison.working_dtype, only=widened_to)
    return Rounding()
