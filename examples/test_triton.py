"""A Triton kernel on drawn inputs: its values, and its contract. Without a GPU it runs under the interpreter."""

import pytest
from hypothesis import given, settings

from pytest_mlnumerics import available, check_contract, check_reference
from pytest_mlnumerics.strategies import tensors

torch, triton, tl = map(pytest.importorskip, ("torch", "triton", "triton.language"))


@triton.jit
def double_kernel(x, out, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, 2 * tl.load(x + places, mask=places < size), mask=places < size)


def double(x):
    out = x.new_empty(x.shape)
    double_kernel[(triton.cdiv(x.numel(), 4096),)](x.contiguous(), out, x.numel(), 4096)
    return out


@settings(max_examples=5)
@given(tensors(layout="any", device="cuda" if available("cuda") else "cpu"))
def test_double(x):
    check_reference(double, lambda x: x + x, x, grads=False)
    check_contract(double, x)
