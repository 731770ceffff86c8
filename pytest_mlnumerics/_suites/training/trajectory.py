"""Turns a function that yields states into one that returns their changes, which the reference check can judge."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from ..._backends import output_trees, owner
from ..._core.exceptions import call_user
from ..._core.trees import render
from ..._run.program import is_floating

# Between the steps that are kept whole, the elements of a leaf are averaged in this many groups.
GROUPS = 256
_END = object()


@dataclass(frozen=True)
class Deferred:
    """A state that is read only if its step is judged."""

    read: Callable[[], Any]


def state_in(yielded: Any) -> Any:
    return yielded.read() if isinstance(yielded, Deferred) else yielded


@dataclass
class Selection:
    """The steps that are judged. Both sides share one."""

    only: int | None = None  # or else steps 0, 1, 2, 4, 8 and so on, and the last
    folds_others: bool = True
    length: int | None = None  # the number of steps of the first whole run
    names: dict[str, tuple[int, str]] = field(default_factory=dict)  # the step and the leaf of each output

    def is_whole(self, step: int) -> bool:
        return step == self.only if self.only is not None else step & (step - 1) == 0

    def needs(self, step: int) -> bool:
        """Until the length is known, any step may be the last."""
        is_other_needed = self.only is None and (self.folds_others or self.length in (None, step))
        return step == 0 or self.is_whole(step) or is_other_needed

    def note_length(self, steps: int) -> None:
        if steps < 1:
            raise ValueError(
                f"a function yields {'only once' if steps == 0 else 'nothing'}; yield the state before the first step,"
                " and after each one"
            )
        if self.length not in (None, steps):
            raise ValueError(f"the sequences differ in length: one has {self.length} steps, and another {steps}")
        self.length = steps


def changes(f: Callable[..., Any], selection: Selection, /, *args: Any, **kwargs: Any) -> dict[int, dict[str, Any]]:
    """By step and leaf, the change since the start. Step 0 has the start itself."""
    __tracebackhide__ = True
    start: dict[str, Any] = {}
    kept: dict[int, dict[str, Any]] = {}
    step, latest = -1, {}
    for step, state in enumerate(_states(f, args, kwargs)):
        if not selection.needs(step):
            continue
        latest = {name: _change(array, start.get(name)) for name, array in _arrays(state).items()}
        start = start if step else latest
        if selection.is_whole(step):
            kept[step] = latest
        elif selection.only is None and selection.folds_others:
            kept[step] = {name: _folded(change) for name, change in latest.items()}
        if step == selection.only:
            break
    else:
        selection.note_length(step)
        kept[step] = latest
    for number, leaves in kept.items():
        selection.names |= {output_name(number, name): (number, name) for name in leaves}
    return kept


def output_name(step: int, leaf: str) -> str:
    return f"output[{step}][{leaf!r}]"


def _states(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    __tracebackhide__ = True
    states = call_user(f, *args, **kwargs)
    if not isinstance(states, Iterator | list):
        raise TypeError(f"each function must yield its states or return a list of them, not {type(states).__name__}")
    states = iter(states)
    return itertools.takewhile(lambda x: x is not _END, (call_user(next, states, _END) for _ in itertools.count()))


def _arrays(state: Any) -> dict[str, Any]:
    leaves = ((f"state{render(path)}", leaf) for path, leaf in output_trees.leaves(state_in(state)))
    arrays = ((name, np.asarray(x) if isinstance(x, int | float | complex) else x) for name, x in leaves)
    return {name: x for name, x in arrays if owner(x)}


def _change(array: Any, start: Any) -> Any:
    """A new array, since the next step may write to this one. A leaf that was not there at first starts from zero."""
    backend = owner(array)
    assert backend is not None
    dtype = backend.describe(array)[0]
    array = array.detach() if backend.name == "torch" else array
    if start is not None and dtype is not None and dtype.inexact and start.shape == array.shape:
        return array - start
    return array.clone() if backend.name == "torch" else array.copy()


def _folded(change: Any) -> Any:
    """Means to which every element contributes. A sample would miss a fault that a later step undoes."""
    xp = array_namespace(change)
    flat = xp.reshape(change, (-1,))
    if flat.shape[0] <= GROUPS:
        return change
    end = flat.shape[0] - flat.shape[0] % GROUPS
    fold = xp.mean if is_floating(change) else xp.sum
    return xp.concat([fold(xp.reshape(flat[:end], (-1, GROUPS)), axis=0), flat[end:]])
