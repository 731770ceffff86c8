"""`dropin.gradcheck` and `check_grads` beside torch's `gradcheck` in fast mode, on one thread.

They check the first two float64 samples of each differentiable op in torch's `op_db` that torch's check passes.
"""

import collections
import itertools
import time
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db

from pytest_mlnumerics import check_grads, dropin

from ..harness.cases import PASS, verdict_of
from ..verdicts.op_db import SAMPLES, as_function, has_gradient

PEER = "`torch.autograd.gradcheck`, fast mode"
CHECKERS = {
    PEER: partial(torch.autograd.gradcheck, fast_mode=True),
    "`dropin.gradcheck`": dropin.gradcheck,
    "`check_grads`": check_grads,
}


def samples():
    for op in op_db:
        if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu"):
            torch.manual_seed(0)
            calls = (as_function(op, sample) for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True))
            for f, (tensors, others) in itertools.islice(filter(lambda call: has_gradient(*call), calls), SAMPLES):
                yield op.full_name, partial(with_others, f, others), tuple(tensors)


def with_others(f, others, *tensors):
    return tuple(f(tensors, others))


def timed(check):
    """The verdict, and the better of two times."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        verdict = verdict_of(check)[0]
        seconds.append(time.perf_counter() - start)
    return verdict, min(seconds)


def tables():
    torch.set_num_threads(1)
    seconds, passes = collections.Counter(), collections.Counter()
    for _, f, tensors in samples():
        for name, checker in CHECKERS.items():
            verdict, taken = timed(partial(checker, f, tensors))
            if name == PEER and verdict != PASS:
                break
            seconds[name] += taken
            passes[name] += verdict == PASS
    rows = ([name, f"{passes[name]:,}", f"{seconds[name] / seconds[PEER]:.1f}"] for name in CHECKERS)
    return {"gradcheck": [["checker", "samples that pass", "time in all, as a multiple of torch's"], *rows]}
