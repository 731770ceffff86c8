"""False alarms of check_grads on the functions and layers of torch.nn and jax.nn, in float32.

Each is checked on two seeds, at second order where it has a second derivative.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from pytest_mlnumerics import check_grads

from ..harness.cases import PASS, case
from ..harness.tables import count_of, grouped, verdicts

SEEDS = 2
WITHOUT_SECOND_DERIVATIVE = ("torch hardsigmoid",)
jitted_attention = jax.jit(jax.nn.dot_product_attention)  # op by op, its second order takes minutes
ROWS, IMAGES, SEQUENCE = [(4, 6)], [(2, 4, 6, 6)], [(3, 2, 4)]
TORCH_ACTIVATIONS = (
    "relu relu6 elu selu celu leaky_relu gelu silu mish softplus softsign softshrink hardshrink hardtanh hardswish"
    " hardsigmoid tanhshrink logsigmoid sigmoid tanh glu normalize"
)
TORCH_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss cosine_similarity pairwise_distance poisson_nll_loss"
JAX_ACTIVATIONS = (
    "relu relu6 elu selu celu leaky_relu gelu silu mish softplus soft_sign squareplus sparse_plus hard_tanh hard_silu"
    " hard_sigmoid log_sigmoid sigmoid tanh glu softmax log_softmax logsumexp standardize"
)
# name: (what builds the function, the shapes of its arguments)
CASES = {
    **{f"torch {name}": (lambda name=name: getattr(F, name), ROWS) for name in TORCH_ACTIVATIONS.split()},
    **{f"torch {name}": (lambda name=name: getattr(F, name), ROWS * 2) for name in TORCH_LOSSES.split()},
    "torch Softmax": (lambda: nn.Softmax(-1), ROWS),
    "torch LogSoftmax": (lambda: nn.LogSoftmax(-1), ROWS),
    "torch cross_entropy": (lambda: lambda x: F.cross_entropy(x, torch.tensor([0, 5, 2, 2])), ROWS),
    "torch Linear": (lambda: nn.Linear(6, 3), ROWS),
    "torch Bilinear": (lambda: nn.Bilinear(6, 6, 3), ROWS * 2),
    "torch PReLU": (nn.PReLU, ROWS),
    "torch Dropout": (nn.Dropout, ROWS),
    "torch LayerNorm": (lambda: nn.LayerNorm(6), ROWS),
    "torch RMSNorm": (lambda: nn.RMSNorm(6), ROWS),
    "torch BatchNorm2d": (lambda: nn.BatchNorm2d(4), IMAGES),
    "torch GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "torch InstanceNorm2d": (lambda: nn.InstanceNorm2d(4), IMAGES),
    "torch Conv2d": (lambda: nn.Conv2d(4, 3, 3), IMAGES),
    "torch ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 3, 2), IMAGES),
    "torch MaxPool2d": (lambda: nn.MaxPool2d(2), IMAGES),
    "torch AvgPool2d": (lambda: nn.AvgPool2d(2), IMAGES),
    "torch Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGES),
    "torch embedding": (lambda: lambda table: F.embedding(torch.tensor([0, 3, 3]), table), ROWS),
    "torch GRUCell": (lambda: nn.GRUCell(6, 3), ROWS),
    "torch LSTM": (lambda: nn.LSTM(4, 3), SEQUENCE),
    "torch MultiheadAttention": (lambda: nn.MultiheadAttention(4, 2), SEQUENCE * 3),
    "torch scaled_dot_product_attention": (lambda: F.scaled_dot_product_attention, SEQUENCE * 3),
    **{f"jax {name}": (lambda name=name: getattr(jax.nn, name), ROWS) for name in JAX_ACTIVATIONS.split()},
    "jax dot_product_attention": (lambda: jitted_attention, SEQUENCE * 3),
}


def declare(name):
    build, shapes = CASES[name]
    as_array = torch.from_numpy if name.startswith("torch") else jnp.asarray
    order = 1 if name in WITHOUT_SECOND_DERIVATIVE else 2
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        f, args = build(), [as_array(2 * rng.standard_normal(shape, np.float32)) for shape in shapes]
        case(f"order {order}", f"seed {seed}", expected=PASS, check=partial(check_grads, f, args, order, seed=seed))


def groups():
    return {tuple(name.split()): partial(declare, name) for name in CASES}


def tables(outcomes):
    table = [["from", "functions and layers", "checks that pass"]]
    for framework, own in grouped(outcomes, lambda outcome: outcome.group[0]).items():
        table.append([f"`{framework}.nn`", len(own) // SEEDS, count_of(PASS, verdicts(own, PASS))])
    return {"built-in gradients": table}
