"""Kernels whose behaviour the reference, or a plain wide run, does not show."""

import numpy as np
import pytest
import torch

from pytest_mlnumerics import InconclusiveCheck, check_grads, check_reference


def opaque(forward, backward):
    """A kernel that computes in float32 or wider, out of the record's sight, and may read its own output."""

    def in_numpy(function, *tensors):
        arrays = (x.detach().to(torch.promote_types(x.dtype, torch.float32)).numpy() for x in tensors)
        return torch.from_numpy(function(*arrays)).to(tensors[0].dtype)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, y := in_numpy(forward, x))
            return y

        @staticmethod
        def backward(ctx, gradient):
            return in_numpy(backward, gradient, *ctx.saved_tensors)

    return Kernel.apply


def test_a_slope_that_the_reference_loses_even_in_float64():
    def sigmoid(factor):
        return opaque(lambda x: 1 / (1 + np.exp(-x)), lambda g, x, y: factor * g * y / (1 + np.exp(x)))

    x = torch.tensor([40.0, 45, 50, -60, -70, -80, 1]).bfloat16()
    with pytest.raises(InconclusiveCheck, match="only in a tail"):  # and not a wrong formula
        check_reference(sigmoid(1), torch.sigmoid, x)
    with pytest.raises(AssertionError, match="formula is wrong"):
        check_reference(sigmoid(1.002), torch.sigmoid, x)


def test_results_that_underflow_in_float32_are_no_common_factor():
    def exp(factor):
        return opaque(lambda x: factor * np.exp(x), None)

    x = torch.linspace(-200, -60, 64).bfloat16()
    check_reference(exp(1), torch.exp, x, grads=False)
    with pytest.raises(AssertionError, match="formula is wrong"):
        check_reference(exp(1.002), torch.exp, x, grads=False)


def test_a_backward_pass_that_reads_its_rounded_output():
    def softsign(slope):
        return opaque(lambda x: x / (x * x + 1e-5) ** 0.5, slope)

    x = torch.ones(3).bfloat16()
    check_grads(softsign(lambda g, x, y: g * (1 - y * y) / (x * x + 1e-5) ** 0.5), x)
    with pytest.raises(AssertionError, match="precision is lost"):
        check_grads(softsign(lambda g, x, y: g * 1e-5 / (x * x + 1e-5) ** 1.5 * (x.itemsize == 8)), x)


def test_a_write_that_only_the_differentiated_run_makes_is_named():
    def square(x):
        y = x * x.detach().clone()
        if x.requires_grad:
            x.data.zero_()
        return y

    result = check_reference(square, lambda x: x * x.detach(), torch.randn(4))
    assert "differentiated" in result.skipped["a write to args[0]"]
