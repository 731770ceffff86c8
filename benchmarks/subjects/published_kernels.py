"""Triton kernels of liger-kernel and fla, each declared in one line beside its plain formula."""

# ruff: noqa: E501

from functools import partial

import torch
import torch.nn.functional as F
from fla.modules import activations
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.l2norm import l2norm
from fla.modules.norm.layernorm import layer_norm, rms_norm
from fla.modules.token_shift import token_shift
from fla.ops.hgrn import chunk_hgrn
from fla.ops.linear_attn import chunk_linear_attn
from fla.ops.utils import chunk_global_cumsum, logsumexp_fwd, mean_pooling
from liger_kernel.ops import (
    LigerFusedAddRMSNormFunction,
    LigerGELUMulFunction,
    LigerGroupNormFunction,
    LigerKLDivLossFunction,
    LigerLayerNormFunction,
    LigerReLUSquaredFunction,
    LigerRMSNormFunction,
    LigerSiLUMulFunction,
    LigerSoftmaxFunction,
    LigerTVDLossFunction,
)

from pytest_mlnumerics import op_suite

EPS = 1e-5


def plain_rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def plain_layer_norm(x, weight, bias):
    return plain_rms_norm(x - x.mean(-1, keepdim=True), weight) + bias


def plain_group_norm(x, weight, bias):
    return plain_layer_norm(x.reshape(len(x), 2, -1), 1, 0).view(x.shape) * weight[:, None] + bias[:, None]


def plain_add_rms_norm(x, residual, weight):
    return plain_rms_norm(x + residual, weight), x + residual


def plain_kl_div(log_q, log_p):
    """Liger's losses are float32."""
    return F.kl_div(log_q.float(), log_p.float(), reduction="batchmean", log_target=True)


def plain_tvd(p, q):
    return ((p - q).abs().sum() / 2 / len(p)).float()


def plain_shift(x):
    return F.pad(x, (0, 0, 1, -1)) - x


def plain_conv(x, weight):
    return (F.pad(x, (0, 0, 3, 0)).unfold(1, 4, 1) * weight).sum(-1)


def plain_pooling(x):
    return torch.stack([chunk.mean(1) for chunk in x.split(16, 1)], 1)


def plain_hgrn(x, gate):
    states = [x[:, 0] + 0 * gate[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(gate[:, step].exp() * states[-1] + x[:, step])
    return torch.stack(states, 1)


def plain_linear_attention(q, k, v):
    states = (k[..., None] * v[..., None, :]).cumsum(1)
    return (q[..., None] * states).sum(-2) / q.shape[-1] ** 0.5


def first(function, *args, **kwargs):
    return lambda *tensors: function(*tensors, *args, **kwargs)[0]


def then(function, *args):
    return lambda *tensors: function.apply(*tensors, *args)


def suite(f, reference, inputs, **more):
    return partial(op_suite, f, reference=reference, inputs=inputs, dtypes=["fp32", "bf16"], devices="cpu", **more)


# fmt: off
LIGER = {
    "rms_norm": suite(then(LigerRMSNormFunction, EPS, 0.0, "gemma", False), plain_rms_norm, "rows d, d"),
    "add_rms_norm": suite(then(LigerFusedAddRMSNormFunction, EPS, 0.0, "gemma", False), plain_add_rms_norm, "r d, r d, d"),
    "layer_norm": suite(then(LigerLayerNormFunction, EPS), plain_layer_norm, "rows d, d, d"),
    "group_norm": suite(then(LigerGroupNormFunction, 4, 2, EPS), plain_group_norm, "rows 4 d, 4, 4"),
    "softmax": suite(LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), "rows d"),
    "swiglu": suite(LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, "rows d, rows d"),
    "geglu": suite(LigerGELUMulFunction.apply, lambda a, b: F.gelu(a, approximate="tanh") * b, "rows d, rows d"),
    "relu_squared": suite(LigerReLUSquaredFunction.apply, lambda x: x.relu().square(), "rows d"),
    "kl_div": suite(then(LigerKLDivLossFunction, "batchmean", True), plain_kl_div, "r d, r d", max_value=0, wrt=[0]),
    "tvd": suite(LigerTVDLossFunction.apply, plain_tvd, "rows d, rows d", wrt=[0]),
}
FLA = {
    "rms_norm": suite(partial(rms_norm, bias=None, eps=EPS), plain_rms_norm, "rows d, d"),
    "layer_norm": suite(partial(layer_norm, eps=EPS), plain_layer_norm, "rows d, d, d"),
    "l2norm": suite(partial(l2norm, eps=EPS), lambda x: x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt(), "rows d"),
    "swiglu": suite(activations.swiglu, lambda a, b: F.silu(a) * b, "rows d, rows d"),
    "sigmoid": suite(activations.sigmoid, torch.sigmoid, "rows d"),
    "logsigmoid": suite(activations.logsigmoid, F.logsigmoid, "rows d"),
    "token_shift": suite(token_shift, plain_shift, "2 t d"),
    "causal_conv1d": suite(first(causal_conv1d), plain_conv, "2 t d, d 4"),
    "cumsum": suite(partial(chunk_global_cumsum, output_dtype=None), lambda x: x.cumsum(1), "1 t 2 d", grads=False),
    "logsumexp": suite(lambda x: logsumexp_fwd(x.contiguous(), dtype=x.dtype), lambda x: x.logsumexp(-1), "rows d", grads=False),
    "mean_pooling": suite(partial(mean_pooling, chunk_size=16), plain_pooling, "1 t 2 d"),
    "hgrn": suite(first(chunk_hgrn), plain_hgrn, "1 t d, 1 t d", max_value=(None, 0)),
    "linear_attention": suite(first(chunk_linear_attn, normalize=False), plain_linear_attention, "1 t 1 16, 1 t 1 16, 1 t 1 32"),
}
# fmt: on
