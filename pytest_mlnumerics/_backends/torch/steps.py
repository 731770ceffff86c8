"""The steps of a torch record. They name tensors by their place in memory, so a view needs no step of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..._core.dtypes import DType


class Place(NamedTuple):
    """Where a tensor lies."""

    memory: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool
    varies: bool  # whether it depends on a floating input

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        """`memory` is flat and real, in any precision."""
        if self.dtype.is_complex:
            memory = torch.view_as_complex(memory[: len(memory) // 2 * 2].view(-1, 2))
        tensor = memory.as_strided(self.shape, self.stride, self.offset)
        tensor = tensor.conj() if self.is_conj else tensor
        return torch._neg_view(tensor) if self.is_neg else tensor


class Load(NamedTuple):
    """Memory that the record did not see computed: an input, a constant, a random draw, or a kernel's result."""

    memory: int
    data: torch.Tensor  # flat and real
    is_input: bool
    stored_as: DType | None  # for a constant, the dtype whose rounding it has


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]  # with a place for each tensor
    kwargs: dict[str, Any]
    results: list[Place | None]  # for each leaf of what it returned, unless that lies in an operand's memory
    written: list[Place]  # the operands that it changed
    decisions: Mapping[int, torch.Tensor]  # the integer and boolean results that it made from floats
    line: str | None

    @property
    def name(self) -> str:
        return name_of(self.op)

    @property
    def operands(self) -> list[Place]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Place)]

    @property
    def made(self) -> list[Place]:
        return [*filter(None, self.results), *self.written]


def name_of(op: Any) -> str:
    return str(op.__name__.partition(".")[0])


def by_name(op: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given."""
    return {parameter.name: value for parameter, value in zip(op._schema.arguments, args, strict=False)} | dict(kwargs)


def flat_memory(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage, with a complex element as two real ones."""
    return torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device).set_(tensor.untyped_storage())


def leaves(tree: Any) -> Iterator[Any]:
    """torch's own pytrees take several times as long, which shows in a model of many small operators."""
    if isinstance(tree, list | tuple | dict) and not isinstance(tree, Place):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(part)
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(function, part) for key, part in tree.items()}
    if isinstance(tree, list | tuple) and not isinstance(tree, Place):
        parts = [mapped(function, part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    return function(tree)
