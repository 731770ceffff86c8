"""Each component on a real GPU: pytest -m requires_cuda --mlnumerics-require=cuda,amp"""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_mlnumerics import (
    allclose,
    assert_close,
    available,
    check_autocast,
    check_devices,
    check_grads,
    check_reference,
    objects_are_equal,
    requires_amp,
    requires_cuda,
)
from pytest_mlnumerics.strategies import dtypes, jax_arrays, tensors

pytestmark = [requires_cuda, pytest.mark.devices("cuda")]


def test_probes_match_the_card():
    card = torch.cuda.get_device_properties(0)
    assert available("gpu") and available("cuda", capability=(card.major, card.minor), memory_gb=1)
    assert not available("cuda", count=torch.cuda.device_count() + 1) and not available("cuda", memory_gb=1e4)
    assert available("dtype", "bfloat16", "cuda") == (card.major >= 8) == available("amp", "bfloat16")


def test_counting_devices_does_not_start_cuda():
    program = "import torch, pytest_mlnumerics as m; assert m.available('cuda') and not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.dtypes("float64", "float32", "float16", "bfloat16", "complex64", "float8_e4m3fn", "int32")
@pytest.mark.parametrize("shape", [(), (5,), (3000, 1000), (6000, 7001)])
def test_comparison(device, dtype, shape):
    values = 3 + torch.rand(shape, device=device)
    expected, wrong = values.to(dtype), values.clone()
    wrong.view(-1)[-1] = 9
    assert_close(expected.clone(), expected)
    assert_close(expected.cpu(), expected)
    assert not allclose(expected.cpu(), expected, check_device=True)
    assert not objects_are_equal(expected.cpu(), expected)
    with pytest.raises(AssertionError, match=r"(?s)^1 of .* on cuda:0"):
        assert_close(wrong.to(dtype), expected)


@settings(max_examples=40)
@given(data=st.data())
def test_strategies(device, data):
    dtype = data.draw(dtypes(device=device))
    x = data.draw(tensors(dtype=dtype, device=device, layout="any", requires_grad=True, min_value=0.1, max_value=0.9))
    assert x.is_cuda and x.is_leaf and x.dtype == dtype and ((x >= 0.1) & (x <= 0.9)).all()


@pytest.mark.dtypes
def test_gradients(device, dtype):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.2)).to(device, dtype)
    x, state = torch.randn(8, 16).to(device, dtype), torch.cuda.get_rng_state()
    assert check_grads(model, x).resolution < 0.2
    assert torch.equal(state, torch.cuda.get_rng_state())
    with pytest.raises(AssertionError, match="formula is wrong"):
        check_grads(lambda x: x * x.detach().sigmoid(), x)


@requires_cuda(capability=(8, 0))
@pytest.mark.dtypes("float16", "bfloat16")
def test_flash_attention_which_refuses_wider_dtypes(device, dtype):
    def flash(q, k, v, scale=None):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, scale=scale)

    def plain(q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) @ v

    args = tuple(torch.randn(3, 1, 2, 48, 32).to(device, dtype))
    assert check_grads(flash, args).dtype == str(dtype).removeprefix("torch.")
    check_reference(flash, plain, args)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda *args: flash(*args, scale=0.2), plain, args)


@pytest.mark.dtypes("float32", "bfloat16")
@pytest.mark.tf32(False)
def test_devices_agree_with_the_cpu(dtype):
    x = torch.randn(4, 8, 20, 20, dtype=dtype)
    check_devices(nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.SiLU()).to(dtype), x)
    with pytest.raises(AssertionError, match="on cuda"):
        check_devices(lambda x: x * (1.1 if x.is_cuda else 1), x)


@requires_cuda(capability=(8, 0))
@pytest.mark.tf32
def test_tf32_is_named_as_the_cause(device):
    a, b = torch.randn(2, 256, 256)
    assert "TF32" in str(allclose(a.to(device) @ b.to(device), a @ b))


@pytest.mark.parametrize("low", [pytest.param(name, marks=requires_amp(name)) for name in ("float16", "bfloat16")])
def test_amp(device, low):
    x = torch.randn(12, 4, 32, device=device)
    check_autocast(nn.TransformerEncoderLayer(32, 4, 64, 0.0).to(device), x, low)
    with pytest.raises(AssertionError, match="wrong"):
        check_autocast(lambda x: (x @ x.mT + 1e4) - 1e4, x, low)


@pytest.mark.autocast("float16")
def test_the_autocast_marker(device):
    assert (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype == torch.float16


@requires_cuda(framework="jax")
@pytest.mark.tf32(False)
@settings(max_examples=3)
@given(jax_arrays((8, 16), device="cuda"))
def test_jax(x):
    import jax
    import jax.numpy as jnp

    assert {device.platform for device in x.devices()} == {"gpu"}
    assert allclose(x, np.asarray(x)) and not allclose(x, 2 * x)
    check_grads(jax.nn.gelu, x)
    check_devices(lambda x: jnp.tanh(x @ x.T / 100), x)
