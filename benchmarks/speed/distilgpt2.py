"""`check_reference` on pretrained distilgpt2 in bfloat16, with fused attention against eager attention, on one thread.

Time is in float64 forward and backward passes of the model. It downloads the weights from Hugging Face.
"""

import copy
import functools
import time

import torch
import transformers
from torch import nn

from pytest_mlnumerics import check_reference

from ..harness.timing import best_times, extra_bytes, failing
from ..subjects.compiled import as_kernel

NAME = "distilbert/distilgpt2"
TEXT = (
    "A floating-point number keeps a fixed count of significant digits, so every sum and every product is rounded a"
    " little. Most of the time those errors cancel, and nobody notices them. Now and then they add up, and a model that"
    " trained well on one machine stops learning on another, for a reason that takes weeks to find."
)


class CompiledGelu(nn.Module):
    def forward(self, x):
        return as_kernel(functools.partial(nn.functional.gelu, approximate="tanh"), [torch.bfloat16, torch.float32])(x)


def with_activations(model, activation, blocks):
    model = copy.deepcopy(model)
    for block in model.transformer.h[:blocks]:
        block.mlp.act = activation
    return model


def one_pass(wide_model, tokens):
    logits = wide_model(tokens).logits
    torch.autograd.grad(logits, list(wide_model.parameters()), torch.ones_like(logits))


def tables():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False, attn_implementation="sdpa")
    model = model.eval().bfloat16()
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("eager")
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids[:64]).view(2, 32)
    [unit] = best_times(functools.partial(one_pass, copy.deepcopy(reference).double(), tokens), rounds=2)

    def check(f, **options):
        return functools.partial(check_reference, f, reference, tokens, outputs=lambda y: y.logits, **options)

    checks = {
        "outputs alone": lambda: check(model, grads=False),
        "outputs alone, failing by the wrong GELU": lambda: failing(
            check(with_activations(model, nn.GELU(), None), grads=False)
        ),
        "all 76 gradients": lambda: check(model),
        "all gradients, with a compiled kernel in `f`": lambda: check(with_activations(model, CompiledGelu(), 1)),
    }
    table = [["distilgpt2 on 2 x 32 tokens", "passes", "memory beyond the models"]]
    for name, make in checks.items():
        call, start = make(), time.perf_counter()
        memory = extra_bytes(call)
        table.append([name, f"{(time.perf_counter() - start) / unit:.1f}", f"{memory / 1e9:.1f} GB"])
    return {"distilgpt2": table}
