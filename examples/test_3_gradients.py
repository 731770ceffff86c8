"""Gradient checks: a custom Function in every dtype, a module, a nested tree, and rules in JAX and NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings

from pytest_mlnumerics import check_grads, check_vjp, requires_jax
from pytest_mlnumerics.strategies import trees

torch = pytest.importorskip("torch")


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (-x).sigmoid())


class SwishWithDroppedTerm(Swish):
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sigmoid()


@pytest.mark.gradcheck(order=2)
@pytest.mark.dtypes
def test_swish(dtype):
    return Swish.apply, (torch.randn(64, 64, dtype=dtype),)


def test_a_dropped_term_is_found_in_bfloat16():
    with pytest.raises(AssertionError, match="the formula is wrong"):
        check_grads(SwishWithDroppedTerm.apply, (torch.randn(64, 64, dtype=torch.bfloat16),))


def test_a_module_with_dropout(gradcheck):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.GELU())
    result = gradcheck(model, torch.randn(4, 8))
    assert result.arguments == ("parameter 0.weight", "parameter 0.bias", "args[0]")


def squared_norm(tree):
    if isinstance(tree, torch.Tensor):
        return tree.square().sum()
    return sum(map(squared_norm, tree.values() if isinstance(tree, dict) else tree))


@pytest.mark.gradcheck(modes=["rev"])
@settings(max_examples=15)
@given(trees(max_leaves=4))
def test_any_nested_tree_of_tensors(tree):
    return squared_norm, (tree,)


@requires_jax
@pytest.mark.gradcheck(order=2)
@pytest.mark.dtypes("float32", "bfloat16", framework="jax")
def test_a_custom_rule_in_jax(dtype):
    import jax

    softplus = jax.custom_jvp(lambda x: jax.numpy.logaddexp(x, 0))
    softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))
    return softplus, (jax.numpy.linspace(-4, 4, 16, dtype=dtype),)


def test_a_hand_written_gradient_in_numpy():
    check_vjp(np.sin, lambda x: (np.sin(x), lambda grad: (grad * np.cos(x),)), (np.linspace(0, 3, 8),))
