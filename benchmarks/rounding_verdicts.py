"""check_reference on right kernels that round differently and on bugs that look like rounding, beside the rule by hand.

That rule allows twice the largest error that the reference has in the same dtype, for each output and gradient. Each
case runs in float32, float16 and bfloat16, or in those of them in which it is wrong. Inconclusive is not a pass.
"""

import argparse
import collections
import concurrent.futures
import importlib
import multiprocessing

import jax
import torch
from hard_cases import ALL
from tables import print_table, share
from verdicts import verdict

from pytest_mlnumerics import check_reference

SEEDS = {"hard_cases": 3, "adversarial_cases": 2, "jax_cases": 1, "held_out_cases": 2}


def torch_results(f, args):
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    outputs = torch.utils._pytree.tree_leaves(f(*args))
    live, generator = [y for y in outputs if y.requires_grad], torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in live]
    inputs = [x for x in args if x.requires_grad]
    return [
        y.detach().double() for y in (*outputs, *torch.autograd.grad(live, inputs, cotangents, materialize_grads=True))
    ]


def jax_results(f, args):
    with jax.enable_x64(args[0].dtype == torch.float64):
        output, pullback = jax.vjp(f, *map(to_jax, args))
        cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        found = output, *pullback(to_jax(cotangent).astype(output.dtype))
    return [torch.tensor(jax.device_get(y).astype(float)) for y in found if y.dtype != jax.dtypes.float0]


def to_jax(x):
    if not x.is_floating_point():
        return jax.numpy.asarray(x.numpy(), "int32")
    return jax.numpy.asarray(x.double().numpy(), str(x.dtype).removeprefix("torch."))


def by_hand(results, f, reference, args):
    wide = [x.double() if x.is_floating_point() else x for x in args]
    for ours, baseline, truth in zip(results(f, args), results(reference, args), results(reference, wide), strict=True):
        ours_error, baseline_error = (torch.where(x == truth, 0, x - truth).abs().max() for x in (ours, baseline))
        assert ours_error <= 2 * baseline_error


def run_case(job):
    group, is_wrong, name = job
    torch.set_num_threads(1)
    module, found = importlib.import_module(group), []
    f, reference, draw, *dtypes = (module.WRONG if is_wrong else module.RIGHT)[name]
    if in_jax := group == "jax_cases":
        f, reference = jax.jit(f), jax.jit(reference)
    for dtype in dtypes[0] if dtypes else ALL:
        for seed in range(SEEDS[group]):
            torch.manual_seed(seed)
            args = [x.to(dtype) if x.is_floating_point() else x for x in draw()]
            ours = verdict(lambda a=args: check_reference(f, reference, [*map(to_jax, a)] if in_jax else a))
            peer = verdict(lambda a=args: by_hand(jax_results if in_jax else torch_results, f, reference, a))
            found.append((dtype, *ours, peer[0]))
    jax.clear_caches()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", default=",".join(SEEDS))
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    jobs = [
        (group, is_wrong, name)
        for group in options.groups.split(",")
        for is_wrong in (False, True)
        for name in getattr(importlib.import_module(group), "WRONG" if is_wrong else "RIGHT")
    ]
    counts = collections.defaultdict(collections.Counter)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for (group, is_wrong, name), outcomes in zip(jobs, pool.map(run_case, jobs), strict=True):
            for dtype, ours, report, peer in outcomes:
                counts[group].update({(is_wrong, "all"): 1, (is_wrong, "ours"): (ours == "pass") == is_wrong})
                counts[group][is_wrong, "peer"] += (peer == "pass") == is_wrong
                if (ours == "pass") == is_wrong:
                    print(group, name, dtype, ours, f"(by hand: {peer})", report if options.verbose else "", flush=True)
    rows = [
        [group, *(share(count[kind, who], count[kind, "all"]) for who in ("ours", "peer") for kind in (False, True))]
        for group, count in counts.items()
    ]
    print_table(["cases", "right: do not pass", "wrong: pass", "by hand, right: fail", "by hand, wrong: pass"], rows)


if __name__ == "__main__":
    main()
