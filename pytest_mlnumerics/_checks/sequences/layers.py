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
from ..._core.dtypes import FLOAT32, Array, DType
from ..._core.findings import Location
from ..._core.keys import Key, Kind
from ..._core.messages import Message
from ..._judge.compare import compare
from ..._judge.pairs import Agreement, Pair
from ..._report.words.locating import Layer
from ..._run.program import Bound, floating
from ..._run.runner import execute
from ..._run.runs import Run
from .arrangements import call
from .batch import Arrays, Batch
from .layouts import Layout
from .outputs import following_axes, shapes, shortened
from .subject import Subject


class _Taps:
    """Replaces a call's outputs by the first floating input and output of each layer, in the order of execution."""

    def __init__(self) -> None:
        self.blames: dict[str, Message] = {}  # what is said if a tap is the first wrong one

    def __call__(self, bound: Bound, run: Callable[[], Arrays]) -> Arrays:
        tapped: Arrays = {}
        counts = collections.Counter[str]()
        open_layers: list[dict[str, str]] = []  # the name and the type of each layer that is running

        def note(name: str, tree: Any, blame: Message) -> None:
            if arrays := list(floating(tree).values()):
                counts[name] += 1
                tap = f"{name} {counts[name]}"
                tapped[tap] = (owner(arrays[0]) or _backends.NUMPY).snapshot(arrays[0])
                self.blames[tap] = blame

        def enter(layers: dict[str, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            blame = Layer.IN_PARENT(**open_layers[-1], child=name) if open_layers else Layer.OUTSIDE(child=name)
            note(f"into {name}", [x for x in (*args, *kwargs.values()) if owner(x)], blame)
            open_layers.append({"name": name, "type": type(layers[name]).__name__})

        def leave(result: Any) -> None:
            layer = open_layers.pop()
            first = result[:1] if isinstance(result, tuple) else result
            note(f"out of {layer['name']}", first, Layer.FIRST_TO_DIFFER(**layer))

        values = [bound.function, *bound.held, *(leaf for _, leaf in argument_trees.leaves(bound.args))]
        roots = {id(getattr(x, "__self__", x)): module for x in values if (module := _backends.module(x))}
        with contextlib.ExitStack() as watches:
            for module in roots.values():
                watches.enter_context(module.watching(functools.partial(enter, module.layers()), leave))
            run()
        return tapped


def first_wrong_layer(
    subject: Subject, actual: Batch, expected: Batch, observed: Array, dtype: DType | None
) -> Location:
    """It is empty if f has no layers. This never raises."""
    if not any(place.module and place.module.layers() for place in actual.places):
        return Location()
    try:
        return Location(layer_notes=[_search(subject, actual, expected, observed, dtype)])
    except Exception as error:
        return Location(layer_notes=[Layer.SEARCH_FAILED(error=error)])


def _search(subject: Subject, actual: Batch, expected: Batch, observed: Array, dtype: DType | None) -> Message:
    taps = _Taps()
    batch = replace(subject.batch, tap=taps)
    long, short = shapes(call(batch).outputs), shapes(call(shortened(batch, subject.extra)).outputs)
    layouts = {}
    for name, axes in following_axes(batch, long, short).items():
        if len(axes) == 1 and long[name][axes[0]] == batch.length:
            layouts[name] = Layout.usual(len(long[name]), axes[0], has_rows=axes[0] > 0)

    picks = {Key(Kind.OUTPUT, name): observed[actual.real] for name in layouts}
    runs = (Run(replace(side, tap=taps, layouts=layouts), dtype, picks=picks) for side in (actual, expected))
    ours, theirs = (execute(run, picks) for run in runs)
    keys = [key for key in picks if key in ours and key in theirs and ours[key].shape == theirs[key].shape]
    if not keys:
        return Layer.NO_POSITIONS()

    # A real run in float32 shows a wrong formula by itself, without a record of each step of the other side.
    is_16_bit = actual.input_dtype.in_precision(dtype).eps > FLOAT32.eps
    agreement = Agreement.ROUNDING if is_16_bit else Agreement.ELEMENTS
    pair = Pair(ours, theirs, keys=keys, agreement=agreement, shifts_positions=True)
    failure = next(iter(compare(pair, subject.policy).wrong), None)
    if failure is None or failure.key is None:
        return Layer.AFTER_THE_LAST()
    return taps.blames[failure.key.name]
