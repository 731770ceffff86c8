"""`check_optimizer` on stock optimizers and on planted faults, beside `assert_close` on the final weights."""

import inspect
from functools import partial

import optax
import pytorch_optimizer
import torch

from pytest_mlnumerics import check_optimizer, check_steps

from ..harness.cases import FAIL, PASS, case, expected_for
from ..harness.tables import false_alarms, false_passes, grouped
from ..subjects import optimizers

PEER = "`torch.testing.assert_close` on the final weights"
DTYPES = torch.float32, torch.bfloat16
STOCK = (
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
)
OPTAX = {
    "sgd": (optax.sgd(1e-2, 0.9), partial(torch.optim.SGD, lr=1e-2, momentum=0.9)),
    "adam": (optax.adam(1e-3), torch.optim.Adam),
    "adamw": (optax.adamw(1e-3, weight_decay=0.01), torch.optim.AdamW),
    "rmsprop": (optax.rmsprop(1e-2, 0.99, eps_in_sqrt=False), torch.optim.RMSprop),
}
# By group and case, the alarms that are real differences. docs/benchmarks.md says how each is confirmed.
REAL = {(name, torch.bfloat16) for name in (*OPTAX, "SGD, fused", "RMSprop, foreach")}
CANNOT_TAKE_STRIDES = ("SGDP", "AdamP")
# They take a model, another optimizer, a closure or special parameters.
NEED_MORE = ("BaseOptimizer", "SAM", "BSAM", "GSAM", "WSAM", "FriendlySAM", "LookSAM", "AdaGO", "AdaMuon", "Muon")
NEED_MORE += ("DistributedMuon", "MuonClip", "NorMuon", "AdaHessian", "SophiaH", "AliG", "AdamMini", "Ranger21")
NEED_MORE += ("SaRA", "SpectralSphere")


def final_weights(make, dtype):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in ((9, 13), (37,))]
    parts = made if isinstance(made := make(weights), tuple) else (made,)
    for _ in range(100):
        for weight in weights:
            weight.grad = torch.randn(weight.shape).to(dtype)
        for part in parts:
            part.step()
    return weights


def by_hand(make, reference, dtype):
    torch.testing.assert_close(final_weights(make, dtype), final_weights(reference, dtype))


def declare(name, make, reference, dtypes=DTYPES, fault=None, **options):
    for dtype in dtypes:
        peers = None if isinstance(make, tuple) else {PEER: partial(by_hand, make, reference, dtype)}
        check = partial(check_optimizer, make, reference, dtype=dtype, **options)
        expected = (
            "raises RuntimeError" if name in CANNOT_TAKE_STRIDES else expected_for(fault or (name, dtype) in REAL)
        )
        case(dtype, expected=expected, check=check, peers=peers)


def master_weights():
    args = torch.randn(64).bfloat16(), torch.randn(50, 64).bfloat16()
    for keeps, expected in (True, PASS), (False, FAIL):
        loops = optimizers.mixed_precision(keeps), optimizers.mixed_precision(True)
        peers = {PEER: lambda loops=loops: torch.testing.assert_close(*(list(loop(*args))[-1] for loop in loops))}
        case("kept" if keeps else "lost", expected=expected, check=partial(check_steps, *loops, args), peers=peers)


def has_foreach_path(kind):
    return issubclass(kind, torch.optim.Optimizer) and hasattr(kind, "_step_foreach")


def groups():
    sides = {}
    for name in STOCK:
        kind = getattr(torch.optim, name)
        kind = partial(kind, eps=(1e-7, 1e-3)) if name == "Adafactor" else kind  # its default follows the dtype
        for path in {"foreach", "fused"} & inspect.signature(kind).parameters.keys():
            sides["torch.optim", f"{name}, {path}"] = partial(kind, **{path: True}), partial(kind, foreach=False)
    matrices = [0.01 * torch.randn(8, 12, generator=torch.Generator().manual_seed(0))]
    sides |= {("optax", name): pair for name, pair in OPTAX.items()}
    declared = {group: partial(declare, group[1], *pair) for group, pair in sorted(sides.items())}
    declared["torch.optim", "Muon"] = partial(
        declare, "Muon", *[torch.optim.Muon] * 2, DTYPES[:1], params=matrices, steps=20
    )

    for kind in filter(inspect.isclass, vars(pytorch_optimizer).values()):
        if (
            kind.__module__.startswith("pytorch_optimizer")
            and kind.__name__ not in NEED_MORE
            and has_foreach_path(kind)
        ):
            pair = partial(kind, foreach=True), partial(kind, foreach=False)
            declared["pytorch_optimizer", kind.__name__] = partial(declare, kind.__name__, *pair, DTYPES[:1], steps=20)

    for fault in None, *optimizers.FAULTS:
        pair = optimizers.planted(fault), optimizers.stock
        declared["planted", fault or "none"] = partial(declare, fault, *pair, DTYPES[:1], fault)
    declared["planted", "master weights"] = master_weights
    return declared


def tables(outcomes):
    rows = [["", "false alarms", "by hand", "differences that pass", "by hand"]]
    for name, group in grouped(outcomes, lambda outcome: outcome.group[0]).items():
        rows.append(
            [name, false_alarms(group), false_alarms(group, PEER), false_passes(group), false_passes(group, PEER)]
        )
    return {"optimizers": rows}
