"""JAX: a jitted function against its eager self."""

import pytest

from pytest_mlnumerics import check_reference

jax = pytest.importorskip("jax")


@pytest.mark.dtypes("float32", "bfloat16", framework="jax")
def test_jit_against_eager(dtype):
    def gated(x, gate):
        return jax.nn.standardize(x) * jax.nn.silu(gate)

    x, gate = jax.random.normal(jax.random.key(0), (2, 8, 64), dtype)
    check_reference(jax.jit(gated), gated, (x, gate))
