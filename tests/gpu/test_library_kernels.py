"""The checks on the kernels that torch chooses for a device, both ways."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_mlnumerics import (
    check_autocast,
    check_contract,
    check_devices,
    check_finite,
    check_grads,
    check_reference,
    check_transforms,
    requires_cuda,
)

floats = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def plain_attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def attention_with_dropout(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)


@pytest.fixture
def qkv(randn, dtype):
    return tuple(randn(2, 2, 64, 32, dtype=dtype) for _ in "qkv")


@floats
def test_fused_attention(qkv):
    check_reference(F.scaled_dot_product_attention, plain_attention, qkv)
    check_grads(F.scaled_dot_product_attention, qkv)
    check_contract(F.scaled_dot_product_attention, qkv, batch_axis=0)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(partial(F.scaled_dot_product_attention, scale=0.18), plain_attention, qkv)


@floats
def test_fused_attention_with_dropout_against_itself(qkv):
    def last_row_too_large(*qkv):
        y = attention_with_dropout(*qkv)
        return torch.cat([y[:, :, :-1], 1.15 * y[:, :, -1:]], 2)

    check_reference(attention_with_dropout, attention_with_dropout, qkv)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(last_row_too_large, attention_with_dropout, qkv)


@floats
def test_the_gradients_of_fused_attention_with_dropout(qkv):
    check_grads(attention_with_dropout, qkv)
    with pytest.raises(AssertionError, match="wrong"):
        check_grads(lambda q, k, v: attention_with_dropout(0.8 * q + 0.2 * q.detach(), k, v), qkv)


@floats
def test_the_contract_of_fused_attention_with_dropout(qkv):
    check_contract(attention_with_dropout, qkv)


def unrolled(lstm, x, forget_bias=0.0):
    h = c = x.new_zeros(x.shape[1], lstm.hidden_size)
    found = []
    for row in x:
        gates = F.linear(row, lstm.weight_ih_l0, lstm.bias_ih_l0) + F.linear(h, lstm.weight_hh_l0, lstm.bias_hh_l0)
        enter, forget, new, leave = gates.chunk(4, -1)
        c = (forget + forget_bias).sigmoid() * c + enter.sigmoid() * new.tanh()
        found.append(h := leave.sigmoid() * c.tanh())
    return torch.stack(found)


class Recurrent(nn.Module):
    def __init__(self, lstm, run):
        super().__init__()
        self.lstm, self.run = copy.deepcopy(lstm), run
        self.lstm.flatten_parameters()

    def forward(self, x):
        return self.run(self.lstm, x)


@floats
@pytest.mark.tf32(False)
def test_a_fused_lstm(card, randn, dtype):
    lstm, x = nn.LSTM(16, 16).to(card, dtype), randn(6, 4, 16, dtype=dtype)
    fused = Recurrent(lstm, lambda lstm, x: lstm(x)[0])
    check_reference(fused, Recurrent(lstm, unrolled), x)
    check_reference(Recurrent(lstm, unrolled), fused, x, precision=dtype)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(Recurrent(lstm, partial(unrolled, forget_bias=0.3)), fused, x, precision=dtype)


@floats
@pytest.mark.parametrize("check", [check_grads, partial(check_contract, batch_axis=1)], ids=["grads", "contract"])
def test_a_fused_lstm_with_the_platforms_defaults(card, randn, dtype, check):
    check(nn.LSTM(64, 64).to(card, dtype), randn(6, 16, 64, dtype=dtype))


@floats
@pytest.mark.parametrize("check", [check_grads, partial(check_contract, batch_axis=0)], ids=["grads", "contract"])
def test_a_convolution_with_the_platforms_defaults(card, randn, dtype, check):
    check(nn.Conv2d(32, 32, 3).to(card, dtype), randn(8, 32, 12, 12, dtype=dtype))


def unfolded(x, weight):
    return (weight.flatten(1) @ F.unfold(x, 3)).unflatten(-1, (10, 10))


@floats
def test_a_convolution_against_its_formula(randn, dtype):
    args = randn(8, 32, 12, 12, dtype=dtype), randn(32, 32, 3, 3, dtype=dtype)
    options = {"precision": "tf32"} if dtype == torch.float32 else {}
    check_reference(F.conv2d, unfolded, args, **options)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda x, weight: 1.005 * F.conv2d(x, weight), unfolded, args, **options)


def pooled(x, index):
    return x.new_zeros(8, x.shape[1]).index_add(0, index, x)


@floats
@pytest.mark.parametrize("check", ["contract", "reference", "grads"])
def test_atomics(card, randn, dtype, check):
    x, index = randn(1024, 64, dtype=dtype), torch.randint(8, (1024,)).to(card)
    if check == "contract":
        check_contract(pooled, (x, index))
    elif check == "grads":
        check_grads(pooled, (x, index))
    else:
        check_reference(pooled, pooled, (x, index))
        with pytest.raises(AssertionError, match="wrong"):
            check_reference(lambda x, index: pooled(x[1:], index[1:]), pooled, (x, index))


def with_dropout():
    return nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 8))


@pytest.mark.parametrize("low", ["float16", "bfloat16"])
def test_autocast_with_dropout(card, randn, low):
    model, x = with_dropout().to(card), randn(16, 32)
    check_autocast(model, x, low)
    with pytest.raises(AssertionError, match="wrong"):
        check_autocast(lambda x: model(x) * (1.1 if torch.is_autocast_enabled(card) else 1), x, low)


@pytest.mark.parametrize("low", ["float16", "bfloat16"])
def test_autocast_of_a_transformer_layer_in_training(card, randn, low):
    check_autocast(nn.TransformerEncoderLayer(32, 4, 64, activation="gelu").to(card), randn(12, 4, 32), low)


@requires_cuda
@floats
def test_devices_with_dropout(dtype):
    x = torch.randn(16, 32, dtype=dtype)
    check_devices(with_dropout().to(dtype), x)
    with pytest.raises(AssertionError, match="wrong"):
        check_devices(lambda x: F.dropout(x, 0.1) * (1.1 if x.is_cuda else 1), x)


def test_the_origin_of_a_nan(randn):
    x = randn(8, 16)
    check_finite(lambda x: x.abs().add(1).log(), x)
    with pytest.raises(AssertionError, match="log"):
        check_finite(lambda x: 2 * x.log(), x)


@requires_cuda
@floats
def test_transforms(randn, dtype):
    def gated(x, y):
        return F.silu(x) * y

    args = randn(8, 64, dtype=dtype), randn(8, 64, dtype=dtype)
    assert set(check_transforms(gated, args).checked) == {"torch.compile", "vmap"}
    with pytest.raises(AssertionError, match=r"torch.compile"):
        check_transforms(lambda x, y: gated(x, y) * (1.1 if torch.compiler.is_compiling() else 1), args)
