"""Finds the operation at which a NaN or an infinity began.

Each array that holds one carries the operations that may have made it. A fill of `-inf` is none of those, and a NaN
that is cleaned away takes its own with it. If several reach the result, reruns without them tell which matter.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import _backends
from .._backends.protocols import Flat
from .._backends.watching import Operation, Origins
from .._core.dtypes import Array
from .._core.keys import Key
from .._core.messages import Message
from .._report.words.locating import Origin
from .._run.leaves import Leaf
from .._run.runner import execute
from .._run.runs import Run
from .operands import cause_of

# With more candidates than this many reruns can tell apart, no place is named.
MAX_RERUNS = 6


class _Source(NamedTuple):
    """An operation that made a NaN or an infinity, or an argument that holds one."""

    place: Hashable  # the steps of a loop share one
    description: Message
    is_mask: bool = False  # an infinite argument, which is likely to be meant


def began_at(run: Run, key: Key, excused: Array | None = None) -> Message:
    """`key` names an output or a gradient, whose elements in `excused` are rightly not finite. This never raises."""
    try:
        return _Search(run if key.is_derivative else run.without_derivative(), key, excused).origin()
    except Exception as error:
        return Origin.TRACING_FAILED(error=error)


class _Search:
    def __init__(self, run: Run, key: Key, excused: Array | None) -> None:
        self._run, self._key, self._excused = run, key, excused
        self._sources: dict[int, _Source] = {}  # by the number of the operation. An input's number is negative
        self._input_numbers = range(-len(run.program.leaves), 0)
        self._healed: set[int] = set()  # the sources whose values a rerun makes finite

    def origin(self) -> Message:
        count, suspects = self._trace()
        if not count:
            return Origin.DOES_NOT_RECUR()
        numbers = sorted(suspects)
        numbers = [number for number in numbers if not self._sources[number].is_mask] or numbers
        if not numbers:
            return Origin.CONSTANT()

        by_place: dict[Hashable, list[int]] = {}
        for number in numbers:
            by_place.setdefault(self._sources[number].place, []).append(number)
        *earlier, last = by_place.values()
        for at_one_place in earlier[:MAX_RERUNS]:
            self._healed.update(at_one_place)
            if self._trace()[0] != count:
                return self._sources[at_one_place[0]].description
        if len(earlier) > MAX_RERUNS:
            return Origin.TOO_MANY(count=len(by_place))
        return self._sources[last[0]].description

    def _trace(self) -> tuple[int, Origins]:
        """The number of bad elements in the result, and where they may have begun."""
        program = self._run.program
        inputs = list(zip(self._input_numbers, program.leaves, strict=True))
        origins = [self._origins_of_input(number, leaf) for number, leaf in inputs]
        origins += [frozenset()] * len(self._run.vectors)
        values = [np.nan_to_num(leaf.values) if number in self._healed else leaf.values for number, leaf in inputs]

        layer_names: dict[int, str] = {}
        for place in program.places:
            if place.module:
                layer_names |= {id(layer): name for name, layer in place.module.layers().items()}
        suspects: set[int] = set()

        def interpreter(function: Flat, arrays: Sequence[Any]) -> list[Any]:
            trace = _backends.tracing(program.framework)
            [(array, reaching)] = trace(function, arrays, origins, self._observe, layer_names)
            suspects.update(reaching)
            return [array]

        run = replace(self._run, values=values[: len(program.inputs)])
        is_bad = ~np.isfinite(execute(run, [self._key], interpreter=interpreter)[self._key].values)
        if self._excused is not None:
            is_bad &= ~self._excused
        return int(np.count_nonzero(is_bad)), frozenset(suspects)

    def _origins_of_input(self, number: int, leaf: Leaf) -> Origins:
        if not leaf.dtype.inexact or np.isfinite(leaf.values).all():
            return frozenset()
        is_nan = np.isnan(leaf.values)
        index = list(map(int, np.argwhere(is_nan if is_nan.any() else np.isinf(leaf.values))[0]))
        description = Origin.ARGUMENT(name=leaf.name, value=leaf.values[tuple(index)], index=index)
        self._sources[number] = _Source(leaf.name, description, is_mask=not is_nan.any())
        return frozenset({number})

    def _observe(self, operation: Operation, inherited: Origins) -> tuple[Origins, bool]:
        is_new = _new_bad_elements(operation, inherited)
        if not is_new.any():
            return inherited, False
        if operation.number not in self._sources:
            self._sources[operation.number] = _source(operation, is_new, is_backward=self._key.is_derivative)
        return inherited | {operation.number}, operation.number in self._healed


def _source(operation: Operation, is_new: Array, *, is_backward: bool) -> _Source:
    site, name = operation.site, operation.within or operation.name
    parts = [
        site.line,
        name,
        "backward" if is_backward else "forward",
        site.layer and Origin.IN_LAYER(layer=site.layer),
    ]
    cause = cause_of(operation, is_new, is_backward=is_backward)
    return _Source((site, name), Origin.OPERATION(site=[part for part in parts if part], cause=cause))


def _new_bad_elements(operation: Operation, inherited: Origins) -> Array:
    """The elements that this operation made non-finite, and did not just pass on."""
    operands = [np.asarray(x) for x in operation.operands]
    is_nan: Array = np.isnan(operation.result)
    if is_nan.any() and not any(np.isnan(x).any() for x in operands if x.ndim or inherited):
        return is_nan
    return _from_finite(operation.result, operands)


def _from_finite(result: Array, operands: Sequence[Array]) -> Array:
    """The bad elements whose own operands are finite. If others are not, only an elementwise result has any."""
    fresh = ~np.isfinite(result)
    for operand in operands:
        if not np.isfinite(operand).all():
            is_aligned = operand.shape == result.shape and np.array_equal(fresh | ~np.isfinite(operand), fresh)
            fresh = fresh & np.isfinite(operand) if is_aligned else np.zeros(result.shape, bool)
    return np.asarray(fresh)
