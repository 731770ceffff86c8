"""Recognises a result that lies in a function's tail, where a right kernel may have lost all its digits.

A kernel may compute gelu from `1 + erf`, and sigmoid's gradient from its rounded output. Its error in the tail is then
the rounding of the far larger values nearer to zero, which a reference with another formula does not show.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._core.dtypes import FLOAT32, Array, DType, finite_size, widen
from .._execution.keys import Key
from .._execution.sampling import Run
from .._numerics.budget import Budget
from .._numerics.nearby import rounding_share

_STEEP = 2.1  # times, when the arguments are halved. A norm's gradient doubles, and is in no tail
_LEVEL = 1.5  # times, likewise. Beside a pole the growth never falls to this
_HALVINGS = 7  # which reach the plateau of an exponential tail from arguments of 50


def in_a_tail(budgets: Mapping[Key, Budget], run: Run, dtype: DType) -> set[Key]:
    """The results that grow steeply to a plateau as the arguments shrink, and are off by the plateau's rounding."""
    faults = {key: budget.at_fault() for key, budget in budgets.items()}
    sizes = {key: np.abs(fault.truth) for key, fault in faults.items()}
    shares, found = dict.fromkeys(budgets, rounding_share(dtype)), set()
    for halvings in range(1, _HALVINGS + 1):
        results = run.scaled(0.5**halvings).sample({key.plain for key in sizes}, None, 0) if sizes else {}
        for key, before in list(sizes.items()):
            del sizes[key]
            if key.plain not in results or (values := results[key.plain].values).size != budgets[key].size:
                continue
            now = finite_size(widen(values.reshape(-1)[faults[key].positions]))
            if halvings == 1 and not _mostly(now > _STEEP * before, faults[key].error):
                continue
            # The small probabilities of a softmax grow too. But it shrinks as a whole, and loses no digits in 16 bits.
            if halvings == 1 and not budgets[key].is_under(values):
                shares[key] = rounding_share(dtype.in_precision(FLOAT32))
            if (now > _LEVEL * before).any():
                sizes[key] = np.maximum(before, now)
            elif (faults[key].error <= shares[key] * np.maximum(before, now)).all():
                found.add(key)
    return found


def _mostly(holds: Array, error: Array) -> bool:
    """Whether it holds for the elements that have nine tenths of the squared error."""
    power = np.square(error / error.max())
    return bool(power[holds].sum() >= 0.9 * power.sum())
