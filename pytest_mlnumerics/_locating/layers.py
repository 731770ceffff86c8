"""Finds the first wrong layer, by giving each of f's layers the inputs that its partner had in the reference.

Comparing activations would blame whichever layer the drift has reached. The search descends only into what is wrong.
"""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .. import _backends
from .._backends import owner, trees
from .._backends.protocols import Module
from .._core.findings import Location
from .._core.messages import Message
from .._report.words.common import Frame
from .._report.words.locating import Layer
from .._run.program import Bound, Program
from .._run.runner import execute
from .._run.runs import Run

# The plot of the layers cannot show an infinite share of a budget.
MAX_PLOTTED_SHARE = 1e9


@dataclass(frozen=True)
class LayerVerdict:
    """On one call of a layer."""

    is_wrong: bool
    used: float
    is_forward: bool = True
    notes: Sequence[Message] = ()


# From our layer, theirs (several, if ours fuses them) and the arguments, to a verdict or the reason for having none.
Judge = Callable[[Any, Sequence[Any], tuple[Any, ...], dict[str, Any]], LayerVerdict | Message]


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


def first_wrong_layer(f: Program, reference: Program, pairs: Mapping[str, Any], judge: Judge) -> Location:
    """It is empty if there are no modules with layers. This never raises."""
    try:
        ours, theirs = _model(f), _model(reference)
        if ours is None or theirs is None:
            return Location()
        return _Search(ours, theirs, _recorded(reference), pairs, judge).locate()
    except Exception as error:
        return Location(layer_notes=[Layer.SEARCH_FAILED(error=error)], judged_layers=[])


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

    @contextlib.contextmanager
    def watching(program: Program, bound: Bound) -> Iterator[None]:
        values = (bound.function, *(leaf for _, leaf in _backends.argument_trees.leaves((bound.args, bound.kwargs))))
        model = next(module for module in map(_backends.module, values) if module and module.layers())
        with model.watching(enter, leave), reference.region_around(bound):
            yield

    execute(Run(replace(reference, region=watching)))
    return open_calls[0]


class _Partner(NamedTuple):
    """A layer of f, as seen from the first layer of the reference that it stands for."""

    ours: str
    theirs: list[str]


def _partners(our_names: Iterable[str], pairs: Mapping[str, Any]) -> dict[str, _Partner]:
    """By the reference's names. A layer is its namesake's partner, unless `pairs` names it or a layer around it."""
    partners: dict[str, _Partner] = {}
    for name in our_names:
        parent = max((key for key in pairs if f"{name}.".startswith(f"{key}.")), key=len, default=None)
        if parent is None:
            partners.setdefault(name, _Partner(name, [name]))
        elif isinstance(pairs[parent], str):
            their_name = pairs[parent] + name[len(parent) :]
            partners[their_name] = _Partner(name, [their_name])
        elif parent == name:
            partners[pairs[name][0]] = _Partner(name, list(pairs[name]))
    return partners


class _Search:
    def __init__(self, ours: Module, theirs: Module, root: _Call, pairs: Mapping[str, Any], judge: Judge) -> None:
        self._root, self._judge, self._model = root, judge, getattr(ours.value, "__self__", ours.value)
        self._ours, self._theirs = ours.layers(), theirs.layers()
        self._partners = _partners(self._ours, pairs)
        self._covered = {name for partner in self._partners.values() for name in partner.theirs}
        self._verdicts: dict[_Call, LayerVerdict] = {}
        self._doubts: dict[_Call, Message] = {}

    def locate(self) -> Location:
        blamed = list(self._innermost(self._root))
        judged = [
            {"name": self._our_name(call), "used": min(verdict.used, MAX_PLOTTED_SHARE), "wrong": verdict.is_wrong}
            for call in self._root.below()
            if (verdict := self._verdicts.get(call))
        ]
        if not blamed:
            return Location(layer_notes=[self._why_none()], judged_layers=judged)

        first = blamed[0]
        notes = self._notes_on(first)
        if others := dict.fromkeys(self._our_name(call) for call in blamed if call.name != first.name):
            notes.append(Layer.OTHERS(count=len(others), names=list(others)))
        return Location(layer=self._our_name(first), layer_notes=notes, judged_layers=judged)

    def _notes_on(self, call: _Call) -> list[Message]:
        name, verdict = self._our_name(call), self._verdicts[call]
        headline = Layer.FIRST_WRONG(
            name=name,
            type=type(self._ours[name]).__name__,
            which_pass="forward" if verdict.is_forward else "backward",
            number=call.number,
            calls=sum(other.name == call.name for other in self._root.below()),
        )
        details = list(verdict.notes)
        if unjudged := self._unjudged(call):
            details.append(Layer.MAY_BE_INSIDE(layers=unjudged))
        elif call.children:
            details.append(Layer.OWN_CODE())
        return [headline, Frame.INDENTED(notes=details)]

    def _our_name(self, call: _Call) -> str:
        return self._partners[call.name].ours

    def _innermost(self, parent: _Call) -> Iterator[_Call]:
        wrong = list(self._wrong_among(parent))
        if not wrong:  # a small layer's fault may be within the budget of the block around it
            for call in parent.below():
                if call not in self._doubts:
                    wrong += self._wrong_among(call)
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
                    self._doubts[call] = Layer.MAY_BE_FUSED(other=lost[0])
                else:
                    yield call
            elif call in self._doubts:
                yield from self._wrong_among(call)

    def _has_partner(self, call: _Call) -> bool:
        return any(other.name in self._covered for other in (call, *call.below()))

    def _is_wrong(self, call: _Call) -> bool:
        if call not in self._verdicts and call not in self._doubts:
            verdict = self._judged(call)
            if isinstance(verdict, LayerVerdict):
                self._verdicts[call] = verdict
            else:
                self._doubts[call] = verdict
        return call in self._verdicts and self._verdicts[call].is_wrong

    def _judged(self, call: _Call) -> LayerVerdict | Message:
        partner = self._partners[call.name]
        try:
            theirs = [self._theirs[name] for name in partner.theirs]
            return self._judge(self._ours[partner.ours], theirs, call.args, call.kwargs)
        except Exception as error:
            return Layer.RAISES(error=error)

    def _unjudged(self, parent: _Call) -> list[Message]:
        """The layers below `parent` that have no verdict, each with the reason."""
        reasons = {call.name: self._doubts[call] for call in parent.below() if call in self._doubts}
        reasons |= {call.name: Layer.NO_PARTNER() for call in parent.children if not self._has_partner(call)}
        return [Layer.UNJUDGED(name=name, why=why) for name, why in reasons.items()]

    def _why_none(self) -> Message:
        if not self._verdicts and not self._doubts:
            return Layer.NO_NAMES_MATCH()
        if unjudged := self._unjudged(self._root):
            return Layer.SOME_UNJUDGED(layers=unjudged)
        return Layer.EACH_IS_RIGHT(type=type(self._model).__name__)
