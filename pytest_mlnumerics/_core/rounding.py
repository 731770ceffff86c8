"""Predicts how much error rounding explains in a narrow dtype, from runs in a wide one.

A computation that cancels is as noisy in float64 as in bfloat16, counted in each one's eps. So its noise in
float64, which is easy to measure, says what to expect in any dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from .dtypes import FLOAT32, FLOAT64, Array, DType, finite_size

Run: TypeAlias = Callable[[Sequence[Array]], list[Array]]

JITTERS = 16
# Uneven, since even steps of nearly a whole number of ULPs all round alike, and show no noise.
_OFFSETS = (-47, -41, -28, -21, -10, 0, 9, 17, 31, 36, 48)


def random_factors(rng: np.random.Generator, like: Array) -> Array:
    """Random signs, with sizes from 0.5 to 2: never so small that they hide an element."""
    real = rng.uniform(-1.5, 1.5, like.shape)
    real = real + np.copysign(0.5, real)
    return np.asarray(real + 1j * random_factors(rng, real) if like.dtype.kind == "c" else real)


def noise(
    run: Run, values: Sequence[Array], wide: DType, step: float, rng: np.random.Generator, points: int, ulps: int = 4
) -> list[Array]:
    """About one standard deviation of each output's rounding, from fourth differences at a relative `step`.

    The inputs lie on a grid of `ulps`. At 4 they stay exact across a power of two, but so do sums of a few of them.
    """

    def on_grid(x: Array) -> Array:
        # Moves on a grid add up exactly, so that the inputs add no noise of their own.
        if x.dtype.kind == "c":
            return np.asarray(on_grid(x.real) + 1j * on_grid(x.imag))
        unit = np.ldexp(ulps * wide.eps / 2, np.frexp(x)[1])
        moved = np.round(x * (step / 10) * rng.uniform(-1, 1, x.shape) / unit) * unit
        return np.where(np.isfinite(moved), moved, 0)

    centres, moves = [x + on_grid(x) for x in values], [on_grid(x) for x in values]
    window: list[tuple[int, list[Array]]] = []
    largest: list[Array] = []
    for offset in _OFFSETS[:points]:
        window = [*window[-4:], (offset, run([x + offset * d for x, d in zip(centres, moves, strict=True)]))]
        if len(window) == 5:
            offsets, runs = zip(*window, strict=True)
            weights = [1 / math.prod(t - other for other in offsets if other != t) for t in offsets]
            fourth = [
                np.abs(sum(w * (y - ys[2]) for w, y in zip(weights, ys, strict=True))) / math.hypot(*weights)
                for ys in zip(*runs, strict=True)
            ]
            largest = list(map(np.fmax, largest, fourth)) if largest else fourth
    return list(map(finite_size, largest))


def predicted_noise(
    run: Run, values: Sequence[Array], wide: DType, eps: float, rng: np.random.Generator, unit: float, ulps: int = 4
) -> list[Array]:
    """About one standard deviation of each output's rounding error at precision `eps`.

    `unit` is the size of a term that may saturate and then cancel, as in `1 - tanh(x)**2`.
    """
    measured = noise(run, values, wide, wide.eps**0.385, rng, 11, ulps)
    if wide is not FLOAT64:
        return [x * max(1, eps / wide.eps) for x in measured]
    # A part that runs in float32 whatever it is given shows at the step above, but not at this one.
    fine = noise(run, values, wide, 2.0**-40, rng, 11, ulps)
    predicted = []
    for total, own, output in zip(measured, fine, run(values), strict=True):
        in_float64 = total <= 32 * np.maximum(own, wide.eps * np.maximum(unit, np.abs(output)))
        predicted.append(
            np.where(in_float64, np.maximum(total, own) * eps / wide.eps, total * max(1, eps / FLOAT32.eps))
        )
    return predicted


def jitter(values: Array, dtype: DType, reach: float, rng: np.random.Generator) -> Array:
    """Values of `dtype` up to a relative `reach` nearer to zero, so that a probability stays one."""
    return dtype.round(np.asarray(values * (1 - reach * rng.random(values.shape))))


def jumps(run: Run, values: Sequence[Array], eps: float, rng: np.random.Generator) -> list[Array]:
    """How far each output jumps within rounding at `eps`, as when a value near 0 crosses a `relu`."""
    centre = run(values)
    largest = [np.zeros(y.shape) for y in centre]
    for _ in range(JITTERS):
        moves = [np.where(np.isfinite(x), x, 0) * eps * rng.uniform(-2, 2, x.shape) for x in values]
        up, down = (run([x + sign * d for x, d in zip(values, moves, strict=True)]) for sign in (1, -1))
        largest = [np.fmax(m, np.abs(a + b - 2 * y)) for m, a, b, y in zip(largest, up, down, centre, strict=True)]
    return list(map(finite_size, largest))


def among_like(errors: Array, truth: Array) -> Array:
    """For each element, the largest of `errors` among the elements within about a factor of 4 of its size."""
    size = finite_size(truth)
    bins = np.where(size == 0, 0, np.frexp(size)[1] // 2 + 540)
    worst = np.zeros(1060)
    np.maximum.at(worst, bins.ravel(), finite_size(errors).ravel())
    # The bin below too, so that the few largest elements are not judged by their own luck.
    return np.asarray(np.maximum(worst, np.roll(worst, 1))[bins])
