import collections
import copy
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from pytest_mlnumerics import check_grads, check_jvp, check_vjp, objects_are_equal


def test_a_module_is_checked_and_left_as_it_was():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    module[0].bias.requires_grad_(False)
    x = torch.randn(8, 3, requires_grad=True)
    weight = module[0].weight
    weight.grad = torch.ones_like(weight)

    def state():
        return copy.deepcopy([module.state_dict(), x.detach(), x.grad, weight.grad, torch.get_rng_state()])

    before = state()
    result = check_grads(module, x)
    assert result.arguments == ("parameter 0.weight", "parameter 1.weight", "parameter 1.bias", "args[0]")
    assert objects_are_equal(state(), before, raise_exception=True, rtol=0, atol=0)
    assert module[0].weight is weight


def test_a_wrong_parameter_gradient_is_named():
    class Leaky(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias.detach()

    with pytest.raises(AssertionError, match=r"parameter 1\.bias"):
        check_grads(nn.Sequential(nn.Tanh(), Leaky(3, 2)), torch.randn(4, 3))
    with pytest.raises(AssertionError, match=r"args\[0\]\.bias"):
        check_grads(lambda layer, x: layer(x), (Leaky(3, 2), torch.randn(4, 3)))


def test_a_second_derivative_that_autograd_knows_to_be_zero():
    assert check_grads(torch.abs, torch.randn(4), order=2).order == 2


def test_only_tensors_that_ask_are_checked_if_any_does():
    a, b = torch.randn(3, requires_grad=True), torch.randn(3)
    assert check_grads(lambda a, b: a * b.detach(), (a, b)).arguments == ("args[0]",)


def test_other_arguments_pass_through():
    def f(x, rows, name, scale, nothing):
        assert (name, scale, nothing) == ("mean", 0.5, None)
        return {"picked": x[rows] * scale, "rows": rows}

    assert check_grads(f, (torch.randn(5), torch.tensor([0, 0, 3]), "mean", 0.5, None)).arguments == ("args[0]",)


def test_a_container_only_ever_holds_arrays_and_keeps_its_other_state():
    class Batch(collections.UserDict):
        def __init__(self, items, size=None):
            super().__init__({key: torch.as_tensor(value) for key, value in items.items()})
            self.size = size

    torch.utils._pytree.register_pytree_node(
        Batch, lambda batch: ([batch["x"]], batch.size), lambda leaves, size: Batch({"x": leaves[0]}, size)
    )
    result = check_grads(lambda batch: batch["x"] / batch.size, (Batch({"x": torch.randn(4)}, 4),))
    assert result.arguments == ("args[0]['x']",)


def test_in_place_and_random_functions():
    x = torch.randn(6)
    before = x.clone(), random.getstate()
    assert check_grads(lambda x: x.mul_(random.random() + np.random.rand()).tanh_(), x)
    assert torch.equal(x, before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize("layout", ["transposed", "expanded"])
def test_a_backward_that_ignores_strides_names_the_layout(layout):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            misread = 0 in g.stride() if layout == "expanded" else g.T.is_contiguous()
            return (3 if misread else 2) * g

    with pytest.raises(AssertionError, match=f"layout '{layout}'"):
        check_grads(Op.apply, torch.randn(4, 5))


def test_a_backward_that_misreads_two_elements_of_a_transposed_gradient():
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            found = 2 * g.contiguous()
            if not g.is_contiguous():
                found[0, 1], found[1, 0] = 2 * g[1, 0], 2 * g[0, 1]
            return found

    with pytest.raises(AssertionError, match="layout 'transposed'"):
        check_grads(Op.apply, torch.randn(300, 300).bfloat16())


def test_numpy_and_numbers_mean_jax_and_x64_stays_off():
    assert check_grads(jnp.sin, (np.array([0.3, 0.4]),), order=2).dtype == "float64"
    assert check_grads(jax.jit(lambda a, b: a * b**2), (2.0, 3.0)).arguments == ("args[0]", "args[1]")
    assert jnp.ones(1).dtype == jnp.float32 and not jax.config.jax_enable_x64


def test_a_mode_that_is_named_must_work():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * jnp.cos(x),))
    assert check_grads(f, jnp.ones(3)).modes == ("rev",)
    with pytest.raises(AssertionError, match="does not support forward mode"):
        check_grads(f, jnp.ones(3), modes=["fwd", "rev"])


@pytest.mark.parametrize(("m", "x"), [(torch, torch.arange(4.0)), (jnp, np.arange(4, dtype="f"))])
def test_hand_written_rules(m, x):
    def jvp(k):
        return lambda primals, tangents: (m.sin(primals[0]), k * m.cos(primals[0]) * tangents[0])

    def vjp(k, shift=0):
        return lambda x: (m.sin(x) + shift, lambda g: (k * m.cos(x) * g,))

    assert check_jvp(m.sin, jvp(1), (x,)).modes == ("fwd",)
    assert check_vjp(m.sin, vjp(1), (x,)).modes == ("rev",)
    assert check_vjp(m.sin, vjp(1.01), (x,), rtol={"float32": 0.02})
    with pytest.raises(AssertionError, match="layer 7"):
        check_jvp(m.sin, jvp(1.01), (x,), err_msg="layer 7")
    with pytest.raises(AssertionError, match=r"1\.01 times"):
        check_vjp(m.sin, vjp(1.01), (x,))
    with pytest.raises(AssertionError, match="own output"):
        check_vjp(m.sin, vjp(1, shift=1), (x,))


@pytest.mark.parametrize(
    ("f", "args", "options", "error", "message"),
    [
        (torch.abs, torch.arange(3), {}, ValueError, "nothing to differentiate"),
        (torch.abs, torch.ones(0), {}, ValueError, "nothing to differentiate"),
        (torch.argmax, torch.ones(3), {}, ValueError, "nothing to differentiate"),
        (torch.sin, torch.ones(3), {"order": 0}, ValueError, "at least 1"),
        (torch.sin, torch.ones(3), {"modes": ["reverse"]}, ValueError, "unknown mode"),
        (torch.sin, torch.ones(3), {"modes": []}, ValueError, "empty"),
        (torch.sin, torch.ones(3), {"atol": -1}, ValueError, "at least 0"),
        (torch.add, (torch.ones(3), jnp.ones(3)), {}, TypeError, "mix frameworks"),
        (torch.sin, {"x": torch.ones(3)}, {}, TypeError, "tuple or list"),
        (lambda x: {}["mine"], torch.ones(3), {}, KeyError, "mine"),
    ],
)
def test_bad_input(f, args, options, error, message):
    with pytest.raises(error, match=message):
        check_grads(f, args, **options)


def test_a_keyword_of_torchs_gradcheck_gets_its_replacement():
    with pytest.raises(TypeError, match=r"check_forward_ad= belongs to torch's gradcheck: name the modes.*dropin"):
        check_grads(torch.sin, torch.ones(3), check_forward_ad=True)
