"""Measures how coarsely a function computes its outputs, which may be more coarsely than their dtypes say."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..._core.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, DType, as_dtype, finite_size, largest_finite
from ..._numerics.differences import Rounding, typical_size
from ..._numerics.noise import noise as noise_of

_Evaluate = Callable[[Sequence[Array]], Array]
NOT_FLOAT64 = FLOAT32.eps / 64  # noise above this is not float64's
_RESIDUE_SPREAD = 2.0**8  # between what cancelling terms leave at one point, and the most that they leave
_Outputs = Sequence[tuple[DType, slice]]


def nominal_rounding(evaluate: _Evaluate, values: Sequence[Array], base: Array, outputs: _Outputs) -> Rounding:
    eps, floor, shared, terms = np.zeros((4, base.size))
    # `1 - cos(x)` is small at small arguments, but its terms are as large as it is near 1.
    near_one = evaluate([x / (largest_finite(x) or 1.0) for x in values])
    for dtype, span in outputs:
        eps[span], floor[span] = dtype.eps, dtype.subnormal
        shared[span] = dtype.eps * typical_size(base[span]) / 2
        terms[span] = np.maximum(finite_size(base[span]), largest_finite(near_one[span]) or typical_size(base[span]))
    return Rounding(eps, floor, shared, terms, np.zeros(base.size, bool))


def may_be_residue(values: Sequence[Array], base: Array, spans: Sequence[slice]) -> bool:
    """Whether some output is so small that it may be nothing but the rounding of terms that cancel."""
    size = max(largest_finite(base), *map(largest_finite, values))
    return any(largest_finite(base[span]) < math.sqrt(FLOAT64.eps) * size for span in spans)


def measured_rounding(evaluate: _Evaluate, values: Sequence[Array], base: Array, outputs: _Outputs) -> Rounding:
    """For a function of float64 arguments, which may round to less inside."""
    rounding = nominal_rounding(evaluate, values, base, outputs)
    noise, nearby = _noise(evaluate, values)
    levels = [_level(noise[span], base[span]) for _, span in outputs]
    sizes = [largest_finite(x) or 1.0 for x in values]
    if min(levels) < NOT_FLOAT64 and not all(1 / 4 <= size <= 4 for size in sizes):
        # A float32 part that is saturated, or hardly moves, shows only at arguments near 1.
        other_noise, other = _noise(evaluate, [x / size for x, size in zip(values, sizes, strict=True)])
        shown = [_level(other_noise[span], other[span]) > NOT_FLOAT64 for _, span in outputs]
        levels = [max(level, FLOAT32.eps * seen) for seen, level in zip(shown, levels, strict=True)]
    for (dtype, span), level in zip(outputs, levels, strict=True):
        typical, held = typical_size(base[span]), _eps_of(nearby[span])
        eps = max(dtype.eps, level, held)
        if not held and dtype.eps < NOT_FLOAT64 < level:
            # Part float32 and part float64. Fine steps see the float64 part alone, and it looks perfectly smooth.
            eps = max(eps, FLOAT32.eps)
            rounding.floor[span] += eps * typical + 2 * np.minimum(noise[span], 16 * eps * typical)
        largest = largest_finite(nearby[span])
        if largest < min(math.sqrt(FLOAT64.eps) * max(*sizes, largest_finite(base)), 16 * noise[span].max(initial=0)):
            # Nothing but the rounding of terms that cancel. Over a few ULPs that can look like a clean line.
            rounding.floor[span] += _RESIDUE_SPREAD * largest
            rounding.is_residue[span] = True
        rounding.eps[span], rounding.shared[span] = eps, eps * typical / 2
    return rounding


def _noise(evaluate: _Evaluate, values: Sequence[Array]) -> tuple[Array, Array]:
    """Each output's noise, and its value, a little way off, where ties and kinks do not pass for noise."""
    rng = np.random.default_rng(0)
    nudged = [np.asarray(x * (1 - 2.0**-7 * rng.uniform(0.01, 1, x.shape))) for x in values]  # a probability stays one
    return noise_of(evaluate, nudged, rng), evaluate(nudged)


def _level(noise: Array, outputs: Array) -> float:
    """The eps that the noisier outputs behave as if they had."""
    if not (typical := typical_size(outputs)):
        return 0.0
    relative = np.nan_to_num(4 * noise / (np.abs(outputs) + typical))[:: max(1, noise.size // 1021)]
    level = float(np.sort(relative)[-1 - relative.size // 50])
    # Anything far rougher than float32 is the function's own shape, which the step sequence deals with.
    return min(level, 100 * FLOAT32.eps) if level < 1e-3 else 0.0


def _eps_of(values: Array) -> float:
    """The eps of the narrowest dtype that holds these float64 values, unless they are round in any."""
    values = values[np.isfinite(values)][:4096]
    if not np.array_equal(FLOAT32.round(values), values) or not (values * 16 % 1).any():
        return 0.0
    holding = (dtype for dtype in (as_dtype("bfloat16"), FLOAT16) if np.array_equal(dtype.round(values), values))
    return next(holding, FLOAT32).eps
