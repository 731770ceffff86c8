"""The test of precision: a result's RMS error, its largest error and each row's RMS error, beside the reference's."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import Array, widen
from .._run.leaves import Leaf

# A row's error varies more than the whole result's, so it may be this many times `factor` of the reference's.
ROW_FACTOR = 2
# A shorter row's RMS error is mostly luck, so each of its elements counts as a row.
SHORTEST_ROW = 8
# It takes this many runs to tell how often a row is struck by a rare event, such as a ReLU that flips.
RUNS_FOR_A_RATE = 8
# The report of a failure looks at this many rows.
ROWS_IN_A_REPORT = 16


class Floor(NamedTuple):
    """The error that needs no explanation is `rtol * |truth| + atol`."""

    rtol: float
    atol: float


class Floors(NamedTuple):
    whole: Floor
    row: Floor
    element: Floor  # in place of `row`, where each element counts as one


class Loss(NamedTuple):
    kind: str  # the error that is furthest past its limit: "rms", "largest" or "row"
    multiple: float  # how many times the expected side's it is
    share_of_limit: float


class _Errors(NamedTuple):
    rms: float
    largest: float
    rows: Array  # the RMS of each


class Whole:
    """Its limits grow with each run of the expected side. All sizes are in units of the largest true value."""

    def __init__(self, actual: Leaf, truth: Leaf, ignored: Any, largest: float, floors: Floors, factor: float) -> None:
        """`truth` is flat. `ignored` marks infinities, NaNs, a mask's fill and allowed outliers."""
        self._actual, self._truth, self._ignored = actual, truth, ignored
        self._unit, self._factor = largest or 1.0, factor
        self._row_length = _row_length(actual.shape)

        self._own = self._errors_of(actual)
        sizes = self._summary(abs(truth.data))
        row = floors.row if self._row_length > 1 else floors.element
        self._floor = _Errors(
            floors.whole.rtol * sizes.rms + floors.whole.atol / self._unit,
            floors.whole.rtol * sizes.largest + floors.whole.atol / self._unit,
            row.rtol * sizes.rows + row.atol / self._unit,
        )
        self._theirs = _Errors(0.0, 0.0, np.zeros_like(sizes.rows))  # the largest of each so far
        self._second_largest_rows = self._theirs.rows
        self.loss: Loss | None = None
        self.is_waived = False
        self._runs = 0
        self._breadth: int | None = None

    def add(self, run: Leaf) -> None:
        errors, theirs = self._errors_of(run), self._theirs
        self._second_largest_rows = np.maximum(self._second_largest_rows, np.minimum(theirs.rows, errors.rows))
        rows = np.maximum(theirs.rows, errors.rows)
        self._theirs = _Errors(max(theirs.rms, errors.rms), max(theirs.largest, errors.largest), rows)
        self._runs += 1

    @property
    def largest_allowed(self) -> float:
        return self._limits().largest * self._unit

    def used(self) -> float:
        """The largest share of a limit that the result takes."""
        return 0.0 if self.is_waived else self._share(self._own, with_rows=bool(self.rows_over().size))

    def used_by(self, other: Leaf) -> float:
        return self._share(self._errors_of(other), with_rows=True)

    def rows_over(self) -> Array:
        """Those that miss their limit, unless they are no more than rare events explain."""
        limits = self._limits().rows
        over = np.flatnonzero(self._own.rows > limits)
        if self.is_waived or over.size <= self._struck_rows():
            return over[:0]
        return over[np.argsort(limits[over] / self._own.rows[over])]

    def misses(self) -> int:
        """It is large only if many elements are at fault. A few may be a rare event that a later sample shows."""
        if self.is_waived:
            return 0
        limits = self._limits()
        count = self.rows_over().size + (self._own.largest > limits.largest)
        if self._own.rms > limits.rms:
            if self._breadth is None:
                self._breadth = int((self._distances(self._actual) > self._own.rms * self._unit / 2).sum())
            count += self._breadth
        return int(count)

    def note_loss(self) -> None:
        """Keep how the result misses now, since later samples may round more than the expected side does."""
        own, theirs, limits = self._own, self._theirs, self._limits()
        found = {"rms": (own.rms, theirs.rms, limits.rms), "largest": (own.largest, theirs.largest, limits.largest)}
        if own.rms <= limits.rms and (rows := self.rows_over()).size:
            found["row"] = own.rows[rows[0]], theirs.rows[rows[0]], limits.rows[rows[0]]
        kind = "rms" if own.rms > limits.rms else max(found, key=lambda kind: _ratio(found[kind][0], found[kind][2]))
        self.loss = Loss(kind, _ratio(found[kind][0], found[kind][1]), self.used())

    def truth_like(self, result: Leaf) -> Leaf:
        return replace(self._truth, data=self._truth.data.reshape(result.shape))

    def elements_of(self, rows: Array) -> tuple[Array, Array, Array]:
        """The positions, the true values and the errors of the first few of some rows."""
        rows = np.sort(rows if self._row_length == 1 else rows[:ROWS_IN_A_REPORT])
        positions = (rows[:, None] * self._row_length + np.arange(self._row_length)).reshape(-1)
        truth = widen(self._truth.take(positions))
        return positions, truth, np.abs(widen(self._actual.take(positions)) - truth)

    def _limits(self) -> _Errors:
        floor, theirs = self._floor, self._theirs
        rms, largest = max(floor.rms, self._factor * theirs.rms), max(floor.largest, self._factor * theirs.largest)
        return _Errors(rms, largest, self._row_limits(theirs.rows))

    def _row_limits(self, theirs: Array) -> Array:
        if self._row_length == 1:  # another method has its worst luck at other elements
            theirs = np.maximum(theirs, np.median(theirs))
        limits: Array = np.maximum(self._floor.rows, ROW_FACTOR * self._factor * theirs)
        return limits

    def _struck_rows(self) -> float:
        """How many rows a right result may have over their limits.

        Each row that just one run took past the limit of all the others would have failed that run. So their number,
        divided by the runs, is what a further run must expect (Good and Turing). Its standard error is its root.
        """
        if self._runs < RUNS_FOR_A_RATE:
            return 0
        rate = np.count_nonzero(self._theirs.rows > self._row_limits(self._second_largest_rows)) / self._runs
        return float(rate + 3 * math.sqrt(rate))

    def _share(self, errors: _Errors, *, with_rows: bool) -> float:
        limits = self._limits()
        shares = [_ratio(errors.rms, limits.rms), _ratio(errors.largest, limits.largest)]
        if with_rows and errors.rows.any():
            shares.append(float(np.nanmax(errors.rows / limits.rows)))
        return max(shares)

    def _errors_of(self, result: Leaf) -> _Errors:
        return self._summary(self._distances(result))

    def _distances(self, result: Leaf) -> Any:
        """A run's elements that are not finite show nothing."""
        truth = self._truth
        result = result.beside(truth)
        distances = abs(replace(result, dtype=truth.dtype).computable().reshape(-1) - truth.data)
        return distances if math.isfinite(distances.max()) else truth.storage.xp.nan_to_num(distances, nan=0, posinf=0)

    def _summary(self, sizes: Any) -> _Errors:
        """It may change `sizes`."""
        if self._ignored is not None:
            sizes[self._ignored] = 0
        sizes /= self._unit
        rows = self._truth.storage.row_norms(sizes.reshape(-1, self._row_length)) / math.sqrt(self._row_length)
        return _Errors(float(np.sqrt(np.mean(rows**2))), float(sizes.max()), rows)


def _row_length(shape: tuple[int, ...]) -> int:
    """That of the last axis, or of as many last axes as make a row."""
    for axis in reversed(range(1, len(shape))):
        if (length := math.prod(shape[axis:])) >= SHORTEST_ROW:
            return length
    return 1


def _ratio(error: float, limit: float) -> float:
    if not error:
        return 0.0
    return float(error / limit) if limit else math.inf
