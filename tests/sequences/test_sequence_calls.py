import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from pytest_mlnumerics import InconclusiveCheck, check_causal, check_incremental, check_packing, check_padding


def running_sum(x, *_):
    return x.cumsum(1)


def add_chunk(total, x):
    y = x.cumsum(1) + (0 if total is None else total)
    return y[:, -1:], y


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1)[:, None].astype(x.dtype)


@pytest.mark.parametrize("xp", [np, jnp])
def test_numpy_and_jax(xp, rng):
    x = xp.asarray(rng.normal(size=(2, 6, 3)), "float32")
    assert ("gradients" in check_causal(running_sum, x).checked) == (xp is jnp)
    check_incremental(add_chunk, running_sum, x, chunks=[4, 2])
    check_padding(masked_mean, x, side="left")

    def segment_sums(x, offsets):
        segment = xp.searchsorted(offsets, xp.arange(x.shape[1]), side="right")
        return (segment[:, None] == segment).astype(x.dtype) @ x

    check_packing(segment_sums, x)
    for wrong in (
        lambda: check_causal(lambda x: x - x.mean(1, keepdims=True), x),
        lambda: check_incremental(lambda s, x: add_chunk(s if s is None else s / 2, x), running_sum, x, chunks=[4, 2]),
        lambda: check_padding(lambda x, mask: (x * mask[..., None]).mean(1), x, side="left"),
        lambda: check_packing(running_sum, x),
    ):
        with pytest.raises(AssertionError, match=r"^check_\w+: "):
            wrong()


def test_a_leak_in_a_jax_backward_pass_with_token_ids(rng):
    @jax.custom_vjp
    def leaky(x):
        return x

    leaky.defvjp(lambda x: (x, None), lambda _, g: (g + jnp.roll(g, 1, 1) / 100,))
    table, ids = jnp.asarray(rng.normal(size=(9, 4)), "bfloat16"), jnp.asarray(rng.integers(9, size=(2, 6)))
    check_causal(lambda table, ids: table[ids].cumsum(1), (table, ids), axis=(None, 1))
    with pytest.raises(AssertionError, match="backward pass alone"):
        check_causal(lambda table, ids: leaky(table[ids]).cumsum(1), (table, ids), axis=(None, 1))


def test_other_axes_and_a_sequence_without_rows():
    q = torch.randn(2, 3, 8, 4)
    check_causal(nn.functional.scaled_dot_product_attention, (q, q, q), axis=-2, kwargs={"is_causal": True})
    check_causal(lambda x: x.cumsum(1).mT, q[0], out_axis=2)
    check_causal(lambda x: x.cumsum(0), q[0, 0], axis=0)
    check_incremental(lambda s, x: ((y := x.cumsum(0) + s)[-1], y), lambda x: x.cumsum(0), q[0, 0], axis=0, state=0)
    with pytest.raises(AssertionError, match="position 0 depends on position 1"):
        check_causal(lambda x: x.flip(0).cumsum(0).flip(0), q[0, 0], axis=0)


def test_rows_that_see_each_other_at_one_position_are_causal():
    check_causal(lambda x: (x - x.mean(0)).cumsum(1), torch.randn(3, 9, 2))
    with pytest.raises(AssertionError, match="depends on position"):
        check_causal(lambda x: (x - x.mean(0).roll(-1, 0)).cumsum(1), torch.randn(3, 9, 2))


def test_an_argument_that_fixes_the_number_of_rows_hides_no_leak():
    def f(x, first):
        return first + x.cumsum(1) + x.roll(-1, 1) * (torch.arange(x.shape[1]) == 13)[:, None]

    with pytest.raises(AssertionError, match="position 13 depends on position 14"):
        check_causal(f, (torch.randn(3, 24, 2), torch.randn(3, 1, 2)), axis=(1, None))


def test_a_pooled_vector_as_long_as_the_sequence_is_not_taken_for_positions():
    result = check_causal(lambda x: (x.cumsum(1), x.mean(1)), torch.randn(2, 4, 4))
    assert result.checked == ("output[0]", "gradients") and "output[1]" in result.skipped["pooled outputs"]


def test_ids_stay_among_those_given():
    def model(ids):
        assert set(ids.unique().tolist()) <= {3, 70, 900}
        return ids.cumsum(1).float()

    check_causal(model, torch.tensor([[3, 900, 70, 3, 3]]))


def test_a_captured_module_is_widened_and_left_as_it_was():
    layer, seen = nn.Embedding(9, 4).bfloat16(), set()
    weight = layer.weight

    def model(ids, mask):
        seen.add(layer.weight.dtype)
        return layer(ids)

    assert "gradients" in check_padding(model, torch.randint(9, (2, 5))).checked
    assert seen == {torch.bfloat16, torch.float32} and layer.weight is weight and weight.grad is None


def test_a_state_that_is_changed_in_place_starts_anew_in_each_run():
    class Cache:
        def __init__(self):
            self.chunks, self.total = [], torch.zeros(2, 1, 3)

    def step(cache, x):
        cache.chunks.append(x)
        y = x.cumsum(1) + cache.total
        cache.total.copy_(y[:, -1:])
        return cache, y

    cache = Cache()
    check_incremental(step, running_sum, torch.randn(2, 7, 3), state=cache)
    assert not cache.chunks and not cache.total.any()


def test_a_step_that_ignores_its_state_is_named():
    with pytest.raises(AssertionError, match=r"(?s)position 1, the first of the second chunk.*without its state"):
        check_incremental(lambda state, x: add_chunk(None, x), running_sum, torch.randn(2, 6, 3))


def test_gradients_through_a_state_on_request():
    def detaching(total, x):
        return add_chunk(total if total is None else total.detach(), x)

    x = torch.randn(2, 6, 3)
    check_incremental(detaching, running_sum, x)
    assert "gradients" in check_incremental(add_chunk, running_sum, x, grads=True).checked
    with pytest.raises(AssertionError, match="backward pass alone"):
        check_incremental(detaching, running_sum, x, grads=True)


def test_a_model_with_a_longest_length_is_packed_within_it():
    def model(x, offsets):
        assert x.shape[1] <= 9 and offsets.dtype == torch.int32
        return torch.cat([part.cumsum(1) for part in x.tensor_split(offsets[1:-1].tolist(), 1)], 1)

    check_packing(model, torch.randn(2, 9, 2))


X = torch.linspace(-2, 3, 36).reshape(2, 6, 3)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda: check_causal(torch.zeros_like, X), "does not depend"),
        (lambda: check_causal(lambda ids: ids.cumsum(1).float(), torch.ones(2, 6, dtype=torch.long)), "two distinct"),
        (lambda: check_causal(running_sum, X[:, :1]), "two positions"),
        (lambda: check_causal(running_sum, X, window=6), "hides nothing"),
        (lambda: check_causal(torch.log, X), "NaN"),
        (lambda: check_incremental(lambda s, x: (s, x.tanh()), torch.tanh, X), "without its state"),
        (lambda: check_incremental(add_chunk, running_sum, X, chunks=[6]), "single chunk"),
        (lambda: check_padding(lambda x, mask: 0 * x, X), "does not depend"),
        (lambda: check_padding(lambda x, mask: nn.functional.dropout(x), X), "dropout"),
        (lambda: check_packing(lambda x, offsets: 0 * x, X), "does not depend"),
    ],
)
def test_a_vacuous_check_does_not_pass(call, why):
    with pytest.raises(InconclusiveCheck, match=why):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: check_causal(torch.add, (X, X[:, :4])),
            r"args\[0\] has 2 rows of length 6; args\[1\] has 2 rows of length 4",
        ),
        (lambda: check_causal(running_sum, X, axis=3), r"axis=3 is no axis of args\[0\]"),
        (lambda: check_causal(running_sum, X, axis=(1, 1)), "axis has 2 entries"),
        (lambda: check_causal(running_sum, X, out_axis=5), "no output has 6 positions on axis 5"),
        (lambda: check_causal(lambda x: x.sum(1), X), "no output has positions"),
        (lambda: check_incremental(add_chunk, running_sum, X, chunks=[2, 2]), "add up to 4"),
        (lambda: check_incremental(lambda s, x: (s, x[0]), running_sum, X), r"output is of shape \(1, 3\)"),
        (lambda: check_padding(running_sum, X, side="middle"), "unknown side"),
        (lambda: check_packing(running_sum, X, axis=0), "axis 0 is for the rows"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_calls_do_not_grow_with_the_length_and_untried_cuts_are_reported():
    calls = []
    result = check_causal(lambda x: calls.append(0) or x.cumsum(1), torch.randn(1, 2048, 2))
    assert len(calls) <= 20 and "some cuts between past and future" in result.skipped
    with pytest.raises(AssertionError, match="position 63 depends on position 64"):
        check_causal(lambda x: x + x.roll(-1, 1) * (torch.arange(x.shape[1]) == 63)[:, None], torch.randn(1, 2048, 2))
