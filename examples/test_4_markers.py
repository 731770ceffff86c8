"""GPU and AMP markers. What this machine lacks is skipped, with the reason: run with -rs to read it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlnumerics import assert_close, check_autocast, check_devices, requires_amp, requires_cuda, requires_jax
from pytest_mlnumerics.strategies import tensors

torch = pytest.importorskip("torch")


@pytest.mark.devices("cpu", "cuda")
@settings(max_examples=30)
@given(data=st.data())
def test_grad_scaler_scales_tensors_lists_and_tuples(device, data):
    losses = st.lists(tensors(device=device), min_size=1, max_size=3)
    outputs = data.draw(tensors(device=device) | losses | losses.map(tuple))
    scaled = torch.amp.GradScaler(device.type).scale(outputs)
    assert type(scaled) is type(outputs)
    assert_close(scaled, outputs * 2**16 if torch.is_tensor(outputs) else [x * 2**16 for x in outputs], ulps=0)


@pytest.mark.devices("cpu", "cuda")
@settings(max_examples=30)
@given(data=st.data())
def test_grad_scaler_skips_the_step_and_halves_the_scale_on_an_infinity(device, data):
    weight = data.draw(tensors(device=device, requires_grad=True))
    before, slope = weight.detach().clone(), torch.ones_like(weight)
    slope.view(-1)[data.draw(st.integers(0, slope.numel() - 1))] = torch.inf

    scaler = torch.amp.GradScaler(device.type)
    scaler.scale((weight * slope).sum()).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_close(weight, before, preset="exact")


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=requires_amp("bfloat16", "cpu")),
        pytest.param("cuda", marks=requires_amp("bfloat16", "cuda")),
    ],
)
def test_a_block_under_autocast(device):
    block = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.GELU())
    check_autocast(block.to(device), torch.randn(8, 32, device=device), "bfloat16")


@requires_cuda
@pytest.mark.tf32(False)
def test_the_gpu_agrees_with_the_cpu():
    check_devices(torch.nn.Conv1d(4, 8, 3), torch.randn(2, 4, 50))


@requires_jax(">=0.6")
@pytest.mark.x64
def test_float64_in_jax_for_one_test():
    import jax.numpy as jnp

    assert_close(jnp.exp(jnp.ones(2)), torch.ones(2, dtype=torch.float64).exp())
