"""A sampler's results as batches of numbers, and the parts of a result over which they are counted."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array, DType, as_dtype

MOST_ELEMENTS = 1 << 20  # of all results of a call. Each has some dozens of counters


class Part(NamedTuple):
    """One way to group a result's elements: all together, by row, by column, or each by itself."""

    shape: tuple[int, ...]  # that of the result, with 1 for each axis that is summed
    axes: tuple[int, ...]  # those that are summed


@dataclass(frozen=True)
class Output:
    """One array that the sampler returns."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    start: int  # its first column in a batch

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, batch: Array) -> Array:
        return batch[:, self.start : self.start + self.size]

    def parts(self) -> Iterator[Part]:
        """The whole comes first. A part that groups the elements as an earlier one does is left out."""
        axes, seen = tuple(range(len(self.shape))), set()
        for summed in axes, axes[-1:], axes[:-1], ():
            shape = tuple(1 if axis in summed else side for axis, side in enumerate(self.shape))
            if shape not in seen:
                seen.add(shape)
                yield Part(shape, summed)

    def sums(self, counts: Array, part: Part) -> Array:
        """The last axis of `counts` is the flat result. That of the sums is the groups of `part`."""
        leading = counts.shape[:-1]
        if part.shape == self.shape:
            return counts
        axes = tuple(len(leading) + axis for axis in part.axes)
        sums: Array = counts.reshape(*leading, *self.shape).sum(axes, dtype=np.promote_types(counts.dtype, np.int32))
        return sums.reshape(*leading, -1)

    def place(self, group: int, part: Part | None = None) -> str:
        """As an index, such as `output[3, :]`. Without a part, `group` is an element."""
        shape, summed = part or (self.shape, ())
        if len(summed) == len(shape):
            return self.name
        index = np.unravel_index(group, shape)
        return f"{self.name}[{', '.join(':' if axis in summed else str(at) for axis, at in enumerate(index))}]"


class Draws:
    """Gives the results of a sampler's calls, one call to a row, in float64."""

    def __init__(self, call: Callable[[], dict[str, Array]], name: str) -> None:
        """The first call only shows the results' shapes."""
        __tracebackhide__ = True
        self._call, self._name = call, name
        self.outputs: list[Output] = []
        self.size = 0
        for key, values in call().items():
            if (dtype := as_dtype(values.dtype)).is_complex:
                raise TypeError(f"{key} of {name} is complex; return its real and imaginary parts")
            self.outputs.append(Output(key, values.shape, dtype, self.size))
            self.size += values.size
        self._shapes = {output.name: output.shape for output in self.outputs}
        self.outputs = [output for output in self.outputs if output.size]
        if not self.size:
            raise ValueError(f"{name} returns no numbers")
        if self.size > MOST_ELEMENTS:
            raise ValueError(f"{name} returns {self.size:,} elements, and the limit is {MOST_ELEMENTS:,}; pass less")
        self._first: Array | None = None
        self.has_varied = False
        self.has_nan = False

    def batch(self, calls: int) -> Array:
        __tracebackhide__ = True
        batch = np.empty((calls, self.size))
        for row in batch:
            results = self._call()
            if (shapes := {name: values.shape for name, values in results.items()}) != self._shapes:
                raise ValueError(f"{self._name} must return one shape, and returns {self._shapes} and then {shapes}")
            for output in self.outputs:
                row[output.start : output.start + output.size] = results[output.name].reshape(-1)
        if self._first is None:
            self._first = batch[0].copy()
        if not self.has_varied:
            self.has_varied = not all(np.array_equal(row, self._first, equal_nan=True) for row in batch)
        self.has_nan |= bool(np.isnan(batch).any())
        return batch

    def place(self, column: int) -> str:
        output = next(output for output in reversed(self.outputs) if output.start <= column)
        return output.place(column - output.start)


def typical_sizes(values: Array) -> Array:
    """For each element, the median of its finite magnitudes in a batch."""
    sizes: Array = np.median(np.nan_to_num(np.abs(values), posinf=0), axis=0)
    return sizes
