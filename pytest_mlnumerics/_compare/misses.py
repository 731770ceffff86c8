"""Counts and locates the elements that miss their tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocols import View
from .._core.dtypes import Array
from .elements import Block, Rule, compared_blocks, distance, ulps_apart

_WORST = 5
_MAP = (8, 48)


class Miss(NamedTuple):
    severity: float
    position: int  # row-major
    actual: Any
    expected: Any
    distance: float
    times_tolerance: float
    ulps: float


@dataclass(frozen=True)
class Misses:
    """The map and the corners see the array as a matrix: its last axis across, all others down."""

    count: int
    non_finite: int  # the misses in which either side is NaN or infinite
    finite: int  # the pairs, missed or not, in which neither is
    nans: tuple[int, int]
    infinities: tuple[int, int]
    worst: tuple[Miss, ...]
    first: tuple[int, int]  # the lowest row, and the lowest column, with a miss
    density: Array


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def find_misses(actual: View, expected: View, rule: Rule, extra: Array | None = None) -> Misses:
    rows, columns = matrix_shape(expected.shape)
    counts = np.zeros((min(rows, _MAP[0]), min(columns, _MAP[1])), np.int64)
    row_edges, column_edges = (
        -(-np.arange(cells + 1) * side // cells) for cells, side in zip(counts.shape, (rows, columns), strict=True)
    )
    special = np.zeros((2, 2), np.int64)
    non_finite = finite = position = 0
    first = rows, columns
    worst: list[Miss] = []
    for block in compared_blocks(actual, expected, rule, extra):
        missed = block.error > block.allowed
        finite += missed.size if block.finite is None else int(block.finite.sum())
        if block.finite is not None:
            non_finite += int((missed & ~block.finite).sum())
            special += [[test(x).sum() for x in (block.actual, block.expected)] for test in (np.isnan, np.isinf)]
        if missed.any():
            worst = _keep_worst(worst, block, rule, position)
            matrix = missed.reshape(-1, missed.shape[-1])
            row, column = divmod(position, columns)
            first = (
                min(first[0], row + int(missed.argmax()) // matrix.shape[1]),
                min(first[1], column + int(matrix.any(axis=0).argmax())) if first[1] else 0,
            )
            _count_cells(counts, matrix, row_edges - row, column_edges - column)
        position += missed.size
    nans, infinities = ((int(left), int(right)) for left, right in special)
    density = counts / np.outer(np.diff(row_edges), np.diff(column_edges))
    return Misses(int(counts.sum()), non_finite, finite, nans, infinities, tuple(worst), first, density)


def _count_cells(counts: Array, matrix: Array, row_edges: Array, column_edges: Array) -> None:
    row_edges, column_edges = np.maximum(row_edges, 0), np.clip(column_edges, 0, matrix.shape[1])
    reached = column_edges[:-1] < column_edges[1:]
    for cell, (start, stop) in enumerate(zip(row_edges[:-1].tolist(), row_edges[1:].tolist(), strict=True)):
        if start < min(stop, len(matrix)):
            by_column = matrix[start:stop].view(np.uint8).sum(axis=0, dtype=np.uint16)  # a block is that small
            counts[cell, reached] += np.add.reduceat(by_column, column_edges[:-1][reached], dtype=np.int64)


def _keep_worst(worst: list[Miss], block: Block, rule: Rule, start: int) -> list[Miss]:
    error, allowed = block.error.ravel(), block.allowed.ravel()
    severity = error if rule.is_exact else error / allowed
    to_beat = worst[-1].severity if len(worst) == _WORST else 0
    candidates = np.flatnonzero(severity > to_beat)
    candidates = candidates[error[candidates] > allowed[candidates]]
    if not candidates.size:
        return worst
    chosen = candidates[np.argsort(-severity[candidates], kind="stable")[:_WORST]]
    actual, expected = block.actual.ravel()[chosen], block.expected.ravel()[chosen]
    columns = (
        severity[chosen],
        chosen + start,
        actual,
        expected,
        distance(actual, expected),
        error[chosen] / allowed[chosen],
        ulps_apart(actual, expected, rule.dtype),
    )
    found = [Miss(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
    return sorted(worst + found, key=lambda miss: -miss.severity)[:_WORST]
