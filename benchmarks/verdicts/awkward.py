"""check_reference on cases that were written to break the replay of a record, each on two seeds."""

from functools import partial

import torch

from pytest_mlnumerics import check_reference

from ..harness.cases import FAIL, INCONCLUSIVE, PASS, case
from ..harness.tables import grouped
from ..subjects import awkward_cases

SETS = {
    "right, and could fail the formula": (awkward_cases.COULD_FAIL_THE_FORMULA, PASS),
    "right, and could need precision=": (awkward_cases.COULD_NEED_PRECISION, PASS),
    "wrong": (awkward_cases.WRONG, FAIL),
}


def declare(expected, f, reference, draw, grads=None):
    for seed in range(2):
        torch.manual_seed(seed)
        case(f"seed {seed}", expected=expected, check=partial(check_reference, f, reference, draw(), grads=grads))


def groups():
    return {
        (kind, name): partial(declare, expected, *parts)
        for kind, (cases, expected) in SETS.items()
        for name, parts in cases.items()
    }


def tables(outcomes):
    table = [["cases", "pass", "inconclusive", "fail"]]
    for kind, own in grouped(outcomes, lambda outcome: outcome.group[0]).items():
        verdicts = [outcome.verdict for outcome in own]
        table.append([kind, *(verdicts.count(verdict) for verdict in (PASS, INCONCLUSIVE, FAIL))])
    return {"awkward": table}
