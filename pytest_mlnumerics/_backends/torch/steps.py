"""The steps of a torch record. They name tensors by their place in memory, so a view needs no step of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._core.dtypes import DType
from ..._core.exceptions import call_user
from ..operators import Family, family_of

_CONTAINERS = (list, tuple, dict)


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

    @property
    def is_floating(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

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


@dataclass(frozen=True, eq=False)
class Call:
    op: Any
    args: tuple[Any, ...]  # with a place for each tensor
    kwargs: dict[str, Any]
    results: list[Place | None]  # for each leaf of what it returned, unless that lies in an operand's memory
    written: list[Place]  # the operands that it changed
    decisions: Mapping[int, torch.Tensor]  # the integer and boolean results that it made from floats
    line: str | None

    @functools.cached_property
    def name(self) -> str:
        return name_of(self.op)

    @functools.cached_property
    def operands(self) -> list[Place]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Place)]

    @functools.cached_property
    def made(self) -> list[Place]:
        return [*filter(None, self.results), *self.written]

    @functools.cached_property
    def floats(self) -> list[Place]:
        """The floating tensors that it made, and then those that it read."""
        return [place for place in (*self.made, *self.operands) if place.is_floating]

    @functools.cached_property
    def names_a_dtype(self) -> bool:
        """Or a device, which may lack float64."""
        return any(isinstance(leaf, torch.dtype | torch.device) for leaf in leaves((self.args, self.kwargs)))


@functools.cache
def name_of(op: Any) -> str:
    return str(op.__name__.partition(".")[0])


@functools.cache
def family(op: Any) -> Family:
    return family_of(name_of(op)) or (Family.POINTWISE if torch.Tag.pointwise in op.tags else Family.SUMS)


def by_name(op: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given."""
    return {parameter.name: value for parameter, value in zip(op._schema.arguments, args, strict=False)} | dict(kwargs)


def flat_memory(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage, with a complex element as two real ones."""
    empty = torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device)
    return call_user(empty.set_, tensor.untyped_storage())  # a lazy device declines


def leaves(tree: Any) -> list[Any]:
    """torch's own pytrees take several times as long, which shows in a model of many small operators."""
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is Place or not isinstance(tree, _CONTAINERS):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(function, part) for key, part in tree.items()}
    parts = [mapped(function, part) for part in tree]
    return parts if isinstance(tree, list) else tuple(parts)
