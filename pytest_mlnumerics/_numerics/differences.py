"""Finite differences that choose their own step, and say how far they can be trusted.

A *stencil* evaluates a function at `-2h, -h, h, 2h`. That gives a slope, and two residuals that vanish for a
smooth function without rounding. A *step sequence* runs from fine to coarse, and each output keeps the best
stencil that agrees with the finer ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._core.dtypes import FLOAT32, Array, DType

_MAGNIFIED_ROUNDING = 2.0**-40
_EXPONENT_BITS = 0x7FF << 52  # of a float64


class Rounding(NamedTuple):
    """Rounding moves an output `y` by up to `eps * |y| / 2 + floor`, and cancellation by `shared` more."""

    eps: Array
    floor: Array
    shared: Array
    terms: Array  # the size of what may have cancelled inside the function
    is_residue: Array  # whether the output is nothing but the rounding of such terms
    hidden_eps: float = 2.0**-7  # that of the narrowest dtype to which the function may round unseen


class Stencil(NamedTuple):
    step: float
    slope: Array
    disagreement: Array  # between the slopes over h and over 2h
    bend: Array  # at a kink, half the jump in slope, whatever the step
    magnitude: Array


@dataclass(frozen=True)
class Slopes:
    """For each output, the one-sided slopes are `value - gap` and `value + gap`, each to within `error`."""

    value: Array
    error: Array  # infinite where no step resolves the function
    gap: Array
    step: Array


def direction(values: Array, signs: Array, dtype: DType, *, relative: bool) -> Array:
    """A direction whose steps on a step sequence are exact in `dtype`, so that rounding does not bend it.

    A relative one moves each element by its own size. The other moves none by less than the typical size.
    """
    size = np.abs(values)
    finite = np.isfinite(size)
    typical = typical_size(size) or 1.0
    size = np.where(size == 0, typical, size) if relative else np.maximum(size, typical)
    power = (np.maximum(size, dtype.smallest_normal).view(np.int64) & _EXPONENT_BITS).view(np.float64)
    # Where the dtype has bits to spare, unequal steps break ties and keep errors from cancelling.
    grain = 1 if dtype.eps > FLOAT32.eps else 8
    return np.where(finite, power * np.sign(signs) * np.ceil(np.minimum(np.abs(signs), 2) * grain / 2) / grain, 0)


def typical_size(values: Array) -> float:
    """The median of the finite nonzero magnitudes, or 0."""
    size = np.abs(values[:: max(1, values.size // 4093)])
    size = size[(size > 0) & (size < math.inf)]
    return float(np.partition(size, size.size // 2)[size.size // 2]) if size.size else 0.0


def step_sequence(eps: float, along: Array, reach: float = 1.0) -> list[float]:
    """Steps from a few ULPs up to a fraction of each element, and on until the typical move is `reach / 2`."""
    if eps > FLOAT32.eps:
        exponents = range(round(math.log2(eps)), -1)
    else:
        exponents = range(-19, -2, 4) if eps > FLOAT32.eps**1.5 else range(-42, -5, 6)
    top = min(math.floor(math.log2(reach / 2 / (typical_size(along) or 1.0))), 1000)
    # In 16 bits only a narrow range of steps is any good, so they must lie closer.
    stride = max(exponents.step, math.ceil((top - exponents[-1]) / (10 if eps > FLOAT32.eps else 3)))
    longer = range(top, exponents[-1] + stride // 2, -stride)
    return [2.0**exponent for exponent in (*exponents, *reversed(longer))]


def stencils(evaluate: Callable[[float], Array], base: Array, steps: Sequence[float]) -> Iterator[Stencil]:
    outer: tuple[float, Array, Array] | None = None
    for step in steps:
        up, down = outer[1:] if outer and outer[0] == step else (evaluate(step), evaluate(-step))
        outer = 2 * step, evaluate(2 * step), evaluate(-2 * step)
        near, far = (up - down) / (2 * step), (outer[1] - outer[2]) / (4 * step)
        bend = ((up - base) + (down - base) - ((outer[1] - base) + (outer[2] - base)) / 4) / step
        magnitude = np.maximum(np.abs(outer[1]), np.abs(outer[2]))
        yield Stencil(step, near + (near - far) / 3, np.abs(near - far), bend, magnitude)


def slopes(evaluate: Callable[[float], Array], base: Array, steps: Sequence[float], rounding: Rounding) -> Slopes:
    """The derivative at 0 of `evaluate`, whose value there is `base`."""
    value, gap, chosen, noise = (np.zeros_like(base) for _ in range(4))
    error = np.full_like(base, math.inf)
    climbing = np.ones(base.shape, bool)
    hidden = 8 * rounding.terms
    for stencil, neighbour in _with_neighbours(stencils(evaluate, base, steps)):
        own = rounding.eps * stencil.magnitude / 2 + rounding.floor
        floor, bend = own + rounding.shared, np.abs(stencil.bend)
        drift, shared = bend, rounding.shared
        if neighbour is not None:
            drift = np.abs(stencil.bend - neighbour.bend)
            # A small output may be what is left of large terms, unless it moves and is smooth at the next step too.
            roughness = neighbour.step * (neighbour.disagreement + np.abs(neighbour.bend))
            shared = np.where(stencil.slope == 0, shared, np.fmin(shared, roughness))
        kink = (drift < bend / 4) & (bend * stencil.step > 4 * floor)
        unexplained = np.where(kink, drift, bend) / 2
        # Noise that a finer step showed is still there at this one.
        noise = np.maximum(noise, stencil.step * (stencil.disagreement + unexplained))
        new_error, new_gap = (1.5 * noise + own + shared) / stencil.step + unexplained, np.where(kink, bend, 0)
        spread, best, signal = new_error + new_gap, error + gap, np.abs(stencil.slope)
        # Too rough for rounding and too rough to read: the step has outgrown the function. Past that point a
        # bounded function looks ever flatter, with ever more confidence.
        climbing &= (noise <= 16 * floor) | (new_error < (signal + new_gap) / 2)
        apart = np.abs(stencil.slope - value)
        agrees = apart <= spread + best
        take = climbing & agrees & (spread < best)
        if stencil.step == steps[0]:
            value = np.nan_to_num(stencil.slope, nan=0, posinf=0, neginf=0)  # says how much is unresolved
        elif (doubted := ~agrees | (best == math.inf)).any():
            # After cancellation a function moves in stairs, and fine steps see only one tread. A clean coarse
            # slope then wins if the stairs are of float32 size. If they may be larger, either can be right.
            # A tread is short. A slope that held for longer is the true one, and a periodic function only aliases.
            height = np.maximum(noise, apart * chosen / 4)
            restart = doubted & (spread < signal / 10) & (height <= FLOAT32.eps * hidden)
            # Where the true slope is zero, float64's own rounding may look like a clean line over a few ULPs.
            restart |= doubted & (spread < apart / 10) & (height <= _MAGNIFIED_ROUNDING * hidden)
            stairs = np.where(value == 0, rounding.hidden_eps, rounding.eps) * hidden
            either = doubted & ~restart & (height <= stairs) & (spread < signal * np.where(value == 0, 1, 0.25))
            error = np.where(either, np.maximum(error, apart + spread), error)
            climbing = (climbing | restart) & ~either
            take |= restart
        for kept, new in ((value, stencil.slope), (error, new_error), (gap, new_gap), (chosen, stencil.step)):
            np.copyto(kept, new, where=take)
    return Slopes(value, error, gap, chosen)


def _with_neighbours(found: Iterator[Stencil]) -> Iterator[tuple[Stencil, Stencil | None]]:
    """Each stencil with the one after it; the last with the one before."""
    previous, stencil = None, next(found)
    for following in found:
        yield stencil, following
        previous, stencil = stencil, following
    yield stencil, previous
