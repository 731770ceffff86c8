"""check_reference on drawn inputs: a right RMS norm 3,000 times in each dtype, and three wrong ones."""

from functools import partial

import torch
import torch.nn.functional as F

from pytest_mlnumerics import check_reference
from pytest_mlnumerics.strategies import operands

from ..harness.cases import FAIL, PASS, case, expected_for
from ..harness.drawing import examples
from ..harness.tables import count_of, grouped, verdicts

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


def reference(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


def check_each(f, drawn):
    for args in drawn:
        check_reference(f, reference, args)


def declare(dtype, bug, seed):
    count = 100 if bug else 3000 // SEEDS
    drawn = examples(operands("rows d, d", dtype), count, seed)
    case(f"{count} examples", expected=expected_for(bug), check=partial(check_each, fused(bug), drawn))


def groups():
    return {
        (dtype, bug or "right", f"seed {seed}"): partial(declare, dtype, bug, seed)
        for dtype in ("float32", "float16", "bfloat16")
        for bug in (None, *BUGS)
        for seed in range(SEEDS)
    }


def tables(outcomes):
    table = [["dtype", "right: seeds that pass", *(f"{bug}: seeds that fail" for bug in BUGS)]]
    for dtype, own in grouped(outcomes, lambda outcome: outcome.group[0]).items():
        by_bug = grouped(own, lambda outcome: outcome.group[1])
        caught = [count_of(FAIL, verdicts(by_bug.get(bug, []), FAIL)) for bug in BUGS]
        table.append([dtype, count_of(PASS, verdicts(own, PASS)), *caught])
    return {"RMS norms": table}
