"""check_grads on code that we did not write: every differentiable op in torch's own `op_db`, on its sample inputs.

Each case is checked as it is, and with a backward pass that is 10% too large. Outputs that need no gradient are left
out, and so are cases whose gradient is zero. A family is an op with its variants. Those whose names hash to an even
number may set constants, and the others are published.
"""

import argparse
import collections
import concurrent.futures
import itertools
import multiprocessing
import warnings
import zlib

import torch
from tables import print_table, share
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from verdicts import verdict

from pytest_mlnumerics import check_grads

DTYPES = (torch.float32, torch.bfloat16)


def split_of(op):
    return "published" if zlib.crc32(op.name.rpartition(".")[2].strip("_").encode()) % 2 else "tuning"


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


def run_op(job):
    number, samples = job
    op, found = op_db[number], []
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for dtype in (dtype for dtype in DTYPES if dtype in op.supported_backward_dtypes("cpu")):
        torch.manual_seed(0)
        cases = (as_function(op, sample) for sample in op.sample_inputs("cpu", dtype, requires_grad=True))
        for index, (f, args) in enumerate(itertools.islice((case for case in cases if has_gradient(*case)), samples)):

            def buggy(*args, f=f):
                return [TooSteep.apply(y) for y in f(*args)]

            for function in (f, buggy):
                try:
                    outcome = verdict(lambda function=function, args=args: check_grads(function, args, modes="rev"))
                except Exception as error:
                    outcome = "error", repr(error)
                found.append(
                    (f"{op.full_name} #{index}", str(dtype).removeprefix("torch."), function is buggy, *outcome)
                )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["tuning", "published"], default="published")
    parser.add_argument("--samples", type=int, default=2, help="the first so many of each op, in each dtype")
    parser.add_argument("--ops", default="", help="only those whose names hold one of these, separated by commas")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    chosen = [
        (number, options.samples)
        for number, op in enumerate(op_db)
        if op.supports_autograd
        and (
            any(part in op.full_name for part in options.ops.split(","))
            if options.ops
            else split_of(op) == options.split
        )
    ]
    counts = collections.defaultdict(collections.Counter)
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name, dtype, buggy, outcome, report in itertools.chain.from_iterable(pool.map(run_op, chosen)):
            counts[dtype][buggy, outcome] += 1
            if outcome != ("fail" if buggy else "pass"):
                print(name, dtype, "bug" if buggy else "right", outcome, report if options.verbose else "", flush=True)
    rows = []
    for dtype, count in counts.items():
        cases = sum(count.values()) // 2
        right, bugs = share(count[False, "pass"], cases), share(count[True, "fail"], cases)
        rows.append([dtype, right, count[False, "fail"], bugs, count[True, "pass"]])
    print(f"{len(chosen)} ops")
    print_table(["dtype", "right: passes", "right: false alarms", "bugs: called wrong", "bugs: pass"], rows)


if __name__ == "__main__":
    main()
