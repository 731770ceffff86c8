import ctypes
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from pytest_mlnumerics import check_autocast, check_finite, check_grads, check_reference


def began_at(check, f, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check(f, *args, **options)
    [line] = (line for line in str(caught.value).splitlines() if "began at: " in line)
    return line.partition("began at: ")[2]


def line_of(function, offset):
    return f"test_origins.py:{inspect.getsourcelines(function)[1] + offset}"


@pytest.mark.parametrize("m", [torch, jnp], ids=["torch", "jax"])
def test_decoys_are_passed_over(m):
    def f(x):
        cleaned = m.nan_to_num(m.sqrt(x))
        masked = m.where(x > 0, x, -np.inf)
        unused = m.concatenate([m.log(x), m.sqrt(cleaned - 1)])
        return unused[2:] + m.exp(masked)

    assert began_at(check_finite, f, m.asarray([-1.0, 4.0])) == f"{line_of(f, 3)}, sqrt, forward: sqrt(-1) is NaN"
    assert check_finite(f, m.asarray([2.0, 4.0])).checked == ("output", "gradient of args[0]")


def test_what_the_operation_was_given():
    def square(x):
        return x * x

    assert began_at(check_finite, square, torch.tensor([600.0]).half()).endswith("float16 overflow: 600 * 600")
    assert began_at(check_finite, torch.sqrt, torch.zeros(2)) == "sqrt, backward: sqrt of 0 has an infinite slope"
    assert check_finite(torch.sqrt, torch.zeros(2), grads=False).checked == ("output",)
    assert began_at(check_finite, square, torch.tensor([1, np.nan])) == "args[0]: it holds nan at [1]"
    model, masked = nn.Sequential(nn.Identity(), nn.Softmax(-1)), torch.tensor([[0, -np.inf], [-np.inf, -np.inf]])
    assert began_at(check_finite, model, masked) == "softmax, forward, in 1: row [1] of its input is all -inf"


def test_a_backward_pass_inside_jit_and_scan():
    def step(total, row):
        return total + jnp.sqrt(row), None

    found = began_at(check_finite, jax.jit(lambda x: jax.lax.scan(step, 0.0, x)[0]), jnp.arange(3.0))
    assert found.startswith(line_of(step, 1)) and "backward" in found and "infinite slope" in found


def test_an_opaque_kernel_is_named_by_its_place():
    def kernel(x):
        out = torch.empty_like(x)
        ctypes.memset(out.data_ptr(), 0xFF, 4)
        return out + x

    assert began_at(check_finite, kernel, torch.ones(2)).startswith(f"after {line_of(kernel, 1)}, a kernel")


def test_the_other_checks_say_it_too():
    def naive(x):
        weights = x.exp()
        return weights / weights.sum()

    def gram(x):
        return x @ x.T

    x = torch.tensor([1.0, 20.0]).half()
    assert began_at(check_reference, naive, lambda x: x.softmax(0), x).startswith(f"{line_of(naive, 1)}, exp")
    assert began_at(check_grads, naive, x).startswith(f"{line_of(naive, 1)}, exp")
    assert began_at(check_autocast, gram, torch.full((2, 2), 300.0), "float16").startswith(f"{line_of(gram, 1)}, mm")


def test_what_cannot_be_checked_is_said():
    with pytest.raises(ValueError, match="grads=True"):
        check_finite(np.sqrt, np.ones(2), grads=True)
    assert "only the operations of torch and JAX" in began_at(check_finite, np.sqrt, -np.ones(2))
