"""The ways in which a batch is handed to the user's function: whole, padded, row by row, packed, or in chunks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from ..._core.dtypes import Array
from ..._core.exceptions import Unsupported, attempt, call_user
from ..._run.program import Bound
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run
from .batch import Arrays, Batch

STATE = "the state"  # the key among the keyword arguments under which a step's first state is kept
Extra = Callable[[int], Sequence[Array]]  # from the length of a lone row to the arguments that go with it


class WrongShape(ValueError):
    """An output lacks the rows or the positions of the call that gave it."""


def no_extra(length: int) -> list[Array]:
    return []


def full_mask(length: int) -> list[Array]:
    return [np.ones((1, length), bool)]


def one_segment(length: int) -> list[Array]:
    return [np.array([0, length], np.int32)]


def first_row(length: int, extra: Extra, batch: Batch, bound: Bound) -> Arrays:
    """The outputs as the function returns them, which show what axes they have. Without `extra`, for all rows."""
    rows = None if extra is no_extra else 0
    return batch.call(_stateless(bound), lambda x, axis: _part(x, axis, np.arange(length), rows), *extra(length))


def whole(batch: Batch, bound: Bound) -> Arrays:
    return _real_entries(batch, batch.call(_stateless(bound), lambda x, _: x), batch.real)


def padded(batch: Batch, bound: Bound) -> Arrays:
    return _real_entries(batch, batch.call(bound, lambda x, _: x, batch.real), batch.real)


def row_by_row(extra: Extra, batch: Batch, bound: Bound) -> Arrays:
    def alone(row: int) -> Arrays:
        positions = np.flatnonzero(batch.real[row])
        outputs = batch.call(bound, lambda x, axis: _part(x, axis, positions, row), *extra(positions.size))
        return _real_entries(batch, outputs, np.ones((1, positions.size), bool))

    return _joined([alone(row) for row in range(batch.rows)], lambda _: 0)


def packed(batch: Batch, bound: Bound) -> Arrays:
    def pack(x: Any, axis: int) -> Any:
        parts = [_part(x, axis, np.flatnonzero(real), row) for row, real in enumerate(batch.real)]
        return array_namespace(x).concat(parts, axis=axis)

    offsets = np.cumsum([0, *batch.real.sum(axis=1)], dtype=np.int32)
    return _real_entries(batch, batch.call(bound, pack, offsets), np.ones((1, offsets[-1]), bool), batch.rows)


def chunked(sizes: Sequence[int], batch: Batch, bound: Bound) -> Arrays:
    state, step, parts = bound.kwargs[STATE], bound.held[0], []

    def run(start: int, end: int) -> Any:
        nonlocal state
        chunk = batch.cut(_stateless(bound), lambda x, axis: _part(x, axis, np.arange(start, end), None))
        returned = call_user(step, state, *chunk.args, **chunk.kwargs)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"step must return (state, output), not {type(returned).__name__}")
        state, output = returned
        return output if batch.select is None else call_user(batch.select, output)

    for start, end in itertools.pairwise(itertools.accumulate([0, *sizes])):
        outputs = batch.tapped(bound, lambda start=start, end=end: run(start, end))  # type: ignore[misc]
        # A step may return a view of a buffer that the next one overwrites.
        entries = _real_entries(batch, outputs, np.ones((batch.rows, end - start), bool))
        parts.append({name: _by_row(y, batch.rows) for name, y in entries.items()})
    joined = _joined(parts, lambda name: None if batch.out_axes[name] is None else 1)
    return {name: y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]) for name, y in joined.items()}


def call(batch: Batch) -> Results:
    __tracebackhide__ = True
    return execute(Run(batch, mode=Mode.AS_GIVEN))


def takes(batch: Batch) -> bool:
    """Whether f works on this number of rows. An argument that is no sequence may fix it."""
    try:
        return not isinstance(attempt(call, batch), Unsupported)
    except WrongShape:
        return False


def _by_row(entries: Any, rows: int) -> Any:
    return entries.reshape(rows, entries.shape[0] // rows, *entries.shape[1:])


def _stateless(bound: Bound) -> Bound:
    return bound._replace(kwargs={key: x for key, x in bound.kwargs.items() if key != STATE})


def _part(x: Any, axis: int, positions: Array, row: int | None) -> Any:
    """Indexing with an array makes a contiguous copy, which a kernel may rely on."""
    return (x if row is None else x[row : row + 1])[(slice(None),) * axis + (positions,)]


def _real_entries(batch: Batch, outputs: Arrays, real: Array, sequences: int | None = None) -> Arrays:
    """`real` marks the rows and positions of the call that gave `outputs`, which held so many `sequences`."""
    (rows, positions), count, entries = np.nonzero(real), sequences or len(real), {}
    for name, axis in batch.out_axes.items():
        shape = tuple(outputs[name].shape) if name in outputs else None
        if shape is not None and axis is None and count in shape[:2] + (1,) * (count == 1):
            entries[name] = outputs[name].reshape(count, -1)
        elif shape and axis == 0 and shape[0] == real.size:
            entries[name] = outputs[name][positions]
        elif shape and axis and len(shape) > axis and (shape[0], shape[axis]) == real.shape:
            entries[name] = outputs[name][(rows, *[slice(None)] * (axis - 1), positions)]
        elif batch.tap is None:  # a layer that does not fit is only left out of the search
            wanted = f"one value for each of {count} sequences" if axis is None else f"those positions on axis {axis}"
            raise WrongShape(
                f"for {len(real)} rows of length {real.shape[1]}, {name} is"
                f" {'missing' if shape is None else f'of shape {shape}'}, and should have {wanted}."
                " Return only the results for the positions that were given, or select them with outputs="
            )
    return entries


def _joined(parts: Sequence[Arrays], axis_of: Callable[[str], int | None]) -> Arrays:
    """Where there is no axis, the last part stands for all."""
    joined = {}
    for name in (name for name in parts[0] if all(name in part for part in parts)):
        arrays, axis = [part[name] for part in parts], axis_of(name)
        joined[name] = arrays[-1] if axis is None else array_namespace(*arrays).concat(arrays, axis=axis)
    return joined
