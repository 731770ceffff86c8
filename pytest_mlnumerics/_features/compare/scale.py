"""The typical and the largest magnitude of an expected array, from which its default `atol` comes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..._backends.protocols import View
from ..._core.blocks import SAMPLE, blocks, sample_positions
from ..._core.dtypes import Array, widen

FILL = -9000.0  # masks fill with -1e4 or lower, and sometimes add that to a logit
_ENOUGH = 32


def typical_magnitude(view: View) -> float:
    """The lower median of the distinct live magnitudes, or 0 if nothing is live."""
    size = math.prod(view.shape)
    if size <= SAMPLE:
        sample = widen(view.storage.host(view.data)).ravel()
    else:
        sample = widen(view.storage.take(view.data, sample_positions(size)))
    live = _live(sample, FILL)
    if not live.size or (size > SAMPLE and live.size < _ENOUGH):
        # Share the sample out by count, so that a few crowded blocks weigh what they should.
        floor = _floor(view)
        stride = max(1, sum(part.size for part in _all_live(view, floor)) // SAMPLE)
        live = np.concatenate([part[::stride].copy() for part in _all_live(view, floor)])
    if not live.size:
        return 0.0
    live.sort()
    distinct = np.append(live[:-1][live[:-1] != live[1:]], live[-1])
    return float(distinct[(distinct.size - 1) // 2])


def largest_magnitude(view: View) -> float:
    """Over the whole array, since a sample would miss the diagonal of a large identity matrix."""
    return max(float(part.max(initial=0)) for part in _all_live(view, _floor(view)))


def _floor(view: View) -> float:
    """Values at or below this are a mask's fill, unless nothing else is finite."""
    return FILL if any((np.isfinite(part) & _above(part, FILL)).any() for part in _parts(view)) else -math.inf


def _parts(view: View) -> Iterator[Array]:
    for index in blocks(view.shape, 1 << 16):
        yield widen(view.storage.host(view.data[(*index, ...)])).ravel()


def _all_live(view: View, floor: float) -> Iterator[Array]:
    return (_live(part, floor) for part in _parts(view))


def _above(values: Array, floor: float) -> Array:
    return (values.real > floor) | (values.imag != 0) if values.dtype.kind == "c" else values > floor


def _live(values: Array, floor: float) -> Array:
    magnitudes = np.abs(values)
    live: Array = magnitudes[_above(values, floor) & (magnitudes > 0) & (magnitudes < math.inf)]
    return live
