"""Random code: a sampler against its probabilities, noise against a cdf, and dropout against torch's."""

import numpy as np
import pytest

from pytest_mlnumerics import check_distribution, requires_jax, requires_torch

LOGITS = np.random.default_rng(0).normal(size=(64, 32))
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)


def test_the_gumbel_trick():
    def sample(logits, rng):
        return (logits + rng.gumbel(size=logits.shape)).argmax(-1)

    result = check_distribution(sample, PROBABILITIES, (LOGITS, np.random.default_rng(1)))
    assert result.resolution < 0.01


@requires_jax
def test_a_key_that_is_used_twice_is_found():
    import jax

    def two_masks(key):
        return jax.random.bernoulli(key, 0.9, (256,)), jax.random.bernoulli(key, 0.9, (256,))

    with pytest.raises(AssertionError, match="share their noise"):
        check_distribution(two_masks, [0.1, 0.9], jax.random.key(0))


@requires_torch
def test_noise_from_the_inverse_of_its_cdf():
    import torch

    check_distribution(lambda: -torch.rand(4096).neg().log1p(), torch.distributions.Exponential(1.0), calls=64)


@requires_torch
def test_dropout():
    import torch

    def dropout(x):
        return torch.where(torch.rand_like(x) < 0.5, 0, 2 * x)

    check_distribution(dropout, torch.nn.functional.dropout, torch.randn(8, 128))
