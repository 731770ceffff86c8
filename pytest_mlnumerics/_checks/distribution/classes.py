"""Tests a result of indices against the probabilities of its classes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._backends import NUMPY, owner
from ..._core.dtypes import FLOAT16, FLOAT32, Array, DType, as_dtype, coarser
from ..._core.findings import Bar
from ..._core.messages import Message
from ..._numerics.chernoff import evidence_of_too_few, evidence_of_too_many
from ..._report.words.distribution import Frequency, Outcome
from .draws import Output
from .evidence import Family, Shares, Suspicion
from .quantiles import Quantiles

_LEAST_ERROR = 1e-4  # relative, of a probability. A softmax over a large vocabulary in float32 loses that much
_CLASSES_SHOWN = 6


@dataclass(frozen=True)
class Probabilities:
    """Each true probability lies within `p * (1 +- error) +- underflow`."""

    rows: Array  # a matrix in float64, whose rows add up to one
    shape: tuple[int, ...]  # of the rows, as they were given
    error: float
    underflow: float

    @classmethod
    def of(cls, expected: Any) -> Probabilities:
        given = (owner(expected) or NUMPY).to_numpy(expected if owner(expected) else np.asarray(expected, float))
        if as_dtype(given.dtype).is_complex or not given.shape or not given.size:
            raise ValueError(f"expected must have real probabilities along its last axis, and has shape {given.shape}")
        rows = given.astype(float, order="C").reshape(-1, given.shape[-1])
        advice = "If these are logits or weights, pass their softmax, or divide them by their sum"
        if np.isnan(rows).any():
            raise ValueError("expected has probabilities that are NaN")
        if (rows < 0).any():
            raise ValueError(f"expected has negative probabilities, down to {rows.min():.4g}. {advice}")

        sums = rows.sum(1, keepdims=True)
        worst = float(sums.flat[np.abs(sums - 1).argmax()])
        dtype = coarser(as_dtype(given.dtype), FLOAT32)
        if abs(worst - 1) > _error_of(dtype):
            dtype = _rounded_to(rows) or dtype
        underflow = max(dtype.subnormal, FLOAT32.smallest_normal)
        if abs(worst - 1) > _error_of(dtype) + rows.shape[1] * underflow:
            raise ValueError(f"the probabilities in expected do not add up to one, but to {worst:.6g}. {advice}")
        rows /= sums
        return cls(rows, given.shape[:-1], _error_of(dtype) + abs(worst - 1), underflow)

    def row_of_each(self, output: Output) -> Array:
        """A result may have several draws for each row, along one more axis at its end or along any at its start."""
        rows, rank = np.arange(len(self.rows)).reshape(self.shape), len(self.shape)
        are_last = output.shape[:-1] == self.shape
        are_first = len(output.shape) >= rank and all(
            side in (1, drawn) for side, drawn in zip(self.shape[::-1], output.shape[::-1], strict=False)
        )
        shapes = f"{output.name} has shape {output.shape}, and expected has {(*self.shape, self.rows.shape[1])}"
        if are_last and are_first and rows.size > 1:
            raise ValueError(f"{shapes}, so it is unclear which axis has the draws of a row. Draw another number")
        if not are_last and not are_first:
            raise ValueError(f"{shapes}. The result must be indices into the last axis, and have the other axes")
        return np.broadcast_to(rows if are_first else rows[..., None], output.shape).reshape(-1)


def _error_of(dtype: DType) -> float:
    """It allows for a division and for the rounding of its two operands."""
    return max(2 * dtype.eps, _LEAST_ERROR)


def _rounded_to(rows: Array) -> DType | None:
    """Probabilities may have been computed in 16 bits, and upcast."""
    return next((x for x in (as_dtype("bfloat16"), FLOAT16) if np.array_equal(x.round(rows), rows)), None)


class Classes:
    def __init__(self, output: Output, probabilities: Probabilities, rng: np.random.Generator) -> None:
        self._output, self._probabilities, self._rng = output, probabilities, rng
        self._row_of = probabilities.row_of_each(output)
        self._counts = np.zeros(probabilities.rows.shape, np.int64)
        self._quantiles = Quantiles(output, of_classes=True)
        self.expects_variation = bool((probabilities.rows.max(1) < 1).any())

        # The probability of all classes that are less likely.
        self._below = np.empty_like(probabilities.rows)
        for below, row in zip(self._below, probabilities.rows, strict=True):
            order = np.argsort(row, kind="stable")
            below[order] = np.cumsum(row[order]) - row[order]

    def add(self, batch: Array) -> None:
        __tracebackhide__ = True
        values, known = self._output.of(batch), self._probabilities
        classes = known.rows.shape[1]
        self._quantiles.refuse(values, ~((values >= 0) & (values < classes) & (values % 1 == 0)))
        cells = self._row_of * classes + values.astype(np.int64)
        probabilities = known.rows.reshape(-1)[cells]
        if known.underflow <= FLOAT32.smallest_normal:  # in float16 a zero may be 3e-8, so it is only counted
            self._quantiles.refuse(values, probabilities == 0)
        np.add.at(self._counts.reshape(-1), cells.ravel(), 1)

        # A class covers an interval of quantiles. A random place in that makes them uniform.
        quantiles = self._below.reshape(-1)[cells] + self._rng.random(cells.shape) * probabilities
        slack = known.error * np.minimum(quantiles, 1 - quantiles) + classes * known.underflow
        self._quantiles.add(quantiles - slack, quantiles + slack)

    def families(self) -> Iterator[Family]:
        yield from self._quantiles.families()
        rows = self._probabilities.rows
        draws = self._quantiles.calls * self._output.size
        yield from self._by_class(self._counts, rows, draws // len(rows))
        if len(rows) > 1:
            yield from self._by_class(self._counts.sum(0, keepdims=True), rows.mean(0, keepdims=True), draws)

    def resolution(self, shares: Shares) -> float:
        return self._quantiles.resolution(shares)

    def _by_class(self, counts: Array, rows: Array, draws: int) -> Iterator[Family]:
        # A class that was never drawn, and was expected less than once, shows nothing. Most of a vocabulary is so.
        cells = np.flatnonzero((counts > 0) | (rows > 1 / draws))
        seen, expected = counts.reshape(-1)[cells], rows.reshape(-1)[cells]
        slack = self._probabilities.error * expected + self._probabilities.underflow
        describe = functools.partial(self._describe, counts, rows, draws, cells)
        yield Family(evidence_of_too_many(seen, draws, np.minimum(expected + slack, 1)), describe, rows.size)
        yield Family(evidence_of_too_few(seen, draws, np.maximum(expected - slack, 0)), describe, rows.size)

    def _describe(self, counts: Array, rows: Array, draws: int, cells: Array, at: int) -> Suspicion:
        row, index = divmod(int(cells[at]), rows.shape[1])
        shares, expected = counts[row] / draws, rows[row]
        place: str | Message = self._output.name
        if len(rows) > 1:
            place = Outcome.ROW(row=list(map(int, np.unravel_index(row, self._probabilities.shape))), name=place)
        amount = Frequency.AMOUNT(count=counts[row, index], draws=draws, share=shares[index], expected=expected[index])
        wording = Frequency.TOO_FREQUENT if shares[index] > expected[index] else Frequency.TOO_RARE
        problem = wording(outcome=Outcome.CLASS(index=index), place=place, amount=amount)
        return Suspicion(problem, (), histogram_of_classes(shares, expected, index))


def histogram_of_classes(shares: Array, expected: Array, at_fault: int) -> tuple[Bar, ...]:
    """The likeliest classes and the one at fault, and then the rest together."""
    shown = list(dict.fromkeys([*np.argsort(-expected, kind="stable")[:_CLASSES_SHOWN].tolist(), at_fault]))
    bars = [Bar(Outcome.CLASS(index=index), float(shares[index]), float(expected[index])) for index in shown]
    rest = [float(np.delete(each, shown).sum()) for each in (shares, expected)]
    return (*bars, Bar(Outcome.OTHER_CLASSES(), *rest)) if any(rest) else tuple(bars)
