"""Recognises a result that lies in a function's tail, where a correct kernel may have lost all its digits.

A kernel may compute gelu from `1 + erf`, and sigmoid's gradient from its rounded output. Its error in the tail is then
the rounding of the far larger values nearer to zero, which a reference with another formula does not show.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._core.dtypes import FLOAT32, Array, DType, finite_size, widen
from .._core.keys import Key
from .._numerics.nearby import rounding_share
from .._run.perturbing import with_arguments_scaled
from .._run.runs import Run
from .budget import Budget
from .sampling import Sampler

# In a tail, halving the arguments makes a result grow by more than this factor. A norm's gradient only doubles.
STEEP_GROWTH = 2.1
# A result has reached its plateau when it grows by less than this factor. Beside a pole it never does.
LEVEL_GROWTH = 1.5
# This many halvings reach the plateau of an exponential tail from arguments of 50.
MAX_HALVINGS = 7


def explained_by_tails(budgets: Mapping[Key, Budget], run: Run, dtype: DType, sampler: Sampler) -> set[Key]:
    """The results that grow steeply to a plateau as the arguments shrink, and are off by the plateau's rounding."""
    faults = {key: budget.at_fault() for key, budget in budgets.items()}
    growing = {key: np.abs(fault.truth) for key, fault in faults.items()}  # the largest sizes so far
    allowed_shares = dict.fromkeys(budgets, rounding_share(dtype))
    explained = set()

    for halvings in range(1, MAX_HALVINGS + 1):
        if not growing:
            break
        sample = sampler.take(with_arguments_scaled(run, 0.5**halvings), set(growing))
        for key in list(growing):
            before, fault = growing.pop(key), faults[key]
            if not sampler.fits(key, sample, budgets[key]):
                continue
            now = finite_size(widen(sample[key].take(fault.positions)))
            if halvings == 1:
                if not _holds_for_most_error(now > STEEP_GROWTH * before, fault.error):
                    continue
                # A softmax's small probabilities grow too. But it shrinks as a whole, and loses no digits in 16 bits.
                if not budgets[key].is_smaller_than(sample[key]):
                    allowed_shares[key] = rounding_share(dtype.in_precision(FLOAT32))
            if (now > LEVEL_GROWTH * before).any():
                growing[key] = np.maximum(before, now)
            elif (fault.error <= allowed_shares[key] * np.maximum(before, now)).all():
                explained.add(key)
    return explained


def _holds_for_most_error(holds: Array, error: Array) -> bool:
    """Whether `holds` is true for elements that have nine tenths of the squared error."""
    power = np.square(error / error.max())
    return bool(power[holds].sum() >= 0.9 * power.sum())
