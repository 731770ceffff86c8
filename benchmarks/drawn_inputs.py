"""check_reference on right kernels at inputs that `operands` draws: how often it fails, or cannot tell."""

import argparse
import collections
import concurrent.futures
import itertools
import multiprocessing

import torch
import torch.nn.functional as F
from hard_cases import sdpa, up
from hypothesis import HealthCheck, Phase, given, seed, settings
from tables import print_table, share
from verdicts import verdict

from pytest_mlnumerics import check_reference
from pytest_mlnumerics.strategies import operands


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


def run_op(job):
    name, dtype, examples = job
    torch.set_num_threads(1)
    (f, reference, signature), found = OPS[name], []

    @seed(0)
    @settings(max_examples=examples, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(operands(signature, dtype))
    def check(args):
        found.append(([tuple(x.shape) for x in args], *verdict(lambda: check_reference(f, reference, args))))

    check()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=50, help="of each op in each dtype")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    jobs = list(itertools.product(OPS, ("float32", "float16", "bfloat16"), [options.examples]))
    counts = collections.defaultdict(collections.Counter)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for (name, dtype, _), outcomes in zip(jobs, pool.map(run_op, jobs), strict=True):
            for shapes, outcome, report in outcomes:
                counts[name][outcome] += 1
                if outcome != "pass" and options.verbose:
                    print(name, dtype, shapes, outcome, report if outcome == "fail" else "", flush=True)
    counts["all"] = sum(counts.values(), collections.Counter())
    rows = [
        [name, *(share(count[x], count.total()) for x in ("fail", "inconclusive"))] for name, count in counts.items()
    ]
    print_table(["op", "fails", "inconclusive"], rows)


if __name__ == "__main__":
    main()
