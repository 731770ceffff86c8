"""How often `op_suite` is red for right ops, and how often it catches a planted fault, with its default examples.

Each right op is one of torch's or JAX's own beside its plain formula, in float32 and bfloat16, on ten seeds. The faults
are in float32, on one seed. Those of the benchmark `gradients` must fail both `test_reference` and `test_grads`, and
those of `contract` must fail `test_contract`. Failures are not shrunk, and `test_transforms` is left out, since
compiling takes most of a minute for each op.
"""

import itertools
import re
from functools import partial

from pytest_mlnumerics import op_suite

from ..harness.cases import FAIL, PASS
from ..harness.suites import run_suite
from ..harness.tables import count_of, verdicts
from ..subjects import faulty_kernels
from ..subjects.backward_ops import BUGS, OPS, plain_op, torch_op
from ..subjects.library_ops import IN_JAX, IN_TORCH

SEEDS = 10
LOSSY_TESTS = r"test_(reference|grads)\[cpu-bfloat16"
KERNELS = {
    "Triton": (faulty_kernels.in_triton, faulty_kernels.IN_TRITON),
    "C": (faulty_kernels.in_c, faulty_kernels.IN_C),
}


def groups():
    declared = {}
    for framework, ops in (("torch", IN_TORCH), ("jax", IN_JAX)):
        for (name, (op, reference, signature)), seed in itertools.product(ops.items(), range(SEEDS)):
            options = {"framework": framework, "dtypes": ["fp32", "bf16"], "devices": "cpu"}
            suite = partial(op_suite, op, reference=reference, inputs=signature, **options)
            declared["right", framework, name, f"seed {seed}"] = partial(
                run_suite, suite, PASS, "not test_transforms", seed
            )

    options = {"dtypes": "float32", "devices": "cpu"}
    for name, bug in itertools.product(OPS, BUGS):
        suite = partial(op_suite, torch_op(name, bug), reference=plain_op(name), inputs="rows d", **options)
        declared["wrong", name, bug] = partial(run_suite, suite, FAIL, "test_reference or test_grads")
    for language, (kernel, faults) in KERNELS.items():
        for fault, where in itertools.product(faults, ("forward", "backward")):
            f = faulty_kernels.as_function(kernel, fault, where)
            suite = partial(op_suite, f, inputs="rows d, d", batch_axis=(0, None), large_offsets=True, **options)
            declared["wrong", language, fault, where] = partial(run_suite, suite, FAIL, "test_contract")
    return declared


def tables(outcomes):
    ran = [outcome for outcome in outcomes if outcome.verdict != "skipped"]
    # It loses digits, in plain torch too, and so does not count as right.
    lossy = [x for x in ran if x.group[:3] == ("right", "torch", "layer_norm") and re.search(LOSSY_TESTS, x.case[0])]
    ran = [outcome for outcome in ran if outcome not in lossy]
    ops = f"{len(IN_TORCH) + len(IN_JAX)} ops and layers of torch and JAX, in float32 and bfloat16, on {SEEDS} seeds"
    faults = "the faults of `gradients` and `contract`, in the tests that should find them, on one seed"
    return {
        "op suites": [
            ["declared", "red tests"],
            [ops, count_of(FAIL, verdicts(ran, PASS))],
            ["the gradients of torch's `layer_norm` in bfloat16", count_of(FAIL, verdicts(lossy, PASS))],
            [faults, count_of(FAIL, verdicts(ran, FAIL))],
        ]
    }
