"""Some of a point's inputs, which finite differences move together, as one flat vector."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from ..._core.dtypes import FLOAT32, Array, DType
from ..._numerics.differences import Slopes, direction, step_sequence, typical_size
from ..._run.leaves import Leaf
from .point import Point, element_name, flat, joined
from .settings import Settings


class Inputs:
    def __init__(self, point: Point, indices: Sequence[int], settings: Settings) -> None:
        self.point, self.indices, self.settings = point, list(indices), settings
        self.values = joined([point.values[index] for index in indices])
        ends = itertools.accumulate((flat(point.values[index]).size for index in indices), initial=0)
        self.spans = dict(zip(indices, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))

    @functools.cached_property
    def dtype(self) -> DType:
        return max(map(self.point.dtype, self.indices), key=lambda dtype: dtype.eps)

    @property
    def leaves(self) -> list[Leaf]:
        return [self.point.program.inputs[index] for index in self.indices]

    def split(self, vector: Array) -> dict[int, Array]:
        return {index: vector[span] for index, span in self.spans.items()}

    def holder_of(self, position: int) -> tuple[Inputs, int]:
        """The one input that has an element, and the element's position in it."""
        index, span = next(pair for pair in self.spans.items() if position < pair[1].stop)
        return Inputs(self.point, [index], self.settings), position - span.start

    def element_name(self, position: int) -> str:
        holder, position = self.holder_of(position)
        return element_name(holder.leaves[0], position)

    def direction(self, signs: Array, *, relative: bool) -> Array:
        """Each input moves by its own size."""
        return joined(
            [
                direction(self.values[span], signs[span], self.point.dtype(index), relative=relative)
                for index, span in self.spans.items()
            ]
        )

    def moved(self, along: Array, step: float) -> Array:
        return self.point.moved(self.split(along), step)

    def slopes(self, along: Array, steps: Sequence[float] | None = None) -> Slopes:
        return self.point.slopes(self.split(along), steps or self.steps_for(along))

    def steps_for(self, along: Array) -> list[float]:
        """The caller's `eps` as the one step, and else a whole sequence."""
        moving = along != 0
        if self.settings.eps is not None:
            return [self.settings.eps / (typical_size(along[moving]) or 1.0)]
        reach = max(1.0, typical_size(self.values[moving]) / 2)
        return step_sequence(max(self.dtype.eps, min(self.point.eps, FLOAT32.eps)), along[moving], reach)
