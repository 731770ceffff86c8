"""The checks of sequences, quantisers and ranks on a device, both ways."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from pytest_mlnumerics import (
    check_causal,
    check_incremental,
    check_packing,
    check_padding,
    check_quantizer,
    check_reference,
    on_ranks,
)

floats = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def x(randn, dtype):
    return randn(3, 24, 32, dtype=dtype)


def attend(queries, keys, allowed=None, **options):
    allowed = None if allowed is None else allowed.to(queries.device).unsqueeze(-3)
    return F.scaled_dot_product_attention(queries[:, None], keys[:, None], keys[:, None], allowed, **options)[:, 0]


def causal(x):
    return attend(x, x, is_causal=True)


@floats
def test_causality(x):
    check_causal(causal, x)
    with pytest.raises(AssertionError, match="position"):
        check_causal(lambda x: attend(x, x, torch.ones(1, 24, 24, dtype=torch.bool).tril(1)), x)


@floats
def test_a_cache(x):
    def step(cache, x, shift=0):
        cache = x if cache is None else torch.cat([cache, x], 1)
        allowed = torch.ones(1, x.shape[1], cache.shape[1], dtype=torch.bool)
        return cache, attend(x, cache, allowed.tril(cache.shape[1] - x.shape[1] + shift))

    check_incremental(step, causal, x)
    with pytest.raises(AssertionError, match="first wrong at position"):
        check_incremental(partial(step, shift=1), causal, x)


@floats
def test_padding(x):
    check_padding(lambda x, mask: attend(x, x, mask[:, None]), x)
    with pytest.raises(AssertionError, match="padding"):
        check_padding(lambda x, mask: attend(x, x), x)


@floats
def test_packing(x):
    def packed(x, offsets, right=True):
        segment = torch.bucketize(torch.arange(x.shape[1], device=x.device), offsets, right=right)
        return attend(x, x, (segment[:, None] == segment)[None])

    check_packing(packed, x)
    with pytest.raises(AssertionError):
        check_packing(partial(packed, right=False), x)


@floats
def test_a_causal_convolution_with_the_platforms_defaults(card, randn, dtype):
    convolution, x = nn.Conv1d(64, 64, 4).to(card, dtype), randn(8, 48, 64, dtype=dtype)

    def step(past, x):
        past = torch.cat([x.new_zeros(len(x), 3, 64) if past is None else past, x], 1)
        return past[:, -3:], convolution(past.mT).mT

    def full(x):
        return step(None, x)[1]

    check_causal(full, x)
    check_incremental(step, full, x)
    check_padding(lambda x, mask: full(torch.where(mask[..., None], x, 0)), x)
    with pytest.raises(AssertionError, match="first wrong at position"):
        check_incremental(lambda past, x: step(None if past is None else 0.98 * past, x), full, x)


@floats
def test_a_quantiser(randn, dtype):
    def to_int8(x, rounded=torch.round):
        scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return rounded(x / scales).to(torch.int8), scales

    x = randn(4, 32, dtype=dtype)
    check_quantizer(to_int8, x, "int8", block=32)
    with pytest.raises(AssertionError, match="level"):
        check_quantizer(partial(to_int8, rounded=torch.trunc), x, "int8", block=32)


def test_ranks(randn):
    def normalized(gradient, reduces=True):
        power = gradient.square().sum()
        if reduces:
            dist.all_reduce(power)
        return gradient / power.sqrt()

    def check(f):
        check_reference(on_ranks(f, 2, split=0, join=0), lambda g: g / g.norm(), randn(7, 4), grads=False)

    check(normalized)
    with pytest.raises(AssertionError, match="wrong"):
        check(partial(normalized, reduces=False))
