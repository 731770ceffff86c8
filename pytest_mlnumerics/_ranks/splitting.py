"""Gives each rank its part of a call's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _backends
from .._backends import argument_trees, owner
from .._backends.torch import distributed
from .._core.trees import Path, render
from .messages import Call


def call_on(call: Call, split: Any, size: int, rank: int) -> Call:
    """`split` is an axis or None, for all arguments or for each positional one."""
    each = split if isinstance(split, tuple | list) else None
    if each is not None and len(each) != len(call.args):
        raise ValueError(f"split has {len(each)} entries, and args {len(call.args)}; give one for each argument")
    args = (_part(f"args[{i}]", x, split if each is None else each[i], rank, size) for i, x in enumerate(call.args))
    kwargs = {k: _part(k, x, split if each is None else None, rank, size) for k, x in call.kwargs.items()}
    return Call(call.function, tuple(args), kwargs)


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
