"""`check_quantizer` on other people's quantisers and on planted faults, and a quantised matmul tested exactly.

Each case runs in float32 and bfloat16. The peer is a threshold on the signal-to-noise ratio for random data, set 1 dB
under the lowest that the right code scores, which is tighter than any threshold that a test suite could fix in advance.
"""

import argparse
import collections
import functools
import itertools

import quantizers
import torch
from tables import print_table, share
from timing import best_times, extra_bytes
from verdicts import verdict

from pytest_mlnumerics import check_quantizer, check_reference
from pytest_mlnumerics.strategies import rebuild

DTYPES = (torch.float32, torch.bfloat16)


def decibels(found, exact):
    return 20 * (exact.double().norm() / (found.double() - exact.double()).norm()).log10().item()


def round_trip(quantize, x):
    values, scales, *zero_points = quantize(x)
    points = zero_points[0] if zero_points else 0
    scales = scales.reshape(len(x), -1, 1)
    return decibels(((quantizers.in_blocks(values.float()) - points) * scales).flatten(-2), x)


def others(seeds):
    counts = collections.Counter()
    for (name, (quantize, format, block)), dtype, seed in itertools.product(quantizers.theirs().items(), DTYPES, seeds):
        torch.manual_seed(seed)
        x = torch.randn(quantizers.SHAPE).to(dtype)
        found, report = verdict(functools.partial(check_quantizer, quantize, x, format, block=block, seed=seed))
        counts[found] += 1
        if found != "pass" and not seed:
            print(name, dtype, report, sep=" | ")
    print_table(["torchao's and torch's quantisers", *counts], [[len(quantizers.theirs()), *counts.values()]])


def planted(seeds, verbose):
    counts = collections.Counter()
    for (fault, format), dtype, seed in itertools.product(quantizers.FAULTS.items(), DTYPES, seeds):
        torch.manual_seed(seed)
        x, is_stochastic = torch.randn(quantizers.SHAPE).to(dtype), "stochastic" in fault
        right, wrong = (quantizers.ours(format, x) for x in ("stochastic" if is_stochastic else None, fault))
        options = {"block": 32, "seed": seed, "rounding": "stochastic" if is_stochastic else "nearest"}
        found = [verdict(functools.partial(check_quantizer, f, x, format, **options)) for f in (right, wrong)]
        counts.update(cases=1, alarms=found[0][0] != "pass", ours=found[1][0] == "fail")
        counts["peer"] += not round_trip(wrong, x) > round_trip(right, x) - 1
        if found[0][0] != "pass" or found[1][0] != "fail" or (verbose and not seed):
            print(fault, dtype, *found[0], *found[1], sep=" | ")
    row = [share(counts[name], counts["cases"]) for name in ("alarms", "ours", "peer")]
    print_table(["right twins: false alarms", "faults caught by check_quantizer", "by the SQNR threshold"], [row])


def matmuls(seeds):
    rows, threshold = [], None
    for fault in (None, *quantizers.MATMUL_FAULTS):
        f, scores, caught = functools.partial(quantizers.matmul, fault), [], 0
        for dtype, seed in itertools.product(DTYPES, seeds):
            torch.manual_seed(seed)
            a, b = torch.randn(2, 64, 256).to(dtype)
            scores.append(decibels(f(a, b), a.double() @ b.double().T))
            exact = [rebuild((64, 256), dtype, seed=2 * seed + i, exact_in="float4_e2m1fn", block=32) for i in (0, 1)]
            caught += (
                verdict(functools.partial(check_reference, f, lambda a, b: a @ b.T, exact, grads=False))[0] != "pass"
            )
        threshold = threshold or min(scores) - 1
        failing = share(sum(score < threshold for score in scores), len(scores))
        rows.append([fault or "right", f"{min(scores):.1f} to {max(scores):.1f}", failing, share(caught, len(scores))])
    print_table(["an MXFP4 matmul", "SQNR in dB", "fails the threshold", "fails the exact method"], rows)


def cost():
    rows = []
    for count in (256, 2560):
        check = functools.partial(
            check_quantizer, quantizers.ours("int8", None), torch.randn(count, 512), "int8", block=32
        )
        seconds, size = best_times(check, rounds=1)[0], count * 512
        rows.append([f"{size:,}", f"{1e6 * seconds / size:.1f}", f"{extra_bytes(check) / size:.0f}"])
    print_table(["elements", "µs for each", "bytes for each"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    others(seeds := range(options.seeds))
    planted(seeds, options.verbose)
    matmuls(seeds)
    cost()


if __name__ == "__main__":
    main()
