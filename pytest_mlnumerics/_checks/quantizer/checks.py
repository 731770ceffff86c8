"""`check_quantizer`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import NUMPY, owner
from ..._core.arguments import check_name
from ..._core.dtypes import Array
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Report, Stop, inconclusive, wrong
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._judge.policy import make_policy
from ..._numerics.grids import checked_block, format_name, levels_of
from ..._report.conclusion import checking, conclude
from ..._report.words.quantizer import Cause, Quantizing
from ..._report.words.skips import Part, Why
from ..._run.leaves import Leaf
from .bias import ENOUGH_ELEMENTS, Bias
from .breaches import finding_for
from .inputs import Inputs
from .quantized import Quantized, Quantizer, WrongShapes
from .rules import exact_ties, first_breach

_ROUNDINGS = ("nearest", "nearest_even", "stochastic")
# A bias on a small x is measured over up to this many calls.
MAX_CALLS = 1024
# A check that would miss a bias of this share of a step says nothing.
COARSEST_BIAS = 0.05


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
    quantizer = Quantizer(quantize, like, checked_block(block), levels)
    policy = make_policy("check_quantizer", err_msg=err_msg, seed=seed)
    randomness = [_backends.state(name).randomness() for name in _backends.loaded()]
    with checking(policy) as report:
        try:
            _check(quantizer, rounding, policy.seed, report)
        finally:  # only now, since stochastic rounding needs new draws in each call
            for state in randomness:
                state.rewind()
        return conclude(policy, report)


def _check(quantize: Quantizer, rounding: str, seed: int, report: Report) -> None:
    __tracebackhide__ = True
    ties = 0

    def require(name: str | Message, quantized: Quantized, *, has_own_scales: bool) -> None:
        __tracebackhide__ = True
        nonlocal ties
        if breach := first_breach(quantized, rounding, has_own_scales=has_own_scales):
            raise Stop(finding_for(quantized, breach, rounding, name))
        report.checked.append(name)
        if rounding == "nearest_even":
            ties += int(exact_ties(quantized).sum())

    first = quantize(quantize.like.values)
    require("your x", first, has_own_scales=True)
    inputs = Inputs(quantize, first, seed)
    is_dynamic = any(not np.array_equal(quantize(k * inputs.random()).scales, first.scales) for k in (1, 300))
    if not is_dynamic:
        report.skip(Part.SCALES(), Why.FIXED_SCALES())
    for name, x in inputs:
        require(name, quantize(x), has_own_scales=is_dynamic)
    if (short := _with_short_last_block(quantize, inputs, report)) is not None:
        require(Part.SHORT_BLOCK(), short, has_own_scales=is_dynamic)

    if rounding == "nearest_even" and not ties:
        raise Stop(inconclusive(Quantizing.NO_EXACT_TIE()))
    if rounding == "stochastic":
        _require_no_bias(quantize, inputs)


def _with_short_last_block(quantize: Quantizer, inputs: Inputs, report: Report) -> Quantized | None:
    __tracebackhide__ = True
    if (x := inputs.with_short_last_block()) is None:
        return None
    try:
        quantized = attempt(quantize, x)
    except WrongShapes as error:
        quantized = Unsupported(error)
    if isinstance(quantized, Unsupported):
        report.skip(Part.SHORT_BLOCK(), Why.NO_SHORT_BLOCK(shape=x.shape, error=quantized))
        return None
    return quantized


def _require_no_bias(quantize: Quantizer, inputs: Inputs) -> None:
    __tracebackhide__ = True
    bias, x = Bias(), inputs.random()
    first = quantize(x)
    bias.add(first)
    # With a fixed key each call has the same noise, so more calls are no more evidence.
    has_fresh_noise = not np.array_equal(first.values, quantize(x).values)
    if has_fresh_noise:
        for _ in range(MAX_CALLS):
            if bias.count >= ENOUGH_ELEMENTS:
                break
            bias.add(quantize(inputs.random()))

    if mean_error := bias.worst():
        cause = Cause.UNEVEN_NOISE() if has_fresh_noise else Cause.NO_NOISE()
        raise Stop(wrong(Quantizing.BIASED(), mean_error, Quantizing.LIKELY_CAUSE(cause=cause)))
    if bias.resolution > COARSEST_BIAS:
        raise Stop(inconclusive(Quantizing.TOO_FEW(count=bias.count, bias=bias.resolution)))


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
