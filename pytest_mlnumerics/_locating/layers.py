"""Finds the first wrong layer, by giving each of f's layers the inputs that its partner had in the reference.

Comparing activations would blame whichever layer the drift has reached. The search descends only into what is wrong.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _backends
from .._backends import owner, trees
from .._backends.protocols import Module
from .._core.exceptions import described
from .._execution.program import Program

_NAMED = 3


@dataclass(frozen=True)
class LayerVerdict:
    """On one call of a layer."""

    is_wrong: bool
    used: float
    is_forward: bool = True
    lines: Sequence[str] = ()


# From our layer, theirs (several, if ours fuses them) and the arguments.
Judge = Callable[[Any, Sequence[Any], tuple[Any, ...], dict[str, Any]], LayerVerdict]


@dataclass(eq=False)
class _Call:
    name: str
    number: int  # among the calls of that layer, from 1
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    children: list[_Call] = field(default_factory=list)

    def below(self) -> Iterator[_Call]:
        """In the order in which they finish."""
        for child in self.children:
            yield from child.below()
            yield child


@dataclass(frozen=True)
class Location:
    lines: list[str]
    layer: str | None = None  # set if one is to blame
    depths: list[dict[str, Any]] = field(default_factory=list)  # each layer that was judged, for the plot


def first_wrong_layer(f: Program, reference: Program, pairs: Mapping[str, Any], judge: Judge) -> Location | None:
    """None if there are no modules with layers. This never raises."""
    try:
        ours, theirs = _model(f), _model(reference)
        if ours is None or theirs is None:
            return None
        return _Search(ours, theirs, _recorded(reference), pairs, judge).locate()
    except Exception as error:
        return Location([f"no layer can be blamed: the search failed ({described(error)})"])


def _model(program: Program) -> Module | None:
    return next((place.module for place in program.places if place.module and place.module.layers()), None)


def _recorded(reference: Program) -> _Call:
    """The tree of the reference's calls of its layers, with the arguments as each found them."""
    open_calls, counts = [_Call("", 1)], collections.Counter[str]()
    copies: dict[tuple[int, Any], tuple[Any, Any]] = {}

    def enter(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        memo = {}
        for _, leaf in trees.leaves((args, kwargs)):
            if backend := owner(leaf):  # one copy serves every layer that gets the same array
                key = id(leaf), backend.version(leaf)
                copies[key] = copies.get(key) or (leaf, backend.snapshot(leaf))
                memo[id(leaf)] = copies[key][1]
        counts[name] += 1
        open_calls.append(_Call(name, counts[name], *copy.deepcopy((args, kwargs), memo)))

    def leave(_: object) -> None:
        finished = open_calls.pop()
        open_calls[-1].children.append(finished)

    with reference.running(differentiated=False):
        bound = reference.bind(reference.build(reference.values, None, differentiated=False))
        given = (bound.function, *(leaf for _, leaf in _backends.argument_trees.leaves((bound.args, bound.kwargs))))
        with next(found for found in map(_backends.module, given) if found and found.layers()).watching(enter, leave):
            reference.invoke(bound)
    return open_calls[0]


class _Search:
    def __init__(self, ours: Module, theirs: Module, root: _Call, pairs: Mapping[str, Any], judge: Judge) -> None:
        self._root, self._judge, self._model = root, judge, getattr(ours.value, "__self__", ours.value)
        self._ours, self._theirs = ours.layers(), theirs.layers()
        self._partners: dict[
            str, tuple[str, list[str]]
        ] = {}  # by their name: ours, and all of theirs that it stands for
        for name in self._ours:
            parent = max((key for key in pairs if f"{name}.".startswith(f"{key}.")), key=len, default=None)
            if parent is None:
                self._partners.setdefault(name, (name, [name]))
            elif isinstance(pairs[parent], str):
                other = pairs[parent] + name[len(parent) :]
                self._partners[other] = name, [other]
            elif parent == name:
                self._partners[pairs[name][0]] = name, list(pairs[name])
        self._covered = {other for _, others in self._partners.values() for other in others}
        self._verdicts: dict[_Call, LayerVerdict] = {}
        self._doubts: dict[_Call, str] = {}

    def locate(self) -> Location:
        blamed = list(self._innermost(self._root))
        depths = [
            {"name": self._partners[call.name][0], "used": min(verdict.used, 1e9), "wrong": verdict.is_wrong}
            for call in self._root.below()
            if (verdict := self._verdicts.get(call))
        ]
        if not blamed:
            return Location([f"no layer can be blamed: {self._why_none()}"], None, depths)
        first, verdict = blamed[0], self._verdicts[blamed[0]]
        name, calls = self._partners[first.name][0], sum(call.name == first.name for call in self._root.below())
        which = "forward" if verdict.is_forward else "backward"
        lines = [
            f"first wrong layer: {name} ({type(self._ours[name]).__name__}), {which}, call {first.number} of {calls}"
        ]
        lines += [f"  {line}".rstrip() for line in verdict.lines]
        if unjudged := self._unjudged(first):
            lines.append(f"  The fault may lie in a layer inside it that could not be judged: {unjudged}")
        elif first.children:
            lines.append("  Its own layers are right, so the fault is in its own code.")
        if others := list(
            dict.fromkeys(self._partners[call.name][0] for call in blamed[1:] if call.name != first.name)
        ):
            lines.append(f"other wrong layers: {len(others)} ({_listed(others)})")
        return Location(lines, name, depths)

    def _innermost(self, parent: _Call) -> Iterator[_Call]:
        wrong = list(self._wrong_among(parent))
        if not wrong:  # a small layer's fault may be within the budget of the block around it
            wrong = [found for call in parent.below() if call not in self._doubts for found in self._wrong_among(call)]
        for call in dict.fromkeys(wrong):
            yield from list(self._innermost(call)) or [call]

    def _wrong_among(self, parent: _Call) -> Iterator[_Call]:
        for position, call in enumerate(parent.children):
            if call.name not in self._partners:
                yield from self._wrong_among(call)
            elif self._is_wrong(call):
                # A layer that has taken over its neighbour's work differs from its namesake, and is right.
                beside = parent.children[max(position - 1, 0) : position + 2]
                if lost := [other.name for other in beside if not self._has_partner(other)]:
                    self._doubts[call] = f"it differs, but may also do the work of {lost[0]}; say so in layers="
                else:
                    yield call
            elif call in self._doubts:
                yield from self._wrong_among(call)

    def _has_partner(self, call: _Call) -> bool:
        return any(other.name in self._covered for other in (call, *call.below()))

    def _is_wrong(self, call: _Call) -> bool:
        if call not in self._verdicts and call not in self._doubts:
            name, others = self._partners[call.name]
            try:
                theirs = [self._theirs[other] for other in others]
                self._verdicts[call] = self._judge(self._ours[name], theirs, call.args, call.kwargs)
            except Exception as error:
                self._doubts[call] = described(error)
        return call in self._verdicts and self._verdicts[call].is_wrong

    def _unjudged(self, parent: _Call) -> str:
        found = [f"{call.name} ({self._doubts[call]})" for call in parent.below() if call in self._doubts]
        found += [f"{call.name} (no partner)" for call in parent.children if not self._has_partner(call)]
        return _listed(list(dict.fromkeys(found)))

    def _why_none(self) -> str:
        if not self._verdicts and not self._doubts:
            return "no layer of f has the name of one that the reference calls; pair them with layers="
        if unjudged := self._unjudged(self._root):
            return f"those that were judged are right, and these could not be: {unjudged}"
        return (
            f"each is right on the reference's inputs, so the fault is in the own code of {type(self._model).__name__},"
            " or is the sum of errors that are each within their budget"
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (", ..." if len(names) > _NAMED else "")
