"""check_contract on planted faults in Triton and C kernels, beside check_reference and torch.library.opcheck.

Each peer runs in a process of its own, since a stray store may end it. A crash counts as no report.
"""

import collections
import multiprocessing
import os
import re

os.environ["TRITON_INTERPRET"] = "1"

import faulty_kernels as kernels
import torch
from tables import print_table
from verdicts import verdict

from pytest_mlnumerics import check_contract, check_reference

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


def peer_reports(name, f):
    process = multiprocessing.get_context("fork").Process(target=peer, args=(name, f))
    process.start()
    process.join(60)
    process.kill()
    return process.exitcode == 1


def main():
    torch.set_num_threads(1)
    counts = collections.defaultdict(collections.Counter)
    options = {"batch_axis": (0, None), "large_offsets": True}
    for language, (kernel, faults) in KERNELS.items():
        for wrap in (kernels.as_function, kernels.as_custom_op):
            calls, right = [], wrap(kernel)
            result = check_contract(
                lambda *args, f=right, calls=calls: calls.append(0) or f(*args), arguments(), **options
            )
            print(f"right {language} kernel, {wrap.__name__}: {len(calls)} calls, skipped {dict(result.skipped)}")
            assert not peer_reports("check_reference", right)
            assert wrap is kernels.as_function or not peer_reports("opcheck", right)
            for fault, clause in faults.items():
                for where in ("forward", "backward"):
                    f, count = wrap(kernel, fault, where), counts[clause]
                    count["planted"] += 1
                    count["check_reference"] += peer_reports("check_reference", f)
                    if wrap is kernels.as_custom_op:
                        count["registered"] += 1
                        count["opcheck"] += peer_reports("opcheck", f)
                    report = verdict(lambda f=f: check_contract(f, arguments(), **options))[1]
                    if re.match(f"check_contract: {clause} is broken in the {where}", report):
                        count["caught"] += 1
                    else:
                        print(language, wrap.__name__, fault, where, report or "passes", sep=" | ", flush=True)
    counts["all"] = sum(counts.values(), collections.Counter())
    rows = [
        [clause, c["planted"], c["caught"], c["check_reference"], f"{c['opcheck']} of {c['registered']}"]
        for clause, c in counts.items()
    ]
    print_table(["clause", "planted", "check_contract, under that clause and pass", "check_reference", "opcheck"], rows)


if __name__ == "__main__":
    main()
