"""The checks on composed references and whole models: right twins, and gross bugs.

The bugs: all zeros, an output 1.2 times too large, a lost column of the output, one gradient 1.2 times too large, and
a lost gradient. `check_grads` gets the last two. The families in `TUNING` may set constants; the others are published.
"""

import copy
import itertools
from functools import partial

import jax
import numpy as np
import torch
import transformers

from pytest_mlnumerics import check_autocast, check_grads, check_reference

from ..harness.cases import FAIL, PASS, case, expected_for
from ..harness.tables import count_of, grouped, verdicts
from ..subjects.composed_references import CASES, JAX, TORCH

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


def planted(xp, function, bug):
    def buggy(*args):
        if bug in GRADIENT_BUGS:
            args = [with_slope(xp, args[0], 1.2 * (bug == BUGS[3])), *args[1:]]
        return wrong_output(xp, function(*args), bug)

    return buggy


def twin(xp, reference, dtype, out_like):
    """It rounds differently: in float32 throughout or, in float32 itself, with each argument split in two terms."""
    if dtype == "float32":
        return lambda *args: reference(*(0.375 * x + 0.625 * x for x in args))
    return lambda *args: xp.like(reference(*map(xp.up, args)), out_like)


def declare_checks(bug, checks):
    for name, check in checks.items():
        case(name, bug or "right", expected=expected_for(bug), check=check)


def declare_function(name, xp, dtype):
    _, function, operands = CASES[name]
    rng = np.random.default_rng(0)
    values = [scale * rng.standard_normal(shape) for shape, scale in operands]
    args = [xp.array(x, dtype) for x in values]
    compiled = jax.jit if xp is JAX else lambda f: f

    def reference(*args):
        return function(xp, *args)

    def wrong_under_autocast(bug, *args):
        return planted(xp, reference, bug if torch.is_autocast_enabled("cpu") else None)(*args)

    right, plain = twin(xp, reference, dtype, reference(*args)), compiled(reference)
    for bug in (None, *BUGS):
        checks = {"check_reference": partial(check_reference, compiled(planted(xp, right, bug)), plain, args)}
        # A straight-through estimator is not the derivative of its function.
        if bug in (None, *GRADIENT_BUGS) and name != "fake_quantisation":
            checks["check_grads"] = partial(check_grads, compiled(planted(xp, reference, bug)), args, modes="rev")
        if xp is TORCH and dtype != "float32":
            in_float32 = [xp.array(x, "float32") for x in values]
            checks["check_autocast"] = partial(check_autocast, partial(wrong_under_autocast, bug), in_float32, dtype)
        declare_checks(bug, checks)


class Planted(torch.nn.Module):
    """A model with a bug in its output, or in the gradient that reaches its first layer."""

    def __init__(self, model, bug=None, *, attention="sdpa", only_in_autocast=False):
        super().__init__()
        self.model, self.bug, self.only_in_autocast = copy.deepcopy(model), bug, only_in_autocast
        self.model.set_attn_implementation(attention)

    def forward(self, embeddings, mask):
        bug = None if self.only_in_autocast and not torch.is_autocast_enabled("cpu") else self.bug
        run = planted(TORCH, lambda x: self.model(inputs_embeds=x, attention_mask=mask).last_hidden_state, bug)
        return run(embeddings)


def declare_model(name, dtype):
    wide, x = MODELS[name]().eval(), torch.randn(2, 10, 32)
    wide.get_input_embeddings().requires_grad_(False)
    mask = (torch.arange(10) < torch.tensor([[10], [7]])).long()
    model, args = copy.deepcopy(wide).to(getattr(torch, dtype)), (x.to(getattr(torch, dtype)), mask)
    for bug in (None, *BUGS):
        reference = Planted(model, attention="eager")
        checks = {"check_reference": partial(check_reference, Planted(model, bug), reference, args)}
        if bug in (None, *GRADIENT_BUGS):
            checks["check_grads"] = partial(check_grads, Planted(model, bug), args, modes="rev")
        if dtype != "float32":
            mixed = Planted(wide, bug, only_in_autocast=True)
            checks["check_autocast"] = partial(check_autocast, mixed, (x, mask), dtype)
        declare_checks(bug, checks)


def groups():
    declared = {}
    for name, (framework, xp), dtype in itertools.product(CASES, (("torch", TORCH), ("JAX", JAX)), DTYPES):
        half = "tuning" if CASES[name][0] in TUNING else "held out"
        declared[half, name, framework, dtype] = partial(declare_function, name, xp, dtype)
    for name, dtype in itertools.product(MODELS, DTYPES):
        declared["held out", name, "torch", dtype] = partial(declare_model, name, dtype)
    return declared


def tables(outcomes):
    held_out = [outcome for outcome in outcomes if outcome.group[0] == "held out"]
    table = [["check", "right: pass", "bugs: called wrong"]]
    for name, own in grouped(held_out, lambda outcome: f"`{outcome.case[0]}`, {outcome.group[2]}").items():
        table.append([name, count_of(PASS, verdicts(own, PASS)), count_of(FAIL, verdicts(own, FAIL))])
    return {"composed": table}
