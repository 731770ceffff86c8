"""How often `op_suite` is red for right ops, and how often it catches a planted fault, with its default examples.

Each right op is one of torch's or JAX's own beside its plain formula, in float32 and bfloat16. The faults are in
float32. Those of `gradient_verdicts` must fail both `test_reference` and `test_grads`, and those of `contract_faults`
must fail `test_contract`. Failures are not shrunk, and `test_transforms` runs only with `--transforms`, since compiling
takes most of a minute for each op.
"""

import argparse
import collections
import contextlib
import io
import itertools
import os
import statistics
import sys
import time

os.environ["TRITON_INTERPRET"] = "1"

import faulty_kernels
import hypothesis
import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from backward_ops import BUGS, OPS, plain_op, torch_op
from tables import print_table, share

from pytest_mlnumerics import op_suite


def normed(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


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
    "Linear": (layer := torch.nn.Linear(8, 5), layer, "b 8"),
}
# JAX compiles each operation again for each shape, so these have one.
IN_JAX = {
    "silu": (jax.nn.silu, lambda x: x / (1 + jnp.exp(-x)), "5 33"),
    "softplus": (jax.nn.softplus, lambda x: jnp.log1p(jnp.exp(x)), "5 33"),
    "log_softmax": (jax.nn.log_softmax, lambda x: x - jax.nn.logsumexp(x, -1, keepdims=True), "5 33"),
}
KERNELS = (faulty_kernels.in_triton, faulty_kernels.IN_TRITON), (faulty_kernels.in_c, faulty_kernels.IN_C)

if __name__ != "__main__":  # pytest is collecting this file
    hypothesis.settings.register_profile("quick", phases=[hypothesis.Phase.generate], database=None)
    hypothesis.settings.load_profile("quick")
    for framework, ops in (("torch", IN_TORCH), ("jax", IN_JAX)):
        for name, (op, reference, signature) in ops.items():
            globals()[f"TestRight_{framework}_{name}"] = op_suite(
                op, reference=reference, inputs=signature, framework=framework, dtypes=["fp32", "bf16"], devices="cpu"
            )
    for name in OPS:
        for bug in BUGS:
            globals()[f"TestWrong_{name}_{bug.replace(' ', '_')}"] = op_suite(
                torch_op(name, bug), reference=plain_op(name), inputs="rows d", dtypes="float32", devices="cpu"
            )
    for kernel, faults in KERNELS:
        for fault, where in itertools.product(faults, ("forward", "backward")):
            globals()[f"TestBroken_{kernel.__name__}_{where}_{fault.replace(' ', '_')}"] = op_suite(
                faulty_kernels.as_function(kernel, fault, where),
                inputs="rows d, d",
                dtypes="float32",
                devices="cpu",
                batch_axis=(0, None),
                large_offsets=True,
            )


class Tally:
    def __init__(self, verbose):
        self.verbose, self.counts = verbose, collections.Counter()
        self.seconds = collections.Counter()  # of CPU time, for each right op

    def pytest_runtest_setup(self):
        self.start = time.process_time()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and not report.skipped:
            is_wrong = "TestRight" not in report.nodeid
            self.counts[is_wrong, report.failed] += 1
            if not is_wrong:
                self.seconds[report.nodeid.split("::")[1]] += time.process_time() - self.start
            if self.verbose and is_wrong != report.failed:
                message = report.longrepr.reprcrash.message[:1500] if report.failed else ""
                print(report.nodeid, message, sep="\n", file=sys.stderr, flush=True)


def accumulator_errors():
    """In plain torch: the RMS error of a weight's gradient over 512 rows in bfloat16, and that of rounding it once."""
    torch.manual_seed(0)
    for name, shapes in (("layer_norm", [(512, 64), (64,)]), ("conv1d", [(512, 4, 9), (4, 4, 3)])):
        op, (x, w) = IN_TORCH[name][0], (torch.randn(shape).bfloat16() for shape in shapes)
        incoming = torch.randn_like(op(x, w))
        narrow, exact = (
            torch.func.vjp(op, x.to(dtype), w.to(dtype))[1](incoming.to(dtype))[1]
            for dtype in (torch.bfloat16, torch.float64)
        )
        yield [name, *(f"{(found - exact).norm() / exact.norm():.1%}" for found in (narrow, exact.bfloat16()))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--transforms", action="store_true")
    parser.add_argument("--only", default="Test", help="as pytest's -k")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    tally, right = Tally(options.verbose), "Right" if options.transforms else "Right and not test_transforms"
    wrong = "(Wrong and (test_reference or test_grads)) or (Broken and test_contract)"
    selection = f"(({right}) or {wrong}) and ({options.only})"
    for seed in range(options.seeds):
        with contextlib.redirect_stdout(io.StringIO()):
            pytest.main(
                [__file__, "-pno:randomly", "--tb=line", "-s", f"--hypothesis-seed={seed}", "-k", selection], [tally]
            )
    red = (share(tally.counts[kind, True], tally.counts[kind, True] + tally.counts[kind, False]) for kind in (0, 1))
    print_table(["tests of right ops: red", "tests of planted faults: red"], [list(red)])
    if seconds := [total / options.seeds for total in tally.seconds.values()]:
        print(f"CPU seconds for a right op: {statistics.median(seconds):.0f} in the median, {max(seconds):.0f} at most")
    print_table(["torch's own gradient of", "error", "rounded once"], accumulator_errors())


if __name__ == "__main__":
    main()
