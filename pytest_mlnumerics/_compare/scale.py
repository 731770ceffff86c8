"""The typical and the largest magnitude of an expected array, from which its default `atol` comes.

Both are found where the data lie, with only those operators that NumPy and torch share.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from .._backends.protocols import View
from .._core.blocks import SAMPLE, blocks

FILL = -9000.0  # masks fill with -1e4 or lower, and sometimes add that to a logit
_ENOUGH = 32


def typical_magnitude(view: View) -> float:
    """The lower median of the distinct live magnitudes, or 0 if nothing is live."""
    storage = view.storage
    live = _live(storage.computable(storage.take(view.data)), FILL)
    if len(live) >= (_ENOUGH if math.prod(view.shape) > SAMPLE else 1):
        return storage.distinct_median([live])
    # Share the sample out by count, so that a few crowded blocks weigh what they should.
    floor = _floor(view)
    stride = max(1, sum(map(len, _all_live(view, floor))) // SAMPLE)
    # `+ 0` copies, so that the blocks can be freed.
    return storage.distinct_median([part[::stride] + 0 for part in _all_live(view, floor)])


def largest_magnitude(view: View) -> float:
    """Over the whole array, since a sample would miss the diagonal of a large identity matrix."""
    return max((float(part.max()) for part in _all_live(view, _floor(view)) if len(part)), default=0.0)


def _floor(view: View) -> float:
    """Values at or below this are a mask's fill, unless nothing else is finite."""
    return FILL if any(((abs(part) < math.inf) & _above(part, FILL)).any() for part in _parts(view)) else -math.inf


def _parts(view: View) -> Iterator[Any]:
    for index in blocks(view.shape, 1 << (16 if view.device == "cpu" else 22)):
        yield view.storage.computable(view.data[(*index, ...)]).ravel()


def _all_live(view: View, floor: float) -> Iterator[Any]:
    return (_live(part, floor) for part in _parts(view))


def _above(values: Any, floor: float) -> Any:
    is_real = values.real.dtype == values.dtype
    return values > floor if is_real else (values.real > floor) | (values.imag != 0)


def _live(values: Any, floor: float) -> Any:
    magnitudes = abs(values)
    return magnitudes[_above(values, floor) & (magnitudes > 0) & (magnitudes < math.inf)]
