"""False alarms of check_contract: the ops of torch's `op_db` and the layers of its `module_db`, in float32.

Each is checked on its first two sample inputs. The ops in `EXPECTED` are documented to break a clause. Arguments
name the only ones to run.
"""

import collections
import concurrent.futures
import itertools
import multiprocessing
import sys
import warnings

import torch
from tables import print_table
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from verdicts import verdict

from pytest_mlnumerics import check_contract

SAMPLES = 2
IN_PLACE = ("cauchy", "exponential", "geometric", "log_normal", "uniform")
EXPECTED = {
    "initialised": (
        "empty",
        "empty_like",
        "empty_strided",
        "empty_permuted",
        "new_empty",
        "new_empty_strided",
        "resize_",
        "resize_as_",
    ),
    "layouts": ("resize_", "as_strided", "as_strided_copy", "as_strided_scatter"),
}


def op_cases(op):
    if torch.float32 in op.supported_dtypes("cpu") and "jiterator" not in op.name:  # which runs on GPUs alone
        differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        for sample in op.sample_inputs("cpu", torch.float32, requires_grad=differentiable):
            # Batch and instance norms update the running statistics that they are given.
            statistics = [name for name in ("running_mean", "running_var") if sample.kwargs.get(name) is not None]
            mutates = [f"kwargs[{name!r}]" for name in statistics]
            if op.name in IN_PLACE or op.variant_test_name == "in_place":
                mutates.append(0)
            if "batch_norm" in op.name:
                mutates += [i + 1 for i, x in enumerate(sample.args[:4]) if torch.is_tensor(x) and not x.requires_grad]
            yield op.op, (sample.input, *sample.args), {"kwargs": sample.kwargs, "mutates": mutates or None}


def module_cases(info):
    for sample in info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True):
        if sample.forward_input is not None:
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).float()
            if info.is_lazy:
                module(*sample.forward_input.args, **sample.forward_input.kwargs)
            yield module, sample.forward_input.args, {"kwargs": sample.forward_input.kwargs}


def name_of(job):
    return (op_db if job[0] == "op" else module_db)[job[1]].name


def run_entry(job):
    kind, number = job
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    entry, found = (op_db if kind == "op" else module_db)[number], []
    for f, args, options in itertools.islice((op_cases if kind == "op" else module_cases)(entry), SAMPLES):
        try:
            outcome, report = verdict(lambda f=f, args=args, options=options: check_contract(f, args, **options))
        except Exception as error:
            outcome, report = "refused", repr(error)
        if any(entry.name in names and f"{clause} is broken" in report for clause, names in EXPECTED.items()):
            outcome = "expected"
        found.append((getattr(entry, "full_name", entry.name), outcome, report.partition("\n")[0][:240]))
    return found


def main():
    jobs = [("op", n) for n in range(len(op_db))] + [("module", n) for n in range(len(module_db))]
    jobs = [job for job in jobs if not sys.argv[1:] or name_of(job) in sys.argv[1:]]
    counts = collections.defaultdict(collections.Counter)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for (kind, _), outcomes in zip(jobs, pool.map(run_entry, jobs, chunksize=4), strict=True):
            for name, outcome, report in outcomes:
                counts[kind][outcome] += 1
                if outcome != "pass":
                    print(name, outcome, report, sep=" | ", flush=True)
    outcomes = ("pass", "expected", "fail", "refused")
    print_table(["kind", *outcomes], [[kind, *(count[o] for o in outcomes)] for kind, count in counts.items()])


if __name__ == "__main__":
    main()
