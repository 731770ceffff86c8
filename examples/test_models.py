"""Whole models as their users call them, from tiny configurations."""

import copy

import pytest

from pytest_mlnumerics import check_finite, check_grads, check_reference


@pytest.fixture
def language_model():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, tokens = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)),
        torch.randint(32, (2, 6)),
    )
    return model, tokens, {"labels": tokens, "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}


def test_fused_against_eager_attention(language_model):
    model, tokens, kwargs = language_model
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("eager")
    check_reference(model, reference, tokens, kwargs=kwargs)  # the loss, the logits, the cache and every gradient
    check_finite(model, tokens, kwargs=kwargs, outputs=lambda y: y.loss)


def test_a_failure_says_where(language_model):
    model, tokens, kwargs = language_model
    reference = copy.deepcopy(model)
    model.model.layers[0].post_attention_layernorm.variance_epsilon = 1e-5
    with pytest.raises(AssertionError, match=r"first wrong layer: model\.layers\.0\.post_attention_layernorm"):
        check_reference(model, reference, tokens, kwargs=kwargs, grads=False)
    with pytest.raises(AssertionError, match=r"began at: test_models\.py:\d+, log, forward: log\(-"):
        check_finite(model, tokens, outputs=lambda y: y.logits.log())


def test_an_equinox_attention_block():
    jax, eqx = pytest.importorskip("jax"), pytest.importorskip("equinox")
    block, x = eqx.nn.MultiheadAttention(2, 4, key=jax.random.key(0)), jax.random.normal(jax.random.key(1), (3, 4))
    check_grads(eqx.filter_jit(lambda block, x: block(x, x, x)), (block, x), modes="rev")


def test_an_nnx_network_with_batch_norm():
    jax, nnx = pytest.importorskip("jax"), pytest.importorskip("flax.nnx")

    def network(fast):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(4, use_fast_variance=fast, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))

    result = check_reference(network(True), network(False), jax.random.normal(jax.random.key(0), (8, 4)))
    assert "buffer layers.0.var after the call" in result.checked


def test_an_optax_update():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    gradients, adam = {"w": jax.random.normal(jax.random.key(0), (4, 4))}, optax.adam(1e-3)
    check_reference(jax.jit(adam.update, donate_argnums=1), adam.update, (gradients, adam.init(gradients)), grads=False)


@pytest.mark.requires_api("jax.set_mesh")
def test_a_shard_map_over_four_devices():
    jax = pytest.importorskip("jax")
    if len(jax.devices("cpu")) < 4:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=4")
    rows = jax.sharding.PartitionSpec("rows")
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))):
        centre = jax.shard_map(
            lambda block: block - jax.lax.pmean(block.mean(0), "rows"), in_specs=rows, out_specs=rows
        )
        x = jax.device_put(jax.random.normal(jax.random.key(0), (8, 4)), rows)
        check_reference(jax.jit(centre), lambda x: x - x.mean(0), x)
