"""Names the first layer at which two runs of a batch part. Before it they agree, so no drift has to be allowed for."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ... import _backends
from ..._backends import argument_trees, owner
from ..._core.dtypes import Array, DType
from ..._core.exceptions import described
from ..._execution.keys import Key, Kind
from ..._execution.program import Bound, floating
from ..._execution.runs import call
from ..._judging.findings import wrong
from .batch import Arrays, Batch
from .pairs import PartialRun, compared
from .setup import Subject, following_axes, shapes, shortened


class _Taps:
    """Adds to a call's outputs the first floating input and output of each layer, in the order of execution."""

    def __init__(self) -> None:
        self.blames: dict[str, str] = {}  # what is said if a tap is the first wrong one

    def __call__(self, bound: Bound, run: Callable[[], Arrays]) -> Arrays:
        found: Arrays = {}
        counts, open_layers = collections.Counter[str](), list[tuple[str, str]]()

        def note(name: str, tree: Any, blame: str) -> None:
            for array in list(floating(tree).values())[:1]:
                counts[name] += 1
                found[tap := f"{name} {counts[name]}"] = (owner(array) or _backends.NUMPY).snapshot(array)
                self.blames[tap] = blame

        def enter(layers: dict[str, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            around = (
                f"{open_layers[-1][1]}, in its own code" if open_layers else "none; the fault is outside the layers,"
            )
            arrays = [x for x in (*args, *kwargs.values()) if owner(x)]
            note(f"into {name}", arrays, f"{around} before {name}")
            open_layers.append((name, f"{name} ({type(layers[name]).__name__})"))

        def leave(result: Any) -> None:
            name, blame = open_layers.pop()
            note(f"out of {name}", result[:1] if isinstance(result, tuple) else result, blame)

        given = [bound.function, *bound.held, *(leaf for _, leaf in argument_trees.leaves(bound.args))]
        roots = {id(getattr(x, "__self__", x)): module for x in given if (module := _backends.module(x))}
        with contextlib.ExitStack() as watches:
            for module in roots.values():
                watches.enter_context(module.watching(functools.partial(enter, module.layers()), leave))
            run()
        return found


def first_wrong_layer(
    subject: Subject, ours: Batch, theirs: Batch, observed: Array, precision: DType | None
) -> list[str]:
    """A line for the report, if f has layers. This never raises."""
    if not any(place.module and place.module.layers() for place in ours.places):
        return []
    try:
        blame = _search(subject, ours, theirs, observed, precision)
    except Exception as error:
        return [f"no layer can be blamed: the search failed ({described(error)})"]
    return [f"first wrong layer: {blame}" if blame else "no layer can be blamed: the fault is after the last one"]


def _search(subject: Subject, ours: Batch, theirs: Batch, observed: Array, precision: DType | None) -> str | None:
    taps = _Taps()
    batch = replace(subject.batch, tap=taps)
    long, short = (shapes(call(x).outputs) for x in (batch, shortened(batch, subject.extra)))
    axes = {name: found[0] for name, found in following_axes(batch, long, short).items() if len(found) == 1}
    sides = [replace(side, tap=taps, out_axes=axes) for side in (ours, theirs)]
    picks = {Key(Kind.OUTPUT, name): observed[ours.real] for name in axes}
    runs = [PartialRun(side, precision, picks=picks, moves_tables=True, is_quick=True) for side in sides]
    found, expected = (run.results(picks) for run in runs)
    alike = [
        key
        for key in picks
        if key in found and key in expected and found[key].values.shape == expected[key].values.shape
    ]
    if not alike:
        raise ValueError("no layer's result has rows and positions")
    findings = wrong(compared(runs[0], {key: found[key] for key in alike}, runs[1], expected))
    return next((taps.blames[key.name] for key in alike if key in findings), None)
