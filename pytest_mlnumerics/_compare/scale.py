"""The typical and the largest magnitude of an expected array, from which its default `atol` comes.

A mask's fill sets neither. It is known by its shape: a tight cluster, of either sign, far above all other values.
Both are found where the data lie, with only those operators that NumPy and torch share.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from .._backends.protocols import View
from .._core.blocks import SAMPLE, blocks
from .._core.dtypes import FLOAT32
from .._core.tolerances import RESIDUE_CAP

_GAP = 32  # between a fill and the largest other value. Logits up to 300 are that far from the smallest usual fill, 1e4
_COARSEST_STEP = 1 / 64  # two steps of bfloat16, by which rounding may spread a fill
_SMALL_SHARE, _SMALL_COUNT = 0.05, 3  # so many values far under the median are no accidents of cancellation
_ENOUGH = 32  # ordinary values in a sample, for a median within a factor of 2


def typical_magnitude(view: View, *, measured: bool = False) -> float:
    """The lower median of the distinct ordinary magnitudes (finite, nonzero and no mask value), or 0 if there is none.

    A lone cluster beside zeros may be a mask or a one-hot code. Unless rounding is `measured`, a small one is ordinary,
    and values that are small by nature cap the result.
    """
    storage = view.storage
    sizes = storage.sort([_nonzero(storage.computable(storage.take(view.data)))])
    # The sample may have missed a few ordinary values among very many zeros, and then among very many mask values.
    for _ in range(2 if math.prod(view.shape) > SAMPLE else 0):
        ordinary = _without_mask_values(sizes, least=2)
        if len(ordinary) >= _ENOUGH and not _is_tight(ordinary, 0.0):
            break
        masks = ordinary if len(ordinary) >= _ENOUGH else sizes[len(ordinary) :]
        limit = float(masks[0]) / _GAP if len(masks) else math.inf
        sizes = storage.sort([_gathered(view, limit), sizes[sizes >= limit]])
    ordinary = _without_mask_values(sizes, least=2)
    if not len(ordinary):
        return 0.0
    if _is_tight(ordinary, 0.0) and (measured or not _leaves_residue(float(ordinary[-1]))) and _has_zeros(view):
        return 0.0
    before_last = ordinary[:-1][ordinary[:-1] != ordinary[1:]]
    median = float(before_last[len(before_last) // 2] if len(before_last) else ordinary[0])
    small = max(int(len(ordinary) * _SMALL_SHARE), _SMALL_COUNT - 1)
    return median if measured or small >= len(ordinary) else min(median, _GAP * float(ordinary[small]))


def largest_magnitude(view: View) -> float:
    """Over the whole array, since a sample would miss the diagonal of a large identity matrix."""
    storage = view.storage
    sample = _nonzero(storage.computable(storage.take(view.data)))
    tops = [part[part.argmax() :][:1] + 0 for part in map(abs, _parts(view)) if len(part)]
    if not all(0 < float(top[0]) < math.inf for top in tops):  # picking out the others is slow
        tops = [part[part.argmax() :][:1] + 0 for part in _all_nonzero(view, math.inf) if len(part)]
    if not tops:
        return 0.0
    sizes = storage.sort([sample, *tops])
    ordinary, top = _without_mask_values(sizes, least=1), float(sizes[-1])
    # Ones beside the residue of their own rounding are no mask value.
    if len(ordinary) == len(sizes) or (float(ordinary[-1]) <= RESIDUE_CAP and _leaves_residue(top)):
        return top
    return max(float(part.max()) for part in _all_nonzero(view, float(sizes[len(ordinary)]) / 2) if len(part))


def _without_mask_values(sizes: Any, least: int) -> Any:
    """Sorted magnitudes, less each cluster of at least `least` at their top."""
    while len(sizes):
        rest = sizes[sizes < float(sizes[-1]) / _GAP]
        cluster = sizes[len(rest) :]
        if not len(rest) or len(cluster) < least:
            break
        if float(cluster[0]) < _GAP * float(rest[-1]) or not _is_tight(cluster, float(rest[-1])):
            break
        sizes = rest
    return sizes


def _is_tight(cluster: Any, added: float) -> bool:
    """Whether these are one value, or that and its double where two masks overlap, plus logits up to `added`."""
    top = float(cluster[-1])
    spread = 4 * added + top * _COARSEST_STEP
    return bool(((cluster >= top - spread) | (abs(cluster - top / 2) <= spread)).all())


def _leaves_residue(size: float) -> bool:
    """Whether float32 arithmetic on values of this size could leave only a residue where they cancel."""
    return size * FLOAT32.eps * _COARSEST_STEP <= RESIDUE_CAP


def _gathered(view: View, below: float) -> Any:
    """A sample of the nonzero magnitudes under `below`, shared out by count so that crowded blocks weigh more."""
    stride = max(1, sum(map(len, _all_nonzero(view, below))) // SAMPLE)
    return view.storage.sort([part[::stride] + 0 for part in _all_nonzero(view, below)])  # `+ 0` frees the block


def _has_zeros(view: View) -> bool:
    return any((part == 0).any() for part in _parts(view))


def _parts(view: View) -> Iterator[Any]:
    for index in blocks(view.shape, 1 << (16 if view.device == "cpu" else 22)):
        yield view.storage.computable(view.data[(*index, ...)]).ravel()


def _all_nonzero(view: View, below: float) -> Iterator[Any]:
    return (_nonzero(part, below) for part in _parts(view))


def _nonzero(values: Any, below: float = math.inf) -> Any:
    magnitudes = abs(values)
    return magnitudes[(magnitudes > 0) & (magnitudes < below)]
