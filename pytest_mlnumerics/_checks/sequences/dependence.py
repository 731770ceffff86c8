"""Searches for a result that depends on a position which it must not see, and narrows down the two positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._core.dtypes import Array
from ..._core.exceptions import Unsupported, attempt
from ..._execution.cotangents import cotangents_of
from ..._execution.keys import Key, Kind
from ..._execution.leaves import differing_bits
from ..._judging.findings import Verdict
from ..._judging.wording import DOUBTS
from .arrangements import takes
from .batch import Batch
from .pairs import PartialRun
from .probes import InGradients, InOutputs, InParameters, Probe
from .setup import Subject

_LARGER = 8.0  # times the values that a changed position had, so that one leaked key among many stands out
_PARAMETER_PROBES = 3  # each takes two forward and two backward passes
_FAINT = 1e-3  # of the difference that was judged. A smaller one is not followed when the place is narrowed down

Measure = InOutputs | InGradients


@dataclass(frozen=True)
class Leak:
    key: Key
    detail: str
    probe: Probe
    measure: Measure
    floor: float  # a size under this may be rounding

    def size(self, changed: Array, observed: Array) -> float:
        return self.measure.sizes([self.probe.at(changed, observed)])[0]

    def shows(self, changed: Array, observed: Array) -> bool:
        return self.size(changed, observed) > self.floor

    def first_seer(self) -> Array:
        """A mask of the earliest observed position that sees too much."""
        changed, observed = self.probe.changed, self.probe.observed
        return self._bisected(observed, np.nonzero(observed)[1], lambda part: self.size(changed, part))

    def nearest_seen(self, changed: Array, seer: Array) -> Array:
        """A mask of the nearest among the `changed` positions that `seer` sees."""
        changed = np.broadcast_to(changed, seer.shape)
        (row, position), (rows, positions) = np.argwhere(seer)[0], np.nonzero(changed)
        distances = np.abs((rows - row) * 2 * seer.shape[1] + positions - position)
        return self._bisected(changed, distances, lambda part: self.size(part, seer))

    def _bisected(self, mask: Array, ranks: Array, size: Callable[[Array], float]) -> Array:
        order = np.flatnonzero(mask)[np.argsort(ranks, kind="stable")]

        def only(elements: Array) -> Array:
            return np.isin(np.arange(mask.size), elements).reshape(mask.shape)

        while order.size > 1:
            first, second = np.array_split(order, 2)
            found = size(only(first))
            order = first if found > self.floor or found >= size(only(second)) else second
        return only(order)


def first_probe(subject: Subject, batch: Batch) -> Probe:
    """One that changes every position, to values at which f is finite and gives other results."""
    __tracebackhide__ = True
    keys = [Key(Kind.OUTPUT, name) for name in batch.out_axes]
    plain = PartialRun(batch).results(keys)
    for scale in (_LARGER, 1.0):
        others = batch.other_values(subject.seed, scale)
        if isinstance(found := attempt(PartialRun(batch.with_values(others)).results, keys), Unsupported):
            continue
        if any((np.isfinite(found[key].values) < np.isfinite(plain[key].values)).any() for key in keys):
            continue
        if not any(differing_bits(found[key], plain[key]) for key in keys):
            raise subject.inconclusive(
                "the result does not depend on the sequences. Use random values or at least two distinct token ids,"
                " and weights that are not zero"
            )
        cotangents = cotangents_of({key.name: y for key, y in plain.items() if y.dtype.inexact}, subject.seed)
        return Probe(batch, others, cotangents, batch.real, batch.real)
    raise subject.inconclusive("f raises or is not finite when the sequences hold other values of the same range")


def find_leak(subject: Subject, probes: Sequence[Probe], *, has_separate_rows: bool = False) -> Leak | None:
    """With `has_separate_rows`, what is judged may be cut down to the rows that show it."""
    __tracebackhide__ = True
    sequences = probes[0].batch.sequences
    searches: list[tuple[Measure, Sequence[Probe]]] = [(InOutputs(), probes)]
    if subject.has_gradients and any(x.checked for x in sequences):
        searches.append((InGradients(), probes))
    elif subject.has_gradients:
        searches.append((InParameters(), probes[:_PARAMETER_PROBES]))
    for measure, tried in searches:
        for precision in subject.precisions:
            sizes = measure.sizes(tried := [replace(probe, precision=precision) for probe in tried])
            if not any(sizes):
                break
            probe, size = tried[int(np.argmax(sizes))], max(sizes)
            probe = _fewer_rows(probe, measure, size) if has_separate_rows else probe
            found, is_last = measure.judged(probe), precision is subject.precisions[-1]
            if found and found.verdict is Verdict.WRONG:
                return Leak(found.key, found.detail, probe, measure, _FAINT * min(size, 1))
            if found and is_last:
                raise subject.inconclusive(f"{found.key}: {DOUBTS[found.verdict]}")
            # Token ids cannot be made larger, so that a leak would stand out.
            is_blunt = is_last and not any(x.dtype.inexact for x in sequences)
            if is_blunt and type(measure) is InOutputs and measure.is_coarse(probe):
                raise subject.inconclusive(
                    "results change a little with positions that they must not see. In 16 bits that may be rounding,"
                    " and may hide a leak. Let f run in float32, or pass embeddings in place of token ids"
                )
    return None


def _fewer_rows(probe: Probe, measure: Measure, size: float) -> Probe:
    """Sampling the rounding takes many runs, and one row usually shows as much as all."""
    while probe.batch.rows > 1:
        halves = [probe.with_rows(rows) for rows in np.array_split(np.arange(probe.batch.rows), 2)]
        showing = [half for half in halves if takes(half.batch) and measure.sizes([half])[0] >= size / 2]
        if not showing:
            break
        probe = showing[0]
    return probe
