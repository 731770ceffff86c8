"""The clause `races` on kernels with atomics, locks and split-K, beside `assert_close` on their values."""

from functools import partial

import torch

from pytest_mlnumerics import check_contract

from ..harness.cases import FAIL, PASS, case, failure_report
from ..harness.tables import false_alarms, false_passes
from ..subjects.racing_kernels import RACING, RIGHT, subject

PEER = "`torch.testing.assert_close`"


def check(f, args):
    """A failure under another clause does not count as a race that was found."""
    report = failure_report(lambda: check_contract(f, args, grads=False))
    return PASS if not report else FAIL if "races is broken" in report else "another clause"


def declare(how, expected):
    f, plain, args = subject(how)
    peers = {PEER: lambda: torch.testing.assert_close(f(*args), plain(*args))}
    case("races", expected=expected, check=partial(check, f, args), peers=peers)


def groups():
    return {(how,): partial(declare, how, PASS if how in RIGHT else FAIL) for how in (*RIGHT, *RACING)}


def tables(outcomes):
    return {
        "races": [
            ["", "false alarms", "races that pass"],
            ["`check_contract`", false_alarms(outcomes), false_passes(outcomes)],
            [PEER, false_alarms(outcomes, PEER), false_passes(outcomes, PEER)],
        ]
    }
