"""The four sequence checks on right decoders and on planted faults, beside the same properties tested by hand.

Each case runs in float32 and bfloat16, on token ids and on embeddings, with two rows of 128 positions. By hand, the
outputs of two calls are compared with `torch.testing.assert_close`: at its defaults, and loosely, with the rtol and
atol of 1e-3 in float32 and 5e-2 in bfloat16 that test suites tend to end up with.
"""

import itertools
from functools import partial

import torch

from pytest_mlnumerics import check_causal, check_incremental, check_packing, check_padding

from ..harness.cases import case, expected_for
from ..harness.tables import false_alarms, false_passes, grouped
from ..subjects.sequence_models import FAULTS, RIGHT, VOCABULARY, WIDTH, WINDOW, Decoder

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


def assert_close_by_hand(check, model, x, tolerance):
    torch.testing.assert_close(*by_hand(check, model, x), rtol=tolerance, atol=tolerance)


def declare(check, kind, fault, dtype, takes_ids):
    model, x = build(kind, fault, dtype, takes_ids)
    peers = {
        "by hand": partial(assert_close_by_hand, check, model, x, None),
        "loosely": partial(assert_close_by_hand, check, model, x, LOOSE[dtype]),
    }
    inputs = "ids" if takes_ids else "embeddings"
    case(inputs, expected=expected_for(fault), check=partial(run_check, check, model, x), peers=peers)


def declare_both_inputs(*labels):
    for takes_ids in (True, False):
        torch.manual_seed(0)
        declare(*labels, takes_ids)


def groups():
    declared = {}
    for check in RIGHT:
        models = [(kind, None) for kind in RIGHT[check]] + [(kind, fault) for fault, kind in FAULTS[check].items()]
        for (kind, fault), dtype in itertools.product(models, LOOSE):
            declared[check, kind, fault or "right", dtype] = partial(declare_both_inputs, check, kind, fault, dtype)
    return declared


def tables(outcomes):
    table = [["check", "false alarms", "by hand", "loosely", "missed faults", "by hand", "loosely"]]
    checkers = (None, "by hand", "loosely")
    for check, own in grouped(outcomes, lambda outcome: outcome.group[0]).items():
        alarms = [false_alarms(own, checker) for checker in checkers]
        misses = [false_passes(own, checker) for checker in checkers]
        table.append([f"`check_{check}`", *alarms, *misses])
    return {"sequences": table}
