"""A block quantiser, and a matmul on its output, both tested without a tolerance."""

import numpy as np
import pytest
from hypothesis import given, settings

from pytest_mlnumerics import check_quantizer, check_reference
from pytest_mlnumerics.strategies import operands


def quantize(x, rounded=np.rint):
    """Symmetric int4, with one scale for each row."""
    scales = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-4) / 7
    return rounded(x / scales).astype(np.int8), scales


def quantized_matmul(a, b):
    (a, a_scales), (b, b_scales) = quantize(a), quantize(b)
    return (a.astype(np.int32) @ b.T).astype(np.float32) * a_scales * b_scales.T


def test_the_quantizer():
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    check_quantizer(quantize, x, "int4", block=64, rounding="nearest_even")
    with pytest.raises(AssertionError, match="truncated"):
        check_quantizer(lambda x: quantize(x, np.trunc), x, "int4", block=64)


@settings(max_examples=20)
@given(operands("m 64, n 64", framework="numpy", exact_in="int4", block=64))
def test_the_matmul_on_values_that_int4_holds(args):
    check_reference(quantized_matmul, lambda a, b: a @ b.T, args)
