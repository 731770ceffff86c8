"""The first wrong layer: one bug at a time in real architectures, beside comparing activations in order.

A bug is planted in one layer, drawn at random: its output 1.25 times too large, a lost column of it, or the gradient
through it 1.5 times too large. In a layer that has layers of its own, that is a bug in the parent's own code. The
plain method names the first layer to finish whose output fails `torch.testing.assert_close`.
"""

import copy
import itertools
import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers as hf
from torch import nn

from pytest_mlnumerics import check_reference

from ..harness.cases import FAIL, case, failure_report, verdict_of
from ..harness.tables import count_of, verdicts

LOCATED, MISPLACED, NO_LAYER = "located", "misplaced", "no layer"
PEER = "in order"
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "initializer_range": 0.1,
}
BUGS = ("scale", "column", "gradient")
MODELS = {
    "Llama": lambda: hf.LlamaModel(hf.LlamaConfig(vocab_size=64, **TINY)),
    "GPT-2": lambda: hf.GPT2Model(
        hf.GPT2Config(
            vocab_size=64,
            n_embd=32,
            n_layer=2,
            n_head=2,
            n_positions=16,
            bos_token_id=0,
            eos_token_id=0,
            initializer_range=0.1,
        )
    ),
    "BERT": lambda: hf.BertModel(hf.BertConfig(vocab_size=64, max_position_embeddings=16, **TINY), False),
    "ViT": lambda: hf.ViTModel(hf.ViTConfig(image_size=12, patch_size=4, **TINY), False),
    "ResNet": lambda: hf.ResNetModel(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    ),
}
PORT = "an equinox port"


def changed(y, bug, xp):
    if bug == "gradient":
        constant = y.detach() if xp is torch else jax.lax.stop_gradient(y)
        return constant + 1.5 * (y - constant)
    return y * 1.25 if bug == "scale" else y * (xp.arange(y.shape[-1]) > 0)


def plant(layer, bug):
    """In a subclass, so that the bug is part of the layer's own call."""

    def forward(self, *args, **kwargs):
        y = super(kind, self).forward(*args, **kwargs)
        return (changed(y[0], bug, torch), *y[1:]) if isinstance(y, tuple) else changed(y, bug, torch)

    kind = type(type(layer).__name__, (type(layer),), {"forward": forward})
    layer.__class__ = kind


def activations(model, run):
    found, hooks = [], []
    for name, layer in list(model.named_modules())[1:]:

        def note(_, __, y, name=name):
            first = y[0] if isinstance(y, tuple) else y
            found.extend([(name, first.clone())] if isinstance(first, torch.Tensor) else [])

        hooks.append(layer.register_forward_hook(note))
    run(model)
    for hook in hooks:
        hook.remove()
    return found


def torch_case(name, dtype, bug, rng):
    reference = MODELS[name]().eval().to(dtype)
    kwargs = {
        "input_ids": torch.randint(64, (2, 8)),
        "attention_mask": (torch.arange(8) < torch.tensor([[8], [6]])).long(),
    }
    if name in ("ViT", "ResNet"):
        kwargs = {"pixel_values": torch.randn(2, 3, *[12 if name == "ViT" else 24] * 2).to(dtype)}
    model = copy.deepcopy(reference)
    if name != "ResNet":  # so that the two round differently
        reference.set_attn_implementation("eager")
    expected = activations(reference, lambda m: m(**kwargs))
    victim = rng.choice([layer for layer, y in expected if y.requires_grad and layer != "pooler"])
    plant(model.get_submodule(victim), bug)
    plain = None
    for (layer, y), (_, true) in zip(activations(model, lambda m: m(**kwargs)), expected, strict=False):
        if verdict_of(partial(torch.testing.assert_close, y, true))[0] == FAIL:
            plain = layer
            break
    return (
        victim,
        plain,
        lambda: check_reference(model, reference, (), kwargs=kwargs, outputs=lambda y: y.last_hidden_state),
    )


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Block(eqx.Module):
    norm: eqx.Module
    up: eqx.Module
    down: eqx.Module

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(self.norm(x))))


class Port(eqx.Module):
    blocks: list

    def __call__(self, x):
        for block in self.blocks:
            x = jax.vmap(block)(x)
        return x


class TorchBlocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([TorchBlock(), TorchBlock()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def port_case(dtype, bug, rng):
    reference, key, name = TorchBlocks().to(dtype), jax.random.key(0), str(dtype).removeprefix("torch.")
    victim = rng.choice([layer for layer, _ in reference.named_modules() if "." in layer])

    def make(kind, layer, *args, **kwargs):
        def call(self, x):
            return changed(kind.__call__(self, x), bug, jnp)

        made = (type(kind)(kind.__name__, (kind,), {"__call__": call}) if layer == victim else kind)(*args, **kwargs)
        if kind is Block:
            return made
        values = (jnp.asarray(x.detach().float().numpy(), name) for x in reference.get_submodule(layer).parameters())
        return eqx.tree_at(lambda m: (m.weight, m.bias), made, tuple(values))

    blocks = [
        make(
            Block,
            at,
            make(eqx.nn.LayerNorm, f"{at}.norm", 16),
            make(eqx.nn.Linear, f"{at}.up", 16, 32, key=key),
            make(eqx.nn.Linear, f"{at}.down", 32, 16, key=key),
        )
        for at in ("blocks.0", "blocks.1")
    ]
    x = jnp.asarray(rng.standard_normal((6, 16)), name)
    return victim, None, lambda: check_reference(Port(blocks), reference, x)


def verdict_on(named, victim):
    if named is None:
        return NO_LAYER
    return LOCATED if named == victim else MISPLACED


def our_verdict(check, victim):
    named = re.search(r"first wrong layer: (\S+)", failure_report(check))
    return verdict_on(named and named[1], victim)


def declare(name, dtype, bug):
    rng = np.random.default_rng([0, BUGS.index(bug), dtype.itemsize, len(name)])
    if name == PORT:
        victim, _, check = port_case(dtype, bug, rng)
        peers = {}
    else:
        victim, first_to_differ, check = torch_case(name, dtype, bug, rng)
        peers = {PEER: partial(verdict_on, first_to_differ, victim)}
    case(victim, expected=LOCATED, check=partial(our_verdict, check, victim), peers=peers)


def groups():
    all_labels = itertools.product([*MODELS, PORT], (torch.float32, torch.bfloat16), BUGS)
    return {labels: partial(declare, *labels) for labels in all_labels}


def tables(outcomes):
    table = [["method", "located", "misplaced"]]
    for peer, title in ((None, "`check_reference`"), (PEER, "comparing activations in order, in torch")):
        given = verdicts(outcomes, LOCATED, peer)
        table.append([title, count_of(LOCATED, given), given.count(MISPLACED)])
    return {"wrong layers": table}
