"""check_reference on right kernels at inputs that `operands` draws: how often it fails, or cannot tell."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

from pytest_mlnumerics import check_reference
from pytest_mlnumerics.strategies import operands

from ..harness.cases import FAIL, INCONCLUSIVE, PASS, case
from ..harness.drawing import for_each_example
from ..harness.tables import verdicts
from ..subjects.hard_cases import sdpa, up

EXAMPLES = 50  # of each op in each dtype


def softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def layer_norm(x, w):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w


def rms_norm(x, w):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def first_class(x):
    return torch.zeros(len(x), dtype=torch.long)


# name: torch's own kernel or a fused one, the plain formula, and the signature of the operands
OPS = {
    "softmax": (lambda x: x.softmax(-1), softmax, "r d"),
    "log_softmax": (up(lambda x: x.log_softmax(-1)), lambda x: x - x.logsumexp(-1, keepdim=True), "r d"),
    "cross_entropy": (
        up(lambda x: F.cross_entropy(x, first_class(x))),
        lambda x: (x.logsumexp(-1) - x[:, 0]).mean(),
        "r d",
    ),
    "layer_norm": (up(lambda x, w: F.layer_norm(x, w.shape, w)), up(layer_norm), "r d, d"),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), up(rms_norm), "r d, d"),
    "attention": (lambda *qkv: sdpa(*(x[None, None] for x in qkv))[0, 0], attention, "t d, s d, s d"),
    "linear": (F.linear, lambda x, w: (x[:, None] * w).sum(-1), "r d, h d"),
    "gelu": (F.gelu, up(lambda x: x * (1 + (x * 0.5**0.5).erf()) / 2), "r d"),
    "swiglu": (up(lambda a, b: F.silu(a) * b), lambda a, b: a * a.sigmoid() * b, "r d, r d"),
    "tanh": (up(lambda x: 2 * (2 * x).sigmoid() - 1), torch.tanh, "r d"),
    "cumsum": (lambda x: x.cumsum(-1), lambda x: x @ torch.ones(x.shape[-1], x.shape[-1], dtype=x.dtype).triu(), "r d"),
    "mse_loss": (F.mse_loss, up(lambda a, b: (a - b).square().mean()), "r d, r d"),
    "relu_linear": (
        up(lambda x, w: F.linear(x, w).relu()),
        lambda x, w: (x @ w.T).clamp(min=0) * (x @ w.T > 0),
        "r d, h d",
    ),
    "softplus": (F.softplus, up(lambda x: torch.logaddexp(x, torch.zeros_like(x))), "r d"),
}


def declare(name, dtype):
    f, reference, signature = OPS[name]
    numbers = itertools.count()

    def declare_example(args):
        case(f"example {next(numbers)}", expected=PASS, check=partial(check_reference, f, reference, args))

    for_each_example(declare_example, operands(signature, dtype), EXAMPLES, seed=0)


def groups():
    return {
        (name, dtype): partial(declare, name, dtype) for name in OPS for dtype in ("float32", "float16", "bfloat16")
    }


def tables(outcomes):
    given = verdicts(outcomes, PASS)
    row = [len(OPS), f"{len(given):,}", given.count(FAIL), given.count(INCONCLUSIVE)]
    return {"drawn inputs": [["right ops", "drawn examples", "fail", "inconclusive"], row]}
