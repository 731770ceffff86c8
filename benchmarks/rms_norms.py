"""check_reference on drawn inputs: a right RMS norm 3,000 times in each dtype, and three wrong ones."""

import sys

import torch
import torch.nn.functional as F
from hypothesis import Phase, given, seed, settings
from tables import print_table

from pytest_mlnumerics import check_reference
from pytest_mlnumerics.strategies import operands

BUGS = ("a dropped backward term", "a missing epsilon", "a bfloat16 accumulator")
SEEDS = 10


def fused(bug):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            squares = x.float() ** 2
            total = sum(squares.bfloat16().unbind(-1)).float() if bug == BUGS[2] else squares.sum(-1)
            r = (total[..., None] / x.shape[-1] + (0 if bug == BUGS[1] else 1e-6)) ** -0.5
            ctx.save_for_backward(x, w, r)
            return (x * r * w).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            x, w, r = ctx.saved_tensors
            y, gw = x * r, g.float() * w
            dx = r * (gw if bug == BUGS[0] else gw - y * (gw * y).mean(-1, keepdim=True))
            return dx.to(x.dtype), (g * y).sum(0).to(w.dtype)

    return Op.apply


def failures(bug, dtype, examples, number):
    """Which examples did not pass, counted from 1. With a bug, only the first."""
    found, tried = [], []

    @seed(number)
    @settings(max_examples=examples, database=None, phases=[Phase.generate])
    @given(operands("rows d, d", dtype))
    def check(args):
        tried.append(None)
        try:
            if not (bug and found):
                check_reference(fused(bug), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), args)
        except AssertionError as error:
            found.append(len(tried))
            if not bug and "--verbose" in sys.argv:
                print(args, error)

    check()
    return found


def main():
    torch.set_num_threads(1)
    rows = []
    for dtype in ("float32", "float16", "bfloat16"):
        rows.append([dtype, len(failures(None, dtype, 3000, 0))])
        for bug in BUGS:
            firsts = [first for number in range(SEEDS) for first in failures(bug, dtype, 100, number)]
            rows[-1].append(f"{len(firsts)}/{SEEDS} seeds, by example {max(firsts, default='-')}")
    print_table(["dtype", "false alarms in 3,000", *BUGS], rows)


if __name__ == "__main__":
    main()
