"""False alarms and missed bugs of closeness assertions, each with its default tolerance.

Every op is computed in two correct ways. Both work in at least float32 and round to the dtype, as kernels do.
"Rounding" is the largest distance of either from the float64 result, and at least half a step of the dtype. A
bug counts if it moves some element by 30 times the rounding among elements of that size or less.
"""

import itertools
import math
from functools import partial

import chex
import numpy as np
import torch
import torch.nn.functional as F

from pytest_mlnumerics import assert_close

from ..harness.cases import FAIL, PASS, case
from ..harness.tables import false_alarms, false_passes

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
SIDES = (16, 256)
MAGNITUDES = (1e-6, 1e-3, 1.0, 1e3)


def softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.flip(-1).sum(-1, keepdim=True)


def normalized(x, eps=1e-5):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def dft(x):
    steps = torch.arange(x.shape[-1], dtype=torch.float64)
    angles = 2 * math.pi * (steps[:, None] * steps % len(steps)) / len(steps)
    return x @ angles.cos().to(x.dtype)


def padding(x):
    return torch.arange(x.shape[-1]) >= x.shape[-1] // 4


def attention(x, a, b, scale):
    return softmax(a @ b.T * scale) @ x


# name: (one way, another way, a bug of its own). x has the case's magnitude; a and b are of size 1.
OPS = {
    "matmul": (lambda x, a, b: x @ a, lambda x, a, b: x.flip(1) @ a.flip(0), lambda x, a, b: x[:, 1:] @ a[1:]),
    "attention": (
        lambda x, a, b: F.scaled_dot_product_attention(a[None, None], b[None, None], x[None, None])[0, 0],
        lambda x, a, b: attention(x, a, b, len(a) ** -0.5),
        lambda x, a, b: attention(x, a, b, 1 / len(a)),
    ),
    "softmax": (lambda x, a, b: x.softmax(-1), lambda x, a, b: softmax(x), lambda x, a, b: x.softmax(0)),
    "layer_norm": (
        lambda x, a, b: F.layer_norm(x, x.shape[-1:]),
        lambda x, a, b: normalized(x - x.mean(-1, keepdim=True)),
        lambda x, a, b: normalized(x),
    ),
    "rms_norm": (
        lambda x, a, b: F.rms_norm(x, x.shape[-1:], a[0], 1e-5),
        lambda x, a, b: normalized(x) * a[0],
        lambda x, a, b: normalized(x, 0) * a[0],
    ),
    "fft": (lambda x, a, b: torch.fft.fft(x).real, lambda x, a, b: dft(x), lambda x, a, b: dft(x.roll(1, -1))),
    "sum": (lambda x, a, b: x.sum(-1), lambda x, a, b: x @ x.new_ones(len(x)), lambda x, a, b: x[:, 1:].sum(-1)),
    "variance": (
        lambda x, a, b: x.var(-1),
        lambda x, a, b: (x - x.mean(-1, keepdim=True)).square().sum(-1) / (len(x) - 1),
        lambda x, a, b: x.var(-1, correction=0),
    ),
    "cumsum": (
        lambda x, a, b: x.cumsum(-1),
        lambda x, a, b: x @ torch.ones_like(x).triu(),
        lambda x, a, b: x.cumsum(-1) - x,
    ),
    "logsumexp": (
        lambda x, a, b: x.logsumexp(-1),
        lambda x, a, b: x.amax(-1) + (x - x.amax(-1, keepdim=True)).exp().sum(-1).log(),
        lambda x, a, b: x.amax(-1),
    ),
    "masked logits": (
        lambda x, a, b: (x @ a / len(a)).masked_fill(padding(x), -6e4),
        lambda x, a, b: torch.where(padding(x), -6e4, x.flip(1) @ (a.flip(0) / len(a))),
        lambda x, a, b: (x @ a.T / len(a)).masked_fill(padding(x), -6e4),
    ),
    "silu": (lambda x, a, b: F.silu(x), lambda x, a, b: x * x.sigmoid(), lambda x, a, b: F.gelu(x)),
    "conv1d": (
        lambda x, a, b: F.conv1d(x[:, None], a[:1, None, :5])[:, 0],
        lambda x, a, b: x.unfold(1, 5, 1).flip(-1) @ a[0, :5].flip(0),
        lambda x, a, b: x.unfold(1, 5, 1) @ a[0, :5].flip(0),
    ),
}


def scaled(y, index, factor):
    y = y.clone()
    y[index] *= factor
    return y


BUGS = {
    "all zeros": lambda y: 0 * y,
    "0.1% off": lambda y: y * 1.001,
    "2% off": lambda y: y * 1.02,
    "20% off": lambda y: y * 1.2,
    "last row zero": lambda y: scaled(y, -1, 0),
    "one sign": lambda y: scaled(y, (len(y) // 3, 1)[: y.ndim], -1),
    "through bfloat16": lambda y: y.bfloat16().to(y.dtype),
}


def as_numpy(y):
    return y.float().numpy().astype("bfloat16") if y.dtype == torch.bfloat16 else y.numpy()


# Each with its title in the table.
PEERS = {
    "torch": ("`torch.testing.assert_close`", torch.testing.assert_close),
    "numpy": (
        "`numpy.testing.assert_allclose`",
        lambda *ys: np.testing.assert_allclose(*(y.double().numpy() for y in ys)),
    ),
    "chex": ("`chex.assert_trees_all_close`", lambda *ys: chex.assert_trees_all_close(*map(as_numpy, ys))),
}


def rounding(truth, *results):
    info = torch.finfo(results[0].dtype)
    errors = [(y - truth).abs() for y in results] + [info.eps * (truth.abs() + info.tiny) / 2]
    order = truth.abs().flatten().argsort()
    worst = torch.stack(errors).amax(0).flatten()[order].cummax(0).values
    return worst[order.argsort()].view(truth.shape)


def declare_pair(name, verdict, actual, expected):
    peers = {peer: partial(assertion, actual, expected) for peer, (_, assertion) in PEERS.items()}
    case(name, expected=verdict, check=partial(assert_close, actual, expected), peers=peers)


def declare(seed, name, dtype, side, magnitude):
    torch.manual_seed(seed)
    stored = [(k * torch.randn(side, side, dtype=torch.float64)).to(dtype) for k in (magnitude, 1, 1)]
    inputs = [x.to(torch.promote_types(dtype, torch.float32)) for x in stored]
    first, second, own_bug = (way(*inputs) for way in OPS[name])
    expected, right = first.to(dtype), second.to(dtype)
    if not expected.isfinite().all():
        return  # the result does not fit the dtype
    declare_pair("right", PASS, right, expected)

    noise = rounding(OPS[name][0](*(x.double() for x in stored)), expected, right)
    wrong = {"its own bug": own_bug.to(dtype)} | {bug: plant(second).to(dtype) for bug, plant in BUGS.items()}
    for bug, actual in wrong.items():
        if ((actual.double() - expected).abs() > 30 * noise).any():
            declare_pair(bug, FAIL, actual, expected)


def groups():
    all_labels = itertools.product(OPS, DTYPES, SIDES, MAGNITUDES)
    return {labels: partial(declare, seed, *labels) for seed, labels in enumerate(all_labels)}


def tables(outcomes):
    table = [["assertion", "false alarms", "missed bugs"]]
    table.append(["`assert_close`", false_alarms(outcomes), false_passes(outcomes)])
    for peer, (title, _) in PEERS.items():
        table.append([title, false_alarms(outcomes, peer), false_passes(outcomes, peer)])
    return {"closeness": table}
