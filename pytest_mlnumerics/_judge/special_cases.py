"""Recognises results that the sampled rounding does not explain, and that may be correct all the same."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, FLOAT64
from .._core.keys import Key
from .._run.leaves import Leaf
from .._run.perturbing import with_noise
from .._run.runs import Run
from .budget import GROSS_ERROR, Budget
from .reference_noise import LUCKY_SAMPLES
from .sampling import Budgets, Sample, Sampler

# A float32 result that is off by this share has not lost digits to rounding. It is the residue of a true zero.
RESIDUE_ERROR = GROSS_ERROR / 4


def explained_by_shared_sums(budgets: Mapping[Key, Budget], run: Run, sampler: Sampler) -> set[Key]:
    """The results whose errors come from a sum in 16 bits that f shares with the reference, as in torch's layer norm.

    Their errors must be correlated with the reference's. Otherwise a float32 sum could lose a row and pass.
    """
    correlated: Budgets = {key: budget for key, budget in budgets.items() if budget.follows_baseline()}
    if not correlated:
        return set()
    run, rounding = replace(run, dtype=None), Rounding(keeps_losses=True)
    sampler.take(run, correlated, rounding, 0)
    if not rounding.lossy:
        return set()
    missing = sampler.fill(correlated, lambda keys, seed: sampler.take(run, keys, rounding, seed))
    return correlated.keys() - missing.keys()


def explained_by_ties(budgets: Budgets, run: Run, sampler: Sampler) -> set[Key]:
    """The derivatives that differ only where arguments lie exactly on a kink, so that any slope is a convention."""

    def off_the_kinks(keys: Collection[Key], seed: int) -> Sample:
        return sampler.take(with_noise(run, FLOAT32, seed, moves_zeros=True), keys, None, seed)

    return budgets.keys() - sampler.fill(budgets, off_the_kinks).keys()


def true_zeros(budgets: Mapping[Key, Budget], run: Run, sampler: Sampler) -> set[Key]:
    """The results that are zero except for the truth's own rounding, and the derivatives that even float32 loses."""
    zeros = {key for key, budget in budgets.items() if budget.is_zero}
    in_float32 = replace(run, dtype=FLOAT32) if run.dtype else run
    shared_rounding = Rounding(breaks_ties=False)
    for seed in range(LUCKY_SAMPLES):
        rounding = shared_rounding if seed else None  # a plain run is nearly always enough
        sample: dict[Key, Leaf] = {}
        if derivatives := {key for key in budgets.keys() - zeros if key.is_derivative}:
            sample.update(sampler.take(in_float32, derivatives, rounding, seed))
        if others := budgets.keys() - zeros - derivatives:
            sample.update(sampler.take(with_noise(run, FLOAT64, seed), others, rounding, seed))
        for key, budget in budgets.items():
            if sampler.fits(key, sample, budget) and budget.rms_error_of(sample[key]) > RESIDUE_ERROR:
                zeros.add(key)
    return zeros
