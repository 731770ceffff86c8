"""check_grads on code that we did not write: every differentiable op in torch's own `op_db`, on its sample inputs.

Each case is checked as it is, and with a backward pass that is 10% too large. Outputs that need no gradient are left
out, and so are cases whose gradient is zero. A family is an op with its variants. Those whose names hash to an even
number may set constants, and the others are published.
"""

import itertools
import zlib
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from pytest_mlnumerics import check_grads

from ..harness.cases import FAIL, PASS, case
from ..harness.tables import count_of, grouped, verdicts

DTYPES = (torch.float32, torch.bfloat16)
SAMPLES = 2  # the first so many of each op, in each dtype


def half_of(op):
    return "held out" if zlib.crc32(op.name.rpartition(".")[2].strip("_").encode()) % 2 else "tuning"


def as_function(op, sample):
    """The op as a function of the tensors that need a gradient, and those tensors."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    def f(tensors, others):
        merged = dict(enumerate(others)) | dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten(list(merged.values()), structure)
        result = op.gradcheck_wrapper(op.op, first, *args, **kwargs)
        result = sample.output_process_fn_grad(result)
        return [y for y in pytree.tree_leaves(result) if isinstance(y, torch.Tensor) and y.requires_grad]

    return f, ([leaves[i] for i in places], [None if i in places else leaf for i, leaf in enumerate(leaves)])


class TooSteep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return 1.1 * g


def has_gradient(f, args):
    """As it is, and in a wide run, in which what cancels leaves next to nothing."""
    if any(x.layout != torch.strided for x in args[0]) or not is_live(f, args):
        return False
    try:
        return is_live(
            f, pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
        )
    except RuntimeError:
        return True


def is_live(f, args):
    outputs = f(*args)
    if not outputs or any(y.layout != torch.strided for y in outputs):
        return False
    with torch.random.fork_rng():
        gradients = torch.autograd.grad(outputs, args[0], [torch.randn_like(y) for y in outputs], allow_unused=True)
    return any(g is not None and (g.abs() > 1e-10).any() for g in gradients)


def too_steep(f, *args):
    return [TooSteep.apply(y) for y in f(*args)]


def declare(op):
    for dtype in DTYPES:
        if dtype not in op.supported_backward_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        calls = (as_function(op, sample) for sample in op.sample_inputs("cpu", dtype, requires_grad=True))
        usable = (call for call in calls if has_gradient(*call))
        for number, (f, args) in enumerate(itertools.islice(usable, SAMPLES)):
            for kind, expected, function in (("right", PASS, f), ("too steep", FAIL, partial(too_steep, f))):
                check = partial(check_grads, function, args, modes="rev")
                case(dtype, f"sample {number}", kind, expected=expected, check=check)


def groups():
    return {(half_of(op), op.full_name): partial(declare, op) for op in op_db if op.supports_autograd}


def tables(outcomes):
    held_out = [outcome for outcome in outcomes if outcome.group[0] == "held out"]
    table = [["dtype", "as it is: pass", "bugs: called wrong", "bugs: pass"]]
    for dtype, own in grouped(held_out, lambda outcome: outcome.case[0]).items():
        bugs = verdicts(own, FAIL)
        table.append([dtype, count_of(PASS, verdicts(own, PASS)), count_of(FAIL, bugs), bugs.count(PASS)])
    return {"op_db": table}
