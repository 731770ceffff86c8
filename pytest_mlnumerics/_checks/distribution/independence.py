"""Whether the elements of a result, and those of nearby calls, are independent.

Subtract a later call's result from an earlier one's, and keep the signs. If all draws are independent, each sign that
is not zero is a coin toss, whatever the element's distribution is. Pair each sign with the one at a fixed offset: the
pairs form chains and no cycle, so whether a pair agrees is a coin toss of its own. An FFT counts that for all offsets.

The calls of a batch are laid end to end, so an offset may also lead from one call into a later one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array
from ..._core.messages import Message
from ..._numerics.chernoff import evidence_of_wins
from ..._report.words.distribution import Dependence
from .draws import Draws
from .evidence import Family, Shares, Suspicion

# Up to this size each pair of elements has a test too, since one bad pair is lost among all those at its offset.
MOST_ELEMENTS_IN_PAIRS = 128
_ELEMENTS_FOR_A_REPORT = 1 << 18


class _Tally(NamedTuple):
    """Wins and losses, at each offset and for each pair of elements."""

    offsets: Array
    pairs: Array


class Independence:
    """With a reference, which may share its draws on purpose as `dropout2d` does, f must only do as that does.

    Then each batch is one trial, which f wins if more of its signs agree than of the reference's.
    """

    def __init__(self, draws: Draws, calls: int, *, has_reference: bool) -> None:
        """A batch has `calls` calls."""
        self._draws, self._has_reference = draws, has_reference
        self._length = calls // 2 * draws.size
        self._padded = 1 << (2 * self._length - 1).bit_length()  # so that no offset wraps around
        self._paired = draws.size if draws.size <= MOST_ELEMENTS_IN_PAIRS else 0
        # For values and for magnitudes: the wins less the losses, and the trials. Dropout of an input with both signs
        # shows a shared mask only in the magnitudes.
        self._leads = [self._zeros(), self._zeros()]
        self._trials = [self._zeros(), self._zeros()]
        self._last: list[Array] = []
        self._has_negatives = False
        self.batches = 0

    def add(self, batch: Array, reference: Array | None = None) -> None:
        self.batches += 1
        has_negatives = any((side < 0).any() for side in (batch, reference) if side is not None)
        self._has_negatives |= has_negatives
        self._last = [_signs(batch), _signs(np.abs(batch))]
        for kind in range(1 + has_negatives):
            signs = self._last[kind]
            if reference is None:
                leads, trials = self._products(signs), self._products(np.abs(signs))
            else:
                theirs = _signs(np.abs(reference) if kind else reference)
                leads = _Tally(*map(np.sign, self._products(signs, theirs)))
                trials = _Tally(*map(np.abs, leads))
            for totals, new in (self._leads[kind], leads), (self._trials[kind], trials):
                for total, counts in zip(totals, new, strict=True):
                    total += counts

    def families(self) -> Iterator[Family]:
        for kind in range(1 + self._has_negatives):
            leads, trials = self._leads[kind], self._trials[kind]
            at_offset = functools.partial(self._at_offset, self._last[kind])
            yield from self._families(leads.offsets, trials.offsets, at_offset)
            yield from self._families(leads.pairs, trials.pairs, self._of_pair)

    @property
    def tests(self) -> int:
        """Those of the largest family."""
        return 2 * max(self._length, self._paired**2)

    def _zeros(self) -> _Tally:
        return _Tally(np.zeros(self._length), np.zeros((self._paired, self._paired)))

    def _products(self, signs: Array, less: Array | None = None) -> _Tally:
        """The sums of the products of two signs, less those of another batch."""
        power, pairs = self._power_and_pairs(signs)
        if less is not None:
            other_power, other_pairs = self._power_and_pairs(less)
            power, pairs = power - other_power, pairs - other_pairs
        offsets = np.rint(np.fft.irfft(power, self._padded)[: self._length])
        offsets[0] = 0
        return _Tally(offsets, np.triu(pairs, 1))

    def _power_and_pairs(self, signs: Array) -> tuple[Array, Array]:
        spectrum, paired = np.fft.rfft(signs.ravel(), self._padded), signs[:, : self._paired]
        return spectrum.real**2 + spectrum.imag**2, paired.T @ paired

    def _families(self, leads: Array, trials: Array, name: Callable[..., tuple[Message, Message]]) -> Iterator[Family]:
        # The evidence is at most lead^2 / trials, which rules out nearly all offsets at little cost.
        cells = np.flatnonzero(leads**2 > trials)
        lead, count = np.abs(leads.reshape(-1)[cells]), trials.reshape(-1)[cells]

        def describe(at: int) -> Suspicion:
            elements, cause = name(*map(int, np.unravel_index(cells[at], leads.shape)))
            are_alike = leads.flat[cells[at]] > 0
            facts = {"elements": elements, "count": (count[at] + lead[at]) / 2, "trials": count[at]}
            if self._has_reference:
                wording = Dependence.MORE_ALIKE if are_alike else Dependence.LESS_ALIKE
                return Suspicion(wording(**facts), (cause,) if are_alike else ())
            return Suspicion((Dependence.TOGETHER if are_alike else Dependence.OPPOSITE)(**facts), (cause,))

        yield Family(evidence_of_wins((count + lead) / 2, (count - lead) / 2), describe, 2 * leads.size)

    def _of_pair(self, first: int, second: int) -> tuple[Message, Message]:
        return Dependence.PAIR(first=self._draws.place(first), second=self._draws.place(second)), Dependence.SHARED()

    def _at_offset(self, signs: Array, offset: int) -> tuple[Message, Message]:
        """An offset leads some elements into one call, and the others into the next. Name those that are to blame."""
        size, flat = self._draws.size, signs.ravel()
        lag, shift = divmod(offset, size)
        products = flat[:-offset] * flat[offset:]
        spills = np.arange(products.size) % size >= size - shift
        first, second = 0, shift
        if abs(products[spills].sum()) > abs(products[~spills].sum()):
            lag, first, second = lag + 1, size - shift, 0
        places = {"first": self._draws.place(first), "second": self._draws.place(second)}
        if lag:
            return Dependence.ACROSS_CALLS(lag=lag, **places), Dependence.NOT_ADVANCED()
        return Dependence.AT_OFFSET(offset=shift, **places), Dependence.SHARED()


def dependence_of_only(draws: Draws, reference: Draws, shares: Shares) -> Suspicion | None:
    """For the report of a failure that is certain. Shared noise may upset a count before it wins its batches."""
    __tracebackhide__ = True
    calls, suspicions = 2 * min(max(_ELEMENTS_FOR_A_REPORT // draws.size, 1), 31), []
    for side in draws, reference:
        test = Independence(side, calls, has_reference=False)
        test.add(side.batch(calls))
        suspicions.append(shares.clearest_failure(test.families()))
    return None if suspicions[1] else suspicions[0]


def _signs(batch: Array) -> Array:
    """Of the first half of the calls, less the second half."""
    earlier, later = np.split(batch, 2)
    return np.asarray((earlier > later).astype(float) - (earlier < later))
