"""Recognises the rounding that a function leaves where its reference cancels exactly.

Attention that attends to one key, or a layer norm of one element, has a gradient of zero in the plain formula. That
shows no noise to measure, while a kernel that subtracts two large terms keeps their rounding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..._core.dtypes import FLOAT32, FLOAT64, Array, finite_size, largest_finite
from ..._core.rounding import JITTERS, jitter
from ..._execution.program import Leaf
from .runs import Side


def dust(
    side: Side, ours: Mapping[str, Leaf], true: Mapping[str, Leaf], cotangents: Mapping[str, Array]
) -> dict[str, Array]:
    """What to allow each element of ours that is small, far larger than the truth, and reshuffled by any change."""
    inputs, rng = side.program.inputs, np.random.default_rng(0)
    suspects = {}
    for name, leaf in true.items():
        size = np.abs(ours[name].values)
        found = (size > 4 * np.abs(leaf.values)) & (size <= _most(ours[name], leaf, inputs))
        if found.any():
            suspects[name] = found
    like = {name: ours[name] for name in suspects}
    vanishes = {name: np.zeros(found.shape, bool) for name, found in suspects.items()}
    recurs = dict.fromkeys(suspects, 0.0)
    for _ in range(JITTERS if suspects else 0):
        # Never at the point itself, or a step that lies exactly there would come and go too.
        near = [jitter(x.values * (1 - 2 * x.dtype.eps), x.dtype, 6 * x.dtype.eps, rng) for x in inputs]
        near += [jitter(values, FLOAT64, 0.25, rng) for values in cotangents.values()]
        for name, again in zip(like, side.attempt(like, list(cotangents), near), strict=True):
            vanishes[name] |= (again / ours[name].values).real < 0.25
            recurs[name] = max(recurs[name], float(finite_size(again)[suspects[name]].max()))
    return {name: (suspects[name] & vanishes[name]) * 4 * recurs[name] for name in suspects}


def _most(ours: Leaf, true: Leaf, inputs: Sequence[Leaf]) -> float:
    """The most that an accumulator, which has at least 32 bits, may leave."""
    eps = min(ours.dtype.eps, FLOAT32.eps)
    largest = largest_finite(true.values)
    if largest > 1e-6 * largest_finite(ours.values):  # else it is float64's own dust
        return 64 * eps * largest
    # With no result to go by, the terms that cancelled may have been thousands of times the arguments.
    return math.sqrt(eps) * min(max(1.0, *(largest_finite(x.values) for x in inputs)), 100)
