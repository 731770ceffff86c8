"""`check_reference` of `on_ranks` against the single-device step, on 2, 3 and 4 ranks with uneven shards.

Each case runs in float32 and bfloat16. The peer is `torch.testing.assert_close` at its defaults.
"""

import argparse
import collections
import functools
import itertools

import torch
from rank_steps import arguments, cases, summed
from tables import print_table, share
from timing import best_times, duration
from verdicts import verdict

from pytest_mlnumerics import check_reference, on_ranks


def by_hand(f, reference, args):
    with torch.random.fork_rng():
        expected = reference(*args)
    torch.testing.assert_close(f(*args), expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 3, 4])
    parser.add_argument("--verbose", action="store_true")
    options, counts, times = parser.parse_args(), collections.defaultdict(collections.Counter), []
    for ranks in options.ranks:
        for (name, case), dtype in itertools.product(cases(ranks).items(), (torch.float32, torch.bfloat16)):
            for fault, seed in itertools.product([None, *case.faults], range(options.seeds)):
                torch.manual_seed(seed)
                f = on_ranks(functools.partial(case.step, fault), ranks, split=case.split, join=case.join)
                call = f, case.reference, arguments(case, dtype)
                found, report = verdict(functools.partial(check_reference, *call, grads=False))
                wanted, count = "fail" if fault else "pass", counts[bool(fault)]
                count.update(
                    cases=1, ours=found != wanted, peer=verdict(functools.partial(by_hand, *call))[0] != wanted
                )
                if found != wanted or (options.verbose and fault):
                    print(ranks, name, fault, dtype, seed, found, report, sep=" | ", flush=True)
        small = functools.partial(on_ranks(summed, ranks), torch.ones(64, 64))
        times.append([ranks, duration(best_times(small, number=20)[0])])
    rows = (
        [
            "faults: missed" if is_wrong else "right: false alarms",
            *(share(x[who], x["cases"]) for who in ("ours", "peer")),
        ]
        for is_wrong, x in counts.items()
    )
    print_table(["steps", "check_reference", "torch.testing.assert_close"], rows)
    print_table(["ranks", "a warm call of an all-reduce"], times)


if __name__ == "__main__":
    main()
