"""`on_ranks`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import _backends
from .._backends import argument_trees, owner
from .._backends.torch import distributed
from .._core import scope
from .._core.arguments import checked_int, checked_number
from .._core.trees import Path, render
from .._execution.state import reached
from .joining import join_axes, joined
from .messages import Call
from .running import run_on_ranks


def on_ranks(
    f: Callable[..., Any],
    ranks: int = 2,
    *,
    split: int | Sequence[int | None] | None = None,
    join: Any = None,
    timeout: float = 60,
) -> Callable[..., Any]:
    """A plain function that runs `f` on several ranks of `torch.distributed`, and returns one result.

        check_reference(on_ranks(ddp_step, 2, split=0), single_device_step, (x, y), grads=False)

    The default process group is set up: gloo on the CPU, and NCCL with a card for each rank if an argument is on
    CUDA. An exception on a rank is raised in the caller. No gradient flows through the call, so return gradients.

    Args:
        f: The function that each rank runs. It may be a closure.
        ranks: The world size.
        split: The axis along which tensors are cut, as by `tensor_split`, or None to give each rank the whole.
            It is one entry for all arguments, or one for each.
        join: The axis along which the ranks' results are concatenated, or a tree of axes. With None they must
            agree. A `DTensor` comes back whole.
        timeout: Seconds after which a call raises `TimeoutError`, with the line at which each rank stands.

    Returns:
        A function with the arguments of `f`.
    """
    if not callable(f):
        raise TypeError(f"expected a function, not {type(f).__name__}; the function comes before the ranks")
    size, seconds, axes = checked_int("ranks", ranks, 1), checked_timeout(timeout), join_axes(join)
    each = list(split) if isinstance(split, tuple | list) else None
    if any(axis is not None and type(axis) is not int for axis in each or [split]):
        raise TypeError(f"split must be an axis or None, for all arguments or for each, not {split!r}")

    def on_each_rank(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if each is not None and len(each) != len(args):
            raise ValueError(f"split has {len(each)} entries, and args {len(args)}; give one for each argument")

        def call_for(rank: int) -> Call:
            own = [_part(f"args[{i}]", x, split if each is None else each[i], rank, size) for i, x in enumerate(args)]
            named = {k: _part(k, x, split if each is None else None, rank, size) for k, x in kwargs.items()}
            return Call(f, tuple(own), named)

        replies = run_on_ranks(call_for, size, seconds, on_cuda=uses_cuda([*args, *kwargs.values(), *reached(f)]))
        result, scope.current.shards = joined(replies, axes)
        return result

    return on_each_rank


def checked_timeout(timeout: Any) -> float:
    if not (seconds := checked_number("timeout", timeout)):
        raise ValueError("timeout must be above 0")
    return seconds


def uses_cuda(values: Sequence[Any]) -> bool:
    """Whether one is a CUDA tensor or device, or a module that holds such a tensor."""
    leaves = [leaf for _, leaf in argument_trees.leaves(values)]
    leaves += [slot.value for leaf in leaves if (module := _backends.module(leaf)) for slot in module.slots.values()]
    devices = (
        found.describe(x)[1] if (found := owner(x)) else _backends.runtime("torch").device_name(x) for x in leaves
    )
    return any(device and device.startswith("cuda") for device in devices)


def _part(name: str, argument: Any, axis: Any, rank: int, size: int) -> Any:
    def shard(path: Path, leaf: Any) -> Any:
        if (backend := owner(leaf)) is None or not leaf.ndim:
            return leaf
        if backend.name != "torch":
            raise TypeError(f"split cuts torch tensors, and {name}{render(path)} belongs to {backend.name}")
        if not -leaf.ndim <= axis < leaf.ndim:
            raise ValueError(f"split={axis} is no axis of {name}{render(path)}, whose shape is {tuple(leaf.shape)}")
        return distributed.shard(leaf, axis, rank, size)

    return argument if axis is None else argument_trees.map(shard, argument)
