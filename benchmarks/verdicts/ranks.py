"""`check_reference` of `on_ranks` against the single-device step, on 2, 3 and 4 ranks with uneven shards.

Each case runs in float32 and bfloat16. The peer is `torch.testing.assert_close` at its defaults.
"""

import itertools
from functools import partial

import torch

from pytest_mlnumerics import check_reference, on_ranks

from ..harness.cases import case, expected_for
from ..harness.tables import false_alarms, false_passes
from ..subjects import rank_steps

SEEDS = 3
PEER = "assert_close"


def by_hand(f, reference, args):
    with torch.random.fork_rng():
        expected = reference(*args)
    torch.testing.assert_close(f(*args), expected)


def declare(ranks, step):
    for dtype, fault, seed in itertools.product((torch.float32, torch.bfloat16), [None, *step.faults], range(SEEDS)):
        torch.manual_seed(seed)
        f = on_ranks(partial(step.step, fault), ranks, split=step.split, join=step.join)
        call = f, step.reference, rank_steps.arguments(step, dtype)
        check, peers = partial(check_reference, *call, grads=False), {PEER: partial(by_hand, *call)}
        case(dtype, fault or "right", f"seed {seed}", expected=expected_for(fault), check=check, peers=peers)


def groups():
    return {
        (f"{ranks} ranks", name): partial(declare, ranks, step)
        for ranks in (2, 3, 4)
        for name, step in rank_steps.cases(ranks).items()
    }


def tables(outcomes):
    return {
        "ranks": [
            ["check", "false alarms", "missed faults"],
            ["`check_reference`", false_alarms(outcomes), false_passes(outcomes)],
            ["`torch.testing.assert_close`", false_alarms(outcomes, PEER), false_passes(outcomes, PEER)],
        ]
    }
