"""A JAX function is run as its caller runs it: with its modules, custom rules, sharding and donation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

from pytest_mlnumerics import check_grads, check_reference, check_vjp

KEY = jax.random.key(0)


@pytest.fixture
def x(rng):
    return jnp.asarray(rng.standard_normal((4, 4), np.float32))


def test_an_equinox_attention_block(x):
    attention = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.2, key=KEY)
    result = check_grads(eqx.filter_jit(lambda block, x: block(x, x, x, key=KEY)), (attention, x), modes="rev")
    assert "args[0].query_proj.weight" in result.arguments and len(result.arguments) == 5

    class Leaky(eqx.nn.Linear):
        def __call__(self, x):
            return self.weight @ x + jax.lax.stop_gradient(self.bias)

    with pytest.raises(AssertionError, match="parameter bias"):
        check_grads(Leaky(4, 4, key=KEY), x[0], modes="rev")
    with pytest.raises(AssertionError, match=r"gradient of parameter bias .* WRONG"):
        check_reference(Leaky(4, 4, key=KEY), eqx.nn.Linear(4, 4, key=KEY), x[0])


def test_an_nnx_network_keeps_its_statistics_and_its_streams(x):
    def network(momentum):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(4, momentum=momentum, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model = network(0.9)
    assert (
        "buffer layers.0.mean after the call"
        in check_reference(model, network(0.9), x, grads=False, rtol=1e-5, atol=1e-5).checked
    )
    assert "parameter layers.0.scale" in check_grads(model, x, modes="rev").arguments
    with pytest.raises(AssertionError, match=r"layers\.0"):
        check_reference(model, network(0.5), x, grads=False)
    assert not model.layers[0].mean[...].any() and (model(x) == network(0.9)(x)).all()


def test_an_optax_update_that_donates_its_state(x):
    def step(b2):
        def update(state, weights, gradients):
            updates, state = optax.adam(0.1, b2=b2).update(gradients, state)
            return optax.apply_updates(weights, updates), state

        return update

    state = optax.adam(0.1).init(x)
    check_reference(jax.jit(step(0.999), donate_argnums=0), step(0.999), (state, x, x + 1), grads=False)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    with pytest.raises(AssertionError, match=r"\.nu"):
        check_reference(step(0.99), step(0.999), (state, x, x + 1), grads=False)


def test_a_shard_map_over_four_devices(x):
    def centre(combine):
        rows = PartitionSpec("rows")
        return jax.jit(jax.shard_map(lambda block: block - combine(block.mean(0)), in_specs=rows, out_specs=rows))

    with jax.set_mesh(jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Explicit,), devices=jax.devices("cpu"))):
        sharded = jax.device_put(np.asarray(x), PartitionSpec("rows"))
        check_reference(centre(lambda mean: jax.lax.pmean(mean, "rows")), lambda x: x - x.mean(0), sharded)
        with pytest.raises(AssertionError, match="wrong"):
            check_reference(centre(lambda mean: mean), lambda x: x - x.mean(0), sharded, grads=False)


def test_the_primal_of_a_custom_rule_is_a_result(x):
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x) + 1, x), lambda x, g: (g * jnp.cos(x),))
    with pytest.raises(AssertionError, match="changes when the function is differentiated"):
        check_grads(f, x)
    with pytest.raises(AssertionError, match="output, when differentiated"):
        check_reference(f, jnp.sin, x)


def test_numpy_arguments_are_tried_as_given_and_then_in_jax():
    def on_the_host(x):
        x[0] = 0
        return x

    x = np.arange(1, 4, dtype="f")
    assert check_vjp(on_the_host, lambda x: (on_the_host(x), lambda g: (on_the_host(g.copy()),)), x)
    assert check_grads(lambda x: x.at[0].set(0) ** 2, x) and x[0] == 1
    with pytest.raises(AttributeError, match=r"numpy\.ndarray"):
        check_grads(lambda x: x.missing, x)


def test_a_function_that_ignores_its_argument_does_not_pass(x):
    with pytest.raises(ValueError, match="reads your own"):
        check_grads(lambda y, z: x * z, (x, x + 1), modes="rev")
    assert check_grads(jnp.floor, x, modes="rev")
