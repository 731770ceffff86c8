"""Kernels against plain references, and a result against its stored self."""

import unittest

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlnumerics import check_reference
from pytest_mlnumerics.strategies import devices, indices, operands

torch = pytest.importorskip("torch")


class FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        inverse_rms = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, inverse_rms = ctx.saved_tensors
        normed, scaled = x * inverse_rms, grad.float() * weight
        grad_x = inverse_rms * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x.to(x.dtype), (grad * normed).sum(0).to(weight.dtype)


def plain_rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps=1e-6)


@pytest.mark.devices
@pytest.mark.dtypes("float32", "float16", "bfloat16")
@settings(max_examples=30)
@given(data=st.data())
def test_rms_norm(data, device, dtype):
    args = data.draw(operands("rows d, d", dtype, device=device))
    check_reference(FusedRMSNorm.apply, plain_rms_norm, args)  # the output and both gradients


def index_add(target, rows, source):
    for row, values in zip(rows, source, strict=True):
        target[row] += values
    return target


def index_copy(target, rows, source):
    for row, values in zip(rows, source, strict=True):
        target[row] = values
    return target


@st.composite
def index_arguments(draw, dtypes, unique):
    device, size = draw(devices()), draw(st.integers(1, 20))
    rows = draw(indices(size, dtype=st.sampled_from(dtypes), unique=draw(unique), device=device))
    target, source = draw(operands("size d, rows d", dims={"size": size, "rows": len(rows)}, device=device))
    return target, rows, source


class TestIndexing(unittest.TestCase):
    @settings(max_examples=50)
    @given(index_arguments(["int32", "int64"], unique=st.booleans()))
    def test_index_add(self, args):
        check_reference(lambda x, rows, y: x.index_add_(0, rows, y), index_add, args, reference_in="numpy")

    # With a duplicate index, which row wins is undefined. torch takes only int64 here.
    @settings(max_examples=50)
    @given(index_arguments(["int32", "int64"], unique=st.just(True)))
    def test_index_copy(self, args):
        check_reference(lambda x, rows, y: x.index_copy_(0, rows.long(), y), index_copy, args, reference_in="numpy")


def test_an_optimizer_has_not_drifted(assert_golden):
    weight = torch.from_numpy(np.linspace(1, 2, 8, dtype=np.float32)).requires_grad_()
    optimizer = torch.optim.Adam([weight], lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        weight.pow(3).sum().backward()
        optimizer.step()
    assert_golden({"weight": weight, "state": optimizer.state[weight]})  # written by --mlnumerics-update
