"""What a derivative rule claims, in either mode, and how far that may be from a finite difference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, Array, finite_size, largest_finite
from ..._core.exceptions import Unsupported, attempt
from ..._numerics import nearby
from ..._numerics.differences import Slopes, typical_size
from ..._numerics.nearby import CANCELLED, rounding_share, saturated_rounding
from ..._run.leaves import coarsest
from .inputs import Inputs
from .point import dot, joined, norm

# A rule whose own rounding is over this many eps of its largest element rounds to a narrower dtype inside.
COARSE_EPS = 16
# Terms that cancel identically leave a residue that changes with every rounding. This many tries show that.
RESIDUE_TRIES = 16
# A value that is under this share of the rounding of its terms was not made by their cancelling.
FAR_BELOW = 1e-6


class Slope(NamedTuple):
    """One number both ways: the slope of `weights @ outputs` along a direction."""

    weights: Array
    along: Array
    claimed: float
    numeric: float
    gap: float  # how far either one-sided slope is from `numeric`
    bound: float  # on the error of `numeric`, if the errors of all outputs add up
    error: float  # what is allowed for it

    @property
    def miss(self) -> float:
        return abs(self.claimed - self.numeric) - self.gap if math.isfinite(self.claimed) else math.inf


class Rule:
    """One mode's derivative with respect to some inputs.

    Its product with a vector is a VJP over the inputs in reverse mode, and a JVP over the outputs in forward mode.
    """

    def __init__(self, inputs: Inputs, mode: str) -> None:
        self.inputs, self.point, self.mode = inputs, inputs.point, mode
        self._last: tuple[Array, Array] | None = None

    def product(self, vector: Array) -> Array:
        if self._last is None or self._last[0] is not vector:
            self._last = vector, self.multiply(vector)
        return self._last[1]

    def multiply(self, vector: Array, values: Sequence[Array] | None = None) -> Array:
        if self.mode == "rev":
            gradients = self.point.vjp(vector, values)
            return joined([gradients[index] for index in self.inputs.indices])
        return self.point.jvp(self.inputs.split(vector), values)

    def sides(self, weights: Array, along: Array) -> tuple[Array, Array]:
        """The vector that the rule is given, and the one by which its product is summed."""
        return (weights, along) if self.mode == "rev" else (along, weights)

    def claim(self, weights: Array, along: Array) -> float:
        vector, other = self.sides(weights, along)
        return dot(other, self.product(vector))

    def slope(self, weights: Array, along: Array, slopes: Slopes) -> Slope:
        used = weights != 0
        sizes = np.abs(weights[used])
        errors = sizes * slopes.error[used]
        bound, gap = float(errors.sum()), float(sizes @ slopes.gap[used])
        numeric = dot(weights, slopes.value)
        return Slope(weights, along, self.claim(weights, along), numeric, gap, bound, min(bound, 2 * norm(errors)))

    def is_refuted(self, slope: Slope) -> bool:
        """Whether the miss is more than the tolerances, the differences' error and the rule's rounding allow."""
        if not slope.miss > slope.error:
            return False
        vector, other = self.sides(slope.weights, slope.along)
        product = finite_size(self.product(vector))
        allowed = slope.error + self._tolerance(slope, product) + 2 * self.point.eps * product.max() * norm(other)
        if not slope.miss > allowed:
            return False

        most = COARSE_EPS * max(self.point.eps, FLOAT32.eps) * float(product.max())
        allowed += (min(2 * self._scatter(vector), most) + 2 * self.inputs.dtype.subnormal) * norm(other)
        if not slope.miss > allowed:
            return False
        # A saturated `1 - p`, in the rule or in the function, keeps only the rounding of the 1.
        terms, dtype = self._terms(vector), self.point.inner_dtype
        cancelled = rounding_share(dtype) * np.maximum(terms - product, 0)
        left = np.maximum(cancelled, saturated_rounding(dtype, product, terms))
        left[(product > 0) & (product < left * FAR_BELOW)] = 0  # no difference of such terms is that small
        if not slope.miss > allowed + norm(other * left):
            return False
        return abs(slope.numeric) > slope.error or not self._is_residue(vector, other)

    def _tolerance(self, slope: Slope, product: Array) -> float:
        """What the elements may be off by, added up."""
        inputs, settings = self.inputs, self.inputs.settings
        vector, other = self.sides(slope.weights, slope.along)
        atol, rtol = settings.explicit(coarsest(inputs.leaves))
        own = atol * np.abs(vector).max() + (rtol + settings.formula_rtol + 2 * self.point.eps) * product
        typical = (self.point.typical_gradient(index) * norm(part) for index, part in inputs.split(slope.along).items())
        return dot(np.abs(other), own) + settings.formula_rtol * math.hypot(*typical)

    def rounds_coarsely(self, slope: Slope) -> bool:
        """Whether rounding explains the miss. Scaling by 2 is exact in any dtype, but not for a wrong formula."""
        vector, other = self.sides(slope.weights, slope.along)
        scatter = self._scatter(vector)
        return slope.miss < 8 * scatter * norm(other) and self._scatter(vector, 2) < scatter / 16

    def is_rounding(self, vector: Array) -> bool:
        """Whether the product is zero but for rounding, or the small rest of terms that cancel."""
        product = self.product(vector)
        size = float(np.abs(product).max())
        if not size or size <= 8 * self._scatter(vector):
            return True
        return size <= CANCELLED * self._terms(vector).max() or self._is_residue(vector, np.sign(product))

    def _scatter(self, vector: Array, factor: float = 0.75) -> float:
        """The rule's rounding. It is linear, so scaling the vector should only scale the product."""
        return float(finite_size(self.multiply(vector * factor) / factor - self.product(vector)).max())

    def _terms(self, vector: Array) -> Array:
        """The size of the product where nothing saturates."""
        terms = finite_size(self.product(vector))
        for weight, values in nearby.shrunk(self.point.values, np.random.default_rng(0)):
            if not isinstance(product := attempt(self.multiply, vector, values), Unsupported):
                terms = np.maximum(terms, weight * finite_size(product))
        return terms

    def _is_residue(self, vector: Array, other: Array) -> bool:
        """Whether a small product is the rounding of terms that cancel identically, which any change reshuffles."""
        point, claimed = self.point, dot(other, self.product(vector))
        size = max(largest_finite(point.base), *map(largest_finite, point.values))
        if not 0 < abs(claimed) < math.sqrt(point.eps) * size * np.abs(vector).max() * np.abs(other).sum():
            return False
        rng = np.random.default_rng(0)
        for _ in range(RESIDUE_TRIES):
            values = [np.asarray(x * (1 - 2 * point.eps * rng.uniform(0, 2, x.shape))) for x in point.values]
            if dot(other, self.multiply(vector * rng.uniform(1, 1.5), values)) / claimed < 0.25:
                return True
        return False


def negligible_miss(inputs: Inputs, along: Array) -> float:
    """A miss so small that any element would be within `formula_rtol`, even if all of it were that one's."""
    effects = (inputs.point.typical_gradient(i) * typical_size(part) for i, part in inputs.split(along).items())
    return inputs.settings.formula_rtol / 16 * min(effects)
