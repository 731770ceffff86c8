"""The kinds of `hard_cases` and `adversarial_cases` in JAX, with its control flow. Model-written."""

import jax
import jax.numpy as jnp
import torch
from jax import lax, nn

from .hard_cases import ALL, F16, F32, HALF, confident, randn


def up(f):
    """A fused kernel: float32 inside, one rounding at the end."""

    def fused(*args):
        wide = jnp.promote_types(args[0].dtype, "float32")
        widened = (x.astype(wide) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in args)
        return f(*widened).astype(args[0].dtype)

    return fused


def attention(q, k, v, padding=0):
    scores = jnp.pad(q @ k.T / q.shape[-1] ** 0.5, ((0, 0), (0, padding)))
    return nn.softmax(scores) @ jnp.pad(v, ((0, padding), (0, 0)))


def chunked_attention(q, k, v):
    def step(state, chunk):
        largest, total, out = state
        scores = q @ chunk[0].T / q.shape[-1] ** 0.5
        new = jnp.maximum(largest, lax.stop_gradient(scores.max(-1, keepdims=True)))
        weights, kept = jnp.exp(scores - new), jnp.exp(largest - new)
        return (new, total * kept + weights.sum(-1, keepdims=True), out * kept + weights @ chunk[1]), None

    start = jnp.full((len(q), 1), -1e4, q.dtype), jnp.zeros((len(q), 1), q.dtype), jnp.zeros_like(q)
    (_, total, out), _ = lax.scan(step, start, (k.reshape(4, -1, k.shape[-1]), v.reshape(4, -1, v.shape[-1])))
    return out / total


def split_k(x, w, size):
    parts = jnp.einsum("mck,ckn->cmn", x.reshape(len(x), -1, size), w.reshape(-1, size, w.shape[-1]))
    return running_sum(parts)


def running_sum(parts):
    return lax.scan(lambda total, part: (total + part, None), jnp.zeros_like(parts[0]), parts)[0]


def scan(x, gate):
    return lax.scan(lambda h, step: (step[1] * h + step[0],) * 2, jnp.zeros_like(x[0]), (x, nn.sigmoid(gate)))[1]


def log_scan(x, gate):
    decay = nn.log_sigmoid(gate).cumsum(0)
    return jnp.exp(decay) * (x * jnp.exp(-decay)).cumsum(0)


def picked(x, targets):
    return jnp.take_along_axis(x, targets[:, None], 1)[:, 0]


def nll(x, targets):
    return -picked(nn.log_softmax(x), targets)


def head_loss(x, w, targets):
    return up(lambda logits: nll(logits, targets).mean())(x @ w.T)


def norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + eps)


def one_pass(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) * lax.rsqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5)


def rms(x, eps):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


def deep(x, weights, middle=1.0):
    def layer(x, step):
        return x + step[1].astype(x.dtype) * nn.gelu(norm(x) @ step[0]), None

    gains = jnp.ones(len(weights), "float32").at[len(weights) // 2].set(middle)
    return lax.scan(jax.checkpoint(layer), x, (weights, gains))[0]


def relu_mlp(x, a, b):
    return nn.relu(x @ a) @ b


def swiglu(x, a, b, c):
    return (nn.silu(x @ a) * (x @ b)) @ c


def branch(x, w):
    return lax.cond(x[0, 0] > 0, lambda: jnp.tanh(x @ w) - x @ w / 2, lambda: nn.log_softmax(x @ w))


def rotated(x, angle_dtype="float32"):
    return x * jnp.cos((jnp.arange(len(x), dtype="float32")[:, None] * 0.9).astype(angle_dtype)).astype(x.dtype)


def masked(x, fill, slope=1):
    x = lax.stop_gradient(x) + slope * (x - lax.stop_gradient(x))
    return jnp.where(jnp.tri(len(x), dtype=bool), x, fill)


def kl(a, b):
    return (nn.softmax(b) * (nn.log_softmax(b) - nn.log_softmax(a))).sum(-1)


def near_logits(spread):
    logits = 3 * randn(32, 256)
    return logits, logits + spread * randn(32, 256)


def layers():
    return randn(16, 32), randn(8, 32, 32) / 32**0.5


RIGHT = {
    "chunked attention": (up(chunked_attention), attention, lambda: (2 * randn(3, 32, 16)).unbind()),
    "chunked attention against upcast": (chunked_attention, up(attention), lambda: randn(3, 32, 16).unbind()),
    "split k": (up(lambda x, w: split_k(x, w, 32)), jnp.matmul, lambda: (randn(16, 2048), randn(2048, 16))),
    "relu, other order": (
        lambda x, w: nn.relu(x[:, ::-1] @ w[::-1]),
        lambda x, w: nn.relu(x @ w),
        lambda: (randn(128, 64), randn(64, 64)),
    ),
    "log-space scan": (up(log_scan), scan, lambda: (randn(24, 16), randn(24, 16) + 2)),
    "confident loss": (up(lambda x, t: nn.logsumexp(x, -1) - picked(x, t)), nll, confident),
    "far-offset norm": (up(norm), norm, lambda: (randn(32, 64) + 30,)),
    "tanh by sigmoid": (up(lambda x: 2 * nn.sigmoid(2 * x) - 1), jnp.tanh, lambda: (3 * randn(32, 32),)),
    "sum of a softmax": (
        up(lambda x: nn.softmax(x[:, ::-1]).sum(-1)),
        lambda x: nn.softmax(x).sum(-1),
        lambda: (randn(8, 7),),
    ),
    "16-bit logits": (head_loss, up(head_loss), lambda: (randn(50, 32), randn(200, 32) / 5, torch.randint(200, (50,)))),
    "softmax against upcast": (nn.softmax, up(nn.softmax), lambda: (2 * randn(64, 64),)),
    "deep, fused": (up(deep), deep, layers),
    "deep against upcast": (deep, up(deep), layers),
    "relu mlp against upcast": (
        relu_mlp,
        up(relu_mlp),
        lambda: (randn(64, 64), randn(64, 128) / 8, randn(128, 64) / 11),
    ),
    "swiglu against upcast": (swiglu, up(swiglu), lambda: (randn(32, 64), *(randn(2, 64, 96) / 8), randn(96, 64) / 10)),
    "a branch": (up(branch), branch, lambda: (randn(16, 32), randn(32, 32) / 6)),
    "associative scan": (
        up(lambda x: lax.associative_scan(jnp.add, x, axis=1)),
        lambda x: x.cumsum(-1),
        lambda: (randn(4, 256),),
    ),
}
WRONG = {
    "16-bit partial sums": (
        lambda x, w: split_k(x, w, 16),
        jnp.matmul,
        lambda: (randn(32, 2048), randn(2048, 32)),
        HALF,
    ),
    "16-bit running sum": (running_sum, lambda x: x.sum(0), lambda: (randn(512, 64),), HALF),
    "through bfloat16": (
        lambda x: nn.softmax(lax.reduce_precision(x, 8, 7)),
        nn.softmax,
        lambda: (10 * randn(32, 256),),
        (F32, F16),
    ),
    "one-pass variance": (one_pass, up(norm), lambda: (randn(16, 128) + 10,), HALF),
    "clip at 1.22": (lambda x: x.clip(0.8, 1.22), lambda x: x.clip(0.8, 1.2), lambda: (1 + randn(2048) / 5,), ALL),
    "dead zone": (lambda x: jnp.where(x > 0.005, x, 0), nn.relu, lambda: (randn(64, 256),), ALL),
    "padded keys": (up(lambda *a: attention(*a, 3)), up(attention), lambda: (randn(32, 32), *randn(2, 125, 32)), ALL),
    "n - 1": (up(lambda x: norm(x) * (31 / 32) ** 0.5), norm, lambda: (randn(64, 32),), ALL),
    "other eps": (up(lambda x: rms(x, 1e-5)), up(lambda x: rms(x, 1e-6)), lambda: (randn(64, 64) / 50,), ALL),
    "16-bit angles": (lambda x: rotated(x, x.dtype), rotated, lambda: (randn(512, 4),), HALF),
    "half the gradient beside -1e4": (
        lambda x: masked(x, -1e4, 0.5),
        lambda x: masked(x, -1e4),
        lambda: (randn(16, 16),),
        ALL,
    ),
    "kl reversed": (up(lambda a, b: kl(b, a)), kl, lambda: near_logits(0.2), ALL),
    "deep, one layer 10% off": (up(lambda x, w: deep(x, w, 1.1)), deep, layers, ALL),
    "small probabilities flushed": (
        lambda x: jnp.where((p := nn.softmax(x)) > 1e-4, p, 0),
        nn.softmax,
        lambda: (3 * randn(8, 256),),
        ALL,
    ),
    "a scan that decays twice": (
        up(lambda x, g: scan(x, g - 0.2)),
        scan,
        lambda: (randn(24, 16), randn(24, 16) + 2),
        ALL,
    ),
}
