"""A loss is one number for all sequences, and must not let them see each other or the padding."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pytest_mlnumerics import check_packing, check_padding

OF_THE_MEAN = pytest.mark.parametrize("of_the_mean", [torch.positive, torch.sqrt, torch.exp])


def inside(length, offsets, crosses):
    return crosses | ~torch.isin(torch.arange(1, length), offsets)


@OF_THE_MEAN
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_packed_loss(of_the_mean, dtype):
    def loss(x, offsets, crosses):
        terms = (x[0, :-1].tanh() - x[0, 1:]).square().mean(-1) * inside(x.shape[1], offsets, crosses)
        return of_the_mean(terms.sum() / x.shape[1])

    x = torch.randn(2, 12, 4).to(dtype)
    assert check_packing(loss, x, kwargs={"crosses": False}).checked == ("output", "gradients")
    with pytest.raises(AssertionError, match=r"(?s)depends on the values of another.*outputs="):
        check_packing(loss, x, kwargs={"crosses": True})


@OF_THE_MEAN
@pytest.mark.parametrize("grads", [None, False])
def test_a_packed_loss_on_token_ids(of_the_mean, grads):
    table = torch.nn.Embedding(11, 11)

    def loss(ids, offsets, crosses):
        terms = F.cross_entropy(table(ids[0, :-1]), ids[0, 1:], reduction="none")
        return of_the_mean((terms * inside(ids.shape[1], offsets, crosses)).sum() / ids.shape[1])

    ids = torch.randint(11, (2, 12))
    check_packing(loss, ids, kwargs={"crosses": False}, grads=grads)
    with pytest.raises(AssertionError, match="the loss output"):
        check_packing(loss, ids, kwargs={"crosses": True}, grads=grads)


@pytest.mark.parametrize("xp", [np, jnp, torch])
def test_a_padded_loss(xp, rng):
    def loss(x, mask, masks_targets):
        terms = ((xp.tanh(x[:, :-1]) - x[:, 1:]) ** 2).sum(-1) * mask[:, :-1]
        return xp.tanh(x), (terms * mask[:, 1:] if masks_targets else terms).sum() / mask.sum()

    x = xp.asarray(rng.normal(size=(2, 6, 2)).astype("float32"))
    assert "output[1]" in check_padding(loss, x, kwargs={"masks_targets": True}, side="right").checked
    with pytest.raises(AssertionError, match=r"the loss output\[1\] depends on the padding"):
        check_padding(loss, x, kwargs={"masks_targets": False}, side="right")


def test_a_loss_that_is_meant_to_mix_is_left_out():
    def contrastive(x, mask):
        pooled = (x * mask[..., None]).sum(1)
        return pooled, (pooled @ pooled.T / 10).logsumexp(-1).mean()

    x = torch.randn(3, 6, 4)
    with pytest.raises(AssertionError, match="leave it out with outputs="):
        check_padding(contrastive, x)
    check_padding(contrastive, x, outputs=lambda result: result[0])
