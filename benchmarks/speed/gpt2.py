"""`check_reference` on a bfloat16 GPT-2 of 124M parameters, with fused attention against eager attention."""

import copy
import time

import torch
import transformers

from pytest_mlnumerics import check_reference

from ..harness.timing import extra_bytes


def tables():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.GPT2Config(use_cache=False, attn_implementation="sdpa")
    model = transformers.GPT2LMHeadModel(config).eval().bfloat16()
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("eager")
    tokens = torch.randint(config.vocab_size, (2, 64))

    start = time.perf_counter()
    memory = extra_bytes(lambda: check_reference(model, reference, tokens, outputs=lambda y: y.logits))
    minutes = (time.perf_counter() - start) / 60
    row = ["GPT-2 on 2 x 64 tokens, with all 148 gradients", f"{minutes:.0f} min", f"{memory / 1e9:.1f} GB"]
    return {"GPT-2": [["`check_reference` passes", "on one core", "memory beyond the two models"], row]}
