"""The checks on composed references and whole models: right twins, and gross bugs.

The bugs: all zeros, an output 1.2 times too large, a lost column of the output, one gradient 1.2 times too large, and
a lost gradient. `check_grads` gets the last two. The families in `TUNING` may set constants; the others are published.
"""

import argparse
import collections
import concurrent.futures
import copy
import itertools
import multiprocessing

import jax
import numpy as np
import torch
import transformers
from composed_references import CASES, JAX, TORCH
from tables import print_table, share
from verdicts import verdict

from pytest_mlnumerics import check_autocast, check_grads, check_reference

TUNING = {"upcast", "attention", "jumps", "depth"}
DTYPES = ("float32", "float16", "bfloat16")
GRADIENT_BUGS = ("a gradient times 1.2", "a lost gradient")
BUGS = ("zeros", "the output times 1.2", "a lost column", *GRADIENT_BUGS)
TINY = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
MODELS = {
    "Llama": lambda: transformers.LlamaModel(transformers.LlamaConfig(**TINY, use_cache=False, initializer_range=0.1)),
    "BERT": lambda: transformers.BertModel(transformers.BertConfig(**TINY, initializer_range=0.1), False),
}


def with_slope(xp, x, factor):
    return xp.detach(x) + factor * (x - xp.detach(x))


def wrong_output(xp, y, bug):
    factors = {"zeros": 0, "the output times 1.2": 1.2, "a lost column": np.arange(y.shape[-1]) != y.shape[-1] - 1}
    return y * xp.like(np.float32(factors[bug]), y) if bug in factors else y


def planted(xp, function, bug, victim):
    def buggy(*args):
        if bug in GRADIENT_BUGS:
            args = [with_slope(xp, x, 1.2 * (bug == BUGS[3])) if i == victim else x for i, x in enumerate(args)]
        return wrong_output(xp, function(*args), bug)

    return buggy


def twin(xp, reference, dtype, out_like):
    """It rounds differently: in float32 throughout or, in float32 itself, with each argument split in two terms."""
    if dtype == "float32":
        return lambda *args: reference(*(0.375 * x + 0.625 * x for x in args))
    return lambda *args: xp.like(reference(*map(xp.up, args)), out_like)


def function_checks(name, xp, dtype, seed):
    _, function, operands = CASES[name]
    rng = np.random.default_rng(seed)
    values = [scale * rng.standard_normal(shape) for shape, scale in operands]
    args, victim = [xp.array(x, dtype) for x in values], seed % len(values)
    compiled = jax.jit if xp is JAX else lambda f: f

    def reference(*args):
        return function(xp, *args)

    right, plain = twin(xp, reference, dtype, reference(*args)), compiled(reference)
    for bug in (None, *BUGS):
        yield (
            "check_reference",
            bug,
            lambda bug=bug: check_reference(compiled(planted(xp, right, bug, victim)), plain, args),
        )
        # A straight-through estimator is not the derivative of its function.
        if bug in (None, *GRADIENT_BUGS) and name != "fake_quantisation":
            f = compiled(planted(xp, reference, bug, victim))
            yield "check_grads", bug, lambda f=f: check_grads(f, args, modes="rev", seed=seed)
        if xp is TORCH and dtype != "float32":

            def mixed(*args, bug=bug):
                return planted(xp, reference, bug if torch.is_autocast_enabled("cpu") else None, victim)(*args)

            yield (
                "check_autocast",
                bug,
                lambda f=mixed: check_autocast(f, [xp.array(x, "float32") for x in values], dtype),
            )


class Planted(torch.nn.Module):
    """A model with a bug in its output, or in the gradient that reaches its first layer."""

    def __init__(self, model, bug=None, *, attention="sdpa", only_in_autocast=False):
        super().__init__()
        self.model, self.bug, self.only_in_autocast = copy.deepcopy(model), bug, only_in_autocast
        self.model.set_attn_implementation(attention)

    def forward(self, embeddings, mask):
        bug = None if self.only_in_autocast and not torch.is_autocast_enabled("cpu") else self.bug
        run = planted(TORCH, lambda x: self.model(inputs_embeds=x, attention_mask=mask).last_hidden_state, bug, 0)
        return run(embeddings)


def model_checks(name, dtype, seed):
    torch.manual_seed(seed)
    wide, x = MODELS[name]().eval(), torch.randn(2, 10, 32)
    wide.get_input_embeddings().requires_grad_(False)
    mask = (torch.arange(10) < torch.tensor([[10], [7]])).long()
    model, args = copy.deepcopy(wide).to(getattr(torch, dtype)), (x.to(getattr(torch, dtype)), mask)
    for bug in (None, *BUGS):
        reference = Planted(model, attention="eager")
        yield "check_reference", bug, lambda b=bug, r=reference: check_reference(Planted(model, b), r, args)
        if bug in (None, *GRADIENT_BUGS):
            yield "check_grads", bug, lambda bug=bug: check_grads(Planted(model, bug), args, modes="rev", seed=seed)
        if dtype != "float32":
            mixed = Planted(wide, bug, only_in_autocast=True)
            yield "check_autocast", bug, lambda mixed=mixed: check_autocast(mixed, (x, mask), dtype)


def family(name):
    return CASES[name][0] if name in CASES else "model"


def run_case(job):
    name, framework, dtype, seed, checkers = job
    torch.set_num_threads(1)
    xp = TORCH if framework == "torch" else JAX
    checks = function_checks(name, xp, dtype, seed) if name in CASES else model_checks(name, dtype, seed)
    found = [(checker, bug, *verdict(check)) for checker, bug, check in checks if checker in checkers]
    jax.clear_caches()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["tuning", "published"], default="published")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--frameworks", default="torch,jax")
    parser.add_argument("--checks", default="check_reference,check_autocast,check_grads")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    names = [name for name in (*CASES, *MODELS) if (family(name) in TUNING) == (options.split == "tuning")]
    jobs = [
        (name, framework, dtype, seed, options.checks.split(","))
        for name, framework, dtype, seed in itertools.product(
            names, options.frameworks.split(","), DTYPES, range(options.seeds)
        )
        if name in CASES or framework == "torch"
    ]
    counts = collections.defaultdict(collections.Counter)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for job, outcomes in zip(jobs, pool.map(run_case, jobs), strict=True):
            for checker, bug, outcome, report in outcomes:
                counts[checker, job[1]][bool(bug), outcome] += 1
                if outcome != ("fail" if bug else "pass"):
                    print(checker, *job[:4], bug or "right", outcome, report if options.verbose else "", flush=True)
    rows = []
    for key, count in sorted(counts.items()):
        right, bugs = (sum(n for (buggy, _), n in count.items() if buggy == which) for which in (False, True))
        cells = (
            share(count[False, "pass"], right),
            count[False, "fail"],
            share(count[True, "fail"], bugs),
            count[True, "pass"],
        )
        rows.append([*key, *cells])
    print(f"{len(names)} references")
    print_table(
        ["check", "framework", "right: passes", "right: false alarms", "bugs: called wrong", "bugs: pass"], rows
    )


if __name__ == "__main__":
    main()
