"""The ways in which a batch is handed to the user's function: whole, padded, row by row, packed, or in chunks."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from ..._core.dtypes import Array
from ..._core.exceptions import Unsupported, attempt, call_user
from ..._run.program import Bound
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run
from .batch import Arrays, Batch, taken
from .layouts import Layout

STATE = "the state"  # the key among the keyword arguments under which a step's first state is kept
Extra = Callable[[int], Sequence[Array]]  # from the length of a lone row to the arguments that go with it


class WrongShape(ValueError):
    """An output lacks the rows or the positions of the call that gave it."""


class Drafts(enum.Enum):
    """How a step is fed the positions that are then rewound."""

    APART = enum.auto()
    IN_THE_CHUNK = enum.auto()  # after the real ones, as when speculative decoding accepts only a part


def no_extra(length: int) -> list[Array]:
    return []


def full_mask(length: int) -> list[Array]:
    return [np.ones((1, length), bool)]


def one_segment(length: int) -> list[Array]:
    return [np.array([0, length], np.int32)]


def first_row(length: int, extra: Extra, batch: Batch, bound: Bound) -> Arrays:
    """The outputs as the function returns them, which show what axes they have. Without `extra`, for all rows."""
    rows = None if extra is no_extra else 0
    positions = np.arange(length)
    return batch.call(_stateless(bound), lambda x, axis: _part(x, axis, positions, rows), *extra(length), row=rows)


def as_returned(extra: Extra, batch: Batch, bound: Bound) -> Arrays:
    """The same for all rows and positions."""
    added = [np.ones(batch.real.shape, bool)] if extra is full_mask else extra(batch.length)
    return batch.call(_stateless(bound), lambda x, _: x, *added)


def whole(batch: Batch, bound: Bound) -> Arrays:
    return _real_entries(batch, batch.call(_stateless(bound), lambda x, _: x), batch.real)


def padded(batch: Batch, bound: Bound) -> Arrays:
    return _real_entries(batch, batch.call(bound, lambda x, _: x, batch.real), batch.real)


def row_by_row(extra: Extra, batch: Batch, bound: Bound) -> Arrays:
    def alone(row: int) -> Arrays:
        positions = np.flatnonzero(batch.real[row])
        outputs = batch.call(bound, lambda x, axis: _part(x, axis, positions, row), *extra(positions.size), row=row)
        return _real_entries(batch, outputs, np.ones((1, positions.size), bool))

    return _joined([alone(row) for row in range(batch.rows)], lambda _: 0)


def packed(batch: Batch, bound: Bound) -> Arrays:
    def pack(x: Any, axis: int) -> Any:
        parts = [_part(x, axis, np.flatnonzero(real), row) for row, real in enumerate(batch.real)]
        return array_namespace(x).concat(parts, axis=axis)

    offsets = np.cumsum([0, *batch.real.sum(axis=1)], dtype=np.int32)
    return _real_entries(batch, batch.call(bound, pack, offsets), np.ones((1, offsets[-1]), bool), batch.rows)


def chunked(sizes: Sequence[int], drafts: Drafts | None, batch: Batch, bound: Bound) -> Arrays:
    """Where `batch.real` marks only the last position of each chunk, a step may return only that one."""
    state, step, parts = bound.kwargs[STATE], bound.held[0], []

    def feed(positions: Array) -> Any:
        nonlocal state
        chunk = batch.cut(_stateless(bound), lambda x, axis: _part(x, axis, positions, None))
        returned = call_user(step, state, *chunk.args, **chunk.kwargs)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"step must return (state, output), not {type(returned).__name__}")
        state, output = returned
        return output if batch.select is None else call_user(batch.select, output)

    def rewind(count: int) -> None:
        nonlocal state
        had_state, state = state is not None, call_user(bound.held[1], state, count)
        if had_state and state is None:
            raise TypeError("rewind must return the state, even if it changes that in place")

    for index, (start, end) in enumerate(itertools.pairwise(itertools.accumulate([0, *sizes]))):
        # Other values, which are valid ones: those of the positions half a sequence away.
        draft_sizes = list(sizes[index + 1 : index + 2 + index % 3]) if drafts else []
        draft = (np.arange(end, end + sum(draft_sizes)) + batch.length // 2) % batch.length
        attached = draft if drafts is Drafts.IN_THE_CHUNK else draft[:0]

        outputs = batch.tapped(bound, functools.partial(feed, np.concatenate([np.arange(start, end), attached])))
        real = np.pad(batch.real[:, start:end], [(0, 0), (0, attached.size)])
        # A step may return a view of a buffer that the next one overwrites.
        parts.append({name: _by_row(y, batch.rows) for name, y in _real_entries(batch, outputs, real).items()})
        if draft.size:
            for part in np.split(draft, np.cumsum(draft_sizes)[:-1]) if drafts is Drafts.APART else ():
                feed(part)
            rewind(draft.size)
    joined = _joined(parts, lambda name: None if batch.is_pooled(name) else 1)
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
    return taken(x if row is None else taken(x, 0, np.array([row])), axis, positions)


def _real_entries(batch: Batch, outputs: Arrays, real: Array, sequences: int | None = None) -> Arrays:
    """`real` marks the rows and positions of the call that gave `outputs`, which held so many `sequences`."""
    entries = {}
    for name, layout in batch.layouts.items():
        found = _entries(layout, outputs[name], real, sequences) if name in outputs else None
        if found is not None:
            entries[name] = found
        elif batch.tap is None:  # a layer that does not fit is only left out of the search
            wanted = f"one value for each of {sequences or len(real)} sequences"
            if layout.positions is not None:
                wanted = f"those positions on axis {layout.positions.axis}"
            raise WrongShape(
                f"for {len(real)} rows of length {real.shape[1]}, {name} is"
                f" {f'of shape {tuple(outputs[name].shape)}' if name in outputs else 'missing'}, and should have"
                f" {'one value' if layout.is_loss else wanted}."
                " Return only the results for the positions that were given, or select them with outputs="
            )
    return entries


def _entries(layout: Layout, output: Any, real: Array, sequences: int | None) -> Any | None:
    """None if the output has no shape that fits the call."""
    shape = tuple(output.shape)
    if layout.is_loss:
        return output.reshape(1) if math.prod(shape) == 1 else None
    if layout.positions is None and sequences:  # they are packed into one row
        return output.reshape(sequences, -1) if sequences in shape[:2] else None
    if layout.positions is None:
        arranged = output if len(real) == 1 else layout.arranged(output, len(real), 1)
        return None if arranged is None else arranged.reshape(len(real), -1)

    rows, positions = np.nonzero(real)
    if (arranged := layout.arranged(output, *real.shape)) is not None:
        return taken(arranged, 0, rows, positions)
    if (positions == real.shape[1] - 1).all() and (last := layout.last_position(output, len(real))) is not None:
        return taken(last, 0, rows, 0 * positions)
    return None


def _joined(parts: Sequence[Arrays], axis_of: Callable[[str], int | None]) -> Arrays:
    """Where there is no axis, the last part stands for all."""
    joined = {}
    for name in (name for name in parts[0] if all(name in part for part in parts)):
        arrays, axis = [part[name] for part in parts], axis_of(name)
        joined[name] = arrays[-1] if axis is None else array_namespace(*arrays).concat(arrays, axis=axis)
    return joined
