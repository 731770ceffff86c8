"""Searches for a result that depends on a position which it must not see, and narrows down the two positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._core.dtypes import FLOAT32, Array
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Finding, Stop, inconclusive
from ..._core.keys import Key, Kind
from ..._judge.compare import compare
from ..._report.words.common import Frame
from ..._report.words.sequences import Untestable
from ..._run.cotangents import cotangents_of
from ..._run.elements import difference, non_finite_positions
from ..._run.leaves import Leaf
from ..._run.runner import execute
from ..._run.runs import Run
from .arrangements import takes
from .batch import Batch
from .probes import InGradients, InOutputs, InParameters, Probe
from .subject import Subject

# A changed position gets values up to this many times as large, so that one leaked key among many stands out.
LARGER_FACTOR = 8.0
# On long sequences the parameters' gradients get only this many probes, since each takes two backward passes.
PARAMETER_PROBES = 3
# While a leak is narrowed down, a difference under this share of the one that was judged is not followed.
FAINT_SHARE = 1e-3
# A change of more than this share of the largest value is more than float32's rounding could cause.
COARSE_CHANGE = FLOAT32.eps**0.5

Measure = InOutputs | InGradients


@dataclass(frozen=True)
class Locator:
    """Narrows a probe that shows a leak down to two positions."""

    probe: Probe
    measure: Measure
    floor: float  # a size under this may be rounding

    def size(self, changed: Array, observed: Array) -> float:
        return self.measure.sizes([self.probe.at(changed, observed)])[0]

    def shows(self, changed: Array, observed: Array) -> bool:
        return self.size(changed, observed) > self.floor

    def first_affected_position(self) -> Array:
        """A mask of the earliest observed position that sees too much."""
        changed, observed = self.probe.changed, self.probe.observed
        return self._bisected(observed, np.nonzero(observed)[1], lambda part: self.size(changed, part))

    def nearest_seen_position(self, changed: Array, affected: Array) -> Array:
        """A mask of the nearest among the `changed` positions that the `affected` one sees."""
        changed = np.broadcast_to(changed, affected.shape)
        row, position = np.argwhere(affected)[0]
        rows, positions = np.nonzero(changed)
        distances = np.abs((rows - row) * 2 * affected.shape[1] + positions - position)
        return self._bisected(changed, distances, lambda part: self.size(part, affected))

    def _bisected(self, mask: Array, ranks: Array, size: Callable[[Array], float]) -> Array:
        order = np.flatnonzero(mask)[np.argsort(ranks, kind="stable")]

        def only(elements: Array) -> Array:
            return np.isin(np.arange(mask.size), elements).reshape(mask.shape)

        while order.size > 1:
            first, second = np.array_split(order, 2)
            first_size = size(only(first))
            order = first if first_size > self.floor or first_size >= size(only(second)) else second
        return only(order)


def first_probe(subject: Subject, batch: Batch) -> Probe:
    """One that changes every position, to values at which f is finite and gives other results."""
    __tracebackhide__ = True
    keys, seed = [Key(Kind.OUTPUT, name) for name in batch.layouts], subject.policy.seed
    plain = execute(Run(batch), keys)
    for scale in (LARGER_FACTOR, 1.0):
        others = batch.other_values(seed, scale)
        changed = attempt(execute, Run(batch.with_values(others)), keys)
        if isinstance(changed, Unsupported) or any(_is_less_finite(changed[key], plain[key]) for key in keys):
            continue
        if not any(difference(key, changed[key], plain[key]) for key in keys):
            raise Stop(inconclusive(Untestable.INDEPENDENT()))
        return Probe(batch, others, cotangents_of(plain.floating_outputs, seed), batch.real, batch.real)
    raise Stop(inconclusive(Untestable.NO_OTHER_VALUES()))


def _is_less_finite(changed: Leaf, plain: Leaf) -> bool:
    return not np.isin(non_finite_positions(changed), non_finite_positions(plain)).all()


def find_leak(
    subject: Subject, probes: Sequence[Probe], *, has_separate_rows: bool = False, tries_all: bool = True
) -> tuple[Finding, Locator] | None:
    """With `has_separate_rows`, what is judged may be cut down to the rows that show it."""
    __tracebackhide__ = True
    leak = _search(subject, InOutputs(), probes, has_separate_rows)
    if leak or not subject.has_gradients:
        return leak
    if any(leaf.checked for leaf in probes[0].batch.sequences):
        return _search(subject, InGradients(), probes, has_separate_rows)
    return _search(subject, InParameters(), probes if tries_all else probes[:PARAMETER_PROBES], has_separate_rows)


def _search(
    subject: Subject, measure: Measure, probes: Sequence[Probe], has_separate_rows: bool
) -> tuple[Finding, Locator] | None:
    """Judge the probe that shows the most, in each dtype in turn, until one dtype shows nothing at all."""
    __tracebackhide__ = True
    for dtype in subject.dtypes:
        probes = [replace(probe, dtype=dtype) for probe in probes]
        sizes = measure.sizes(probes)
        if not any(sizes):
            return None
        probe, size = probes[int(np.argmax(sizes))], max(sizes)
        if has_separate_rows:
            probe = _fewer_rows(probe, measure, size)

        report = compare(measure.pair(probe), subject.policy)
        subject.report.skips += report.skips
        if report.wrong:
            return report.wrong[0], Locator(probe, measure, FAINT_SHARE * min(size, 1))

    if doubt := report.failure:
        raise Stop(inconclusive(Frame.OF_RESULT(key=doubt.key, problem=doubt.problem)))
    # Token ids cannot be made larger, so that a leak would stand out.
    has_only_ids = not any(leaf.dtype.inexact for leaf in probe.batch.sequences)
    if has_only_ids and type(measure) is InOutputs and measure.sizes([probe])[0] > COARSE_CHANGE:
        raise Stop(inconclusive(Untestable.HIDDEN_BY_ROUNDING()))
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
