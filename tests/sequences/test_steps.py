"""The kinds of step that `check_incremental` takes."""

import pytest
import torch
import torch.nn.functional as F

from pytest_mlnumerics import check_incremental


def full(x):
    x = x + torch.arange(x.shape[1])[:, None].sin()
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def step(state, x, advances_by=None):
    cache, position = state or (x[:, :0], 0)
    x = x + torch.arange(position, position + x.shape[1])[:, None].sin()
    cache = torch.cat([cache, x], 1)
    allowed = torch.ones(x.shape[1], cache.shape[1], dtype=torch.bool).tril(cache.shape[1] - x.shape[1])
    return (cache, position + (advances_by or x.shape[1])), F.scaled_dot_product_attention(x, cache, cache, allowed)


@pytest.fixture
def x():
    return torch.randn(2, 9, 4)


@pytest.mark.parametrize("last", [slice(-1, None), -1], ids=["with its axis", "without"])
def test_a_step_that_returns_only_its_last_position(x, last):
    def returning_the_last(advances_by):
        return lambda state, x: ((result := step(state, x, advances_by))[0], result[1][:, last])

    check_incremental(returning_the_last(None), full, x)
    with pytest.raises(AssertionError, match="first wrong at position 6"):
        check_incremental(returning_the_last(1), full, x)


def test_a_step_that_takes_one_position(x):
    def single(state, x):
        assert x.shape[1] == 1, "one at a time"
        return step(state, x)

    with pytest.raises(AssertionError, match=r"(?s)one at a time.*pass chunks=1"):
        check_incremental(single, full, x)
    check_incremental(single, full, x, chunks=1)
    with pytest.raises(AssertionError, match=r"chunks of 4, 4, 1"):
        check_incremental(lambda state, x: step(state, x, 1), full, x, chunks=4)
    with pytest.raises(ValueError, match="chunks"):
        check_incremental(step, full, x, chunks=0)


@pytest.mark.parametrize("chunks", [None, 1])
@pytest.mark.parametrize(
    "wrong",
    [
        lambda state, n: (state[0][:, :-n], state[1]),
        lambda state, n: (state[0][:, :-1], state[1] - 1),
        lambda state, n: (state[0][:, n:], state[1] - n),
    ],
    ids=["the position stays", "one at most", "from the wrong end"],
)
def test_rewinding(x, wrong, chunks):
    check_incremental(step, full, x, chunks=chunks, rewind=lambda state, n: (state[0][:, :-n], state[1] - n))
    with pytest.raises(AssertionError, match="with rewinds, first wrong"):
        check_incremental(step, full, x, chunks=chunks, rewind=wrong)


def test_a_rewind_that_returns_nothing(x):
    with pytest.raises(TypeError, match="must return the state"):
        check_incremental(step, full, x, rewind=lambda state, n: None)
