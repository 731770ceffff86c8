"""References as people write them, for torch and JAX: with upcasts midway, ties, jumps, recurrences, masks and depth.

Each is written once against a small namespace. Its right twin computes in float32 throughout, as a fused kernel does,
or in float32 takes its sums in another order.
"""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

TORCH = SimpleNamespace(
    name="torch",
    m=torch,
    array=lambda values, dtype: torch.as_tensor(values).to(getattr(torch, dtype)),
    up=lambda x: x.float(),
    like=lambda x, other: torch.as_tensor(x).to(other.dtype),
    constant=torch.as_tensor,
    detach=torch.detach,
    softmax=lambda x: x.softmax(-1),
    log_softmax=lambda x: x.log_softmax(-1),
    relu=F.relu,
    gelu=F.gelu,
    sigmoid=torch.sigmoid,
    top=lambda x, k: x.topk(k).values,
    sort=lambda x: x.sort().values,
    largest=lambda x: x.amax(-1),
    stack=torch.stack,
)
JAX = SimpleNamespace(
    name="jax",
    m=jnp,
    array=lambda values, dtype: jnp.asarray(values, dtype),
    up=lambda x: x.astype("float32"),
    like=lambda x, other: jnp.asarray(x).astype(other.dtype),
    constant=jnp.asarray,
    detach=jax.lax.stop_gradient,
    softmax=jax.nn.softmax,
    log_softmax=jax.nn.log_softmax,
    relu=jax.nn.relu,
    gelu=jax.nn.gelu,
    sigmoid=jax.nn.sigmoid,
    top=lambda x, k: jax.lax.top_k(x, k)[0],
    sort=jnp.sort,
    largest=lambda x: x.max(-1),
    stack=jnp.stack,
)
CASES = {}  # name: (family, function, the shape and the scale of each argument)
X, W, SQUARE, GAIN = ((16, 32), 1), ((32, 24), 32**-0.5), ((32, 32), 32**-0.5), ((32,), 1)
HEADS = [((2, 12, 16), 1)] * 3


def case(family, *operands):
    def register(function):
        CASES[function.__name__] = family, function, operands
        return function

    return register


def rms(xp, x):
    wide = xp.up(x)
    return xp.like(wide * ((wide * wide).mean(-1)[..., None] + 1e-6) ** -0.5, x)


def attend(xp, q, k, v, bias=None):
    logits = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    return xp.like(xp.softmax(xp.up(logits if bias is None else logits + xp.like(bias, logits))), v) @ v


def causal(tokens, fill):
    return np.triu(np.full((tokens, tokens), fill, np.float32), 1)


@case("upcast", X, W)
def log_softmax_after_matmul(xp, x, w):
    return xp.like(xp.log_softmax(xp.up(x @ w)), x)


@case("upcast", X, SQUARE, GAIN)
def rms_norm_after_matmul(xp, x, w, gain):
    return rms(xp, x @ w) * gain


@case("upcast", X, SQUARE, GAIN)
def layer_norm_after_residual(xp, x, w, gain):
    h = x + x @ w
    return rms(xp, h - h.mean(-1)[..., None]) * gain


@case("upcast", X, W)
def cross_entropy(xp, x, w):
    return -(xp.log_softmax(xp.up(x @ w)) * xp.constant(np.eye(16, 24, dtype=np.float32))).sum(-1)


@case("upcast", X, X)
def contrastive_logits(xp, a, b):
    return xp.like(xp.log_softmax(xp.up(rms(xp, a) @ rms(xp, b).T) / 8), a)


@case("attention", *HEADS)
def attention(xp, q, k, v):
    return attend(xp, q, k, v)


@case("attention", ((2, 12, 16), 2), ((2, 12, 16), 2), HEADS[0])
def attention_with_large_logits(xp, q, k, v):
    return attend(xp, q, k, v)


@case("attention", *HEADS)
def linear_attention(xp, q, k, v):
    q, k = xp.sigmoid(q), xp.sigmoid(k)
    return q @ (k.swapaxes(-1, -2) @ v) / (q @ k.sum(-2)[..., None])


@case("mask", *HEADS)
def causal_attention(xp, q, k, v):
    return attend(xp, q, k, v, causal(12, -np.inf))


@case("mask", *HEADS)
def attention_with_a_finite_fill(xp, q, k, v):
    return attend(xp, q, k, v, causal(12, -1e4))


@case("mask", X, W)
def masked_mean(xp, x, w):
    mask = xp.like(np.arange(16)[:, None] % 3 > 0, x)
    return xp.like(xp.up(xp.gelu(x @ w) * mask).sum(0) / 10, x)


@case("mask", X, W)
def masked_logits(xp, x, w):
    return x @ w + xp.like(np.where(np.arange(24) % 4 == 1, -1e4, 0), x)


@case("ties", X, W)
def max_pooling(xp, x, w):
    return xp.largest((x @ w).reshape(16, 12, 2))


@case("ties", X, W)
def top_k_gates(xp, x, w):
    return xp.like(xp.softmax(xp.up(xp.top(x @ w, 4))), x)


@case("ties", X, W)
def sorted_scores(xp, x, w):
    return xp.sort((x @ w).reshape(16, 6, 4))


@case("ties", X, ((32, 4), 32**-0.5), ((4, 32, 8), 32**-0.5))
def top_2_experts(xp, x, router, experts):
    scores = xp.softmax(xp.up(x @ router))
    gates = xp.like(scores * (scores >= xp.top(scores, 2)[:, 1:]), x)
    return (gates.T[..., None] * (x @ experts)).sum(0)


@case("jumps", X, SQUARE, W)
def relu_mlp(xp, x, first, second):
    return xp.relu(x @ first) @ second


@case("jumps", X, W)
def fake_quantisation(xp, x, w):
    h = x @ w
    return h + xp.detach(xp.m.round(h * 8) / 8 - h)


@case("jumps", X, W)
def clipping(xp, x, w):
    return xp.m.clip(x @ w, -1, 1)


@case("jumps", X, W)
def thresholded_gate(xp, x, w):
    h = x @ w
    return xp.m.where(h > 0.5, h, 0.1 * h)


@case("recurrence", ((12, 4, 32), 1), SQUARE)
def tanh_rnn(xp, xs, w):
    states = [xs[0]]
    for x in xs[1:]:
        states.append(xp.m.tanh(states[-1] @ w + x))
    return xp.stack(states)


@case("recurrence", ((24, 16), 1), ((24, 16), 1))
def gated_scan(xp, gates, xs):
    states = [xs[0]]
    for gate, x in zip(xp.sigmoid(gates)[1:], xs[1:], strict=True):
        states.append(gate * states[-1] + (1 - gate) * x)
    return xp.stack(states)


@case("recurrence", X, W)
def running_mean(xp, x, w):
    return xp.like(xp.up(x @ w).cumsum(0) / xp.constant(np.arange(1, 17, dtype=np.float32))[:, None], x)


@case("depth", X, ((6, 32, 32), 32**-0.5))
def six_residual_layers(xp, x, weights):
    for w in weights:
        x = x + xp.gelu(rms(xp, x) @ w)
    return x


@case("depth", X, SQUARE, SQUARE, W)
def swiglu(xp, x, gate, up, down):
    return (xp.sigmoid(x @ gate) * (x @ gate) * (x @ up)) @ down


@case("model", X, ((2, 6, 32, 32), 32**-0.5), GAIN)
def two_decoder_blocks(xp, x, blocks, gain):
    for q, k, v, out, up, down in blocks:
        h = rms(xp, x)
        x = x + attend(xp, h @ q, h @ k, h @ v, causal(16, -np.inf)) @ out
        x = x + xp.gelu(rms(xp, x) @ up) @ down
    return rms(xp, x) * gain


@case("model", X, ((2, 16, 16), 0.25), ((2, 32, 32), 32**-0.5), W)
def mlp_mixer(xp, x, across, along, head):
    for tokens, channels in zip(across, along, strict=True):
        x = x + xp.gelu(tokens @ rms(xp, x))
        x = x + xp.relu(rms(xp, x) @ channels)
    return xp.like(xp.log_softmax(xp.up(rms(xp, x) @ head)), x)
