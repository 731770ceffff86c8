"""Tells the kinks that one element's slopes bound from those that they do not.

Where three or more elements tie in a sort or a median, a right gradient may go to an output that moves with none
of them alone.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._numerics.differences import direction, step_sequence
from ..._numerics.nearby import rounding_share
from ..._report.words.gradients import Derivative
from .failures import wrong_in
from .point import Point, flat
from .rules import Settings, dot

_CLEAR = 8  # times its error, for a slope to be relied on


def has_entangled_ties(point: Point, index: int) -> bool:
    """Whether moving some tied elements changes, at first order, what moving the others does."""
    values, dtype = flat(point.values[index]), point.dtype(index)
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    tied = np.flatnonzero(counts[groups] >= 3)
    if not tied.size:
        return False
    rounding, rng = point.rounding, np.random.default_rng(0)
    eps = max(dtype.eps, float(rounding.eps.max()))
    step = 2.0 ** round(np.log2(eps) * 0.6)
    noise = 16 * (eps * np.abs(point.base) + rounding.shared + rounding.floor / 4)
    for _ in range(4):
        along = direction(values, rng.uniform(-2, 2, values.size), dtype, relative=True)
        first, second = np.zeros((2, values.size))
        for part, chosen in zip((first, second), np.array_split(rng.permutation(tied), 2), strict=True):
            part[chosen] = along[chosen]
        one, other, both = (point.moved({index: part}, step) - point.base for part in (first, second, first + second))
        # In a smooth function the mixed difference is smaller than the moves by a factor of about `step`.
        if (np.abs(both - one - other) > noise + min(0.5, 1e4 * step) * (np.abs(one) + np.abs(other))).any():
            return True
    return False


def check_ties_between_inputs(point: Point, indices: list[int], modes: Sequence[str], settings: Settings) -> None:
    """Each side of a tie may get any share of the gradient, but the shares must add up.

    When equal elements move alike the tie stays, and the function has one slope.
    """
    vectors = [flat(point.values[index]) for index in indices]
    distinct = [np.unique(vector) for vector in vectors]
    if len(indices) < 2 or np.unique(np.concatenate(distinct)).size == sum(map(len, distinct)):
        return
    dtype = max(map(point.dtype, indices), key=lambda dtype: dtype.eps)
    joined = np.concatenate(vectors)
    whole = direction(joined, np.full_like(joined, 2.0), dtype, relative=True)
    along = dict(zip(indices, np.split(whole, np.cumsum([vector.size for vector in vectors])[:-1]), strict=True))
    slopes = point.slopes(along, step_sequence(dtype, whole))
    is_clear = (slopes.gap == 0) & (np.abs(slopes.value) > _CLEAR * slopes.error)
    weights = point.cotangent(np.sign(slopes.value) * is_clear * settings.rng.uniform(0.5, 1, is_clear.size))
    numeric = dot(weights, slopes.value)
    for mode in modes if weights.any() else ():
        if mode == "rev":
            terms = np.concatenate([gradient * along[i] for i, gradient in point.vjp(weights).items() if i in along])
        else:
            terms = weights * point.jvp(along)
        rtol = max(rounding_share(point.coarsest), settings.explicit(point.coarsest)[1] or 0)
        atol = (settings.explicit(point.coarsest)[0] or 0) * np.abs(whole).sum()
        if abs(terms.sum() - numeric) > 2 * dot(np.abs(weights), slopes.error) + rtol * np.abs(terms).sum() + atol:
            names = [point.program.inputs[index].name for index in indices[:4]]
            slopes_at_tie = Derivative.TIE_SLOPES(analytic=terms.sum(), numeric=numeric)
            raise wrong_in(mode, Derivative.TIES_DO_NOT_ADD_UP(names=names), slopes_at_tie)
