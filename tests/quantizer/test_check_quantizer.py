import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from pytest_mlnumerics import InconclusiveCheck, check_quantizer
from pytest_mlnumerics._numerics.grids import FORMATS, levels_of

quantizers = pytest.importorskip("benchmarks.subjects.quantizers", exc_type=ImportError)

CAUSES = {
    "truncation": "truncated, not rounded",
    "a signed maximum": "with its sign",
    "a maximum over half the block": "only a part of the block",
    "scales shifted by one block": "shifted by one block",
    "scales transposed": "transposed",
    "NaN from a zero block": "(?s)for a block of zeros.*0 / 0",
    "overflow to NaN": "(?s)the right level is -?240.*overflows",
    "the range of e4m3fn for e4m3fnuz": "top level is 448",
    "the range of e4m3fnuz for e4m3fn": "for another top level",
    "a wasted bit": "leaves levels unused",
    "22% of clipping": "divided by more than the top level",
    "a zero point off by one": "zero point is off by one",
    "another zero point than was used": "off by one from the one that was used",
    "biased stochastic rounding": "the rounding is biased",
}
NF4 = [
    -1,
    -0.6962,
    -0.5251,
    -0.3949,
    -0.2844,
    -0.1848,
    -0.091,
    0,
    0.0796,
    0.1609,
    0.2461,
    0.3379,
    0.4407,
    0.5626,
    0.723,
    1,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("fault", "format"), quantizers.FAULTS.items())
def test_each_fault_fails_with_its_cause_and_its_twin_passes(fault, format, dtype):
    rounding = "stochastic" if "stochastic" in fault else "nearest"
    check = functools.partial(
        check_quantizer, x=torch.randn(8, 96).to(dtype), format=format, block=32, rounding=rounding
    )
    result = check(quantizers.ours(format, rounding))
    assert "a last block that is short" in result.checked and not result.skipped
    with pytest.raises(AssertionError, match=CAUSES[fault]):
        check(quantizers.ours(format, fault))


@pytest.mark.parametrize("name", quantizers.theirs())
@pytest.mark.filterwarnings("ignore")  # torch's own quantisation is deprecated
def test_torchaos_and_torchs_quantisers(name):
    quantize, format, block = quantizers.theirs()[name]
    x = torch.randn(quantizers.SHAPE).bfloat16()
    if name.startswith("float8") and "floor" not in name:
        assert quantize(0 * x)[0].isnan().all()
        with pytest.raises(AssertionError, match="for a block of zeros"):
            check_quantizer(quantize, x, format, block=block)
    else:
        assert "exact ties" in check_quantizer(quantize, x, format, block=block).checked


def by_rows(levels, x):
    scales = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-4) / levels[-1]
    return levels[np.abs((x / scales)[..., None] - levels).argmin(-1)], scales


@pytest.mark.parametrize("format", [*FORMATS, NF4], ids=lambda x: x if isinstance(x, str) else "NF4")
def test_each_format_in_numpy(format, rng):
    levels = np.array(format) if format is NF4 else levels_of(format)
    x = np.abs(rng.normal(size=(3, 16))).astype("float32")
    check_quantizer(functools.partial(by_rows, levels), x, format, block=16)
    with pytest.raises(AssertionError, match="wrong level"):
        check_quantizer(functools.partial(by_rows, np.delete(levels, -2)), x, format, block=16, seed=1)


def test_the_grids_are_those_of_ml_dtypes():
    assert levels_of("int4").tolist() == list(range(-8, 8)) and levels_of("uint8").tolist() == list(range(256))
    assert levels_of("float4_e2m1fn")[7:].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    for name in (name for name in FORMATS if "float" in name):
        assert levels_of(name)[-1] == ml_dtypes.finfo(name).max


def test_square_blocks_in_jax():
    def quantize(x, noise=0.5):
        tiles = x.reshape(2, 32, 2, 32)
        scales = jnp.maximum(abs(tiles).max((1, 3), keepdims=True), 1e-4) / 7
        return jnp.floor(tiles / scales + noise).clip(-7, 7).astype(jnp.int4).reshape(x.shape), scales

    x = jax.random.normal(jax.random.key(0), (64, 64))
    options = {"format": jnp.int4, "block": (32, 32)}
    assert "a last block that is short" in check_quantizer(quantize, x, **options).skipped
    rng = np.random.default_rng(0)
    check_quantizer(lambda x: quantize(x, rng.random((2, 32, 2, 32), "float32")), x, rounding="stochastic", **options)
    with_a_fixed_key = functools.partial(quantize, noise=jax.random.uniform(jax.random.key(1), (2, 32, 2, 32)))
    with pytest.raises(AssertionError, match="each call has the same noise"):
        check_quantizer(with_a_fixed_key, x, rounding="stochastic", **options)
    with pytest.raises(AssertionError, match="biased"):
        check_quantizer(quantize, x, rounding="stochastic", **options)
    with pytest.raises(AssertionError, match="not rounded to the even level"):
        check_quantizer(quantize, x, rounding="nearest_even", **options)


@pytest.mark.parametrize("format", ["int8", "uint4", "float8_e4m3fn"])
def test_ties_to_even(format):
    check_quantizer(quantizers.ours(format, None), torch.randn(4, 64), format, block=32, rounding="nearest_even")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("divide", [torch.div, lambda x, scales: x * (1 / scales)])
def test_arithmetic_in_16_bits_is_right_only_for_an_x_in_16_bits(divide, dtype):
    def quantize(x):
        scales = x.abs().amax(-1, keepdim=True).clamp(min=3e-3) / 127
        return divide(x.to(dtype), scales.to(dtype)).round().clamp(-127, 127), scales

    check_quantizer(quantize, torch.randn(16, 64).to(dtype), "int8", block=64)
    with pytest.raises(AssertionError, match="narrower dtype"):
        check_quantizer(quantize, torch.randn(16, 64), "int8", block=64)


def test_a_fixed_scale_must_suit_the_users_x_alone_and_must_saturate():
    x = torch.randn(64)
    assert check_quantizer(lambda x: ((x / 0.03).round().clamp(-128, 127), 0.03), x, "int8").skipped
    with pytest.raises(AssertionError, match="wraps around"):
        check_quantizer(lambda x: ((x / 0.03).round().long().to(torch.int8), 0.03), x, "int8")
    with pytest.raises(AssertionError, match="too large for its block"):
        check_quantizer(lambda x: ((x / 3).round(), 3.0), x, "int8")


def test_a_short_last_block_that_is_forgotten():
    def quantize(x):
        values, scales = quantizers.symmetric("int8", None, x)
        values[..., x.shape[-1] // 32 * 32 :] = 0
        return values, scales

    with pytest.raises(AssertionError, match="for a last block that is short"):
        check_quantizer(quantize, torch.randn(2, 64), "int8", block=32)


def test_too_few_elements_to_show_a_bias_are_inconclusive():
    quantize, state = functools.partial(quantizers.symmetric, "int4", "stochastic"), torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InconclusiveCheck, match="larger x"):
        patch.setattr("pytest_mlnumerics._checks.quantizer.checks.MAX_CALLS", 16)
        check_quantizer(quantize, torch.zeros(1, 32), "int4", block=32, rounding="stochastic")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("quantize", "options", "message"),
    [
        (None, {"format": "fp4"}, "unknown format 'fp4'.*float4_e2m1fn"),
        (None, {"format": "float32"}, "unknown format"),
        (None, {"format": [1.0]}, "two or more"),
        (None, {"block": 16}, r"has 8 blocks of shape \(1, 16\), so scales must have as many elements, and has 4"),
        (None, {"block": (1, 1, 32)}, "more axes"),
        (None, {"block": 0}, "positive int"),
        (None, {"rounding": "up"}, "unknown rounding"),
        (lambda x: (x[:, ::2], 1.0), {}, r"unpacked, in x's shape \(2, 64\)"),
        (lambda x: x, {}, r"must return \(values, scales\)"),
    ],
)
def test_mistakes_are_named(quantize, options, message):
    with pytest.raises(ValueError, match=message):
        check_quantizer(
            quantize or quantizers.ours("int8", None), torch.randn(2, 64), **{"format": "int8", "block": 32, **options}
        )
