"""Where an output keeps its rows and its positions. They may lie on any axes, and share one with other sizes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from ..._core.dtypes import Array


class Factor(NamedTuple):
    """Rows or positions as a part of an axis, which has other parts if it was flattened."""

    axis: int
    inner: int = 1  # the size of the parts after it, without the other factor
    outer: int = 1  # and of those before it, up to the other factor


class Layout(NamedTuple):
    dimensions: int
    positions: Factor | None  # None for a pooled output, which has one value for each sequence
    rows: Factor | None  # None for an output of a function that takes one row
    rows_first: bool = True  # if both share an axis
    fixed_length: int | None = None  # if it has this many positions, however few it was given
    is_loss: bool = False  # one number for the whole call

    @classmethod
    def usual(cls, dimensions: int, axis: int | None, *, has_rows: bool) -> Layout:
        return cls(dimensions, None if axis is None else Factor(axis), Factor(0) if has_rows else None)

    def split(self, shape: tuple[int, ...], rows: int, length: int) -> tuple[list[int], int, int] | None:
        """A shape in which rows and positions have axes of their own, and those two axes. None if it does not fit."""
        factors = [(self.rows, rows, "rows"), (self.positions, length, "positions")]
        sides: list[int] = []
        places: dict[str, int] = {}
        for axis, side in enumerate(shape):
            start = len(sides)
            for factor, size, name in factors if self.rows_first else factors[::-1]:
                if factor is not None and factor.axis == axis:
                    sides += [factor.outer] * (factor.outer > 1)
                    places[name] = len(sides)
                    sides += [size] + [factor.inner] * (factor.inner > 1)
            if len(sides) == start:
                sides.append(side)
            elif math.prod(sides[start:]) != side:
                return None
        for factor, size, name in factors:
            if name not in places:
                if factor is not None or (name == "rows" and size > 1):
                    return None
                places[name] = len(sides)
                sides.append(1)
        return sides, places["rows"], places["positions"]

    def arranged(self, output: Any, rows: int, length: int) -> Any | None:
        """With rows on axis 0 and positions on axis 1. None if the output has no such shape."""
        for size in filter(None, [length, self.fixed_length] if output.ndim == self.dimensions else []):
            if (split := self.split(tuple(output.shape), rows, size)) is not None:
                sides, row_axis, position_axis = split
                others = [axis for axis in range(len(sides)) if axis not in (row_axis, position_axis)]
                return array_namespace(output).permute_dims(output.reshape(sides), (row_axis, position_axis, *others))
        return None

    def last_position(self, output: Any, rows: int) -> Any | None:
        """As `arranged`, for an output that has one position, with or without an axis for it."""
        assert self.positions is not None
        shape, axis = tuple(output.shape), self.positions.axis
        with_axis = output.reshape((*shape[:axis], 1, *shape[axis:]))
        found = (self.arranged(each, rows, 1) for each in (output, with_axis))
        return next((each for each in found if each is not None), None)


LOSS = Layout(0, None, None, is_loss=True)


def candidates(shape: tuple[int, ...], axes: list[int], rows: int | None, length: int | None) -> list[Layout]:
    """Each way in which a shape can hold that many rows and positions, with the positions on one of `axes`."""
    along_rows: list[Factor | None] = [None]
    if rows is not None:
        along_rows = [factor for axis, side in enumerate(shape) for factor in _factors(axis, side, rows)]
    if length is None:
        return [Layout(len(shape), None, factor) for factor in along_rows]

    found = []
    for positions in (factor for axis in axes for factor in _factors(axis, shape[axis], length)):
        for row in along_rows:
            if row is None or rows is None or row.axis != positions.axis:
                found.append(Layout(len(shape), positions, row))
            elif row.inner % (length * positions.inner) == 0:
                between = row.inner // (length * positions.inner)
                found.append(Layout(len(shape), positions._replace(outer=between), row._replace(inner=1)))
            elif positions.inner % (rows * row.inner) == 0:
                between = positions.inner // (rows * row.inner)
                found.append(Layout(len(shape), positions._replace(inner=1), row._replace(outer=between), False))
    return found


def _factors(axis: int, side: int, size: int) -> list[Factor]:
    rest = side // size if side and side % size == 0 else 0
    divisors: Array = np.flatnonzero(rest % np.arange(1, rest + 1) == 0) + 1
    return [Factor(axis, inner, rest // inner) for inner in divisors.tolist()]
