"""`check_quantizer`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import NUMPY, owner
from ..._core.arguments import check_name, checked_int
from ..._core.dtypes import Array
from ..._core.errors import InconclusiveCheck
from ..._core.exceptions import Unsupported, attempt
from ..._core.results import CheckResult
from ..._execution.checking import checking, counted, titled
from ..._execution.leaves import Leaf
from ..._numerics.grids import checked_block, format_name, levels_of
from .bias import ENOUGH, Bias
from .inputs import Inputs
from .quantized import Quantized, Quantizer, WrongShapes
from .report import described
from .rules import exact_ties, first_breach

_ROUNDINGS = ("nearest", "nearest_even", "stochastic")
_MOST_CALLS = 1024  # to measure a bias on a small x
_COARSEST_BIAS = 0.05  # of a step. A check that would miss more says nothing
_SHORT = "a last block that is short"


def check_quantizer(
    quantize: Callable[[Any], Any],
    x: Any,
    format: Any,
    *,
    block: int | Sequence[int] | None = None,
    rounding: str = "nearest",
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that each scale suits its block, and that each value is the nearest level of the format under that scale.

        check_quantizer(to_mxfp4, torch.randn(8, 64), "float4_e2m1fn", block=32)

    Beside `x` it tries zeros, outliers, ties and other inputs of that shape and dtype. It needs no tolerance.

    Args:
        quantize: Returns `(values, scales)` or `(values, scales, zero_points)`, so that `x` is about
            `(values - zero_points) * scales`. The values are unpacked, in the shape of `x` and in any dtype. There is
            one scale for each block, in row-major order.
        x: A floating array of NumPy, torch or JAX.
        format: A dtype or its name, such as "int4" or "float8_e4m3fn", or an array of levels.
        block: None for one scale, an int for stretches of the last axis, or a shape such as `(128, 128)`.
        rounding: "nearest" (ties either way), "nearest_even", or "stochastic" (a neighbour, and unbiased).
        seed: The seed of the further inputs.
        err_msg: Text for the first line of a failure.

    Returns:
        The names of the inputs that were checked, and what was left out.
    """
    __tracebackhide__ = True
    if not callable(quantize):
        raise TypeError(f"expected a function, not {type(quantize).__name__}; the function comes before x")
    like, levels = _checked_input(x), _levels(format)
    check_name("rounding", rounding := rounding.strip().lower() if isinstance(rounding, str) else rounding, _ROUNDINGS)
    if rounding == "nearest_even" and _is_table(format):
        raise ValueError("a table has no even levels; pass rounding='nearest'")
    quantizer, title = Quantizer(quantize, like, checked_block(block), levels), titled("check_quantizer", err_msg)
    randomness = [_backends.state(name).randomness() for name in _backends.loaded()]
    with checking(title):
        try:
            return _check(quantizer, rounding, checked_int("seed", seed, 0), title)
        finally:
            for state in randomness:
                state.rewind()


def _check(quantize: Quantizer, rounding: str, seed: int, title: str) -> CheckResult:
    __tracebackhide__ = True
    checked, skipped, ties = list[str](), dict[str, str](), 0

    def require(name: str, found: Quantized, *, has_own_scales: bool) -> None:
        __tracebackhide__ = True
        nonlocal ties
        if breach := first_breach(found, rounding, has_own_scales=has_own_scales):
            raise AssertionError(f"{title}: {described(found, breach, rounding, name)}")
        checked.append(name)
        ties += int(exact_ties(found).sum()) if rounding == "nearest_even" else 0

    require("your x", first := quantize(quantize.like.values), has_own_scales=True)
    inputs = Inputs(quantize, first, seed)
    is_dynamic = any(not np.array_equal(quantize(k * inputs.random()).scales, first.scales) for k in (1, 300))
    if not is_dynamic:
        skipped["whether the scales suit other inputs"] = (
            "they are fixed, so only your x can show it; use a realistic one"
        )
    for name, x in inputs:
        require(name, quantize(x), has_own_scales=is_dynamic)
    if (short := inputs.with_short_last_block()) is not None:
        try:
            found: Quantized | Unsupported | WrongShapes = attempt(quantize, short)
        except WrongShapes as error:
            found = error
        if isinstance(found, Quantized):
            require(_SHORT, found, has_own_scales=is_dynamic)
        else:
            skipped[_SHORT] = f"the quantiser does not support shape {short.shape} ({found}); pad it if you need that"
    if rounding == "nearest_even" and not ties:
        raise InconclusiveCheck(
            f"{title} is inconclusive: no scale was a power of two, so no tie was exact; use 'nearest'"
        )
    if rounding == "stochastic":
        _require_no_bias(quantize, inputs, title)
    return CheckResult(tuple(dict.fromkeys(checked)), counted(skipped))


def _require_no_bias(quantize: Quantizer, inputs: Inputs, title: str) -> None:
    __tracebackhide__ = True
    bias, x = Bias(), inputs.random()
    bias.add(found := quantize(x))
    # With a fixed key each call has the same noise, so more calls are no more evidence.
    has_fresh_noise = not np.array_equal(found.values, quantize(x).values)
    for _ in range(_MOST_CALLS * has_fresh_noise):
        if bias.count >= ENOUGH:
            break
        bias.add(quantize(inputs.random()))
    if text := bias.worst():
        cause = (
            "the noise is not uniform over a whole step" if has_fresh_noise else "no noise, or one that is not uniform"
        )
        raise AssertionError(f"{title}: the rounding is biased, for random values\n  {text}\n  likely cause: {cause}")
    if bias.resolution > _COARSEST_BIAS:
        raise InconclusiveCheck(
            f"{title} is inconclusive: {bias.count:,} elements would not show a bias of {bias.resolution:.2f} steps."
            " Pass a larger x, or one in float32"
        )


def _checked_input(x: Any) -> Leaf:
    if owner(x) is None or not (like := Leaf.of("x", x)).dtype.inexact or like.dtype.is_complex or like.dtype.is_narrow:
        raise TypeError("x must be an array of real floats with 16 bits or more")
    if not like.values.size or not np.isfinite(like.values).all():
        raise ValueError("x must have elements, and only finite ones")
    return like


def _is_table(format: Any) -> bool:
    return isinstance(format, list | tuple) or owner(format) is not None


def _levels(format: Any) -> Array:
    if not _is_table(format):
        return levels_of(format_name(format))
    levels = np.unique(((owner(format) or NUMPY).to_numpy(format) if owner(format) else np.array(format)).astype(float))
    if levels.size < 2 or not np.isfinite(levels).all() or levels[-1] <= 0:
        raise ValueError("a format's table needs two or more finite levels, and one above zero")
    return levels
