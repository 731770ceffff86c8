"""Checks the formula for many inputs at once, in a number of calls that does not grow with them.

A group whose slopes match is done. One that misses, or is too noisy to tell, is halved, down to single inputs, where
`formula.py` goes on to single elements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..._core.dtypes import FLOAT32, FLOAT64, Array, finite_size
from ..._core.findings import Stop
from ..._numerics.differences import direction, stencils, typical_size
from ..._report.words.gradients import Undecided
from ..._run.cotangents import random_factors
from .failures import cannot_tell
from .formula import check_formula
from .point import Point, flat
from .rules import Settings, norm
from .search import SCREEN_LIMIT
from .ties import check_ties_between_inputs

# Best for float64, then for float32 inside, and then for each of those near a kink.
_STEPS = (2.0**-17, 2.0**-8, 2.0**-11, 2.0**-23)
_LONGEST = 2.0**-6  # step of a faint input, which then moves by up to 6%
_STRETCHES = 256  # of the outputs, whose sums give that many samples of the noise
_SIGMAS = 4
_SHARP, _BLUNT = 1e-6, 1e-3  # resolutions: of float64 throughout, and the worst that is accepted
_ONE_ELEMENT = 0.05  # the error of one typical element that must show
_FEW = 8  # small inputs, for which a closer look at each costs little, so that only a sharp match spares it
_FAINT = 2.0**-16  # of the strongest input's effect: 128 float32 eps, so that rounding alone stays below it


def check_formulas(point: Point, modes: Sequence[str], settings: Settings) -> float:
    """Raise unless the derivative for each input is right. Return the smallest relative error that would show."""
    try:
        return _check_formulas(point, modes, settings)
    except Stop:
        # At a kink on 0 or 1 a right gradient may be the slope outside, which only a CPU can safely be asked for.
        edges = [index for index in point.probabilities if np.isin(point.values[index], (0, 1)).any()]
        if not edges or any((point.program.inputs[index].device or "cpu") != "cpu" for index in edges):
            raise
    return _check_formulas(point.unbounded(), modes, settings)


def _check_formulas(point: Point, modes: Sequence[str], settings: Settings) -> float:
    checked = [index for index in point.program.checked if np.isfinite(point.values[index]).any()]
    if not checked:
        raise cannot_tell(Undecided.INFINITE_ARGUMENTS())
    is_wide = all(point.dtype(index) is FLOAT64 for index in checked) and settings.eps is None
    resolutions = _Groups(point, modes, settings.rng).bisect(checked) if is_wide else {}
    alone, undecided = [index for index in checked if index not in resolutions], None
    for index in alone:
        try:
            resolutions[index] = check_formula(point, index, modes, settings)
        except Stop as stop:
            if stop.finding.is_wrong:
                raise
            undecided = stop  # a later input may still be plainly wrong
    check_ties_between_inputs(point, alone, modes, settings)
    if undecided:
        raise undecided
    return max(resolutions.values())


class _Groups:
    def __init__(self, point: Point, modes: Sequence[str], rng: np.random.Generator) -> None:
        self._point, self._modes, self._rng = point, modes, rng
        base, self._steps = point.base, list(_STEPS)
        # Each output counts relative to its size, so that large ones do not drown small ones.
        weights = random_factors(rng, base)
        for span in point.spans:
            weights[span] /= np.abs(base[span]) + (typical_size(base[span]) or 1.0)
        self._weights = point.cotangent(weights / (typical_size(weights) or 1.0))
        self._masked = None if np.isfinite(base).all() else ~np.isfinite(base)
        self._starts = np.unique(np.linspace(0, base.size, _STRETCHES, endpoint=False).astype(int))
        sizes = [point.values[index].size for index in point.program.checked]
        is_cheap = len(sizes) <= _FEW and max(*sizes, base.size) <= SCREEN_LIMIT
        self._bluntest = 10 * _SHARP if is_cheap else _BLUNT
        self._size = norm(self._weights * finite_size(base))
        self._gradients = point.vjp(self._weights) if "rev" in modes else {}
        self._strengths = {i: self._strength(i, self._direction(i, relative=True)) for i in point.program.checked}

    def strength(self, index: int) -> float:
        """By how much the weighted sum moves when the input moves by its own size, according to the rule."""
        return self._strengths[index]

    def bisect(self, inputs: list[int]) -> dict[int, float]:
        """The resolution for each input whose derivative is certainly right."""
        confirmed: dict[int, float] = {}
        groups = [inputs]
        while groups:
            group = groups.pop()
            confirmed |= (resolutions := self._confirm(group))
            rest = sorted(set(group) - set(resolutions), key=self.strength)
            if rest and resolutions:
                groups.append(rest)
            elif len(rest) > 1:
                groups += [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
        return confirmed

    def _confirm(self, group: list[int]) -> dict[int, float]:
        if not group or not all(math.isfinite(self.strength(index)) for index in group):
            return {}
        for step in list(self._steps):
            if (resolutions := self._at_step(group, step)) is not None:
                if resolutions:  # the likeliest for the next group too
                    self._steps.sort(key=lambda other: other != step)
                return resolutions
        return {}

    def _at_step(self, group: list[int], step: float) -> dict[int, float] | None:
        """None if this step is too noisy to tell."""
        strongest = max(filter(math.isfinite, self._strengths.values()))
        nonzero = sorted(self.strength(i) for i in group if self.strength(i) > _FAINT * strongest)
        target = nonzero[len(nonzero) // 2] if nonzero else max(map(self.strength, group))
        # An equal share for each input, by powers of two, which keep the steps exact.
        boosts = {i: target / self.strength(i) if self.strength(i) else math.inf for i in group}
        boosts = {i: 2.0 ** round(math.log2(min(max(k, FLOAT32.eps), _LONGEST / step))) for i, k in boosts.items()}
        shares = {index: boosts[index] * self.strength(index) for index in group}
        worst = 0.0
        for number, along in enumerate(self._directions(boosts)):
            stencil = next(stencils(functools.partial(self._moved, along), np.zeros(self._starts.size), [step]))
            tolerance = _SIGMAS * (norm(stencil.disagreement) + norm(stencil.bend) + FLOAT64.eps * self._size / step)
            if not tolerance <= self._bluntest * max(*shares.values(), _FAINT * strongest * _LONGEST / step):
                return None
            # A constant in a formula need be no more exact than float32, unless the caller works in float64.
            constants = 2 * min(self._point.coarsest.eps, FLOAT32.eps)
            miss = max(
                miss - constants * size for miss, size in self._misses(along, stencil.slope, is_first=not number)
            )
            if not miss <= tolerance:
                return {} if tolerance <= _SHARP * target or miss > 16 * tolerance else None
            worst = max(worst, tolerance)
            if number and worst <= _SHARP * min(shares.values()):  # luck cannot hide an error twice at that level
                break
        resolutions = {i: self._resolution(i, shares[i], worst, strongest, boosts[i] * step) for i in group}
        return {index: resolution for index, resolution in resolutions.items() if resolution is not None} or None

    def _resolution(self, index: int, share: float, tolerance: float, strongest: float, step: float) -> float | None:
        if share <= tolerance:
            # Neither the rule nor a long step finds an effect, where other inputs show that one would be seen.
            is_zero = step >= _LONGEST and self.strength(index) <= _FAINT * strongest and strongest > 0
            return 0.0 if is_zero else None
        size, resolution = self._point.values[index].size, tolerance / share
        shows_one = size > SCREEN_LIMIT or resolution * math.sqrt(size) <= _ONE_ELEMENT
        return resolution if resolution <= self._bluntest and shows_one else None

    def _directions(self, boosts: Mapping[int, float]) -> Iterator[dict[int, Array]]:
        """One after the other, to hold one at a time. In the first, the errors of a wrong factor add up."""
        for relative, aligned in ((True, True), (False, False), (True, False)):
            along = {index: self._direction(index, relative=relative, aligned=aligned) for index in boosts}
            for index, boost in boosts.items():
                along[index] *= boost if not aligned or self._rng.random() < 0.5 else -boost
            yield along

    def _direction(self, index: int, *, relative: bool, aligned: bool = False) -> Array:
        values = flat(self._point.values[index])
        signs = random_factors(self._rng, values)
        if aligned and index in self._gradients:
            signs = np.copysign(signs, self._gradients[index])
        return direction(values, signs, FLOAT64, relative=relative)

    def _strength(self, index: int, along: Array) -> float:
        if self._gradients:
            return norm(self._gradients[index] * along)
        return norm(self._weights * self._point.jvp({index: along}))

    def _sums(self, outputs: Array) -> Array:
        outputs *= self._weights
        if self._masked is not None:
            outputs[self._masked] = 0
        return np.add.reduceat(outputs, self._starts)

    def _moved(self, along: Mapping[int, Array], step: float) -> Array:
        """The change of the weighted outputs, summed over each stretch of them."""
        return self._sums(self._point.moved(along, step) - self._point.base)

    def _misses(self, along: Mapping[int, Array], numeric: Array, *, is_first: bool) -> Iterator[tuple[float, float]]:
        """For each mode, how far the rule is from the differences, and the size of what it adds up."""
        if self._gradients:
            terms = [self._gradients[index] * vector for index, vector in along.items()]
            claimed = sum(float(term.sum()) for term in terms)
            yield abs(claimed - numeric.sum()), math.hypot(*map(norm, terms)) + abs(claimed)
        # Forward mode gives a slope for each stretch, so where there are many, one direction leaves luck no room.
        if "fwd" in self._modes and (is_first or self._starts.size < _FEW or not self._gradients):
            # A tangent of the size of a tiny or huge input could leave a narrow dtype's range on the way.
            scale = 2.0 ** math.frexp(max(float(np.abs(vector).max()) for vector in along.values()))[1]
            slopes = self._point.jvp({index: vector / scale for index, vector in along.items()}) * scale
            size = norm(slopes * self._weights)
            yield norm(self._sums(slopes) - numeric) if math.isfinite(size) else math.inf, size
