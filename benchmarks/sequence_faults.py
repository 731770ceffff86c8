"""The four sequence checks on right decoders and on planted faults, beside the same properties tested by hand.

Each case runs in float32 and bfloat16, on token ids and on embeddings, with two rows of 128 positions. By hand, the
outputs of two calls are compared with `torch.testing.assert_close`: at its defaults, and loosely, with the rtol and
atol of 1e-3 in float32 and 5e-2 in bfloat16 that test suites tend to end up with.
"""

import argparse
import collections
import functools
import itertools

import torch
from sequence_models import FAULTS, RIGHT, VOCABULARY, WIDTH, WINDOW, Decoder
from tables import print_table, share
from timing import best_times
from verdicts import verdict

from pytest_mlnumerics import check_causal, check_incremental, check_packing, check_padding

LOOSE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def build(kind, fault, dtype, takes_ids, length=128):
    x = torch.randint(VOCABULARY, (2, length)) if takes_ids else torch.randn(2, length, WIDTH).to(dtype)
    return Decoder(kind, fault).to(dtype), x


def run_check(check, model, x):
    if check == "causal":
        return check_causal(model, x, window=2 * WINDOW - 1 if model.kind == "window" else None)
    if check == "incremental":
        return check_incremental(model.step, model, x)
    return check_padding(model.padded, x) if check == "padding" else check_packing(model.packed, x)


@torch.no_grad()
def by_hand(check, model, x):
    """Two results that should agree."""
    half = x.shape[1] // 2
    if check == "causal":
        return model(torch.cat([x[:, :half], x.flip(0)[:, half:]], 1))[:, :half], model(x)[:, :half]
    if check == "incremental":
        cache, first = model.step(None, x[:, :half])
        return torch.cat([first, *(model.step(cache, one)[1] for one in x[:, half:].split(1, 1))], 1), model(x)
    if check == "padding":
        padded = model.padded(x, (torch.arange(x.shape[1]) >= half).expand(2, -1))
        return padded if model.kind == "pooled" else padded[:, half:], model(x[:, half:])
    packed = model.packed(x.flatten(0, 1)[None], torch.tensor([0, x.shape[1], 2 * x.shape[1]]))
    return packed.view(2, x.shape[1], -1), model(x)


def cost():
    rows = []
    for kind, dtype, takes_ids in itertools.product(("fused attention", "FFT"), LOOSE, (True, False)):
        model, x = build(kind, None, dtype, takes_ids, 2048)
        calls = []
        with model.register_forward_hook(lambda *_, calls=calls: calls.append(0)):
            check_causal(model, x)
        check, forward = best_times(functools.partial(check_causal, model, x), functools.partial(model, x))
        rows.append([kind, dtype, "ids" if takes_ids else "embeddings", len(calls), f"{check / forward:.0f}"])
    print_table(["check_causal at 2,048 positions", "dtype", "on", "calls", "time in forward passes"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--checks", nargs="*", default=[*RIGHT, "cost"])
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    counts = collections.defaultdict(collections.Counter)
    for check in (check for check in options.checks if check in RIGHT):
        cases = [(kind, None) for kind in RIGHT[check]] + [(kind, fault) for fault, kind in FAULTS[check].items()]
        for (kind, fault), dtype, takes_ids, seed in itertools.product(
            cases, LOOSE, (True, False), range(options.seeds)
        ):
            torch.manual_seed(seed)
            model, x = build(kind, fault, dtype, takes_ids)
            found, report = verdict(lambda c=check, m=model, x=x: run_check(c, m, x))
            count, pair = counts[check, bool(fault)], by_hand(check, model, x)
            count["cases"] += 1
            count["ours"] += found != ("fail" if fault else "pass")
            if found != ("fail" if fault else "pass") or (options.verbose and fault):
                print(check, kind, fault, dtype, takes_ids, seed, found, report, sep=" | ", flush=True)
            for name, tolerance in (("default", None), ("loose", LOOSE[dtype])):
                passes = (
                    verdict(lambda p=pair, t=tolerance: torch.testing.assert_close(*p, rtol=t, atol=t))[0] == "pass"
                )
                count[name] += passes == bool(fault)
    rows = [
        [check, "faults: missed" if is_wrong else "right: false alarms"]
        + [share(count[name], count["cases"]) for name in ("ours", "default", "loose")]
        for (check, is_wrong), count in counts.items()
    ]
    if rows:
        print_table(["check", "models", "ours", "by hand", "by hand, loosely"], rows)
    if "cost" in options.checks:
        cost()


if __name__ == "__main__":
    main()
