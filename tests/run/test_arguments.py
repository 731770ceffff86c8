"""Modules and arrays of the less usual kinds, and the keywords that every check shares."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from pytest_mlnumerics import check_autocast, check_contract, check_finite, check_grads, check_reference

CHECKS = {
    "reference": lambda f, x, **options: check_reference(f, torch.sin, x, **options),
    "autocast": check_autocast,
    "grads": check_grads,
    "contract": check_contract,
    "finite": check_finite,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_module():
    plain, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(5, 4)
    scripted = torch.jit.script(plain)
    held = [*scripted.parameters(), *scripted.buffers()]
    assert len(check_grads(scripted, x, modes="rev").checked) == 5
    assert check_reference(scripted, plain, x) and check_contract(scripted, x) and check_finite(scripted, x)
    assert all(a is b for a, b in zip(held, [*scripted.parameters(), *scripted.buffers()], strict=True))
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(scripted, nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), x)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_operands_and_their_gradients(layout):
    a, x = torch.randn(4, 4).relu().to_sparse(layout=layout), torch.randn(4, 2)
    result = check_grads(torch.sparse.mm, (a, x))
    assert result.arguments == ("args[0].values", "args[1]") and result.dtype == "float64"
    assert check_grads(torch.sparse.mm, (a.requires_grad_(), x)).arguments == ("args[0].values",)
    x.requires_grad_()
    assert (
        "gradient of args[0].values" in check_reference(torch.sparse.mm, lambda a, x: a.to_dense() @ x, (a, x)).checked
    )
    assert check_contract(torch.sparse.mm, (a, x)) and check_finite(torch.sparse.mm, (a, x)) and a.grad is None
    with pytest.raises(AssertionError, match=r"respect to args\[0\].values is wrong"):
        check_grads(lambda a, x: torch.sparse.mm(a, x) + torch.sparse.mm(a.detach(), x), (a, x))


def test_a_sparse_result():
    x = torch.randn(4, 4)
    assert check_grads(lambda x: x.to_sparse() * 2, x, modes="rev").checked == ("gradient of args[0]",)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda x: x.to_sparse() * 2.01, lambda x: x.to_sparse() * 2, x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(4, 6, bias=False), nn.Linear(4, 6, bias=False)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.up(x)


class FusedGated(nn.Linear):
    def __init__(self, detach=False):
        super().__init__(4, 12, bias=False)
        self.detach = detach

    def forward(self, x):
        gate, up = (x @ (self.weight.detach() + 0 * self.weight if self.detach else self.weight).T).chunk(2, -1)
        return gate.sigmoid() * up


def test_parameters_converts_a_fused_layers_weights():
    def split(parameters):
        return dict(zip(("gate.weight", "up.weight"), parameters["weight"].chunk(2), strict=True))

    x, reference = torch.randn(8, 4).bfloat16(), Gated()
    before = reference.up.weight.clone()
    result = check_reference(FusedGated().bfloat16(), reference, x, parameters=split)
    assert "gradient of parameter weight" in result.checked and not result.skipped
    assert torch.equal(before, reference.up.weight)
    with pytest.raises(AssertionError, match=r"gradient of parameter weight .* WRONG"):
        check_reference(FusedGated(detach=True).bfloat16(), reference, x, parameters=split)
    with pytest.raises(ValueError, match=r"must give the reference's 'up\.weight' of shape \(6, 4\), and gives none"):
        check_reference(FusedGated(), reference, x.float(), parameters=lambda p: {"gate.weight": p["weight"][:6]})
    with pytest.raises(ValueError, match="needs modules"):
        check_reference(torch.sin, torch.sin, x, parameters=split)


def test_parameters_converts_a_port():
    class Port(eqx.Module):
        kernel: jax.Array

        def __call__(self, x):
            return x @ self.kernel

    port, reference, x = Port(jax.random.normal(jax.random.key(0), (4, 4))), nn.Linear(4, 4, bias=False), jnp.eye(4)
    result = check_reference(port, reference, x, parameters=lambda p: {"weight": p["kernel"].T})
    assert "gradient of parameter kernel" in result.checked
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(port, reference, x, parameters=lambda p: {"weight": p["kernel"]})


@pytest.mark.parametrize("name", CHECKS)
def test_every_check_takes_the_same_keywords(name):
    check, x, seen = CHECKS[name], torch.randn(8), []

    def noting(x):
        if (y := x.sin()).requires_grad:
            y.register_hook(lambda g: None if g is None else seen.append(float(g[0])))
        return y

    def broken(x):
        return x.sin() / 0 if name != "contract" else x.sin_()

    firsts = [(seen.clear(), check(noting, x, seed=seed), seen[0])[2] for seed in (1, 1, 2)]
    assert firsts[0] == firsts[1] != firsts[2]
    result = check(torch.sin, x)
    assert result.checked and set(result.skipped) <= {"batch", "offsets"}
    with pytest.raises(AssertionError, match=rf"check_{name}.* \(layer 7\)"):
        check(
            lambda x: broken(x) if name != "autocast" or torch.is_autocast_enabled("cpu") else x, x, err_msg="layer 7"
        )
    for options in ({"seed": "1"}, {"err_msg": 7}, {"grads": "False"}, {"check_device": True}, {"unbiased": "False"}):
        with pytest.raises(TypeError):
            check(torch.sin, x, **options)
    if name != "grads":
        seen.clear()
        assert check(noting, x, grads=False) and not seen
        with pytest.raises(ValueError, match="no effect"):
            check(torch.sin, x, grads=False, wrt=[0])


def test_a_keyword_that_an_explicit_tolerance_overrules_is_an_error():
    for options in ({"factor": 4}, {"precision": "bfloat16"}):
        with pytest.raises(ValueError, match="no effect"):
            check_reference(torch.sin, torch.sin, torch.ones(2), rtol=0.1, **options)


def test_a_nan_is_traced_under_a_key_with_a_space():
    with pytest.raises(AssertionError, match="began at"):
        check_reference(lambda x: {"my loss": x.log()}, lambda x: {"my loss": x.abs().log()}, -torch.ones(3))


def test_a_mask_that_x64_draws_differently_is_no_false_alarm():
    def dropout(x, factor=1):
        kept = jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
        return jnp.where(kept, jnp.sin(x + (factor - 1) * (x - jax.lax.stop_gradient(x))), 0)

    x = jnp.linspace(0.1, 1, 64)
    assert check_grads(dropout, x) and check_reference(dropout, dropout, x)
    for check in (check_grads, lambda f, x: check_reference(f, dropout, x)):
        with pytest.raises(AssertionError, match="wrong"):
            check(lambda x: dropout(x, 1.1), x)
