"""`check_quantizer`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import NUMPY, owner
from ..._core.arguments import check_name
from ..._core.dtypes import Array, largest_finite, widen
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
from .bias import Bias
from .breaches import finding_for
from .each_element import biased_element
from .inputs import Inputs
from .quantized import Quantized, Quantizer, WrongShapes, rounded_to
from .rules import exact_ties, first_breach
from .scales import Expectation, Scales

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
    scales: str = "maximum",
    affine: str = "zero_point",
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
        scales: "maximum" if each follows its block's extremes or is fixed. With "searched", as for HQQ, only the levels
            are judged.
        affine: "zero_point", or "offset" if the third result is such that `x` is about `values * scales + offsets`.
        seed: The seed of the further inputs.
        err_msg: Text for the first line of a failure.

    Returns:
        The names of the inputs that were checked, and what was left out.
    """
    __tracebackhide__ = True
    if not callable(quantize):
        raise TypeError(f"expected a function, not {type(quantize).__name__}; the function comes before x")
    like, levels = _checked_input(x), _levels(format)
    rounding = _chosen("rounding", rounding, _ROUNDINGS)
    is_searched = _chosen("kind of scales", scales, ("maximum", "searched")) == "searched"
    has_offsets = _chosen("kind of affine", affine, ("zero_point", "offset")) == "offset"
    if rounding == "nearest_even" and _is_table(format):
        raise ValueError("a table has no even levels; pass rounding='nearest'")
    quantizer = Quantizer(quantize, like, checked_block(block), levels, has_offsets)
    policy = make_policy("check_quantizer", err_msg=err_msg, seed=seed)
    randomness = [_backends.state(name).randomness() for name in _backends.loaded()]
    with checking(policy) as report:
        try:
            _check(quantizer, rounding, policy.seed, report, is_searched=is_searched)
        finally:  # only now, since stochastic rounding needs new draws in each call
            for state in randomness:
                state.rewind()
        return conclude(policy, report)


def _check(quantize: Quantizer, rounding: str, seed: int, report: Report, *, is_searched: bool) -> None:
    __tracebackhide__ = True
    # Other inputs come first, so that a scale which is kept from the first call does not suit x.
    like = quantize.like
    noise = np.abs(np.random.default_rng(seed).normal(size=like.shape)) * (largest_finite(widen(like.values)) or 1)
    earlier = [quantize(noise / 256), quantize(np.minimum(noise, like.dtype.largest))]
    is_fixed = np.array_equal(earlier[0].scales, earlier[1].scales)
    if is_fixed:
        is_fixed = np.array_equal(earlier[0].scales, quantize(300 * noise / noise.max()).scales)
    if (dtype := rounded_to(earlier[0])) is rounded_to(earlier[1]):
        quantize = replace(quantize, scale_dtype=dtype)
    ties = 0

    def require(name: str | Message, quantized: Quantized, *, is_callers_x: bool = False) -> None:
        __tracebackhide__ = True
        nonlocal ties
        scales = Scales.FIXED if is_fixed else Scales.FROM_THE_BLOCK
        if is_searched or (is_fixed and not is_callers_x):
            scales = Scales.ANY
        if breach := first_breach(quantized, rounding, Expectation(scales, is_callers_x)):
            raise Stop(finding_for(quantized, breach, rounding, name, has_fixed_scales=is_fixed))
        report.checked.append(name)
        if rounding == "nearest_even":
            ties += int(exact_ties(quantized).sum())

    first = quantize(like.values, like.layout)
    require("your x", first, is_callers_x=True)
    if is_fixed:
        report.skip(Part.SCALES(), Why.FIXED_SCALES())
    inputs = Inputs(quantize, first, seed)
    for name, x in inputs:
        require(name, quantize(x))
    if (short := _with_short_last_block(quantize, inputs, report)) is not None:
        require(Part.SHORT_BLOCK(), short)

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
    if finding := biased_element(functools.partial(quantize, inputs.random())):
        raise Stop(finding)

    bias = Bias()
    for _ in range(MAX_CALLS):
        if bias.has_enough:
            break
        bias.add(quantize(inputs.random()))
    if mean_error := bias.worst():
        raise Stop(wrong(Quantizing.BIASED(), mean_error, Quantizing.LIKELY_CAUSE(cause=Cause.UNEVEN_NOISE())))
    if bias.resolution > COARSEST_BIAS:
        raise Stop(inconclusive(Quantizing.TOO_FEW(count=bias.count, bias=bias.resolution)))


def _chosen(what: str, given: Any, names: Sequence[str]) -> str:
    name = given.strip().lower() if isinstance(given, str) else given
    check_name(what, name, names)
    return str(name)


def _checked_input(x: Any) -> Leaf:
    if owner(x) is None or not (like := Leaf.of("x", x)).dtype.inexact or like.dtype.is_complex or like.dtype.is_narrow:
        raise TypeError("x must be an array of real floats with 16 bits or more")
    if not like.shape:
        raise ValueError("x must have an axis; write x[None]")
    if not like.values.size or not np.isfinite(like.values).all():
        raise ValueError("x must have elements, and only finite ones")
    return replace(like, layout=like.backend.layout(x))


def _is_table(format: Any) -> bool:
    return isinstance(format, list | tuple) or owner(format) is not None


def _levels(format: Any) -> Array:
    if not _is_table(format):
        return levels_of(format_name(format))
    levels = np.unique(((owner(format) or NUMPY).to_numpy(format) if owner(format) else np.array(format)).astype(float))
    if levels.size < 2 or not np.isfinite(levels).all() or levels[-1] <= 0:
        raise ValueError("a format's table needs two or more finite levels, and one above zero")
    return levels
