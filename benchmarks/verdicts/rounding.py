"""check_reference on right kernels that round differently and on bugs that look like rounding, beside the rule by hand.

That rule allows twice the largest error that the reference has in the same dtype, for each output and gradient. Each
case runs in float32, float16 and bfloat16, or in the dtypes that it names.
"""

from functools import partial

import jax
import torch

from pytest_mlnumerics import check_reference

from ..harness.cases import FAIL, INCONCLUSIVE, PASS, case
from ..harness.tables import grouped, verdicts
from ..subjects import adversarial_cases, further_cases, hard_cases, held_out_cases, jax_cases, kernel_cases
from ..subjects.compiled import as_kernel

HELD_OUT = "held out"
# Each set of cases with its number of seeds.
SETS = {
    "hard": (hard_cases, 3),
    "adversarial": (adversarial_cases, 2),
    "kernels": (kernel_cases, 2),
    "in JAX": (jax_cases, 1),
    "further": (further_cases, 2),
    HELD_OUT: (held_out_cases, 2),
}
# The torch cases also run as compiled kernels, which take these dtypes beside their own.
COMPILED = {"compiled, and takes float32": [torch.float32], "compiled for one dtype": []}
AS_IT_IS = "as it is"
BY_HAND = "by hand"


def torch_results(f, args):
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    outputs = torch.utils._pytree.tree_leaves(f(*args))
    live, generator = [y for y in outputs if y.requires_grad], torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator).bfloat16().to(y.dtype) for y in live]
    inputs = [x for x in args if x.requires_grad]
    return [
        y.detach().double() for y in (*outputs, *torch.autograd.grad(live, inputs, cotangents, materialize_grads=True))
    ]


def jax_results(f, args):
    with jax.enable_x64(args[0].dtype == torch.float64):
        output, pullback = jax.vjp(f, *map(to_jax, args))
        cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        found = output, *pullback(to_jax(cotangent).astype(output.dtype))
    return [torch.tensor(jax.device_get(y).astype(float)) for y in found if y.dtype != jax.dtypes.float0]


def to_jax(x):
    if not x.is_floating_point():
        return jax.numpy.asarray(x.numpy(), "int32")
    return jax.numpy.asarray(x.double().numpy(), str(x.dtype).removeprefix("torch."))


def by_hand(results, f, reference, args):
    wide = [x.double() if x.is_floating_point() else x for x in args]
    for ours, baseline, truth in zip(results(f, args), results(reference, args), results(reference, wide), strict=True):
        ours_error, baseline_error = (torch.where(x == truth, 0, x - truth).abs().max() for x in (ours, baseline))
        assert ours_error <= 2 * baseline_error


def declare(set_name, expected, f, reference, draw, dtypes=hard_cases.ALL):
    module, seeds = SETS[set_name]
    if module is jax_cases:
        f, reference = jax.jit(f), jax.jit(reference)
    for dtype in dtypes:
        for seed in range(seeds):
            torch.manual_seed(seed)
            tensors = [x.to(dtype) if x.is_floating_point() else x for x in draw()]
            if module is jax_cases:
                args, results = list(map(to_jax, tensors)), jax_results
            else:
                args, results = tensors, torch_results
            check = partial(check_reference, f, reference, args)
            peers = {BY_HAND: partial(by_hand, results, f, reference, tensors)}
            case(dtype, f"seed {seed}", expected=expected, check=check, peers=peers)
            if module is not jax_cases:
                for way, others in COMPILED.items():
                    kernel = as_kernel(f, {dtype, *others})
                    case(
                        dtype,
                        f"seed {seed}",
                        way,
                        expected=expected,
                        check=partial(check_reference, kernel, reference, args),
                    )


def groups():
    return {
        (set_name, kind, name): partial(declare, set_name, expected, *parts)
        for set_name, (module, _) in SETS.items()
        for kind, expected, cases in (("right", PASS, module.RIGHT), ("wrong", FAIL, module.WRONG))
        for name, parts in cases.items()
    }


def counts(outcomes):
    right, wrong = verdicts(outcomes, PASS), verdicts(outcomes, FAIL)
    return [share(right.count(FAIL), right), share(right.count(INCONCLUSIVE), right), share(wrong.count(PASS), wrong)]


def counts_by_hand(outcomes):
    right, wrong = verdicts(outcomes, PASS, BY_HAND), verdicts(outcomes, FAIL, BY_HAND)
    return [share(right.count(FAIL), right), "", share(wrong.count(PASS), wrong)]


def share(count, among):
    return f"{count} of {len(among):,} ({count / len(among):.1%})"


def table_of(outcomes):
    ways = grouped(outcomes, lambda outcome: outcome.case[-1] if outcome.case[-1] in COMPILED else AS_IT_IS)
    return [
        ["`f`", "right: fail", "right: inconclusive", "wrong: pass"],
        *([way, *counts(own)] for way, own in ways.items()),
        ["the rule by hand, in any of these ways", *counts_by_hand(ways[AS_IT_IS])],
    ]


def tables(outcomes):
    is_held_out = grouped(outcomes, lambda outcome: outcome.group[0] == HELD_OUT)
    return {"rounding": table_of(is_held_out[False]), "rounding, held out": table_of(is_held_out[True])}
