"""What the suites find in liger-kernel and fla, shown without this package. Each raises while its fault lasts."""

from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from fla.modules.norm.l2norm import l2norm
from liger_kernel.ops import geglu, group_norm, swiglu
from triton.runtime import interpreter


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


def _with_floats(argument, convert=interpreter._implicit_cvt):
    """The interpreter leaves a float as it is, where a GPU makes it a tensor."""
    return interpreter.interpreter_semantic.to_tensor(argument) if isinstance(argument, float) else convert(argument)


def _group_norm(x, weight, bias):
    with mock.patch.object(group_norm, "rsqrt", lambda x: tl.rsqrt(x)):  # the interpreter lacks libdevice
        return group_norm.LigerGroupNormFunction.apply(x, weight, bias, 2, 1, 1e-5)


def variance_in_one_pass():
    x, weight, bias = 100 + torch.linspace(0, 0.1, 16).view(1, 2, 8), torch.ones(2), torch.zeros(2)
    exact = F.group_norm(x.double(), 1).float()
    torch.testing.assert_close(_group_norm(x, weight, bias), exact, rtol=0, atol=0.01)


def gradients_through_bfloat16():
    """Unless the dtype is float32, it casts the sums of the gradients of weight and bias to bfloat16."""
    x, weight, bias = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 2, 8), 2, 2))
    incoming = torch.randn_like(x)
    (gradient,) = torch.autograd.grad(_group_norm(x, weight, bias), bias, incoming)
    torch.testing.assert_close(gradient, incoming.sum((0, 2)), rtol=1e-5, atol=0)


def overwrites_its_arguments(function):
    a, b = torch.randn(2, 8, requires_grad=True), torch.randn(2, 8, requires_grad=True)
    before = a.detach().clone()
    with mock.patch.object(geglu, "tanh", _tanh), mock.patch.object(interpreter, "_implicit_cvt", _with_floats):
        function.apply(a, b).sum().backward()
    torch.testing.assert_close(a.detach(), before)


def refuses_a_transposed_column():
    l2norm(torch.ones(1, 3).T)


# For each kernel, the parts of the ids of the tests that must be red, and the confirmation for each.
FAULTS = {
    ("liger-kernel", "group_norm"): {
        "test_reference[cpu-float32]": variance_in_one_pass,
        "test_grads": gradients_through_bfloat16,
    },
    ("liger-kernel", "swiglu"): dict.fromkeys(
        ("test_grads", "test_contract"), lambda: overwrites_its_arguments(swiglu.LigerSiLUMulFunction)
    ),
    ("liger-kernel", "geglu"): dict.fromkeys(
        ("test_grads", "test_contract"), lambda: overwrites_its_arguments(geglu.LigerGELUMulFunction)
    ),
    ("fla", "l2norm"): {"test_reference": refuses_a_transposed_column},
}
