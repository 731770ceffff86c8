"""The inputs at which rounding is sampled: a few eps away, a little farther, and shrunk. See docs/error-model.md."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._core.dtypes import FLOAT32, FLOAT64, Array, DType, finite_size, widen

PAIRS = 8  # of samples. With 16, a bound for a million elements is 17 standard deviations; with 8 it would be 70
NEAR = 2.0  # in eps: far enough that nearly every input rounds to another value
FAR = 2.0**-6  # far enough that a sum with a much larger term rounds anew, and near enough to be the same problem
# Down to where logits of 100 no longer saturate. Several, since an element may cancel by chance at any one.
SHRINKS = (0.85, 0.55, 0.35, 0.2, 0.12, 0.07)
_SPARED = 3
# Steps whose square is under a dtype's eps, even times a logit of 50 squared.
_STRAIGHT = {FLOAT64: 2.0**-32, FLOAT32: 2.0**-17}


class Input(NamedTuple):
    values: Array
    dtype: DType  # which must hold the moved values
    eps: float  # of the coarsest rounding that it meets
    is_seed: bool = False  # a cotangent or a tangent, in which the result is linear


def random_factors(rng: np.random.Generator, like: Array, positive: float = 0.5) -> Array:
    """Random signs, with sizes from 0.5 to 2: never so small that they hide an element."""
    real = np.asarray(rng.random(like.shape, np.float32))
    real -= 1 - positive
    real *= (
        1.5 / positive
        if positive == 0.5
        else np.where(real < 0, np.float32(1.5 / (1 - positive)), np.float32(1.5 / positive))
    )
    real += np.copysign(np.float32(0.5), real)
    real = real.astype(np.float64)
    return np.asarray(real + 1j * random_factors(rng, real, positive) if like.dtype.kind == "c" else real)


def cotangent(rng: np.random.Generator, like: Array) -> Array:
    """Signs, so that little cancels, and a mean, so that a lost sum over a wide row shows."""
    return random_factors(rng, like, positive=0.75)


def smooth_reach(dtype: DType) -> float:
    """A move so small that a second difference shows rounding alone, with curvature far under the tolerance."""
    return 2.0**-20 if dtype.eps < FLOAT32.eps else 2.0**-14


def pairs(inputs: Sequence[Input], far: float, rng: np.random.Generator) -> Iterator[tuple[bool, list[Array]]]:
    """Whether it is a near one, and the inputs, for each sample. Every second one mirrors the one before."""
    for pair in range(PAIRS):
        near = pair % 2 == 0
        reaches = [NEAR * x.eps if near else max(NEAR * x.eps, far) for x in inputs]
        seed = int(rng.integers(1 << 62))
        for sign in (1, -1):
            same = np.random.default_rng(seed)  # drawing again takes less memory than keeping the moves
            yield near, [_moved(x, sign * reach, same) for x, reach in zip(inputs, reaches, strict=True)]


def within_ulps(inputs: Sequence[Input], wide: DType, rng: np.random.Generator) -> Iterator[list[Array]]:
    """A centre in a wider dtype, and then inputs within one of its eps of that.

    They are so near each other that a float32 part of a float64 run hardly ever sees a change. The centre uses every
    bit, or it could lie just where float32 rounds the other way.
    """
    held = [Input(widen(x.values), x.dtype.in_precision(wide), wide.eps) for x in inputs]
    held = [x._replace(values=_moved(x, wide.eps**0.75, rng)) for x in held]
    yield [x.values for x in held]
    for _ in range(PAIRS):
        yield [_moved(x, wide.eps, rng) for x in held]


def in_line(inputs: Sequence[Input], inside: DType, rng: np.random.Generator) -> Iterator[list[Array]]:
    """Evenly spaced points in float64, so close that second differences show the rounding of `inside` alone."""
    held = [Input(widen(x.values), x.dtype.widened, FLOAT64.eps) for x in inputs]
    seed, step = int(rng.integers(1 << 62)), _STRAIGHT[inside]
    for offset in range(1, 7):
        same = np.random.default_rng(seed)
        yield [_moved(x, offset * step, same) for x in held]


def across(inputs: Sequence[Input], rng: np.random.Generator) -> Iterator[list[Array]]:
    """Mirrored pairs in which small elements move as far as typical ones, as they do when a constant is added."""
    for _ in range(PAIRS // 2):
        seed = int(rng.integers(1 << 62))
        for sign in (1, -1):
            same, moved = np.random.default_rng(seed), []
            for x in inputs:
                values = _computable(x)
                sizes = finite_size(values)
                reach = 0 if x.is_seed else 2 * NEAR * x.eps * np.maximum(sizes, np.median(sizes) if sizes.size else 0)
                moved.append(_held(values + sign * reach * (2 * _uniform(same, x) - 1), x.dtype))
            yield moved


def shrunk(inputs: Sequence[Input], rng: np.random.Generator, every: int = 1) -> Iterator[tuple[float, list[Array]]]:
    """A weight, and inputs at which nothing saturates or cancels as it does at `inputs`.

    The weight tempers a norm's gradient, which grows as its argument shrinks.
    """
    arguments = [index for index, x in enumerate(inputs) if not x.is_seed]
    # One input may saturate the function while another multiplies what is left, as the keys and values of attention do.
    spared = arguments[-_SPARED:] if len(arguments) > 1 else []
    for shrink, kept in (*((shrink, None) for shrink in SHRINKS), *((SHRINKS[-2], index) for index in spared))[
        every - 1 :: every
    ]:
        scales = [1.0 if index == kept else shrink for index in range(len(inputs))]
        factors = (
            random_factors(rng, x.values.real) if x.is_seed else scale * (0.6 + 0.4 * _uniform(rng, x))
            for x, scale in zip(inputs, scales, strict=True)
        )
        yield shrink**0.5, [_held(_computable(x) * k, x.dtype) for x, k in zip(inputs, factors, strict=True)]


def _moved(x: Input, reach: float, rng: np.random.Generator) -> Array:
    values = _computable(x)
    factors = _uniform(rng, x).astype(values.real.dtype, copy=False)
    factors *= 2 * reach
    factors += 1 - reach
    moved = np.asarray(values * factors)
    if values.dtype.kind != "c" and not x.is_seed and values.size and abs(reach) > FLOAT64.eps:
        # A probability or a cosine stays one, and a finite fill stays finite.
        sizes, new_sizes = np.abs(values), np.abs(moved)
        for limit in (1, x.dtype.largest) if not new_sizes.max() < x.dtype.largest else (1,):
            np.copyto(moved, values, where=(new_sizes > limit) & (sizes <= limit))
    return _held(moved, x.dtype)


def _uniform(rng: np.random.Generator, x: Input) -> Array:
    return np.asarray(rng.random(x.values.shape, np.float32))


def _computable(x: Input) -> Array:
    return x.values.astype(np.float32) if x.values.itemsize < 4 else widen(x.values)


def _held(values: Array, dtype: DType) -> Array:
    return dtype.store(np.asarray(values))
