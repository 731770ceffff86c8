"""False alarms and missed bugs of gradient checkers and of reference checks.

A planted bug counts if it moves some element by 16 eps of the gradient's largest, and by 16 subnormal steps,
under each of three random cotangents. `--quick` runs a tenth of the cases; `--verbose` lists our wrong verdicts.
"""

import argparse
import collections
import concurrent.futures
import itertools
import multiprocessing

import jax
import jax.test_util
import numpy as np
import torch
from backward_ops import BUGS, OPS, TORCH, gradient, jax_op, plain_op, torch_op
from tables import print_table, share
from verdicts import verdict

from pytest_mlnumerics import check_grads, check_reference

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
SHAPES = ((4, 6), (100, 250))
MAGNITUDES = (1e-6, 1e-2, 1.0, 1e2)


def matters(name, bug, x):
    info = torch.finfo(x.dtype)
    for _ in range(3):
        g = torch.randn_like(OPS[name][0](TORCH, x.double()))
        right, wrong = (gradient(TORCH, name, which, x.double(), g) for which in (None, bug))
        # The last term is the rounding of the backward pass itself, which saturation leaves as all there is.
        noise = (gradient(TORCH, name, None, TORCH.up(x), g.to(TORCH.up(x).dtype)) - right).abs().max()
        if (wrong - right).abs().max() < 16 * max(info.eps * right.abs().max(), info.eps * info.tiny, noise):
            return False
    return True


def results(f, x, g):
    x = x.clone().requires_grad_()
    y = f(x)
    return y.detach(), torch.autograd.grad(y, x, g.to(y.dtype))[0]


def twice_the_baseline(f, reference, x, g):
    runs = results(f, x, g), results(reference, x, g), results(reference, x.double(), g)
    for ours, baseline, truth in zip(*runs, strict=True):
        assert (ours - truth).abs().max() <= 2 * (baseline - truth).abs().max()


def in_jax(check, name, bug, x, is_fixed):
    with jax.enable_x64(x.dtype == torch.float64):
        array = jax.numpy.asarray(x.double().numpy(), str(x.dtype).removeprefix("torch."))
        check(jax_op(name, bug, array.dtype if is_fixed else None), array)


def checks(name, bug, x, section, with_jax):
    f, reference = torch_op(name, bug), plain_op(name)
    if section == "reference":
        g = torch.randn_like(reference(x))
        return {
            "check_reference": lambda: check_reference(f, reference, (x,)),
            "torch.testing.assert_close": lambda: torch.testing.assert_close(
                results(f, x, g), results(reference, x, g)
            ),
            "twice the baseline's error": lambda: twice_the_baseline(f, reference, x, g),
        }
    is_fixed = section == "fixed-dtype"
    f = torch_op(name, bug, x.dtype if is_fixed else None)
    # A user of torch's checker widens the arguments where the function allows it.
    leaf = (x if is_fixed else x.double()).clone().requires_grad_()
    found = {
        "check_grads, torch": lambda: check_grads(f, (x,)),
        "torch gradcheck, fast mode": lambda: fast_gradcheck(f, leaf),
    }
    if x.numel() < 1000:
        found["torch gradcheck, small cases only"] = lambda: torch.autograd.gradcheck(f, (leaf,))
    if with_jax:
        found["check_grads, JAX"] = lambda: in_jax(lambda f, a: check_grads(f, (a,)), name, bug, x, is_fixed)
        found["jax.test_util.check_grads"] = lambda: in_jax(
            lambda f, a: jax.test_util.check_grads(f, (a,), 1, modes=["rev"]), name, bug, x, is_fixed
        )
    return found


def fast_gradcheck(f, x):
    # On a mismatch torch builds the whole Jacobian, only to word its message. That takes gigabytes here.
    torch.autograd.gradcheck.__globals__["_run_slow_mode_and_get_error"] = lambda *args, **kwargs: ""
    torch.autograd.gradcheck(f, (x,), fast_mode=True)


def run_case(job):
    number, (name, dtype, shape, magnitude), sections, with_jax, peers = job
    torch.set_num_threads(1)
    torch.manual_seed(number)
    x = (torch.randn(shape, dtype=torch.float64) * magnitude).to(dtype)
    if not torch_op(name)(x).isfinite().all():
        return []  # the result does not fit the dtype
    return [
        (section, checker, bug, verdict(check)[0], f"{name} {dtype} {shape} {magnitude:g} seed {number}")
        for bug in (None, *(bug for bug in BUGS if matters(name, bug, x)))
        for section in sections
        for checker, check in checks(name, bug, x, section, with_jax).items()
        if peers or checker.startswith("check_")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--jax-share", type=float, default=0.1, help="of the cases; JAX takes five times as long")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--sections", default="free,fixed-dtype,reference")
    options = parser.parse_args()
    cases = list(enumerate(itertools.product(OPS, DTYPES, SHAPES, MAGNITUDES)))
    if options.quick:
        cases = [cases[i] for i in sorted(np.random.default_rng(0).permutation(len(cases))[: len(cases) // 10])]
    with_jax = np.random.default_rng(1).random(cases[-1][0] + 1) < options.jax_share
    jobs = [
        (number, case, options.sections.split(","), with_jax[number], not options.no_peers) for number, case in cases
    ]
    counts = collections.defaultdict(collections.Counter)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for section, checker, bug, outcome, case in itertools.chain.from_iterable(
            pool.map(run_case, jobs, chunksize=4)
        ):
            counts[section, checker][bool(bug), outcome] += 1
            if options.verbose and checker.startswith("check_") and outcome != ("fail" if bug else "pass"):
                print(section, checker, case, bug or "right", outcome, sep=" | ", flush=True)
    rows = []
    for (section, checker), count in sorted(counts.items()):
        right, bugs = (sum(n for (buggy, _), n in count.items() if buggy == which) for which in (False, True))
        cells = [share(count[False, outcome], right) for outcome in ("pass", "fail")]
        rows.append([section, checker, *cells, *(share(count[True, outcome], bugs) for outcome in ("fail", "pass"))])
    print_table(["function", "checker", "right: passes", "right: false alarms", "bugs: caught", "bugs: pass"], rows)


if __name__ == "__main__":
    main()
