"""Inputs at which a derivative shows the size of its terms, and what rounding may leave of those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .._core.dtypes import FLOAT32, Array, DType

CANCELLED = 1 / 16  # a result this far below its terms has lost four bits before any rounding
_ROUNDINGS = 4  # eps of its terms that a result may lose in its own dtype: 8 roundings that all go one way
_ACCUMULATED = 64  # the same in a float32 accumulator: a random walk of 16,000 roundings
# Down to where logits of 100 no longer saturate. Several, since an element may cancel by chance at any one.
_SHRINKS = (0.85, 0.55, 0.35, 0.2, 0.12, 0.07)
_SPARED = 3


def rounding_share(dtype: DType) -> float:
    """The share of its terms that rounding may leave in a result."""
    return max(_ROUNDINGS * dtype.eps, _ACCUMULATED * min(dtype.eps, FLOAT32.eps))


def saturated_rounding(dtype: DType, size: Array, terms: Array) -> Array:
    """What an accumulator may leave in the small rest of `terms`, which shrunk inputs show smaller than they are."""
    return np.where(size <= CANCELLED * terms, _ACCUMULATED * min(dtype.eps, FLOAT32.eps) * terms / CANCELLED, 0)


def shrunk(inputs: Sequence[Array], rng: np.random.Generator) -> Iterator[tuple[float, list[Array]]]:
    """A weight, and inputs at which nothing saturates or cancels as it does at `inputs`.

    The weight tempers a norm's gradient, which grows as its argument shrinks.
    """
    # One input may saturate the function while another multiplies what is left, as the keys and values of attention do.
    spared = range(len(inputs))[-_SPARED:] if len(inputs) > 1 else []
    for shrink, kept in (*((shrink, None) for shrink in _SHRINKS), *((_SHRINKS[-2], index) for index in spared)):
        scales = [1.0 if index == kept else shrink for index in range(len(inputs))]
        yield (
            shrink**0.5,
            [np.asarray(x * k * rng.uniform(0.6, 1, x.shape)) for x, k in zip(inputs, scales, strict=True)],
        )
