"""Checks a derivative's formula against finite differences, in a bounded number of calls."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._core.dtypes import FLOAT64, Array
from ..._core.findings import Stop
from ..._judge.budget import GROSS_ERROR
from ..._numerics.differences import QUICK_STEPS, Slopes, direction, typical_size
from ..._report.words.gradients import Derivative, Direction, Undecided
from ..._run.cotangents import random_factors
from . import search
from .failures import cannot_tell, wrong_in
from .point import Point, element_name, flat, unflat
from .rounding import NOT_FLOAT64
from .rules import BothSlopes, Rule, Settings, dot, norm, one_hot
from .ties import has_entangled_ties

_SHARP = 1e-6  # below this, sums over all outputs still show one wrong element
_LUCK = 1e-9
_SEARCHES = 4
_FEW = 8
_NUDGE = 1e-3  # off a kink


@dataclass(frozen=True)
class Reading:
    """Finite differences along one direction."""

    name: Direction
    along: Array
    slopes: Slopes

    @property
    def resolution(self) -> float:
        """The error of the differences relative to their size, where they are large."""
        signal = np.abs(self.slopes.value) + self.slopes.gap
        largest = float(signal.max())
        if not largest:
            return math.inf
        signal /= largest
        return dot(signal, np.minimum(self.slopes.error / largest, signal)) / dot(signal, signal)

    @property
    def is_smooth(self) -> bool:
        return not self.slopes.gap.any() and bool(np.isfinite(self.slopes.error).all())

    @property
    def is_sharp(self) -> bool:
        """Whether nearly every output is known so well that a full step sequence would add nothing."""
        size = np.abs(self.slopes.value)
        blurred = self.slopes.error + self.slopes.gap >= _SHARP * (size + size.mean())
        return bool(blurred.mean() <= 1e-3)


def check_formula(point: Point, index: int, modes: Sequence[str], settings: Settings) -> float:
    """Raise unless the derivative for one input is right. Return the smallest relative error it could see."""
    examination = _Examination(point, index, modes, settings)
    entangled = False
    try:
        resolution = examination.run()
    except Stop as stop:
        entangled = stop.finding.is_wrong and has_entangled_ties(point, index)
        if not entangled:
            raise
        examination = _Examination(point, index, modes, settings)
        examination.run_keeping_ties()
        if point.dtype(index) is not FLOAT64:
            raise cannot_tell(Undecided.TIES(name=point.program.inputs[index].name)) from None
        resolution = math.inf
    if point.dtype(index) is FLOAT64 and (entangled or not all(r.is_smooth for r in examination.readings)):
        # A kink widens what passes for every element that shares an output with it. Nearby there is none.
        values = point.values.copy()
        for checked in point.program.checked:
            values[checked] = _nudge(values[checked], settings)
        if np.array_equal(np.isfinite(point.evaluate(values)), np.isfinite(point.base)):
            nudged = Point(point.program, point.precision, values)
            examination = _Examination(nudged, index, modes, settings, _NUDGE if entangled else 0.0)
            try:
                resolution = min(resolution, examination.run())
            except Stop as stop:
                if not stop.finding.is_wrong:
                    raise
                raise Stop(replace(stop.finding, notes=(*stop.finding.notes, Derivative.NEAR_KINK()))) from None
    if resolution <= GROSS_ERROR:
        return resolution
    if not entangled and examination.is_zero():
        return 0.0
    dtype = point.dtype(index)
    problem = Undecided.NOISE(dtype=dtype, name=point.program.inputs[index].name)
    if dtype is FLOAT64:
        raise cannot_tell(problem)
    raise cannot_tell(problem, Undecided.NEEDS_FLOAT64())


def _nudge(values: Array, settings: Settings) -> Array:
    vector = flat(values)
    along = direction(vector, random_factors(settings.rng, vector), FLOAT64, relative=True)
    along *= settings.rng.uniform(_NUDGE / 2, _NUDGE, vector.size)
    if vector.size and vector.min() >= 0 and vector.max() <= 1:  # a probability stays one
        along[(vector + along < 0) | (vector + along > 1)] *= -1
    return unflat(vector + along, values)


class _Examination:
    def __init__(self, point: Point, index: int, modes: Sequence[str], settings: Settings, blur: float = 0.0) -> None:
        """`blur` is the share of a sum by which many kinks nearby, too small to show, may move it."""
        self.point, self.index, self.settings, self.blur = point, index, settings, blur
        self.rules = [Rule(point, index, mode, settings) for mode in modes]
        self.values, self.dtype = flat(point.values[index]), point.dtype(index)
        self.signs = point.cotangent(random_factors(settings.rng, point.base))
        self.readings: list[Reading] = []
        self.searches = dict.fromkeys(modes, _SEARCHES)
        self.gross: Stop | None = None

    def run(self) -> float:
        """Raise what is certainly wrong, and return the resolution."""
        for rule in self.rules:
            self._require_finite(rule)
        for name, along in self._directions():
            self._read(name, along)
        if min(reading.resolution for reading in self.readings) > _SHARP and not self._is_flat():
            self._look_closer()
        if self.gross is not None:
            raise self.gross
        return min(reading.resolution for reading in self.readings) * (2 if self.signs.size < _FEW else 1)

    def run_keeping_ties(self) -> None:
        """Raise what is certainly wrong along the directions in which equal elements move alike."""
        for rule in self.rules:
            self._require_finite(rule)
        self._read_aligned()
        if self.gross is not None:
            raise self.gross

    def is_zero(self) -> bool:
        """Whether the derivative is zero for all that this precision can express, rather than hidden by noise."""
        point = self.point
        if not all(np.isfinite(reading.slopes.error).all() for reading in self.readings):
            return False
        reading = self.readings[1]
        if point.rounding.is_residue.all():
            return True  # the outputs are all rounding, which a huge step would only magnify
        rough = any((np.abs(r.slopes.value) > 2 * r.slopes.error).any() for r in self.readings)
        if (rough and self.dtype is not FLOAT64) or not all(r.is_rounding(self._vector(r)) for r in self.rules):
            return False
        # A slope of the outputs' own size must have been visible.
        if norm(reading.slopes.error) > norm(point.rounding.terms) / 8 > 0:
            return False
        # And a huge step must not reveal a line that was too shallow to see.
        for exponent in range(4, 68, 8):
            far = point.slopes({self.index: reading.along}, [2.0**exponent])
            if ((10 * far.error < np.abs(far.value)) & (np.abs(far.value) < 4 * reading.slopes.error)).any():
                return False
        return True

    def _is_flat(self) -> bool:
        """Whether both sides are exactly zero in float64, as many second derivatives are. No noise hides anything."""
        if self.dtype is not FLOAT64 or self.point.rounding.eps.max() >= NOT_FLOAT64:
            return False
        moves = any(reading.slopes.value.any() or not reading.is_smooth for reading in self.readings)
        return not moves and not any(rule.product(self._vector(rule)).any() for rule in self.rules)

    def _vector(self, rule: Rule) -> Array:
        return self.signs if rule.mode == "rev" else self.readings[1].along

    def _direction(self, signs: Array, *, relative: bool) -> Array:
        return direction(self.values, signs, self.dtype, relative=relative)

    def _directions(self) -> Iterator[tuple[Direction, Array]]:
        for relative in (True, False):
            yield (
                Direction.RANDOM,
                self._direction(random_factors(self.settings.rng, self.values), relative=relative),
            )
        # Errors add up along the gradient's own signs. Tied elements also move together, and stay tied.
        reverse = next((rule for rule in self.rules if rule.mode == "rev"), None)
        signs = (
            np.full_like(self.values, 2.0) if reverse is None else np.where(reverse.product(self.signs) < 0, -2.0, 2.0)
        )
        yield Direction.GRADIENT_SIGNS, self._direction(signs, relative=False)

    def _require_finite(self, rule: Rule) -> None:
        along = self._direction(np.full_like(self.values, 2.0), relative=False)
        broken = ~np.isfinite(rule.product(self.signs if rule.mode == "rev" else along))
        if not broken.any():
            return
        if rule.mode == "rev":
            position = int(broken.argmax())
            claimed = rule.product(self.signs)[position]
        else:
            claimed = rule.product(along)[broken][0]
            elements = np.arange(along.size)
            while elements.size > 1:
                first, second = np.array_split(elements, 2)
                part = np.where(np.isin(np.arange(along.size), first), along, 0)
                elements = second if np.isfinite(rule.product(part)).all() else first
            position = int(elements[0])
        element = {"name": element_name(rule.leaf, position), "value": self.values[position]}
        masked = np.isinf(self.point.base)
        # An infinite output has a weight of zero, which times an infinite slope is NaN.
        if rule.mode == "rev" and masked.any() and math.isinf(rule.product(self.signs + masked)[position]):
            claimed = math.inf
        else:
            search.confirm(rule, position, self.signs)
        if math.isinf(claimed):
            raise cannot_tell(Undecided.INFINITE_SLOPE(**element))
        raise wrong_in(rule.mode, Derivative.NAN(name=rule.leaf.name), Derivative.AT_ELEMENT(**element))

    def _read(self, name: Direction, along: Array) -> None:
        point = self.point
        if self.dtype is FLOAT64 and self.settings.eps is None:
            reading = Reading(name, along, point.slopes({self.index: along}, QUICK_STEPS))
            # Forward mode picks the worst of all outputs, which among many is past its estimated error by luck.
            luck = {"rev": 0.0, "fwd": _LUCK * typical_size(reading.slopes.value)}
            misses = (t.miss > luck[c.mode] for c in self.rules for _, t in self._suspicious(c, reading))
            if reading.is_sharp and not any(misses):
                self.readings.append(reading)
                return
        reading = Reading(name, along, point.slopes({self.index: along}, search.steps_for(self.rules[0], along)))
        self.readings.append(reading)
        for rule in self.rules:
            for weights, both in self._suspicious(rule, reading):
                if self.searches[rule.mode]:
                    self.searches[rule.mode] -= 1
                    search.confirm(rule, search.bisect(rule, weights, along, reading.slopes), weights)
                self._note_gross_miss(rule, reading, weights, both)

    def _suspicious(self, rule: Rule, reading: Reading) -> Iterator[tuple[Array, BothSlopes]]:
        for weights, aligned in self._cotangents(rule, reading):
            weights = self.point.cotangent(weights)
            if weights.any():
                both = rule.both_slopes(weights, reading.along, reading.slopes)
                both = both._replace(likely=both.bound) if aligned else both
                if rule.is_suspicious(weights, reading.along, both):
                    yield weights, both

    def _cotangents(self, rule: Rule, reading: Reading) -> Iterator[tuple[Array, bool]]:
        """Weights for the outputs, and whether they follow the differences' signs, and so their errors' too."""
        slopes = reading.slopes
        smooth, size = slopes.gap == 0, np.abs(slopes.value)
        if rule.mode == "fwd":
            excess = np.abs(rule.product(reading.along) - slopes.value) - slopes.gap - slopes.error
            yield one_hot(excess.size, int(np.nan_to_num(excess, nan=-math.inf).argmax())), False
        else:
            yield self.signs * search.evened(self.point, slopes.error) * smooth, False
            if not smooth.all():
                yield self.signs * ~smooth, True
        if reading.name in (Direction.RADIAL, Direction.UNIFORM):
            # Norms and softmaxes are flat along these, so that a dropped term is all that a sum shows.
            yield (
                (np.sign(self.point.base) if reading.name == Direction.RADIAL else 1.0)
                * smooth
                * np.isfinite(slopes.error),
                True,
            )
        clear = smooth & (size > slopes.error)
        if clear.any():
            yield np.where(clear, np.clip(slopes.value / typical_size(size[clear]) / 2, -1, 1), 0), True

    def _note_gross_miss(self, rule: Rule, reading: Reading, weights: Array, both: BothSlopes) -> None:
        """A sum can be plainly wrong although no single element moves it by more than its rounding."""
        # Across several kinks the one-sided slopes do not bound a valid gradient, and a few outputs may be unlucky.
        count = np.count_nonzero(weights)
        lone = count == 1 < weights.size or count < min(_FEW, weights.size / _FEW)
        if self.gross or both.gap or (lone and self.dtype is not FLOAT64):
            return
        # The estimate of an error is itself unsure if it comes from few outputs, or is as large as the slope.
        is_unsure = count < _FEW or both.bound > abs(both.numeric) > 0
        both = both._replace(likely=both.bound * (2 if is_unsure else 1) + self.blur * abs(both.numeric))
        if rule.is_refuted(weights, reading.along, both):
            where = Derivative.ALONG(direction=reading.name())
            self.gross = search.wrong_formula(rule, weights, reading.along, both, where)

    def _read_aligned(self) -> None:
        self._read(Direction.RADIAL, self._direction(np.where(self.values < 0, -2.0, 2.0), relative=True))
        self._read(Direction.UNIFORM, self._direction(np.full_like(self.values, 2.0), relative=False))

    def _look_closer(self) -> None:
        """In a noisy function: directions in which errors add up, then the most suspicious elements alone."""
        self._read_aligned()
        relative, absolute = self.readings[:2]
        reading = absolute if absolute.resolution < 2 * relative.resolution else relative
        if (rule := next((rule for rule in self.rules if rule.mode == "rev"), None)) is None:
            return
        lost = search.among_zeros(rule, relative.along, self.signs) if self.dtype is not FLOAT64 else None
        if lost is not None:
            search.confirm(rule, lost, self.signs)
        if max(self.values.size, self.signs.size) > search.SCREEN_LIMIT or not reading.slopes.step.any():
            return
        largest = int(np.abs(rule.product(self.signs)).argmax())
        for position, weights in [
            *search.screen(rule, reading.along, reading.slopes, self.signs),
            (largest, self.signs),
        ]:
            search.confirm(rule, position, weights)
