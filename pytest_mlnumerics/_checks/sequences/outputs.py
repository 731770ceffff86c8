"""Finds out where each output of a function keeps its rows and its positions."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ..._core.dtypes import Array, widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Report, Stop, inconclusive
from ..._report.words.sequences import Untestable
from ..._report.words.skips import Part, Why
from ..._run.leaves import Leaf
from .arrangements import Extra, as_returned, call, first_row, full_mask, no_extra, one_segment
from .batch import Batch
from .layouts import LOSS, Factor, Layout, candidates

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# A call on this many positions shows which axes follow the length. Few other axes have this size.
SHORT_LENGTH = 7


def shortened(batch: Batch, extra: Extra) -> Batch:
    return replace(batch, arrange=functools.partial(first_row, _short_length(batch), extra))


def _short_length(batch: Batch) -> int:
    return min(SHORT_LENGTH, batch.length - 1)


def shapes(outputs: Mapping[str, Leaf]) -> Shapes:
    return {name: leaf.shape for name, leaf in outputs.items()}


def following_axes(batch: Batch, long: Shapes, short: Shapes) -> dict[str, list[int]]:
    """For each output, the axes that grow with the length. One with an axis that changes otherwise is left out."""
    following = {}
    for name, shape in long.items():
        if name not in short or len(short[name]) != len(shape):
            continue
        changed = [axis for axis, side in enumerate(shape) if side != short[name][axis]]
        if all(shape[axis] * _short_length(batch) == short[name][axis] * batch.length for axis in changed):
            following[name] = changed
    return following


def output_layouts(
    batch: Batch, extra: Extra, outputs: Mapping[str, Leaf], out_axis: int, report: Report, *, is_cut: bool
) -> dict[str, Layout]:
    """`outputs` are those of the first call. With `is_cut`, the check also calls f on fewer positions."""
    __tracebackhide__ = True
    short = attempt(call, shortened(batch, extra))
    following = (
        None if isinstance(short, Unsupported) else following_axes(batch, shapes(outputs), shapes(short.outputs))
    )
    rows, search = batch.rows if extra is no_extra else 1, _Search(batch, extra)

    layouts: dict[str, Layout | None] = {}
    for name, shape in shapes(outputs).items():
        # For a kernel that takes only whole blocks, any axis may be the one.
        axes = list(range(len(shape))) if following is None else following.get(name)
        axis = out_axis % len(shape) if -len(shape) <= out_axis < len(shape) else -1  # which is none of them
        fitting = [each for each in axes or range(len(shape)) if shape[each] % batch.length == 0]
        has_usual_rows = shape[:1] == (rows,) and axis != 0 if batch.has_rows else axis == 0
        if axes is None or not outputs[name].size or (following and len(axes) > 1 and is_cut):
            layouts[name] = None
        elif has_usual_rows and axis in axes and shape[axis] == batch.length and (not following or axes == [axis]):
            layouts[name] = Layout.usual(len(shape), axis, has_rows=batch.has_rows)
        elif following and axes:  # of two, as in a map of attention weights, the queries come first
            layouts[name] = search.best(name, [axis if axis in axes else axes[0]])
        else:
            layouts[name] = search.of_fixed_shape(name, fitting, out_axis=max(axis, 0), must_tell=not is_cut)

    unknown = [name for name, layout in layouts.items() if layout is None and outputs[name].size]
    if floating := [name for name in unknown if outputs[name].dtype.inexact]:
        raise Stop(inconclusive(Untestable.NO_KNOWN_AXES(name=floating[0], shape=outputs[floating[0]].shape)))
    if unknown:  # counts and lengths
        report.skip(Part.SOME_OUTPUTS(), Why.NO_POSITIONS(names=unknown))
    return {name: layout for name, layout in layouts.items() if layout is not None}


class _Search:
    """Changes single rows and positions, and sees where an output changes. It calls f only when it is asked."""

    def __init__(self, batch: Batch, extra: Extra) -> None:
        if extra is one_segment:  # its function takes one row
            batch = batch.with_rows(np.arange(1))
        elif extra is full_mask:  # it will get several rows, however many it was given
            batch = batch.with_rows(np.resize(np.arange(batch.rows), 3))
        self._batch = replace(batch, arrange=functools.partial(as_returned, extra))
        self._is_packed = extra is one_segment
        self._places = sorted({0, batch.length // 3, 2 * batch.length // 3, batch.length - 1})

    def best(self, name: str, axes: list[int]) -> Layout | None:
        """The layout in which the change of one position or of one row is the least spread out."""
        found = self._candidates(name, axes, self._batch.length)
        if len(found) < 2:
            return next(iter(found), None)
        return max(found, key=lambda layout: sum(map(_sharpness, self._profiles(name, layout))))

    def of_fixed_shape(self, name: str, axes: list[int], *, out_axis: int, must_tell: bool) -> Layout | None:
        """A loss, a pooled output, or one with a fixed number of positions. Only in the last does a change move."""
        batch, output = self._batch, self._outputs[name]
        if not output.shape or (output.size == 1 and batch.rows > 1):
            return LOSS if output.dtype.inexact else None

        found = [layout._replace(fixed_length=batch.length) for layout in self._candidates(name, axes, batch.length)]
        if moving := [layout for layout in found if self._moves_with_the_position(name, layout)]:
            return max(moving, key=lambda layout: sum(map(_sharpness, self._profiles(name, layout))))
        if must_tell and out_axis and output.shape[out_axis] == batch.length and len(output.shape) > 2:
            raise Stop(inconclusive(Untestable.POOLED_OR_NOT(name=name, axis=out_axis, length=batch.length)))

        if self._is_packed:  # the sequences lie on its first axis, or on the one after its row
            return Layout.usual(len(output.shape), None, has_rows=True) if 1 in output.shape[:2] else None
        pooled = self._candidates(name, [], None)
        if len(pooled) < 2:
            return next(iter(pooled), None)
        return max(pooled, key=lambda layout: _sharpness(self._profiles(name, layout)[-1]))

    def _candidates(self, name: str, axes: list[int], length: int | None) -> list[Layout]:
        """The usual one comes first, and so wins a tie."""
        shape, rows = self._outputs[name].shape, self._batch.rows
        found = candidates(shape, axes, rows if rows > 1 else None, length)
        if rows == 1 and self._batch.has_rows and shape[:1] == (1,):
            found = [layout._replace(rows=Factor(0)) for layout in found]
        return found

    def _moves_with_the_position(self, name: str, layout: Layout) -> bool:
        """Whether each change is largest at its own position, or begins or ends there."""
        profiles = self._profiles(name, layout)[:-1]
        begins = [np.argmax(profile > 1e-3 * profile.max()) for profile in profiles]
        ends = [np.flatnonzero(profile >= 1e-3 * profile.max())[-1] for profile in profiles]
        peaks = [profile.argmax() for profile in profiles]
        return any(np.array_equal(marks, self._places) for marks in (begins, ends, peaks))

    def _profiles(self, name: str, layout: Layout) -> list[Array]:
        """For each changed position, the change at each position. The last is that of each row, for a changed row."""
        batch = self._batch
        *by_position, by_row = (layout.arranged(each[name], batch.rows, batch.length) for each in self._changes)
        assert by_row is not None
        profiles = [np.moveaxis(each, 1, 0) for each in by_position if each is not None] + [by_row]
        return [profile.reshape(len(profile), -1).sum(axis=1) for profile in profiles]

    @functools.cached_property
    def _outputs(self) -> Mapping[str, Leaf]:
        return call(self._batch).outputs

    @functools.cached_property
    def _changes(self) -> list[dict[str, Array]]:
        batch = self._batch
        masks = [np.arange(batch.length) == place for place in self._places] + [np.arange(batch.rows)[:, None] == 0]
        others = batch.other_values(0, 1.0)
        changed = (attempt(call, batch.changed(np.broadcast_to(mask, batch.real.shape), others)) for mask in masks)
        return [sizes_of_changes(self._outputs, {} if isinstance(x, Unsupported) else x.outputs) for x in changed]


def sizes_of_changes(before: Mapping[str, Leaf], after: Mapping[str, Leaf]) -> dict[str, Array]:
    """Zero for an output that is gone, or has another shape."""
    sizes = {}
    for name, old in before.items():
        new = after[name] if name in after and after[name].shape == old.shape else old
        sizes[name] = np.nan_to_num(np.abs(widen(new.values) - widen(old.values)), posinf=0)
    return sizes


def _sharpness(profile: Sequence[float] | Array) -> float:
    """1 if all of a change lies in one place, and less the more it is spread."""
    shares = np.asarray(profile) / (np.sum(profile) or 1)
    return round(float(shares @ shares), 6)
