"""Which scales suit a block."""

import functools

import numpy as np
import pytest
import torch

from pytest_mlnumerics import check_quantizer


def symmetric(x, divisor=127, top=127, scale_of=lambda scales: scales):
    scales = scale_of(x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / divisor)
    return torch.where(scales > 0, x / scales, 0).round().clamp(-top - 1, top), scales


def check(format="int8", x=None, keywords=(), **how):
    x = torch.randn(8, 32) if x is None else x
    return check_quantizer(functools.partial(symmetric, **how), x, format, block=32, **dict(keywords))


@pytest.mark.parametrize(("format", "top"), [("int8", 127), ("int4", 7)])
def test_the_maximum_reaches_the_top_level(format, top):
    for convention in top, top + 0.5, top + 1:
        check(format, divisor=convention, top=top)
    with pytest.raises(AssertionError, match="too large for its block"):
        check(format, divisor=0.95 * top, top=top)
    with pytest.raises(AssertionError, match="too small for its block"):
        check(format, divisor=1.03 * (top + 1), top=top)


def in_float8(scales):
    outer = scales.max() / 448
    return (scales / outer).clamp(min=2**-6).to(torch.float8_e4m3fn).float() * outer


@pytest.mark.parametrize("scale_of", [lambda scales: scales.log2().ceil().exp2(), in_float8])
def test_the_wide_band_is_for_scales_that_are_quantised(scale_of):
    check(scale_of=scale_of)
    with pytest.raises(AssertionError, match="too large for its block"):
        check(scale_of=lambda scales: 8 * scale_of(scales))


def test_an_eps_that_is_added_to_the_scale():
    check(scale_of=lambda scales: scales + 1e-6)
    with pytest.raises(AssertionError, match="too large for its block"):
        check(scale_of=lambda scales: scales + 1e-3)


def test_a_scale_that_is_kept_from_the_first_call():
    kept = []
    with pytest.raises(AssertionError, match="kept from the first call"):
        check(scale_of=lambda scales: kept.append(scales) or kept[0])


def test_searched_scales_are_not_judged_but_their_levels_are():
    searched = {"scales": " Searched"}
    check(divisor=160, keywords=searched)
    with pytest.raises(AssertionError, match="scales='searched'"):
        check(divisor=160)
    with pytest.raises(AssertionError, match="wrong level"):
        check(divisor=160, top=120, keywords=searched)


@pytest.mark.parametrize(
    ("floor", "message"), [(lambda s: s.clamp(min=3e-5), "too large"), (lambda s: s * (s > 3e-5), "block is lost")]
)
def test_no_floor_may_spoil_the_callers_x(floor, message):
    check(scale_of=floor)
    with pytest.raises(AssertionError, match=f"{message}.* for your x"):
        check(x=torch.randn(8, 32) * 1e-3, scale_of=floor)


def test_the_callers_strides_are_kept():
    x = torch.randn(32, 8).T
    check(x=x)
    with pytest.raises(AssertionError, match="for your x"):
        check_quantizer(lambda x: symmetric(x.as_strided(x.shape, (x.shape[1], 1))), x, "int8", block=32)


def with_a_minimum(x, sign=1, steps=15):
    low = x.min(-1, keepdims=True)
    step = (x.max(-1, keepdims=True) - low) / steps
    return np.round((x - low) / np.where(step == 0, 1, step)), step.astype("float16"), (sign * low).astype("float16")


def test_offsets_and_probes_that_float16_scales_can_hold(rng):
    check = functools.partial(check_quantizer, x=rng.normal(size=(8, 32)).astype("f"), format="uint4", block=32)
    assert "very small values" in check(with_a_minimum, affine="offset").checked
    for wrong in {"sign": -1}, {"steps": 12}:
        with pytest.raises(AssertionError, match="for your x"):
            check(functools.partial(with_a_minimum, **wrong), affine="offset")
    with pytest.raises(AssertionError, match="for your x"):
        check(with_a_minimum)
    with pytest.raises(ValueError, match="offsets"):
        check(lambda x: with_a_minimum(x)[:2], affine="offset")


@pytest.mark.parametrize("width", [1.0, 0.9])
def test_rows_may_share_their_noise(width):
    def quantize(x):
        scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return (x / scales + width * torch.rand(1, x.shape[1])).floor().clamp(-127, 127), scales

    check = functools.partial(check_quantizer, quantize, torch.randn(64, 64), "int8", block=64, rounding="stochastic")
    if width == 1:
        check()
    else:
        with pytest.raises(AssertionError, match="biased"):
            check()


@pytest.mark.parametrize("name", ["gguf Q4_0", "gguf Q5_1", "gguf MXFP4", "compressed-tensors NVFP4"])
@pytest.mark.filterwarnings("ignore")
def test_published_quantisers(name):
    published = pytest.importorskip("benchmarks.subjects.published_quantizers", exc_type=ImportError)
    quantize, format, block, options = published.theirs((8, 64))[name]
    assert "exact ties" in check_quantizer(quantize, torch.randn(8, 64), format, block=block, **options).checked
