"""Causality, caches, padding and packing: on a transformers model, and on a recurrence in JAX."""

import pytest

from pytest_mlnumerics import check_causal, check_incremental, check_packing, check_padding, requires_jax


@pytest.fixture(scope="module")
def llama():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    # Larger weights than the default make attention matter to the result.
    config = transformers.LlamaConfig(vocab_size=100, initializer_range=0.2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


@pytest.fixture
def ids():
    return pytest.importorskip("torch").randint(100, (2, 12))


def test_no_position_sees_a_later_one(llama, ids):
    check_causal(llama, ids, outputs=lambda y: y.logits)


def test_the_cache_agrees_with_the_full_pass(llama, ids):
    def step(cache, ids):
        result = llama(ids, cache=cache, use_cache=True)
        return result.cache, result.logits

    check_incremental(step, lambda ids: llama(ids).logits, ids)


def test_padding_changes_nothing(llama, ids):
    check_padding(lambda ids, mask: llama(ids, attention_mask=mask).logits, ids)


def test_packed_documents_stay_apart(llama, ids):
    torch = pytest.importorskip("torch")

    def packed(ids, offsets):  # transformers finds the boundaries where the positions restart
        positions = torch.cat([torch.arange(length) for length in offsets.diff().tolist()])
        return llama(ids, position_ids=positions[None]).logits

    check_packing(packed, ids)


@requires_jax
def test_a_recurrence_in_jax():
    import jax

    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    @jax.jit
    def parallel(decay, x):
        return jax.lax.associative_scan(combine, (decay, x), axis=1)[1]

    @jax.jit
    def step(state, decay, x):
        y = parallel(decay, x) + decay.cumprod(axis=1) * state
        return y[:, -1:], y

    decay, x = jax.random.uniform(jax.random.key(0), (2, 2, 8, 4))
    check_causal(parallel, (decay, x))
    check_incremental(step, parallel, (decay, x), state=jax.numpy.zeros((2, 1, 4)))
