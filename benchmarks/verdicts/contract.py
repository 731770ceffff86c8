"""check_contract on planted faults in Triton and C kernels, beside check_reference and torch.library.opcheck.

Each peer runs in a process of its own, since a stray store may end it. A crash counts as no report.
"""

import itertools
import multiprocessing
import os
from functools import partial

import torch

from pytest_mlnumerics import check_contract, check_reference

from ..harness.cases import FAIL, PASS, case, expected_for, failure_report
from ..harness.tables import count_of, verdicts
from ..subjects import faulty_kernels as kernels

WRAPPERS = {"autograd Function": kernels.as_function, "custom op": kernels.as_custom_op}
KERNELS = {"Triton": (kernels.in_triton, kernels.IN_TRITON), "C": (kernels.in_c, kernels.IN_C)}


def arguments():
    torch.manual_seed(0)
    return torch.randn(5, 12), torch.randn(12)


def peer(name, f):
    x, w = arguments()
    try:
        if name == "check_reference":
            check_reference(
                f, (lambda x, w: x.detach() * x * w) if hasattr(f, "operator") else kernels.reference, (x, w)
            )
        else:
            torch.library.opcheck(f.operator, [a.clone().requires_grad_() for a in (x, x, w)])
    except Exception:
        os._exit(1)
    os._exit(0)


def verdict_of_peer(name, f):
    process = multiprocessing.get_context("fork").Process(target=peer, args=(name, f))
    process.start()
    process.join(60)
    process.kill()
    return FAIL if process.exitcode == 1 else PASS


def our_verdict(f, clause, where):
    report = failure_report(partial(check_contract, f, arguments(), batch_axis=(0, None), large_offsets=True))
    if not report:
        return PASS
    return FAIL if report.startswith(f"check_contract: {clause} is broken in the {where}") else "misreported"


def declare(kernel, wrap, fault, clause):
    for where in ("forward", "backward") if fault else ("forward",):
        f = wrap(kernel, fault, where)
        peers = {"check_reference": partial(verdict_of_peer, "check_reference", f)}
        if wrap is kernels.as_custom_op:
            peers["opcheck"] = partial(verdict_of_peer, "opcheck", f)
        case(where, expected=expected_for(fault), check=partial(our_verdict, f, clause, where), peers=peers)


def groups():
    declared = {}
    for (language, (kernel, faults)), (wrapper, wrap) in itertools.product(KERNELS.items(), WRAPPERS.items()):
        for fault, clause in {None: None, **faults}.items():
            declared[language, wrapper, fault or "right"] = partial(declare, kernel, wrap, fault, clause)
    return declared


def tables(outcomes):
    table = [["check", "right kernels: pass", "faults: reported"]]
    for peer, title in (
        (None, "`check_contract`, under the right clause and pass"),
        ("check_reference", "`check_reference`"),
        ("opcheck", "`torch.library.opcheck`, on those in a `custom_op`"),
    ):
        table.append(
            [title, count_of(PASS, verdicts(outcomes, PASS, peer)), count_of(FAIL, verdicts(outcomes, FAIL, peer))]
        )
    return {"contract": table}
