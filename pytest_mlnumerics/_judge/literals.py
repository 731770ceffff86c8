"""A jaxpr holds its numbers in float32, so its exact replay is not quite the formula that was typed.

Adam's `1 - 0.999**step` magnifies that rounding a thousand times, where a reference that folds it in Python has none.
"""

from __future__ import annotations

import numpy as np

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, FLOAT64
from .._core.keys import Key
from .pairs import Comparison
from .sides import Side
from .truth import Truth

# Each moves a literal by up to its rounding. All of these stay under half of that once in 256 times.
SAMPLES = 8


def differs_by_literals(key: Key, side: Side, truth: Truth, comparison: Comparison) -> bool:
    """Whether the exact replay of `side` is off the truth, and by no more than rounding its literals moves it."""
    actual = comparison.actual(key)
    if side.results.run.program.framework != "jax" or actual.dtype.part is not FLOAT32 or side.gap(key) is not None:
        return False
    ours, true = side.exact([key])[key].values, truth.leaves[key].values
    # A common factor may take half of the tolerance, and rounding needs some of that.
    excess = np.abs(ours - true) - comparison.allowance(actual).tolerance.rtol / 4 * np.abs(true)
    if not (excess > 0).any():
        return False

    moved = np.zeros(ours.shape)
    for seed in range(SAMPLES):
        sample = truth.sampler.replay(side, [key], Rounding(seed, widened_to=FLOAT64))
        moved = np.fmax(moved, np.abs(sample[key].values - ours)) if key in sample else moved
        if not (excess > comparison.policy.factor * moved).any():
            return True
    return False
