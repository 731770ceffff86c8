"""Tells the kinks that one element's slopes bound from those that they do not.

Where three or more elements tie in a sort or a median, a right gradient may go to an output that moves with none
of them alone.
"""

from __future__ import annotations

import numpy as np

from ..._numerics.differences import direction
from .subject import Subject, flat


def has_entangled_ties(subject: Subject, index: int) -> bool:
    """Whether moving some tied elements changes, at first order, what moving the others does."""
    values, dtype = flat(subject.values[index]), subject.dtype(index)
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    tied = np.flatnonzero(counts[groups] >= 3)
    if not tied.size:
        return False
    rounding, rng = subject.rounding, np.random.default_rng(0)
    eps = max(dtype.eps, float(rounding.eps.max()))
    step = 2.0 ** round(np.log2(eps) * 0.6)
    noise = 16 * (eps * np.abs(subject.base) + rounding.shared + rounding.floor / 4)
    for _ in range(4):
        along = direction(values, rng.uniform(-2, 2, values.size), dtype, relative=True)
        first, second = np.zeros((2, values.size))
        for part, chosen in zip((first, second), np.array_split(rng.permutation(tied), 2), strict=True):
            part[chosen] = along[chosen]
        one, other, both = (subject.moved(index, part, step) - subject.base for part in (first, second, first + second))
        # In a smooth function the mixed difference is smaller than the moves by a factor of about `step`.
        if (np.abs(both - one - other) > noise + min(0.5, 1e4 * step) * (np.abs(one) + np.abs(other))).any():
            return True
    return False
