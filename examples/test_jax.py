"""JAX: second-order gradients of a custom rule, and jit against eager."""

import pytest

from pytest_mlnumerics import check_reference

jax = pytest.importorskip("jax")
jnp = jax.numpy


@jax.custom_jvp
def softplus(x):
    return jnp.logaddexp(x, 0)


softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


# No tolerance is needed here. These show how a suite that has per-dtype tolerances keeps them.
@pytest.mark.gradcheck(order=2, atol={"float32": 1e-4, "bfloat16": 0.1}, rtol={"float32": 1e-4, "bfloat16": 0.05})
@pytest.mark.dtypes("float32", "bfloat16", framework="jax")
def test_second_order(dtype):
    return softplus, (jnp.linspace(-4, 4, 16, dtype=dtype),)


@pytest.mark.dtypes("float32", "bfloat16", framework="jax")
def test_jit_against_eager(dtype):
    def gated(x, gate):
        return jax.nn.standardize(x) * jax.nn.silu(gate)

    x, gate = jax.random.normal(jax.random.key(0), (2, 8, 64), dtype)
    check_reference(jax.jit(gated), gated, (x, gate))
