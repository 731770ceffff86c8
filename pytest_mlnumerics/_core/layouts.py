"""Memory layouts, as strides into a flat buffer that any framework can view."""

from __future__ import annotations

import math
import mmap
import sys
from typing import NamedTuple

import numpy as np

from .dtypes import Array

LAYOUTS = ("contiguous", "transposed", "strided", "offset", "expanded", "channels_last")
_FAR, _ALIGNED = 1 << 31, 256
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it only from 3.13


class Layout(NamedTuple):
    """Counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def repeats(self) -> bool:
        """Whether it has less memory than elements, as an expanded tensor has, and so cannot hold distinct ones."""
        return self.span - self.offset < math.prod(self.shape)

    @property
    def span(self) -> int:
        """The length of a buffer that holds it."""
        return self.offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides, strict=True))

    def view(self, buffer: Array) -> Array:
        strides = [stride * buffer.itemsize for stride in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * buffer.itemsize, strides)

    def fill(self, values: Array) -> Array:
        """A new buffer whose view shows `values`. Where the layout repeats an element, the first one wins."""
        # Gaps hold a plausible wrong value, so that a kernel that reads them gets a wrong result.
        buffer = np.full(self.span, np.uint8(7).astype(values.dtype))
        first = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        self.view(buffer)[(*first, ...)] = values[(*first, ...)]
        return buffer


class FarLayout(Layout):
    """The last row lies over 2^31 elements from the first. As many lie before that, where a wrapped offset lands."""

    __slots__ = ()

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> FarLayout:
        strides = list(named_layout("contiguous", shape).strides)
        axis = next(axis for axis, side in enumerate(shape) if side > 1)
        apart = max(_FAR // (shape[axis] - 1) + 1, strides[axis])
        strides[axis] = apart + -apart % _ALIGNED
        return cls(shape, tuple(strides), _FAR)

    def fill(self, values: Array) -> Array:
        """Only the pages that hold an element take memory."""
        flags = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE} if sys.platform == "linux" else {}
        try:
            buffer = np.frombuffer(mmap.mmap(-1, self.span * values.itemsize, **flags), values.dtype)
        except OSError as error:  # as on Windows, under `ulimit -v`, or without overcommit
            raise MemoryError(f"no address space: {error}") from error
        self.view(buffer)[...] = values
        return buffer


def named_layout(name: str, shape: tuple[int, ...]) -> Layout:
    """The layout called `name`, or the contiguous one if `shape` has too few dimensions for it."""
    rank = len(shape)
    axes = list(range(rank))
    if name == "transposed" and rank >= 2:
        axes[-2:] = axes[-1], axes[-2]
    elif name == "channels_last" and rank in (4, 5):
        axes.append(axes.pop(1))
    sides = [max(side, 1) for side in shape]
    strides = [math.prod(sides[later] for later in axes[axes.index(axis) + 1 :]) for axis in range(rank)]
    if name == "strided":
        strides = [2 * stride for stride in strides]
    elif name == "expanded" and rank:
        strides[next((axis for axis in axes if shape[axis] > 1), 0)] = 0
    return Layout(shape, tuple(strides), 1 if name == "offset" else 0)
