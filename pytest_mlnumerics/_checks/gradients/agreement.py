"""Settles most derivatives in float64 with a few calls, since a slope that agrees needs no estimate of its error."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT64, Array, finite_size
from ..._numerics.differences import typical_size
from ..._run.cotangents import random_factors
from .point import Point, dot, flat, norm
from .settings import Settings

# The short step suits a smooth function. The long one is for an effect that is too faint beside the outputs' rounding.
SHORT_STEP, LONG_STEP = 2.0**-19, 2.0**-11
# An error in one element shows although that element moves this many times less than a typical one.
MARGIN = 16
# Central differences in float64 are good to about the first share of one element's effect, and to the second among
# very many outputs.
BEST_RESOLUTION, COARSE_RESOLUTION = 1e-8, 1e-6
# In a saturated function most elements have no effect, and errors count from this share of the RMS effect.
SATURATED = 0.01
# With this many outputs one is likely to have a kink within the step, and then gets a step that is so much finer.
MANY_OUTPUTS, FINER = 4096, 64
# A miss that is this many times too large is a kink or a fault, which no other step cures.
HOPELESS = 1000


class _Try(NamedTuple):
    miss: float
    effects: dict[int, float]  # of one typical element of each input


def agreeing_inputs(point: Point, settings: Settings) -> dict[int, float]:
    """The inputs whose derivatives are certainly right, each with the smallest relative error that would have shown."""
    pending = point.movable
    if not pending or any(point.dtype(index) is not FLOAT64 for index in pending):
        return {}
    share, rounding = max(settings.formula_rtol / MARGIN, BEST_RESOLUTION), _rounding(point)
    resolutions: dict[int, float] = {}
    step, short = SHORT_STEP, None
    while True:
        cancels_curvature = step == LONG_STEP or (short is not None and point.size < MANY_OUTPUTS)
        # Beside inputs that are settled, one that has no effect at all may be too.
        floor = rounding / step if resolutions else 0.0
        tried = _try(point, pending, settings, step, cancels_curvature, floor)
        miss, effects = tried

        settled = {i: max(settings.formula_rtol, share) for i in pending if miss < share * effects[i]}
        settled |= {i: 0.0 for i in pending if max(miss, effects[i] * math.sqrt(point.values[i].size)) <= floor > 0}
        if step == LONG_STEP and short and miss > rounding / SHORT_STEP >= short.miss:
            # Kinks spoil the long step, so nothing can do better than the short one did.
            settled |= {i: COARSE_RESOLUTION for i in pending if short.miss < COARSE_RESOLUTION * effects[i]}
        resolutions |= settled
        pending = [index for index in pending if index not in settled]

        is_rounding = miss <= rounding / step
        is_hopeless = miss > HOPELESS * share * max(effects.values()) and not is_rounding
        if not pending or not (settled or (short is None and not is_hopeless)):
            return resolutions
        step, short = LONG_STEP if settled or is_rounding else SHORT_STEP, short or tried


def _rounding(point: Point) -> float:
    """What rounding may do to the weighted sum of the outputs."""
    rounding = 16 * FLOAT64.eps * norm(point.weights * finite_size(point.base))
    if "rev" in point.modes:  # the moved inputs are rounded too
        effects = (point.effect(index, finite_size(flat(point.values[index]))) for index in point.movable)
        rounding += FLOAT64.eps * math.hypot(*effects)
    return rounding


def _try(
    point: Point, indices: Sequence[int], settings: Settings, step: float, cancels_curvature: bool, floor: float
) -> _Try:
    """It stops at a miss that could settle no input, unless that is under `floor`."""
    sizes = {index: _sizes(flat(point.values[index])) for index in indices}
    typical = {index: typical_size(size) for index, size in sizes.items()}
    effects = {index: _effect(point, index, sizes[index], typical[index]) for index in indices}
    if settings.eps is not None:
        step = settings.eps / max(typical.values())

    share, miss = max(settings.formula_rtol / MARGIN, BEST_RESOLUTION), 0.0
    for each in _misses(point, sizes, step, cancels_curvature=cancels_curvature):
        miss = max(miss, each) if math.isfinite(each) else math.inf
        # Luck does not make a real error this small, so a second direction would add nothing.
        is_beyond_luck = miss < max(BEST_RESOLUTION, share / MARGIN**2) * min(effects.values())
        if is_beyond_luck or miss > max(share * max(effects.values()), floor):
            break
    return _Try(miss, effects)


def _effect(point: Point, index: int, sizes: Array, typical_size: float) -> float:
    """By how much the weighted outputs move with one typical element."""
    rms = point.effect(index, sizes) / math.sqrt(sizes.size) if "rev" in point.modes else 0.0
    return max(point.typical_gradient(index, MARGIN) * typical_size, min(SATURATED * rms, point.plain_effect(index)))


def _misses(point: Point, sizes: Mapping[int, Array], step: float, *, cancels_curvature: bool) -> Iterator[float]:
    """The larger miss of the modes, along each of two random directions."""
    weights = point.weights
    for is_first in (True, False):
        along = {index: size * random_factors(point.rng, size) for index, size in sizes.items()}
        numeric = (_extrapolated if cancels_curvature else _beside_kinks)(point, along, step)
        if not is_first:  # so that one unlucky cotangent cannot hide an error twice
            weights = point.cotangent(weights * random_factors(point.rng, weights))

        misses = []
        if "rev" in point.modes:
            gradients = point.gradients if is_first else point.vjp(weights)
            misses.append(sum(dot(part, gradients[index]) for index, part in along.items()) - dot(weights, numeric))
        if "fwd" in point.modes and (is_first or not misses):
            misses.append(norm(np.where(weights != 0, weights * (point.jvp(along) - numeric), 0)))
        yield float(np.abs(misses).max())


def _extrapolated(point: Point, along: Mapping[int, Array], step: float) -> Array:
    near = _central_difference(point, along, step)
    return np.asarray(near + (near - _central_difference(point, along, 2 * step)) / 3)


def _beside_kinks(point: Point, along: Mapping[int, Array], step: float) -> Array:
    """Among many outputs a few have a kink within the step. They get a finer one, and the others keep their digits."""
    if point.size < MANY_OUTPUTS:
        return _central_difference(point, along, step)
    up, down = point.moved(along, step), point.moved(along, -step)
    change = up - down
    is_bent = np.abs(up + down - 2 * point.base) > FINER * step * (np.abs(change) + typical_size(change))
    change /= 2 * step
    return np.where(is_bent, _central_difference(point, along, step / FINER), change) if is_bent.any() else change


def _central_difference(point: Point, along: Mapping[int, Array], step: float) -> Array:
    difference = point.moved(along, step) - point.moved(along, -step)
    difference /= 2 * step
    return difference


def _sizes(values: Array) -> Array:
    """Each element moves by its own size, unless that is tiny."""
    sizes = np.abs(values)
    np.maximum(sizes, (typical_size(sizes) or MARGIN) / MARGIN, out=sizes)
    sizes[sizes == math.inf] = 0
    return sizes
