"""Recognises results that the sampled rounding does not explain, and that may be correct all the same."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, FLOAT64
from .._core.keys import Key
from .._run.perturbing import with_noise
from .budget import GROSS_ERROR, Budget
from .sampling import Budgets, Sample
from .truth import Truth

# A float32 result that is off by this share has not lost digits to rounding. It is the residue of a true zero.
RESIDUE_ERROR = GROSS_ERROR / 4
# A result of few elements may stay where it is by luck, so it gets this many samples.
LUCKY_SAMPLES = 8


def explained_by_ties(budgets: Budgets, truth: Truth) -> set[Key]:
    """The derivatives that differ only where arguments lie exactly on a kink, so that any slope is a convention."""
    __tracebackhide__ = True

    def off_the_kinks(keys: Collection[Key], seed: int) -> Sample:
        return truth.sampler.take(with_noise(truth.wide_run(keys), FLOAT32, seed, moves_zeros=True), keys)

    return budgets.keys() - truth.sampler.fill(budgets, off_the_kinks).keys()


def true_zeros(budgets: Mapping[Key, Budget], truth: Truth) -> set[Key]:
    """The results that are zero except for the truth's own rounding, and the derivatives that even float32 loses."""
    __tracebackhide__ = True
    zeros = {key for key, budget in budgets.items() if budget.is_zero}
    for seed in range(1, LUCKY_SAMPLES + 1):
        derivatives = {key for key in budgets.keys() - zeros if key.is_derivative}
        for keys, dtype in (derivatives, FLOAT32), (budgets.keys() - zeros - derivatives, FLOAT64):
            sample = truth.sample(keys, Rounding(seed, everything=dtype, widened_to=dtype, breaks_ties=False))
            fitting = (key for key in keys if truth.sampler.fits(key, sample, budgets[key]))
            zeros |= {key for key in fitting if budgets[key].rms_error_of(sample[key]) > RESIDUE_ERROR}
    return zeros
