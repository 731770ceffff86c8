"""False alarms of check_grads on the functions and layers of torch.nn and jax.nn, in float32.

Each is checked on 20 seeds, at second order where it has a second derivative. An argument sets the seeds.
"""

import collections
import concurrent.futures
import itertools
import multiprocessing
import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from tables import print_table, share
from torch import nn

from pytest_mlnumerics import InconclusiveCheck, check_grads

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


def run_case(name, seed):
    """The highest order that the function has, and the verdict there."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    build, shapes = CASES[name]
    as_array = torch.from_numpy if name.startswith("torch") else jnp.asarray
    f, args = build(), [as_array(2 * rng.standard_normal(shape, np.float32)) for shape in shapes]
    for order in (2, 1):
        try:
            check_grads(f, args, order, seed=seed)
            return order, "pass"
        except AssertionError as error:
            if order == 1 or "does not support" not in str(error):
                print(f"{name}, seed {seed}: {error}", flush=True)
                return order, "inconclusive" if isinstance(error, InconclusiveCheck) else "fail"


def main():
    runs = list(itertools.product(CASES, range(int(sys.argv[1]) if sys.argv[1:] else 20)))
    groups = collections.defaultdict(list)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for (name, _), (order, verdict) in zip(runs, pool.map(run_case, *zip(*runs, strict=True)), strict=True):
            groups[name.split()[0], order].append((name, verdict))
    rows = []
    for group, outcomes in sorted(groups.items()):
        names, verdicts = zip(*outcomes, strict=True)
        rows.append([*group, len(set(names)), *(share(verdicts.count(v), len(verdicts)) for v in ("pass", "fail"))])
        if group[1] == 1:
            print("no second derivative:", ", ".join(dict.fromkeys(names)))
    print_table(["framework", "highest order", "functions", "passes", "false alarms"], rows)


if __name__ == "__main__":
    main()
