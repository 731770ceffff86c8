"""What the other checks and Hypothesis do with a function that draws."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlnumerics import InconclusiveCheck, check_reference

LOGITS = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


def dropout(x, keeps=lambda uniform: uniform < 0.9, scale=1 / 0.9):
    return x * keeps(torch.rand(x.shape)) * scale


def by_inversion(key, logits):
    return (jax.nn.softmax(logits).cumsum(-1) < jax.random.uniform(key, (8, 1))).sum(-1)


DRAW_DIFFERENTLY = {
    "other operators": lambda: (
        lambda x: (x.softmax(-1) / -torch.rand(x.shape).log()).argmax(-1),
        lambda x: x.softmax(-1).multinomial(1)[:, 0],
        LOGITS,
    ),
    "the other end of the same uniforms": lambda: (lambda x: dropout(x, lambda u: u >= 0.1), dropout, LOGITS),
    "JAX": lambda: (by_inversion, jax.random.categorical, (jax.random.key(0), jax.numpy.asarray(LOGITS.numpy()))),
    "NumPy": lambda: (
        lambda rng, x: x - np.log(rng.random(x.shape)),
        lambda rng, x: x + rng.exponential(size=x.shape),
        (np.random.default_rng(0), LOGITS.double().numpy()),
    ),
}


@pytest.mark.parametrize("name", DRAW_DIFFERENTLY)
def test_two_sides_that_draw_differently_are_inconclusive(name):
    with pytest.raises(InconclusiveCheck, match=r"random draws.*check_distribution"):
        check_reference(*DRAW_DIFFERENTLY[name]())


@pytest.mark.parametrize(
    "f",
    [lambda x: dropout(x, scale=1), lambda x: dropout(x, scale=3), lambda x: x, lambda x: dropout(x).roll(1, 0)],
    ids=["no rescale", "a large scale", "no dropout", "other rows"],
)
def test_what_no_draw_explains_is_wrong(f):
    with pytest.raises(AssertionError) as caught:
        check_reference(f, dropout, LOGITS)
    assert not isinstance(caught.value, InconclusiveCheck)


@pytest.mark.parametrize("factor", [2, torch.tensor([1, 1, 0, 0])], ids=["doubled", "a lost half"])
def test_a_gross_fault_beside_the_same_random_weights_is_wrong(factor):
    def layer(x):
        return x @ torch.randn(32, 4)

    with pytest.raises(AssertionError) as caught:
        check_reference(lambda x: layer(x) * factor, layer, LOGITS, grads=False)
    assert not isinstance(caught.value, InconclusiveCheck)


def test_torchs_draws_replay_under_given_and_its_generator_is_put_back():
    def draws():
        seen = []

        @settings(max_examples=4)
        @given(st.random_module())
        def run(_):
            seen.append(float(torch.rand(())))

        run()
        return seen

    state = torch.get_rng_state()
    first = draws()
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    assert draws() == first and len(set(first)) > 1
