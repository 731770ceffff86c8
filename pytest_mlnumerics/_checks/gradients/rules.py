"""What a derivative rule claims, in either mode, and how far that may be from a finite difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, Array, DType, finite_size, largest_finite
from ..._core.exceptions import Unsupported, attempt
from ..._core.tolerances import Amount, amount_for
from ..._numerics import nearby
from ..._numerics.differences import Slopes
from ..._numerics.nearby import CANCELLED, rounding_share, saturated_rounding
from .point import Point

_PART_FLOAT32 = 2.0**-40  # noise above this is more than float64's, even where a float32 part is nearly saturated


@dataclass(frozen=True)
class Settings:
    """The caller's arguments. A tolerance applies to one element of a derivative, never to a sum of them."""

    atol: Amount
    rtol: Amount
    eps: float | None
    rng: np.random.Generator

    def explicit(self, dtype: DType) -> tuple[float | None, float | None]:
        return amount_for(self.atol, dtype), amount_for(self.rtol, dtype)


class BothSlopes(NamedTuple):
    """One number both ways: the slope of `weights @ outputs` along a direction."""

    claimed: float
    numeric: float
    gap: float  # how far either one-sided slope is from `numeric`
    bound: float  # on the numeric error, if all the outputs' errors add up
    likely: float  # the same, if they are independent

    @property
    def miss(self) -> float:
        return abs(self.claimed - self.numeric) - self.gap if math.isfinite(self.claimed) else math.inf


class Rule:
    """One mode's derivative with respect to one input.

    Its product with a vector is a VJP over the input in reverse mode, and a JVP over the outputs in forward mode.
    """

    def __init__(self, point: Point, index: int, mode: str, settings: Settings) -> None:
        self.point, self.index, self.mode, self.settings = point, index, mode, settings
        self.leaf = point.program.inputs[index]
        self._last: tuple[Array, Array] | None = None

    def product(self, vector: Array) -> Array:
        if self._last is None or self._last[0] is not vector:
            self._last = vector, self._multiply(vector)
        return self._last[1]

    def along(self, weights: Array, direction: Array) -> float:
        vector, other = self._sides(weights, direction)
        return dot(other, self.product(vector))

    def both_slopes(self, weights: Array, direction: Array, slopes: Slopes) -> BothSlopes:
        used = weights != 0
        size, errors = np.abs(weights[used]), np.abs(weights[used]) * slopes.error[used]
        bound = float(errors.sum())
        likely = min(bound, 2 * norm(errors))
        return BothSlopes(
            self.along(weights, direction), dot(weights, slopes.value), float(size @ slopes.gap[used]), bound, likely
        )

    def is_suspicious(self, weights: Array, direction: Array, both: BothSlopes) -> bool:
        """Whether the miss is more than rounding on both sides is likely to cause."""
        vector, other = self._sides(weights, direction)
        return both.miss > both.likely and both.miss > both.likely + 2 * self._rounding(vector) * norm(other)

    def is_refuted(self, weights: Array, direction: Array, both: BothSlopes) -> bool:
        """Whether the miss is more than rounding, a formula's constants and the caller's tolerance can cause."""
        if not both.miss > both.likely:
            return False
        vector, other = self._sides(weights, direction)
        product = finite_size(self.product(vector))
        # A constant in a formula need be no more exact than float32, unless the caller works in float64.
        share = 2 * self._eps + 4 * min(self.leaf.dtype.eps, FLOAT32.eps)
        atol, rtol = self.settings.explicit(self.leaf.dtype)
        # A constant's error is the same in every element, and rounding is not.
        steady = (atol or 0) * np.abs(vector).max() + (share + (rtol or 0)) * product
        scatter = self._rounding(vector) + share * (product.max() - product)
        allowed = both.likely + dot(np.abs(other), steady) + norm(other * scatter)
        if not both.miss > allowed:
            return False
        # A saturated `1 - p`, in the rule or in the function, keeps only the rounding of the 1.
        terms, dtype = self._terms(vector), self._inside
        left = np.maximum(
            rounding_share(dtype) * np.maximum(terms - product, 0), saturated_rounding(dtype, product, terms)
        )
        if not both.miss > allowed + norm(other * left):
            return False
        return abs(both.numeric) > both.likely or not self._is_residue(vector, other)

    def is_rounding(self, vector: Array) -> bool:
        """Whether the product is zero but for rounding, or the small rest of terms that cancel."""
        product = self.product(vector)
        if (size := float(np.abs(product).max())) <= 8 * self.noise(vector):
            return True
        return size <= CANCELLED * self._terms(vector).max() or self._is_residue(vector, np.sign(product))

    def _terms(self, vector: Array) -> Array:
        """How large each element of the product is where nothing saturates."""
        terms = np.zeros_like(self.product(vector))
        for weight, values in nearby.shrunk(self.point.values, np.random.default_rng(0)):
            if not isinstance(product := attempt(self._multiply, vector, values), Unsupported):  # or outside its domain
                terms = np.maximum(terms, weight * finite_size(product))
        return terms

    def _is_residue(self, vector: Array, other: Array) -> bool:
        """Whether a small product is the rounding of terms that cancel identically, which any change reshuffles."""
        point, claimed = self.point, dot(other, self.product(vector))
        size = max(largest_finite(point.base), *map(largest_finite, point.values))
        if not abs(claimed) < math.sqrt(self._eps) * size * np.abs(vector).max() * np.abs(other).sum():
            return False
        rng = np.random.default_rng(0)
        for _ in range(16):
            values = [np.asarray(x * (1 - 2 * self._eps * rng.uniform(0, 2, x.shape))) for x in point.values]
            if dot(other, self._multiply(vector * rng.uniform(1, 1.5), values)) / claimed < 0.25:
                return True
        return False

    @property
    def _inside(self) -> DType:
        """The dtype that the rule computes in. A float32 part of a float64 run shows in its noise."""
        dtype = self.point.dtype(self.index)
        return FLOAT32 if dtype.eps < _PART_FLOAT32 < self._eps else dtype

    @property
    def _eps(self) -> float:
        return max(self.point.dtype(self.index).eps, float(self.point.rounding.eps.max()))

    def _rounding(self, vector: Array) -> float:
        """What rounding may do to one element of the product. More noise than the dtypes explain is a fault."""
        most = 16 * max(self._eps, self.leaf.dtype.eps, FLOAT32.eps) * float(finite_size(self.product(vector)).max())
        return min(2 * self.noise(vector), most) + 2 * self.point.dtype(self.index).subnormal

    def noise(self, vector: Array) -> float:
        """The rule's rounding: it is linear, so scaling the vector should only scale the product."""
        return self._nonlinearity(vector, 0.75)

    def rounds_coarsely(self, weights: Array, direction: Array, miss: float) -> bool:
        """Whether rounding explains `miss`. Scaling by 2 is exact in any dtype, but not for a wrong formula."""
        vector, other = self._sides(weights, direction)
        noise = self.noise(vector)
        return miss < 8 * noise * norm(other) and self._nonlinearity(vector, 2) < noise / 16

    def _nonlinearity(self, vector: Array, factor: float) -> float:
        return float(finite_size(self._multiply(vector * factor) / factor - self.product(vector)).max())

    def _sides(self, weights: Array, direction: Array) -> tuple[Array, Array]:
        return (weights, direction) if self.mode == "rev" else (direction, weights)

    def _multiply(self, vector: Array, values: Sequence[Array] | None = None) -> Array:
        if self.mode == "rev":
            return self.point.vjp(vector, values)[self.index]
        # A tangent of the size of a tiny or huge input could leave a narrow dtype's range on the way.
        scale = 2.0 ** math.frexp(float(np.abs(vector).max()))[1]
        return self.point.jvp({self.index: vector / scale}, values) * scale


def dot(weights: Array, values: Array) -> float:
    """A value with no weight does not count, even if it is NaN."""
    total = float(np.einsum("i,i", weights, values))
    return total if math.isfinite(total) else float((weights * values)[weights != 0].sum())


def norm(values: Array) -> float:
    largest = float(np.abs(values).max(initial=0))
    return largest * math.sqrt(dot(values / largest, values / largest)) if 0 < largest < math.inf else largest


def one_hot(size: int, position: int, value: float = 1.0) -> Array:
    vector = np.zeros(size)
    vector[position] = value
    return vector
