"""The probes and switches, against the installed frameworks."""

import jax
import jax.numpy as jnp
import pytest
import torch

from pytest_mlnumerics import _backends, available


def test_probes_agree_with_the_frameworks():
    assert available("torch", f"=={torch.__version__.partition('+')[0]}")
    assert available("jax", f">={jax.__version__}") and not available("jax", "<0.1")
    assert available("cuda") == (torch.cuda.device_count() > 0)
    assert available("cuda", framework="jax") == any(device.platform == "gpu" for device in jax.devices())
    assert available("amp") == available("cuda")  # although torch calls CUDA autocast available on any build
    assert available("amp", "bfloat16", "cpu") and available("amp", "float16", "cpu")
    assert available("dtype", "bf16") and available("dtype", jnp.float8_e4m3fn, framework="jax")
    assert not available("dtype", "float6_e2m3fn")
    assert available("api", "torch.Tensor.detach_") and not available("api", "torch.Tensor.no_such_method")


def test_probing_amp_leaves_the_random_state():
    before = torch.get_rng_state()
    _backends.runtime("torch").try_amp(_backends.arrays("torch").describe(torch.ones(1).half())[0], "cpu")
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.requires_api("torch.backends.cudnn.conv")
def test_tf32_works_after_the_newer_switches_were_set(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    with _backends.runtime("torch").tf32(False):
        assert (matmul.fp32_precision, matmul.allow_tf32) == ("ieee", False)
    assert matmul.fp32_precision == "tf32"
