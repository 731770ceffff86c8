import copy
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from benchmarks.subjects.compiled import as_kernel
from pytest_mlnumerics import InconclusiveCheck, check_autocast, check_devices, check_reference
from pytest_mlnumerics._core import scope
from pytest_mlnumerics.strategies import operands

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def plain_rms_norm(x, w):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def fused_rms_norm(bug=None):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            squares = x.float() ** 2
            total = sum(squares.bfloat16().unbind(-1))[..., None] if bug == "accumulator" else squares.sum(-1, True)
            r = (total.float() / x.shape[-1] + (0 if bug == "epsilon" else 1e-6)) ** -0.5
            ctx.save_for_backward(x, w, r)
            return (x * r * w).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            x, w, r = ctx.saved_tensors
            y, gw = x * r, g.float() * w
            dx = r * (gw - (0 if bug == "dropped term" else y * (gw * y).mean(-1, keepdim=True)))
            return dx.to(x.dtype), (g * y).sum(0).to(w.dtype)

    return Op.apply


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        check_reference(*args, **options)
    assert not isinstance(caught.value, InconclusiveCheck), caught.value
    return str(caught.value)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bug", [None, "dropped term", "epsilon", "accumulator"])
def test_rms_norms_on_drawn_inputs(dtype, bug):
    # Only a few drawn rows are long enough for a bfloat16 accumulator to matter.
    @settings(phases=[Phase.generate], max_examples=500 if bug else 100)
    @given(operands("rows d, d", dtype))
    def agrees(args):
        check_reference(fused_rms_norm(bug), plain_rms_norm, args)

    if bug is None:
        agrees()
    else:
        with pytest.raises(AssertionError, match=r"results are wrong|precision is lost"):
            agrees()


def test_one_table_shows_every_output_and_gradient():
    report = failure(fused_rms_norm("dropped term"), plain_rms_norm, (torch.randn(4, 8), torch.randn(8)))
    header, *rows = (line.split() for line in report.splitlines()[1:5])
    assert header[-4:] == ["f's", "error", "reference's", "budget"]
    assert [(row[-6], row[-1]) for row in rows] == [("output", "ok"), ("args[0]", "WRONG"), ("args[1]", "ok")]
    check_reference(fused_rms_norm("dropped term"), plain_rms_norm, (torch.randn(4, 8), torch.randn(8)), grads=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_pure_cancellation_passes(dtype):
    for _ in range(10):
        x = torch.randn(3, 7, dtype=dtype)
        check_reference(lambda x: x.float().softmax(-1).sum(-1).to(dtype), lambda x: x.softmax(-1).sum(-1), x)
        check_reference(lambda x: (x, (x - x.mean()).flip(1).sum()), lambda x: (x, (x - x.mean()).sum()), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_kernel_may_round_where_the_reference_cancels_exactly(dtype):
    def attention(q, k, v):
        return (q @ k.mT / 3).softmax(-1) @ v

    def layer_norm(x, weight):
        centred = x - x.mean(-1, True)
        return centred * (centred.square().mean(-1, True) + 1e-5).rsqrt() * weight

    def fused_layer_norm(x, weight):
        return F.layer_norm(x.float(), (1,), weight.float()).to(dtype)

    for _ in range(5):
        q, k, v = ((3 * torch.randn(1, 2, tokens, 9)).to(dtype) for tokens in (4, 1, 1))
        check_reference(F.scaled_dot_product_attention, attention, (q, k, v))
        keys = torch.ones(1, 2, 7, 9, dtype=dtype)
        check_reference(F.scaled_dot_product_attention, attention, (q, keys, keys))
        args = torch.randn(6, 1).to(dtype), torch.tensor([5.4], dtype=dtype)
        # A check of nothing but zeros is inconclusive, so the weight is a result too.
        check_reference(lambda x, w: (fused_layer_norm(x, w), w + 0), lambda x, w: (layer_norm(x, w), w + 0), args)
    assert "gradient of args[0]:" in failure(lambda q, k, v: attention(q, k, v) + 1e-4 * q, attention, (q, k, v))
    failure(lambda x: 1e-6 * (x >= 1).to(dtype), torch.zeros_like, torch.ones(5, dtype=dtype), grads=False)
    failure(lambda x: x + 5e-6 * x.max(), lambda x: x, torch.tensor([1e3, 0, 1e-3, 2e-3]).to(dtype), grads=False)
    failure(lambda x: (1e9 * x).sin(), torch.zeros_like, args[0], grads=False)


def test_large_elements_do_not_hide_small_ones():
    x, live = torch.randn(8, 256).bfloat16(), torch.rand(8, 256) < 0.1
    failure(lambda x: torch.where(live, -x, x - 1e4), lambda x: torch.where(live, x, x - 1e4), x, grads=False)
    failure(lambda x: F.threshold(x.softmax(-1), 1e-4, 0), lambda x: x.softmax(-1), 3 * x, grads=False)


def test_a_baseline_that_is_off_gives_no_licence():
    def reference(x):
        return F.rms_norm(x, x.shape[-1:])

    x = 1e-3 * torch.randn(8, 64)
    with pytest.raises(AssertionError):
        check_reference(lambda x: 0.97 * reference(x), reference, x)
    check_reference(reference, reference, x)  # a replay has the eps that the real run had
    kernel = as_kernel(reference, [torch.float32, torch.float64])
    with pytest.raises(InconclusiveCheck, match="default eps"):
        check_reference(kernel, kernel, x)


def test_float16_faults_fail_even_if_the_baseline_shares_them():
    def rms_norm(x):
        return x * torch.rsqrt((x * x).mean())

    def normalize(x):
        return F.normalize(x, dim=0)

    def softplus(x):
        return torch.where(x > 5, x, x.exp().log1p())

    assert "all zeros" in failure(rms_norm, rms_norm, torch.full((8,), 300).half(), grads=False)
    assert "NaN" in failure(normalize, normalize, torch.zeros(4).half(), grads=False)
    assert "gradient of args[0]" in failure(softplus, softplus, torch.tensor([1, 20]).half())


def test_a_stalled_accumulator_fails():
    table, rows = torch.randn(3, 4).bfloat16(), torch.zeros(600, dtype=torch.long)
    failure(lambda i, t: F.embedding(i, t).sum(0), lambda i, t: F.embedding(i, t.double()).sum(0).to(t), (rows, table))


def test_modules_are_paired_by_name():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).bfloat16(), torch.randn(3, 4).bfloat16()
    twin = copy.deepcopy(module)
    check_reference(module, twin, x)
    assert twin[0].weight.dtype == torch.bfloat16 and twin[0].weight.grad is None
    assert "state_dict" in failure(module, nn.Sequential(nn.Linear(4, 4), nn.GELU()).bfloat16(), x)
    with pytest.raises(ValueError, match=r"paired by name.*parameter 0\.bias"):
        check_reference(module, nn.Linear(4, 4).bfloat16(), x)


def test_in_place_functions_get_their_own_arguments():
    x = torch.ones(3)
    check_reference(lambda x: x.mul_(2), lambda x: x.add_(x), x)
    assert x.tolist() == [1, 1, 1]


def test_trees_integers_and_dtypes():
    def top(x, shift=0):
        return {"value": x["x"].amax(-1), "index": x["x"].argmax(-1) + shift}

    args = ({"x": torch.randn(3, 5)},)
    check_reference(top, top, args)
    assert "output['index'] must match exactly" in failure(lambda x: top(x, 1), top, args)
    assert "output['index']" in check_reference(lambda x: top(x, 1), top, args, atol=1).checked
    assert "output['index'] must match" in failure(lambda x: top(x, 2), top, args, atol=1)
    assert "dtypes differ" in failure(lambda x: x.double(), lambda x: x, torch.ones(2))
    assert "shapes differ" in failure(lambda x: x[None], lambda x: x, torch.ones(2))


def test_references_in_other_frameworks():
    x = torch.randn(5, 3).bfloat16()
    check_reference(torch.tanh, np.tanh, x, reference_in="numpy")
    check_reference(torch.tanh, jnp.tanh, x, reference_in="jax")
    check_reference(jax.jit(jnp.tanh), torch.tanh, jnp.arange(3.0), reference_in="torch")
    assert "gradient" in failure(lambda x: x.tanh().detach() + 0 * x, jnp.tanh, x, reference_in="jax")
    with pytest.raises(ValueError, match="grads=True"):
        check_reference(torch.tanh, np.tanh, x, reference_in="numpy", grads=True)


def test_a_reference_that_refuses_float64():
    def reference(x):
        assert x.dtype != torch.float64
        return x.exp()

    check_reference(torch.exp, reference, torch.randn(9).half())
    assert "Left out" not in failure(torch.expm1, reference, torch.randn(9).half())
    kernel = as_kernel(torch.exp, [torch.float16, torch.float32])
    assert "its run in float32 stands in" in failure(torch.expm1, kernel, torch.randn(9).half())


def test_an_explicit_tolerance_replaces_the_budget():
    x = torch.randn(20)
    check_reference(lambda x: 1.01 * x, lambda x: x, x, rtol=0.02)
    failure(lambda x: (x + 1e3) - 1e3, lambda x: (x + 1e3) - 1e3, x, rtol=1e-6, atol=0)
    check_reference(lambda x: (x + 1e3) - 1e3, lambda x: (x + 1e3) - 1e3, x)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"factor": -1}, ValueError), ({"reference_in": "tf"}, ValueError), ({"rtoll": 1}, TypeError)],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        check_reference(torch.sin, torch.sin, torch.ones(2), **options)


def test_a_reference_that_returns_nothing_is_no_pass():
    with pytest.raises(ValueError, match="nothing to compare"):
        check_reference(lambda x: None, lambda x: None, torch.ones(2))


def test_check_devices_skips_with_nothing_to_compare(describe_machine, monkeypatch):
    monkeypatch.setattr(scope, "current", scope.Scope())  # as outside pytest
    describe_machine("no GPU")
    with pytest.raises(unittest.SkipTest, match="needs an accelerator"):
        check_devices(torch.sin, torch.ones(2))
    with pytest.raises(ValueError, match="Did you mean 'cuda'"):
        check_devices(torch.sin, torch.ones(2), ["cdua"])


def test_check_devices_finds_what_only_one_device_gets_wrong():
    def kernel(output_factor, gradient_factor):
        def where(x, factor):
            return factor if x.device.id else 1

        op = jax.custom_vjp(lambda x: jnp.sin(x) * where(x, output_factor))
        op.defvjp(lambda x: (op(x), x), lambda x, g: (g * jnp.cos(x) * where(x, gradient_factor),))
        return op

    x = jnp.linspace(-2, 2, 30)
    check_devices(kernel(1, 1), x, ["cpu:1"])
    with pytest.raises(AssertionError, match=r"(?s)on cpu:1: 1 of 2 .*\noutput: 30 of 30"):
        check_devices(kernel(1.01, 1), x, ["cpu:1"])
    with pytest.raises(AssertionError, match=r"(?s)on cpu:1: 1 of 2 .*\ngradient of args\[0\]: 30 of 30"):
        check_devices(kernel(1, 1.01), x, jax.devices("cpu"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_right_models_pass_under_autocast(dtype):
    for _ in range(3):
        check_autocast(nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU()), torch.randn(8, 16), dtype)
        check_autocast(nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4)), torch.randn(4, 3, 9), dtype)
        check_autocast(nn.TransformerEncoderLayer(16, 2, 32, 0.0), torch.randn(5, 2, 16), dtype)


def test_autocast_faults_name_the_pass():
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g @ w.T, x.T @ g

    args = torch.randn(4, 8), torch.randn(8, 3)
    with pytest.raises(AssertionError, match="backward pass raises"):
        check_autocast(Linear.apply, args)
    with pytest.raises(AssertionError, match="infinite"):
        check_autocast(lambda x, w: ((1e3 * x) @ (1e3 * w)) / 1e6, args, "float16")
    with pytest.raises(AssertionError, match="wrong"):
        check_autocast(lambda x, w: (x @ w + 1e3) - 1e3, args)


def test_a_clear_loss_of_precision_is_not_drawn_again():
    torch.manual_seed(0)
    long_rows = torch.randn(16, 160).bfloat16(), torch.randn(160).bfloat16()
    with pytest.raises(InconclusiveCheck, match='pass precision="bfloat16"'):
        check_reference(fused_rms_norm("accumulator"), plain_rms_norm, long_rows)

    @given(st.integers(0, 9))
    def agrees(number):
        args = long_rows if number == 7 else (torch.randn(2, 2).bfloat16(), torch.randn(2).bfloat16())
        check_reference(fused_rms_norm("accumulator"), plain_rms_norm, args)

    with pytest.raises(InconclusiveCheck, match='pass precision="bfloat16"'):
        agrees()
