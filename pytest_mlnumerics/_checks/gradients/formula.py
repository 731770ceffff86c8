"""Checks a derivative's formula against finite differences, in a bounded number of calls."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._core.dtypes import FLOAT32, finite_size
from ..._core.findings import Stop
from ..._judge.budget import GROSS_ERROR
from ..._report.words.gradients import Derivative, Undecided
from ..._run.cotangents import random_factors
from . import screen, search
from .agreement import agreeing_inputs
from .directional import DirectionalTest
from .failures import OnKink, cannot_tell
from .inputs import Inputs
from .point import Point, flat, norm, unflat
from .rules import Rule
from .settings import Settings
from .special_slopes import is_zero, require_finite

# How many misses are bisected at one point. More of them have the same cause.
SEARCHES = 2
# Inputs that are not yet sharply resolved get tests of their own while fewer calls than this have been made, in
# float32 and in any other dtype. One that is not resolved at all gets them up to the last number.
FLOAT32_CALLS, OTHER_CALLS, MOST_CALLS = 30, 110, 600
# An error of this share in one typical element should show.
ONE_ELEMENT = 0.1
# A derivative that float64 resolves less sharply than this is next to zero.
SHARP_IN_FLOAT64 = 1e-4
# By how much a point moves off a kink, in float64 and where noise calls for long steps.
NUDGE, NOISY_NUDGE = 2.0**-10, 2.0**-3


def check_formula(point: Point, settings: Settings, settled: Mapping[int, float]) -> float:
    """Raise unless the derivative for each input is right. Return the smallest relative error that would show.

    `settled` is what `agreeing_inputs` has returned.
    """
    if not point.movable:
        raise cannot_tell(Undecided.INFINITE_ARGUMENTS())
    try:
        return _check(point, settings, settled)
    except Stop:
        # At a kink on 0 or 1 a right gradient may be the slope outside, which only a CPU can safely be asked for.
        edges = [index for index in point.probabilities if np.isin(point.values[index], (0, 1)).any()]
        if not edges or any((point.program.inputs[index].device or "cpu") != "cpu" for index in edges):
            raise
    return _check(point.unbounded(), settings, settled)


def _check(point: Point, settings: Settings, settled: Mapping[int, float]) -> float:
    if len(settled) == len(point.movable):
        return max(settled.values())
    if len(point.movable) == 1 or not _jumps(point, point.movable, settings):
        return _check_together(point, settings, settled)

    # Beside a jump, as for a label that is compared with 1, the function is another one. That says nothing of the rest.
    jumping = [index for index in point.movable if index not in settled and _jumps(point, [index], settings)]
    groups = [[index for index in point.movable if index not in jumping], *([index] for index in jumping)]
    parts = [point.moving(group) for group in groups if group]
    return max(_check_together(part, settings, agreeing_inputs(part, settings)) for part in parts)


def _jumps(point: Point, indices: Sequence[int], settings: Settings) -> bool:
    """Whether the outputs change as much for a tiny step as for a far longer one."""
    inputs = Inputs(point, indices, settings)
    along = inputs.direction(random_factors(settings.rng, inputs.values), relative=True)
    step = max(2 * point.eps, 2.0**-30)
    near, far = (norm(finite_size(point.weights * (inputs.moved(along, k * step) - point.base))) for k in (1, 16))
    return near > max(far / 2, 64 * point.eps * norm(point.weights * finite_size(point.base)))


def _check_together(point: Point, settings: Settings, settled: Mapping[int, float]) -> float:
    if len(settled) == len(point.movable):
        return max(settled.values())
    examination = _Examination(point, settings, settled, expects_kinks=True)
    try:
        examination.run()
        is_special = not point.is_noisy and not all(test.is_smooth for test in examination.tests)
        has_kinks = any(test.has_kinks for test in examination.tests)
    except OnKink:
        is_special = has_kinks = True
    resolutions = examination.resolutions
    if has_kinks:
        examination.tests[0].run_keeping_ties()

    # A kink widens what passes, and at a stationary point any multiple of the right derivative passes.
    sharp = GROSS_ERROR if point.is_noisy else max(SHARP_IN_FLOAT64, settings.formula_rtol)
    is_stationary = not any(0 < resolution <= sharp for resolution in resolutions.values())
    nearby = _nudged(point, settings) if is_special or is_stationary else None
    if nearby and (is_special or not np.array_equal(nearby.base, point.base)):
        there = _resolutions_nearby(nearby, settings, is_kink=is_special)
        resolutions = {index: _better(resolutions[index], there[index]) for index in resolutions}

    for index, resolution in resolutions.items():
        if resolution > GROSS_ERROR:
            problem = Undecided.NOISE(dtype=point.dtype(index), name=point.program.inputs[index].name)
            raise cannot_tell(problem, *([Undecided.NEEDS_FLOAT64()] if point.dtype(index).eps >= FLOAT32.eps else []))
    return max(resolutions.values())


def _better(here: float, there: float) -> float:
    """A resolution of 0 stands for a derivative that is zero, which says the least."""
    known = [resolution for resolution in (here, there) if 0 < resolution <= GROSS_ERROR]
    return min(known or [here, there])


def _nudged(point: Point, settings: Settings) -> Point | None:
    """None if that lies outside the function's domain."""
    inputs, values = Inputs(point, point.movable, settings), point.values.copy()
    along = inputs.direction(random_factors(settings.rng, inputs.values), relative=True)
    along *= settings.rng.uniform(0.5, 1, along.size) * (NOISY_NUDGE if point.is_noisy else NUDGE)
    for index, part in inputs.split(along).items():
        moved = point.kept_inside(index, flat(values[index]), part)
        stored_as = point.program.inputs[index].dtype.in_precision(point.precision).part
        values[index] = unflat(stored_as.round(moved), values[index])
    is_inside = np.array_equal(np.isfinite(point.evaluate(values)), np.isfinite(point.base))
    return point.at(values) if is_inside else None


def _resolutions_nearby(point: Point, settings: Settings, *, is_kink: bool) -> dict[int, float]:
    examination = _Examination(point, settings, agreeing_inputs(point, settings), expects_kinks=False)
    try:
        examination.run()
    except Stop as stop:
        if stop.finding.is_wrong:
            note = Derivative.NEAR_KINK() if is_kink else Derivative.NEAR_STATIONARY_POINT()
            raise Stop(replace(stop.finding, notes=(*stop.finding.notes, note))) from None
    return examination.resolutions


class _Examination:
    """Tests all inputs together, and then those that the others have drowned out."""

    def __init__(
        self,
        point: Point,
        settings: Settings,
        settled: Mapping[int, float],
        *,
        expects_kinks: bool,
    ) -> None:
        self._point, self._settings = point, settings
        self._unsettled = [index for index in point.movable if index not in settled]
        self.resolutions = {index: settled.get(index, math.inf) for index in point.movable}
        self._searches = search.Searches(SEARCHES, expects_kinks)
        self.tests: list[DirectionalTest] = []  # the first is of all inputs

    def run(self) -> None:
        if not self._unsettled:
            return
        point, start = self._point, self._point.calls.count
        inputs = Inputs(point, self._unsettled, self._settings)
        for mode in point.modes:
            require_finite(Rule(inputs, mode))

        first = self._test(inputs)
        is_float32 = point.is_noisy and not point.is_16_bit
        groups = self._next_groups(first)
        while groups and (calls := point.calls.count - start) < MOST_CALLS:
            group = groups.pop(0)
            if calls >= (FLOAT32_CALLS if is_float32 else OTHER_CALLS):
                group = [index for index in group if self.resolutions[index] > GROSS_ERROR]
            if group:
                groups += self._next_groups(self._test(Inputs(point, group, self._settings)))

        hides_one = point.is_16_bit or first.readings[1].resolution * math.sqrt(inputs.values.size) > ONE_ELEMENT
        if point.is_noisy and hides_one and first.rules[0].mode == "rev" and not first.is_flat:
            relative, absolute = first.readings[:2]
            reading = absolute if absolute.resolution < 2 * relative.resolution else relative
            for position, weights in screen.suspects(first.rules[0], reading, first.steps):
                first.test_element(first.rules[0], reading, position, weights)

    def _test(self, inputs: Inputs) -> DirectionalTest:
        test = DirectionalTest(inputs, self._searches)
        self.tests.append(test)
        test.run()
        resolutions = test.resolutions()
        if min(resolutions.values()) > GROSS_ERROR and is_zero(test):
            resolutions = dict.fromkeys(resolutions, 0.0)
        for index, resolution in resolutions.items():
            self.resolutions[index] = min(self.resolutions[index], resolution)
        return test

    def _next_groups(self, test: DirectionalTest) -> list[list[int]]:
        """The inputs that would be resolved far better without the others. If that is all of them, their halves."""
        indices = test.inputs.indices
        best = min(self.resolutions[index] for index in indices)
        enough = min(GROSS_ERROR, max(self._settings.formula_rtol, 4 * best, self._point.eps**0.5))
        blunt = sorted(
            (index for index in indices if self.resolutions[index] > enough), key=self.resolutions.__getitem__
        )
        if len(indices) == 1 or not blunt:
            return []
        return [blunt] if len(blunt) < len(indices) else [blunt[: len(blunt) // 2], blunt[len(blunt) // 2 :]]
