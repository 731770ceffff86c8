"""A record replays what a function did, and knows when it has not seen all of that."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.subjects.compiled import as_kernel
from pytest_mlnumerics import check_reference
from pytest_mlnumerics._backends.jax import recording as jax_recording
from pytest_mlnumerics._backends.records import Gap
from pytest_mlnumerics._backends.rounding import Role, Rounding, Site
from pytest_mlnumerics._backends.torch.arrays import TorchArrays
from pytest_mlnumerics._backends.torch.rounder import TorchRounder
from pytest_mlnumerics._core.dtypes import FLOAT32, as_dtype
from pytest_mlnumerics._core.keys import Key, Kind
from pytest_mlnumerics._judge.sides import Side
from pytest_mlnumerics._run.cotangents import cotangents_of
from pytest_mlnumerics._run.plan import make_plan
from pytest_mlnumerics._run.prepare import Request
from pytest_mlnumerics._run.runner import execute

OUTPUT = Key(Kind.OUTPUT, "output")


def side_of(f, *args, backward=False):
    results = make_plan(Request.of(f, args)).first
    if backward:
        results = execute(results.run.with_cotangents(cotangents_of(results.floating_outputs, 0)))
    return Side(results, list(results))


def assert_replay_is_the_float64_run(f, *args, backward=True):
    side = side_of(f, *args, backward=backward)
    run = side.results.run
    wide = execute(type(run)(run.program, as_dtype("float64"), run.mode, run.vectors), list(side.results))
    replayed = side.exact(side.results)
    assert replayed.keys() == wide.keys()
    for key, leaf in replayed.items():
        np.testing.assert_allclose(leaf.values, wide[key].values, rtol=1e-10, atol=1e-12)
    assert side.rounded(wide, Rounding()).keys() == wide.keys()


def writes_through_views(x):
    y = torch.empty(8, 16, dtype=x.dtype)
    y[:, :8] = x.sin()
    y[:, 8:] = x.T
    y[::2].mul_(3)
    return y


def with_out(x):
    return torch.mul(x.detach(), 3, out=torch.empty(0, dtype=x.dtype)) + x


def causal_grouped_attention(x):
    query = x.view(1, 4, 4, 4)
    return F.scaled_dot_product_attention(query, query[:, :2].cos(), query[:, 2:], is_causal=True, enable_gqa=True)


def attention_with_an_empty_row(x):
    heads, mask = x.view(1, 2, 8, 4), torch.ones(8, 8, dtype=torch.bool).tril(-1)
    return F.scaled_dot_product_attention(heads, heads.cos(), heads.sin(), mask, scale=0.3)


@pytest.mark.parametrize(
    "f",
    [
        writes_through_views,
        with_out,
        causal_grouped_attention,
        attention_with_an_empty_row,
        lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() * 1j),
        lambda x: F.batch_norm(x, x.new_zeros(8), x.new_ones(8), training=True),
        lambda x: x.topk(3).values.cumsum(1),
        lambda x: x[torch.tensor([0, 3, 3])],
    ],
)
def test_a_torch_replay_is_the_run_in_float64(f):
    assert_replay_is_the_float64_run(f, torch.randn(8, 8))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.lax.scan(lambda total, row: (jnp.tanh(total + row), total), x[0], x, reverse=True)[1],
        lambda x: jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lambda x: x.at[jnp.array([0, 3, 3])].add(x[:3]),
        lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2, 2), (2, 2), "VALID"),
        lambda x: jnp.linalg.solve(x @ x.T + jnp.eye(8, dtype=x.dtype), x),
        lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2),
    ],
)
def test_a_jax_replay_is_the_run_in_float64(f):
    assert_replay_is_the_float64_run(f, jnp.asarray(torch.randn(8, 8).numpy()))


def test_a_cast_does_nothing_in_a_replay_and_a_dropout_keeps_its_mask():
    x = torch.randn(8, 8)
    for dropout in F.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]:
        side = side_of(lambda x, dropout=dropout: dropout(x.bfloat16().sin(), 0.3), x)
        is_kept = side.results[OUTPUT].values != 0
        np.testing.assert_allclose(side.exact([OUTPUT])[OUTPUT].values, is_kept * x.double().sin().numpy() / 0.7)


def overwrites_unseen(x):
    y = x.sin()
    ctypes.memset(torch._C.TensorBase.data_ptr(y), 0, 8)
    return y * 2


@pytest.mark.parametrize(
    ("f", "gap"),
    [
        (lambda x: x * torch.arange(3).sum().item(), None),
        (lambda x: x * x.max().item(), Gap.PYTHON),
        (lambda x: x * x[0].tolist()[0], Gap.PYTHON),
        (lambda x: torch.from_numpy(np.sin(x.numpy())), Gap.PYTHON),
        (lambda x: x[x > 0], Gap.PYTHON),
        (lambda x: (x.view(torch.int32) & -256).view(x.dtype), Gap.KERNEL),
        (lambda x: torch.bernoulli(x.sigmoid()), Gap.KERNEL),
        (as_kernel(torch.sin, [torch.float32]), Gap.KERNEL),
        (overwrites_unseen, Gap.KERNEL),
    ],
)
def test_a_record_knows_its_gaps(f, gap):
    side = side_of(f, torch.randn(8, 8))
    assert side.gap(OUTPUT) is gap
    assert bool(side.exact([OUTPUT])) == (gap is None)
    assert "tolist" not in vars(torch.Tensor)


def test_a_jax_callback_is_a_gap():
    side = side_of(lambda x: jax.pure_callback(np.sin, x, x) * 2, jnp.ones(4))
    assert side.gap(OUTPUT) is Gap.KERNEL


def test_a_record_of_another_computation_is_a_gap():
    """As for a compiled function, which is recorded as its eager code."""
    factors = iter([1.0, 1.001])
    assert side_of(lambda x: x * next(factors), torch.randn(8)).gap(OUTPUT) is Gap.KERNEL


def test_a_jax_replay_is_compiled_once_for_all_samples(monkeypatch):
    compiled, compile_once = [], jax_recording._compiled
    monkeypatch.setattr(jax_recording, "_compiled", lambda *args: compiled.append(None) or compile_once(*args))
    side = side_of(lambda x: jnp.tanh(x @ x), jnp.asarray(torch.randn(8, 8).numpy(), "bfloat16"))
    roundings = Rounding(1), Rounding(2), Rounding(1, widened_to=FLOAT32)
    first, second, finer = (side.rounded([OUTPUT], rounding)[OUTPUT].values for rounding in roundings)
    assert len(compiled) == 1
    assert np.abs(first - second).max() > 1e-3 and np.abs(first - finer).max() > 1e-3


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_a_sample_takes_a_value_to_one_of_its_neighbours_without_bias(name):
    dtype = getattr(torch, name)
    exact = torch.randn(100_000, dtype=torch.float64) * torch.logspace(-8, 2, 100_000)
    rounded = TorchRounder(Rounding()).rounded(exact, Site(Role.RESULT, as_dtype(name)))
    assert torch.equal(rounded.to(dtype).double(), rounded)
    steps = (rounded - exact) / (exact.abs() * torch.finfo(dtype).eps).clamp(min=as_dtype(name).subnormal)
    assert steps.abs().max() <= 1 and steps.mean().abs() < 0.005


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float32", "float64"])
def test_what_a_dtype_holds_stays_and_nothing_crosses_one(name):
    rounder, site = TorchRounder(Rounding()), Site(Role.RESULT, as_dtype(name))
    held = torch.tensor([0, -0.0, 1, -1.5, torch.inf, -torch.inf, torch.nan], dtype=torch.float64)
    torch.testing.assert_close(rounder.rounded(held, site), held, rtol=0, atol=0, equal_nan=True)
    assert rounder.rounded(torch.full((1000,), 1 - 2.0**-50, dtype=torch.float64), site).max() <= 1


def test_both_questions_are_asked_where_a_result_lies(monkeypatch):
    """On the CPU, with the tensors kept as an accelerator's are."""
    monkeypatch.setattr(TorchArrays, "stays_on_device", lambda self, x: x.numel() > 4096)

    def reference(x):
        return (x.float() * 3).softmax(-1).to(x.dtype)

    x = torch.randn(128, 64).bfloat16()
    assert not check_reference(lambda x: (x.double() * 3).softmax(-1).to(x.dtype), reference, x).skipped
    with pytest.raises(AssertionError, match="The formula is wrong"):
        check_reference(lambda x: reference(x.float() * 1.002).to(x.dtype), reference, x)
    with pytest.raises(AssertionError, match=r"(?s)precision is lost.*Rounding at"):
        check_reference(lambda x: (x * 3 + 50).softmax(-1), reference, x)


def test_a_noisy_replay_counts_every_token_of_the_last_expert():
    side = side_of(lambda x: x.argmax(1).float().histc(4, 0, 3), torch.randn(64, 4))
    assert side.rounded([OUTPUT], Rounding(seed=1))[OUTPUT].values.sum() == 64


def test_a_noisy_replay_keeps_a_wholly_masked_row_finite():
    def weights(x):
        scores = x + torch.finfo().min
        return (scores - scores.logsumexp(1, True)).exp()

    side = side_of(weights, torch.randn(16, 4))
    assert np.isfinite(side.rounded([OUTPUT], Rounding(seed=1))[OUTPUT].values).all()
