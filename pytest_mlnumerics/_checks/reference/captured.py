"""Pairs the torch modules that a function and its reference reach by themselves."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ... import _backends
from ..._run.elements import same_bits
from ..._run.leaves import Leaf
from ..._run.prepare import Request
from ..._run.program import Program


def holding_partners(ours: Request, theirs: Request) -> tuple[Request, Request]:
    """Both requests with the captured modules that have a partner, which is the same module or has the same weights.

    Any other may stand for anything on the other side, so it stays as it is.
    """
    if ours.framework != "torch" or theirs.framework != "torch":
        return ours, theirs
    our_modules, their_modules = _modules(ours), _modules(theirs)
    if not (ours.captured_modules or theirs.captured_modules):
        return ours, theirs

    pairs = []
    for module in our_modules:
        by_likeness = sorted(their_modules, key=lambda other: other is not module)
        if (partner := next((other for other in by_likeness if _are_alike(module, other)), None)) is not None:
            pairs.append((module, partner))
            their_modules = [other for other in their_modules if other is not partner]
    names = tuple(f"{type(module).__name__} {index}" if index else "" for index, (module, _) in enumerate(pairs))

    def holding(request: Request, side: int) -> Request:
        if _backends.is_module(request.function):
            return request
        return replace(request, held=tuple(pair[side] for pair in pairs), held_names=names)

    return holding(ours, 0), holding(theirs, 1)


def _modules(request: Request) -> list[Any]:
    function = request.function
    return [getattr(function, "__self__", function)] if _backends.is_module(function) else request.captured_modules


def _are_alike(ours: Any, theirs: Any) -> bool:
    if ours is theirs:
        return True
    left, right = _parameters(ours), _parameters(theirs)
    if not left or left.keys() != right.keys():
        return False
    if any((x.shape, x.dtype) != (right[name].shape, right[name].dtype) for name, x in left.items()):
        return False
    return all(same_bits(Leaf.of(name, x), Leaf.of(name, right[name])) for name, x in left.items())


def _parameters(value: Any) -> dict[str, Any]:
    slots = module.slots if (module := _backends.module(value)) else {}
    return {name: slot.value for name, slot in slots.items() if slot.is_parameter}


def captured_names(program: Program) -> set[str]:
    """The leaves that belong to captured modules."""
    if not program.held:
        return set()
    keys = {key for place in program.places[len(program.places) - len(program.held) :] for key in place.slots.values()}
    keys -= {place.key for place in program.places}
    return {leaf.name for key, leaf in zip(program.keys, program.leaves, strict=True) if key in keys}
