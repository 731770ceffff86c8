"""`check_quantizer` on other people's quantisers and on planted faults, and a quantised matmul tested exactly.

Each case runs in float32 and bfloat16. The peer is a threshold on the signal-to-noise ratio for random data, set 1 dB
under the lowest that the right code scores, which is tighter than any threshold that a test suite could fix in advance.
"""

import itertools
from functools import partial

import torch

from pytest_mlnumerics import check_quantizer, check_reference
from pytest_mlnumerics.strategies import rebuild

from ..harness.cases import FAIL, PASS, case, expected_for
from ..harness.tables import count_of, false_alarms, false_passes, grouped, verdicts
from ..subjects import published_quantizers, quantizers

RUNS = list(itertools.product((torch.float32, torch.bfloat16), range(10)))  # each a dtype and a seed
PEER = "SQNR"


def decibels(found, exact):
    return 20 * (exact.double().norm() / (found.double() - exact.double()).norm()).log10().item()


def round_trip(quantize, x):
    values, scales, *zero_points = quantize(x)
    points = zero_points[0] if zero_points else 0
    scales = scales.reshape(len(x), -1, 1)
    return decibels(((quantizers.in_blocks(values.float()) - points) * scales).flatten(-2), x)


def random_input(shape, dtype, seed):
    torch.manual_seed(seed)
    return torch.randn(shape).to(dtype)


def declare_library_quantizer(quantize, format, block, options=None):
    for dtype, seed in RUNS:
        x = random_input(quantizers.SHAPE, dtype, seed)
        check = partial(check_quantizer, quantize, x, format, block=block, seed=seed, **options or {})
        case(dtype, f"seed {seed}", expected=PASS, check=check)


def assert_nearly_as_exact(quantize, right, x):
    assert round_trip(quantize, x) > round_trip(right, x) - 1


def declare_planted_fault(fault, format):
    is_stochastic = "stochastic" in fault
    right = quantizers.ours(format, "stochastic" if is_stochastic else None)
    wrong = quantizers.ours(format, fault)
    for dtype, seed in RUNS:
        x = random_input(quantizers.SHAPE, dtype, seed)
        options = {"block": 32, "seed": seed, "rounding": "stochastic" if is_stochastic else "nearest"}
        check = partial(check_quantizer, right, x, format, **options)
        case(dtype, f"seed {seed}", "right", expected=PASS, check=check)
        check = partial(check_quantizer, wrong, x, format, **options)
        peers = {PEER: partial(assert_nearly_as_exact, wrong, right, x)}
        case(dtype, f"seed {seed}", "wrong", expected=FAIL, check=check, peers=peers)


def matmul_decibels(fault, dtype, seed):
    a, b = random_input((2, 64, 256), dtype, seed)
    return decibels(quantizers.matmul(fault, a, b), a.double() @ b.double().T)


def assert_above(threshold, fault, dtype, seed):
    assert matmul_decibels(fault, dtype, seed) >= threshold


def declare_matmul(fault):
    threshold = min(matmul_decibels(None, *run) for run in RUNS) - 1
    for dtype, seed in RUNS:
        exact = [rebuild((64, 256), dtype, seed=2 * seed + i, exact_in="float4_e2m1fn", block=32) for i in (0, 1)]
        check = partial(check_reference, partial(quantizers.matmul, fault), lambda a, b: a @ b.T, exact, grads=False)
        peers = {PEER: partial(assert_above, threshold, fault, dtype, seed)}
        case(dtype, f"seed {seed}", expected=expected_for(fault), check=check, peers=peers)


def groups():
    declared = {}
    for name, parts in (quantizers.theirs() | published_quantizers.theirs(quantizers.SHAPE)).items():
        declared["library", name] = partial(declare_library_quantizer, *parts)
    for fault, format in quantizers.FAULTS.items():
        declared["planted", fault] = partial(declare_planted_fault, fault, format)
    for fault in (None, *quantizers.MATMUL_FAULTS):
        declared["matmul", fault or "right"] = partial(declare_matmul, fault)
    return declared


def tables(outcomes):
    by_kind = grouped(outcomes, lambda outcome: outcome.group[0])
    library, planted = by_kind.get("library", []), by_kind.get("planted", [])
    quantizer_table = [
        ["quantisers", "right: do not pass", "faults: pass", "faults: pass the threshold"],
        ["of torchao, torch, gguf and compressed-tensors", false_alarms(library), "", ""],
        [
            "with planted faults, and their right twins",
            false_alarms(planted),
            false_passes(planted),
            false_passes(planted, PEER),
        ],
    ]
    matmul_table = [["an MXFP4 matmul", "passes the threshold", "passes the exact method"]]
    for name, own in grouped(by_kind.get("matmul", []), lambda outcome: outcome.group[1]).items():
        expected = own[0].expected
        matmul_table.append(
            [name, count_of(PASS, verdicts(own, expected, PEER)), count_of(PASS, verdicts(own, expected))]
        )
    return {"quantisers": quantizer_table, "quantised matmul": matmul_table}
