import copy
import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis.errors import InvalidArgument

from pytest_mlnumerics import check_reference
from pytest_mlnumerics._backends import owner
from pytest_mlnumerics.strategies import jax_arrays, ndarrays, operands, rebuild, tensors

quantizers = pytest.importorskip("benchmarks.subjects.quantizers", exc_type=ImportError)
LOSSY = ("affine", "per_", "tensor's scale")  # they divide by 127.5, say, or by a scale that is no power of two


def is_lossless(quantize, x, block):
    values, scales, *points = (owner(y).to_numpy(y).astype(float) for y in quantize(x))
    sides = (1, block) if isinstance(block, int) else block
    spread = [np.kron(y.reshape(len(x) // sides[0], -1), np.ones(sides)) for y in (scales, *points)]
    return np.array_equal((values - sum(spread[1:])) * spread[0], x.double())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in quantizers.theirs() if not any(x in name for x in LOSSY)])
def test_one_set_of_values_passes_every_scale_rule(name, dtype):
    quantize, format, block = quantizers.theirs()[name]
    draw = functools.partial(rebuild, quantizers.SHAPE, dtype, seed=5, exact_in=format, block=block)
    assert is_lossless(quantize, draw(), block)
    assert is_lossless(quantize, draw(all_levels=True), block) != name.endswith(", CEIL")


@pytest.mark.parametrize("format", ["int8", "int4", "uint4"])
def test_integer_formats(format):
    assert is_lossless(
        quantizers.ours(format, None), rebuild((4, 64), "float16", seed=1, exact_in=format, block=32), 32
    )


def test_all_levels_and_several_scales_occur():
    blocks = rebuild((64, 32), "float32", seed=0, exact_in="float4_e2m1fn", block=32, all_levels=True)
    largest = blocks.abs().amax(1, keepdim=True)
    assert len((blocks / largest).unique()) == 15 and len(largest.unique()) == 5


@settings(max_examples=10)
@given(
    operands(
        "m k, n k, n", "bfloat16", exact_in=("float4_e2m1fn",) * 2 + (None,), block=32, dims={"k": 64}, layout="any"
    )
)
def test_a_quantised_matmul_equals_the_plain_one(args):
    check_reference(functools.partial(quantizers.matmul, None), lambda a, b: a @ b.T, args[:2], grads=False)


@pytest.mark.parametrize("fault", quantizers.MATMUL_FAULTS)
def test_a_fault_in_a_quantised_matmul_fails(fault):
    args = [rebuild((16, 64), "bfloat16", seed=seed, exact_in="float4_e2m1fn", block=32) for seed in (1, 2)]
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(functools.partial(quantizers.matmul, fault), lambda a, b: a @ b.T, args, grads=False)


@settings(max_examples=15)
@given(ndarrays(exact_in="int4") | jax_arrays((3, 37), exact_in=" INT4 ", block=(3, 37)))
def test_any_shape_and_framework(x):
    scaled = np.asarray(x) / np.abs(x).max() * 7
    assert np.allclose(scaled, scaled.round())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact_in": "fp4"}, "unknown format"),
        ({"exact_in": "int8", "min_value": 0}, "does not go with min_value"),
        ({"exact_in": "int8", "dtype": "int8"}, "real floating dtype"),
        ({"exact_in": "int8", "block": (2, 2), "shape": 4}, "more axes"),
        ({"block": 32}, "no effect without it"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InvalidArgument, match=message):
        tensors(**options).validate()


def test_a_torchao_module_against_its_original():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    original, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(8, 64)
    quantize_(quantized := copy.deepcopy(original), Int8WeightOnlyConfig())
    with pytest.raises(AssertionError, match=r"(?s)docs/quantization.md.*quantised weights have no gradient"):
        check_reference(quantized, original, x)
    result = check_reference(quantized, original, x, rtol=0.05, atol=0.05)
    assert "gradient of args[0]" in result.checked and "parameter 0.weight" in str(result.skipped)
    with torch.no_grad():
        original[0].weight.copy_(quantized[0].weight.dequantize())
    check_reference(quantized, original, x)


def test_a_wrong_factor_is_not_taken_for_quantisation():
    with pytest.raises(AssertionError) as caught:
        check_reference(lambda x: 1.05 * x, lambda x: x, torch.randn(256))
    assert "quantis" not in str(caught.value)
