"""Closeness with no tolerance to tune: a torch layer against its port to JAX, and one op in every dtype."""

import numpy as np
import pytest

from pytest_mlnumerics import requires_jax, requires_torch


def encoder_layer(weights, x, heads):
    """torch.nn.TransformerEncoderLayer for one sequence, in JAX."""
    import jax

    def linear(name, x):
        return x @ weights[f"{name}weight"].T + weights[f"{name}bias"]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}weight"] + weights[f"{name}bias"]

    q, k, v = linear("self_attn.in_proj_", x).reshape(len(x), 3, heads, -1).swapaxes(0, 1)
    attended = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
    x = norm("norm1.", x + linear("self_attn.out_proj.", attended))
    return norm("norm2.", x + linear("linear2.", jax.nn.relu(linear("linear1.", x))))


@requires_torch
@requires_jax
@pytest.mark.tf32(False)
def test_a_port_to_jax(assert_close, allclose):
    import jax.numpy as jnp
    import torch

    torch.manual_seed(0)
    layer, x = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0), torch.randn(10, 32)
    weights = {name: jnp.asarray(value.numpy()) for name, value in layer.state_dict().items()}

    assert_close(encoder_layer(weights, jnp.asarray(x.numpy()), heads=4), layer(x))
    assert not allclose(encoder_layer(weights, jnp.asarray(x.numpy()), heads=2), layer(x))


@requires_jax
@pytest.mark.dtypes("float32", "float16", "bfloat16", framework="jax")
def test_the_tolerance_follows_the_dtype(assert_close, dtype):
    import jax

    x = jax.random.normal(jax.random.key(0), (8, 128), dtype)
    assert_close(jax.nn.sigmoid(x), jax.nn.sigmoid(x.astype("float32")).astype(dtype))


def test_tiny_values_are_really_compared(allclose):
    gradient = 1e-9 * np.random.default_rng(0).standard_normal(100, np.float32)
    assert np.allclose(np.zeros(100), gradient)
    assert not allclose(np.zeros(100), gradient)


@pytest.mark.tolerance(rtol=1e-2)
def test_an_approximation_states_its_own_tolerance(assert_close):
    x = np.linspace(-0.2, 0.2, 50)
    assert_close(x, np.sin(x))
