"""Hand-written backward passes, right and with planted bugs, for torch and JAX.

Each op is a forward pass and the terms of its backward pass, written once against a small array namespace.
Like a real kernel it computes in at least float32, and rounds its results to the dtype that it was given.
"""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch

TORCH = SimpleNamespace(
    m=torch,
    erf=torch.erf,
    sigmoid=torch.sigmoid,
    softmax=lambda x: torch.softmax(x, -1),
    lse=lambda x: torch.logsumexp(x, -1, keepdim=True),
    flip=lambda x: x.flip(-1),
    constant=lambda values, like: torch.as_tensor(values, dtype=like.dtype, device=like.device),
    up=lambda x: x.to(torch.promote_types(x.dtype, torch.float32)),
)
JAX = SimpleNamespace(
    m=jnp,
    erf=jax.scipy.special.erf,
    sigmoid=jax.nn.sigmoid,
    softmax=jax.nn.softmax,
    lse=lambda x: jax.nn.logsumexp(x, -1, keepdims=True),
    flip=lambda x: x[..., ::-1],
    constant=lambda values, like: jnp.asarray(values, like.dtype),
    up=lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)),
)
EPS = 1e-5


def total(x):
    return x.sum(-1)[..., None]


def mean(x):
    return total(x) / x.shape[-1]


def weight(xp, x):
    side = x.shape[-1]
    return xp.constant(np.random.default_rng(0).standard_normal((side, side)).astype("f") / side**0.5, x)


def inverse_rms(x):
    return (mean(x * x) + EPS) ** -0.5


def layer_norm_terms(xp, x, g):
    r = inverse_rms(x - mean(x))
    y = (x - mean(x)) * r
    return g * r, -mean(g) * r, -y * mean(g * y) * r


def normalize_terms(xp, x, g):
    r = (total(x * x) + EPS) ** -0.5
    return g * r, -x * total(g * x) * r**3


def cdf(xp, x):
    return 0.5 * (1 + xp.erf(x / math.sqrt(2)))


# name: (forward, the terms of the backward pass, of which the "dropped term" bug drops the last)
OPS = {
    "square": (lambda xp, x: x * x, lambda xp, x, g: (g * x, g * x)),
    "tanh": (lambda xp, x: xp.m.tanh(x), lambda xp, x, g: (g, -g * xp.m.tanh(x) ** 2)),
    "sigmoid": (lambda xp, x: xp.sigmoid(x), lambda xp, x, g: (g * xp.sigmoid(x), -g * xp.sigmoid(x) ** 2)),
    "swish": (
        lambda xp, x: x * xp.sigmoid(x),
        lambda xp, x, g: (g * xp.sigmoid(x), g * x * xp.sigmoid(x) * xp.sigmoid(-x)),
    ),
    "gelu": (
        lambda xp, x: x * cdf(xp, x),
        lambda xp, x, g: (g * cdf(xp, x), g * x * xp.m.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    ),
    "softplus": (lambda xp, x: xp.m.logaddexp(x, x * 0), lambda xp, x, g: (g, -g * xp.sigmoid(-x))),
    "leaky_relu": (lambda xp, x: xp.m.where(x > 0, x, 0.2 * x), lambda xp, x, g: (g * (x > 0), 0.2 * g * (x <= 0))),
    "softsign": (lambda xp, x: x / (1 + abs(x)), lambda xp, x, g: (g / (1 + abs(x)), -g * abs(x) / (1 + abs(x)) ** 2)),
    "softmax": (
        lambda xp, x: xp.softmax(x),
        lambda xp, x, g: (g * xp.softmax(x), -xp.softmax(x) * total(g * xp.softmax(x))),
    ),
    "log_softmax": (lambda xp, x: x - xp.lse(x), lambda xp, x, g: (g, -xp.softmax(x) * total(g))),
    "logsumexp": (lambda xp, x: xp.lse(x), lambda xp, x, g: (g * xp.softmax(x),)),
    "rms_norm": (
        lambda xp, x: x * inverse_rms(x),
        lambda xp, x, g: (g * inverse_rms(x), -x * mean(g * x) * inverse_rms(x) ** 3),
    ),
    "layer_norm": (lambda xp, x: (x - mean(x)) * inverse_rms(x - mean(x)), layer_norm_terms),
    "normalize": (lambda xp, x: x * (total(x * x) + EPS) ** -0.5, normalize_terms),
    "residual_linear": (lambda xp, x: x + x @ weight(xp, x), lambda xp, x, g: (g @ weight(xp, x).T, g)),
    "cumsum": (lambda xp, x: x.cumsum(-1), lambda xp, x, g: (xp.flip(xp.flip(g).cumsum(-1)) - g, g)),
    "glu": (
        lambda xp, x: x * xp.sigmoid(xp.flip(x)),
        lambda xp, x, g: (g * xp.sigmoid(xp.flip(x)), xp.flip(g * x) * xp.sigmoid(x) * xp.sigmoid(-x)),
    ),
}
BUGS = ("dropped term", "factor", "one row", "one element", "NaN")


def gradient(xp, name, bug, x, g):
    terms = OPS[name][1](xp, x, g)
    result = sum(terms[:-1] if bug == "dropped term" else terms, 0 * x)
    factor = np.ones(x.shape)
    row, column = 2 * x.shape[0] // 3, x.shape[1] // 3
    if bug == "factor":
        factor *= 1.25
    elif bug == "one row":
        factor[row] = 0.5
    elif bug in ("one element", "NaN"):
        factor[row, column] = 0 if bug == "one element" else np.nan
    return result * xp.constant(factor, result) if bug else result


def require(x, only_dtype):
    if only_dtype is not None and x.dtype != only_dtype:
        raise TypeError(f"this kernel takes only {only_dtype}")


def torch_op(name, bug=None, only_dtype=None):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            require(x, only_dtype)
            ctx.save_for_backward(x)
            return OPS[name][0](TORCH, TORCH.up(x)).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return gradient(TORCH, name, bug, TORCH.up(x), TORCH.up(g)).to(x.dtype)

    return Op.apply


def jax_op(name, bug=None, only_dtype=None):
    @jax.custom_vjp
    def op(x):
        require(x, only_dtype)
        return OPS[name][0](JAX, JAX.up(x)).astype(x.dtype)

    op.defvjp(lambda x: (op(x), x), lambda x, g: (gradient(JAX, name, bug, JAX.up(x), JAX.up(g)).astype(x.dtype),))
    return op


def plain_op(name):
    """The reference that a user would write: the formula in the argument's own dtype, left to autograd."""

    def op(x):
        # Squares of 1e2 overflow when summed in float16, so a usable reference upcasts there.
        return OPS[name][0](TORCH, TORCH.up(x) if x.dtype == torch.float16 else x).to(x.dtype)

    return op
