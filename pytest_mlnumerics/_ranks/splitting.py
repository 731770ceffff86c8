"""Gives each rank its part of a call's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import _backends
from .._backends import argument_trees, owner
from .._backends.torch import distributed
from .._core.axes import Axes
from .._core.trees import Path, render
from .messages import Call


def call_on(call: Call, split: Axes, size: int, rank: int) -> Call:
    split.require_one_for_each(len(call.args))
    args = tuple(_part(position, value, split, rank, size) for position, value in enumerate(call.args))
    kwargs = {keyword: _part(keyword, value, split, rank, size) for keyword, value in call.kwargs.items()}
    return replace(call, args=args, kwargs=kwargs)


def uses_cuda(values: Sequence[Any]) -> bool:
    """Whether one is a CUDA tensor or device, or a module that holds such a tensor."""
    leaves = [leaf for _, leaf in argument_trees.leaves(values)]
    leaves += [slot.value for leaf in leaves if (module := _backends.module(leaf)) for slot in module.slots.values()]
    devices = (
        found.describe(x)[1] if (found := owner(x)) else _backends.runtime("torch").device_name(x) for x in leaves
    )
    return any(device and device.startswith("cuda") for device in devices)


def _part(argument: int | str, value: Any, split: Axes, rank: int, size: int) -> Any:
    """`argument` is the position or the keyword of `value`."""
    root = f"args[{argument}]" if isinstance(argument, int) else argument

    def shard(path: Path, leaf: Any) -> Any:
        backend, name = owner(leaf), root + render(path)
        if backend is None or (axis := split.axis_of(argument, name, tuple(leaf.shape))) is None:
            return leaf
        if backend.name != "torch":
            raise TypeError(f"split cuts torch tensors, and {name} belongs to {backend.name}")
        return distributed.shard(leaf, axis, rank, size)

    return argument_trees.map(shard, value) if split.applies_to(argument) else value
