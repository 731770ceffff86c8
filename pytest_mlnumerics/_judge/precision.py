"""The second question: are the real results about as near to the truth as the expected side's own?"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from .._backends.records import Gap
from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, TF32, DType, as_dtype, coarser
from .._core.keys import Key
from .budget import Budget
from .pairs import Comparison
from .repeats import add_repeats
from .sampling import Budgets, Sample, Series
from .truth import Truth

# A correct kernel that rounds a few times where the reference does not has an RMS error within this many eps.
FEW_ROUNDINGS = 4
# Among many right results, one misses its limit by up to this factor now and then.
NEAR_MISS = 1.25


def sample_precision(budgets: Budgets, comparison: Comparison, truth: Truth) -> dict[Key, DType]:
    """Add samples to the budgets that miss, first as the expected side rounds, and then with everything rounded.

    Return the results that only the latter explains, and that therefore need a `precision=`, each with its dtype.
    """
    __tracebackhide__ = True
    if not any(budget.misses() for budget in budgets.values()):
        return {}
    sampler, precision = truth.sampler, _precision_of_f(comparison, truth)
    judges_elements = any(isinstance(each, Budget) and each.judges_elements for each in budgets.values())
    as_recorded = Rounding(
        everything=comparison.accumulator,
        factors=precision if precision.eps > FLOAT32.eps else None,  # tensor cores take nothing wider
        precision=comparison.precision,
        # Such a loss could hide a lost row, unless replays have compared the formula.
        keeps_losses=comparison.is_symmetric or not judges_elements,
        moves_constants=truth.side.constants if comparison.pair.shifts_positions else frozenset(),
    )
    missing = sampler.fill(budgets, _series(truth, as_recorded))
    if varying := {key: budget for key, budget in missing.items() if truth.side.may_vary(key)}:
        add_repeats(varying, truth.side.results.run, truth.as_stored(truth.leaves), sampler)
        missing = {key: budget for key, budget in missing.items() if budget.misses()}

    imprecise = set()
    for key, budget in missing.items():
        if isinstance(budget, Budget) and budget.whole and budget.whole.misses():
            budget.whole.note_loss()
            imprecise.add(key)

    if precision is TF32 or precision.eps <= comparison.accumulator.eps:
        return {}
    # A function that is allowed to round anywhere need only keep each element within a few roundings.
    for budget in missing.values():
        if isinstance(budget, Budget):
            budget.settle_for_elements(math.inf if comparison.precision else NEAR_MISS)
    everything = replace(as_recorded, everything=precision)
    if comparison.precision:
        sampler.fill(missing, _series(truth, everything))
        return {}

    groups: dict[Rounding, Budgets] = {}
    for key, budget in missing.items():
        rounding = replace(
            everything,
            # A kernel with a float32 result may keep a matmul's result in 16 bits, but has no reason to round the rest.
            spares_pointwise=0 < comparison.actual(key).dtype.eps < precision.eps,
            precision=precision if key in imprecise else None,  # as it would be if the caller passed that
        )
        groups.setdefault(rounding, {})[key] = budget
    for rounding, group in groups.items():
        sampler.fill(group, _series(truth, rounding))

    def needs_precision(key: Key) -> bool:
        budget = missing[key]
        if not isinstance(budget, Budget):
            return budget.missed.size > budget.size / 5
        # Nobody can say how often a kernel rounds inside, so a reference that is one gets the benefit of the doubt.
        is_imprecise = key in imprecise and truth.side.gap(key) is not Gap.KERNEL
        return is_imprecise or budget.rms_error() > FEW_ROUNDINGS * precision.eps

    return dict.fromkeys(filter(needs_precision, missing), precision)


def _series(truth: Truth, rounding: Rounding) -> Series:
    def series(keys: Collection[Key], seed: int) -> Sample:
        return truth.as_stored(truth.sample(keys, replace(rounding, seed=seed)))

    return series


def _precision_of_f(comparison: Comparison, truth: Truth) -> DType:
    """The coarsest dtype that a correct kernel may compute in."""
    if comparison.precision:
        return comparison.precision
    dtype = comparison.working_dtype
    if dtype.is_narrow:  # float8 is only stored
        dtype = as_dtype("bfloat16")
    return coarser(dtype, truth.side.coarsest)
