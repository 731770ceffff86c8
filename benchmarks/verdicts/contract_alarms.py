"""False alarms of check_contract: the ops of torch's `op_db` and the layers of its `module_db`, in float32.

Each is checked on its first two sample inputs. The ops in `EXPECTED` are documented to break a clause.
"""

import itertools
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

from pytest_mlnumerics import check_contract

from ..harness.cases import PASS, case
from ..harness.tables import grouped

DOCUMENTED = "fails as documented"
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


def our_verdict(name, f, args, options):
    try:
        check_contract(f, args, **options)
    except AssertionError as error:
        if any(name in names and f"{clause} is broken" in str(error) for clause, names in EXPECTED.items()):
            return DOCUMENTED
        raise
    return PASS


def declare(entry, calls_of):
    for number, call in enumerate(itertools.islice(calls_of(entry), SAMPLES)):
        case(f"sample {number}", expected=PASS, check=partial(our_verdict, entry.name, *call))


def groups():
    ops = {("op_db", op.full_name): partial(declare, op, op_cases) for op in op_db}
    return ops | {("module_db", layer.name): partial(declare, layer, module_cases) for layer in module_db}


def tables(outcomes):
    table = [["from", "pass", "fail as documented", "refused", "other alarms"]]
    for source, own in grouped(outcomes, lambda outcome: outcome.group[0]).items():
        given = [outcome.verdict for outcome in own]
        counts = [given.count(PASS), given.count(DOCUMENTED), sum(verdict.startswith("raises") for verdict in given)]
        table.append([f"`{source}`", *(f"{count:,}" for count in counts), len(given) - sum(counts)])
    return {"contract alarms": table}
