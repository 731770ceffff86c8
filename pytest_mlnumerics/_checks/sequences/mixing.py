"""A function that mixes no positions passes every check here, and so does one whose positions lie on another axis."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..._core.dtypes import Array
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Stop, inconclusive
from ..._report.words.sequences import Untestable
from ..._report.words.skips import Part, Why
from ..._run.leaves import Leaf
from .arrangements import as_returned, call, one_segment
from .batch import Batch
from .outputs import sizes_of_changes
from .subject import Subject


def require_mixing(subject: Subject) -> None:
    """Note it if no position sees another, and stop if another axis is then the likelier one."""
    __tracebackhide__ = True
    batch = subject.batch.with_rows(np.arange(1)) if subject.extra is one_segment else subject.batch
    if not batch.layouts or any(layout.positions is None for layout in batch.layouts.values()):
        return  # a pooled output sees all positions
    changes = _Changes(replace(batch, arrange=functools.partial(as_returned, subject.extra)), subject.policy.seed)
    if changes.sees_other_positions():
        return

    first = batch.sequences[0]
    own_axis = batch.axes[first.name]
    for axis in range(len(first.shape) - 1):
        if axis != own_axis and changes.mixes_along(axis):
            raise Stop(inconclusive(Untestable.OTHER_AXIS(axis=own_axis, other=axis)))
    subject.report.skip(Part.MIXING(), Why.NO_POSITION_SEES_ANOTHER(axis=own_axis))


class _Changes:
    def __init__(self, batch: Batch, seed: int) -> None:
        self._batch, self._others = batch, batch.other_values(seed, 1.0)
        self._plain = {name: leaf for name, leaf in call(batch).outputs.items() if name in batch.layouts}

    def sees_other_positions(self) -> bool:
        batch = self._batch
        for half in _halves(batch.length):
            for changed in half, ~half:
                for name, is_changed in self._for(
                    batch.changed(np.broadcast_to(changed, batch.real.shape), self._others)
                ):
                    arranged = batch.layouts[name].arranged(is_changed, batch.rows, batch.length)
                    if arranged is not None and arranged[:, ~changed].any():
                        return True
        return False

    def mixes_along(self, axis: int) -> bool:
        """Whether some element of an output depends on both halves of the axis. That holds for any layout."""
        for half in _halves(self._batch.sequences[0].shape[axis]):
            first, second = (dict(self._for(self._changed_along(axis, where))) for where in (half, ~half))
            if any((first[name] & second[name]).any() for name in first):
                return True
        return False

    def _changed_along(self, axis: int, where: Array) -> Batch:
        values = {}
        for leaf in self._batch.sequences:
            if leaf.name in self._others and leaf.shape[axis:][:1] == where.shape:
                mask = where.reshape(-1, *[1] * (len(leaf.shape) - axis - 1))
                values[leaf.name] = np.where(mask, self._others[leaf.name], leaf.values)
        return self._batch.with_values(values)

    def _for(self, changed: Batch) -> Iterator[tuple[str, Array]]:
        """The elements of each output that differ from the plain ones."""
        results = attempt(call, changed)
        outputs: Mapping[str, Leaf] = {} if isinstance(results, Unsupported) else results.outputs
        return ((name, size > 0) for name, size in sizes_of_changes(self._plain, outputs).items())


def _halves(size: int) -> list[Array]:
    """Masks, of which some one tells any two places apart."""
    return [np.arange(size) >> bit & 1 == 0 for bit in range((size - 1).bit_length())]
