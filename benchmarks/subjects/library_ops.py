"""Ops and layers of torch and JAX, each beside its plain formula."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F


def normed(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


with torch.random.fork_rng():
    torch.manual_seed(0)
    LINEAR = torch.nn.Linear(8, 5)

# name: (op, reference, signature)
IN_TORCH = {
    "silu": (F.silu, lambda x: x * x.sigmoid(), "b d"),
    "gelu": (F.gelu, lambda x: x * torch.special.erfc(-x / 2**0.5) / 2, "b d"),
    "relu": (F.relu, lambda x: x * (x > 0), "b d"),
    "leaky_relu": (F.leaky_relu, lambda x: torch.where(x > 0, x, 0.01 * x), "b d"),
    "elu": (F.elu, lambda x: torch.where(x > 0, x, x.expm1()), "b d"),
    "softplus": (F.softplus, lambda x: x.exp().log1p(), "b d"),
    "softsign": (F.softsign, lambda x: x / (1 + x.abs()), "b d"),
    "mish": (F.mish, lambda x: x * F.softplus(x).tanh(), "b d"),
    "logsigmoid": (F.logsigmoid, lambda x: -F.softplus(-x), "b d"),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + (-x).exp()), "b d"),
    "softmax": (lambda x: x.softmax(-1), lambda x: (x - x.logsumexp(-1, True)).exp(), "b d"),
    "log_softmax": (lambda x: x.log_softmax(-1), lambda x: x - x.logsumexp(-1, True), "b d"),
    "cumsum": (lambda x: x.cumsum(-1), lambda x: x @ x.new_ones(x.shape[-1], x.shape[-1]).triu(), "b d"),
    "linear": (F.linear, lambda x, w, b: x @ w.T + b, "b d, h d, h"),
    "bmm": (torch.bmm, lambda a, b: (a[..., None] * b[:, None]).sum(2), "2 m k, 2 k 5"),
    "layer_norm": (lambda x, w: F.layer_norm(x, w.shape, w), lambda x, w: normed(x) * w, "b d, d"),
    "rms_norm": (
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
        "b d, d",
    ),
    "attention": (F.scaled_dot_product_attention, attention, "1 2 t 8, 1 2 s 8, 1 2 s 8"),
    "mse_loss": (F.mse_loss, lambda x, y: (x - y).square().mean(), "b d, b d"),
    "avg_pool": (lambda x: F.avg_pool1d(x, 2), lambda x: x.unflatten(-1, (-1, 2)).mean(-1), "b c 8"),
    "conv1d": (F.conv1d, lambda x, w: torch.einsum("bctk,ock->bot", x.unfold(-1, 3, 1), w), "2 c 9, 4 c 3"),
    "Linear": (LINEAR, LINEAR, "b 8"),
}
# JAX compiles each operation again for each shape, so these have one.
IN_JAX = {
    "silu": (jax.nn.silu, lambda x: x / (1 + jnp.exp(-x)), "5 33"),
    "softplus": (jax.nn.softplus, lambda x: jnp.log1p(jnp.exp(x)), "5 33"),
    "log_softmax": (jax.nn.log_softmax, lambda x: x - jax.nn.logsumexp(x, -1, keepdims=True), "5 33"),
}
