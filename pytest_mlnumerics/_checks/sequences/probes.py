"""Measures how the observed results of a batch depend on the changed positions, in outputs and in gradients.

Code without such a path repeats its results bit for bit when those positions change, and gives them a gradient of
exactly zero. Only where that fails, as for an FFT or an expert layer, must the error model tell rounding from a leak.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, Array, DType, largest_finite, widen
from ..._core.exceptions import Unsupported, attempt
from ..._execution.keys import Key, Kind, Results
from ..._execution.leaves import Leaf, same_bits
from ..._execution.runs import backward, differentiating
from ..._judging.findings import Verdict, not_passed, wrong
from .batch import Batch
from .pairs import PartialRun, is_coarse, judged, worst_difference

_NEGLIGIBLE = FLOAT32.eps**1.5  # of the largest gradient: what a mask of -30 leaves, which no float32 result can show


@dataclass(frozen=True)
class Probe:
    """What is observed must not depend on what is changed."""

    batch: Batch
    others: Mapping[str, Array]  # the values that changed positions get
    cotangents: Mapping[str, Leaf]
    changed: Array  # rows by positions
    observed: Array
    precision: DType | None = None

    def at(self, changed: Array, observed: Array) -> Probe:
        shape = self.batch.real.shape
        return replace(self, changed=np.broadcast_to(changed, shape), observed=np.broadcast_to(observed, shape))

    def with_rows(self, rows: Array) -> Probe:
        """Of a batch without padding."""

        def taken(u: Leaf) -> Leaf:
            by_row = u.values.reshape(self.batch.rows, self.batch.length, *u.values.shape[1:])
            return replace(u, values=by_row[rows].reshape(len(rows) * self.batch.length, *u.values.shape[1:]))

        others = {name: values[rows] for name, values in self.others.items()}
        cotangents = {name: taken(u) for name, u in self.cotangents.items()}
        batch, masks = self.batch.with_rows(rows), (self.changed[rows], self.observed[rows])
        return Probe(batch, others, cotangents, *masks, self.precision)

    def changed_batch(self) -> Batch:
        return self.batch.changed(self.changed, self.others)

    def observing(self) -> dict[str, Leaf]:
        """The cotangents, with zeros for what is not observed."""
        found = {name: replace(u, values=u.values.copy()) for name, u in self.cotangents.items()}
        for name, u in found.items():
            u.values[~self.batch.entries(self.observed, name)] = 0
        return found


class Suspect(NamedTuple):
    """A result that has not passed."""

    key: Key
    verdict: Verdict
    detail: str


class InOutputs:
    """The difference between a run with the changed values and one without."""

    def __init__(self) -> None:
        self._plain: tuple[Batch, DType | None, Results] | None = None

    def sizes(self, probes: Sequence[Probe]) -> list[float]:
        """For each probe, the largest difference, as a share of the largest value. They all have one batch."""
        __tracebackhide__ = True
        pairs = (self._runs(probe)[1:] for probe in probes)
        return [max(_distance(after[key], before[key]) for key in before) for after, before in pairs]

    def judged(self, probe: Probe) -> Suspect | None:
        __tracebackhide__ = True
        run, after, before = self._runs(probe)  # the changed values are the larger, so theirs is the noisier run
        findings = judged(before, run, after, exact=True)
        for key, found in (wrong(findings) or not_passed(findings)).items():
            return Suspect(key, found.verdict, worst_difference(key, found, probe.precision))
        return None

    def is_coarse(self, probe: Probe) -> bool:
        _, after, before = self._runs(probe)
        return any(is_coarse(after[key], before[key]) for key in before)

    def _runs(self, probe: Probe) -> tuple[PartialRun, Results, Results]:
        __tracebackhide__ = True
        batch = probe.batch
        picks = {Key(Kind.OUTPUT, name): batch.entries(probe.observed, name) for name in batch.out_axes}
        if self._plain is None or self._plain[:2] != (batch, probe.precision):
            self._plain = batch, probe.precision, PartialRun(batch, probe.precision).results(picks)
        before = {key: replace(y, values=y.values[picks[key]]) for key, y in self._plain[2].items()}
        run = PartialRun(probe.changed_batch(), probe.precision, picks=picks)
        return run, run.results(picks), before


class InParameters(InOutputs):
    """Token ids have no gradient. But that of the parameters, for the observed results, must not change with them."""

    def _runs(self, probe: Probe) -> tuple[PartialRun, Results, Results]:
        __tracebackhide__ = True
        keys = [Key(Kind.GRADIENT, probe.batch.inputs[index].name) for index in probe.batch.checked]
        plain = PartialRun(probe.batch, probe.precision, probe.observing())
        run = replace(plain, program=probe.changed_batch())
        return run, run.results(keys), plain.results(keys)


class InGradients:
    """The gradient of the changed positions, for the observed results."""

    def sizes(self, probes: Sequence[Probe]) -> list[float]:
        """All through one forward pass, unless that has given its saved tensors away, as a compiled one does."""
        __tracebackhide__ = True
        batch, precision, found = _of_sequences(probes[0].batch), probes[0].precision, []
        with differentiating(batch, precision, twice=True) as forward:
            for probe in probes:
                if isinstance(run := attempt(forward.backward, probe.observing()), Unsupported):
                    run = backward(batch, probe.observing(), precision)
                gradients = ((run.gradients[key.name].values, where) for key, where in _changed(probe).items())
                found.append(max(_largest(g[where]) / (largest_finite(widen(g)) or 1) for g, where in gradients))
        return [size if size > _NEGLIGIBLE else 0.0 for size in found]

    def judged(self, probe: Probe) -> Suspect | None:
        """A leak stays as it is when the operations round differently, and a residue of rounding does not."""
        __tracebackhide__ = True
        run = PartialRun(_of_sequences(probe.batch), probe.precision, probe.observing(), picks=_changed(probe))
        found = run.results(run.picks)
        zeros = {key: replace(g, values=np.zeros_like(g.values)) for key, g in found.items()}
        findings = judged(zeros, run, found)
        for key, finding in (wrong(findings) or not_passed(findings)).items():
            detail = f"the {key} is up to {_largest(found[key].values):.3g} where it should be 0 ({found[key].dtype})"
            return Suspect(key, finding.verdict, detail)
        return None


def _of_sequences(batch: Batch) -> Batch:
    return batch.checking({x.name for x in batch.sequences if x.checked})


def _changed(probe: Probe) -> dict[Key, Array]:
    batch = probe.batch
    return {Key(Kind.GRADIENT, x.name): batch.spread(probe.changed, x) for x in batch.sequences if x.checked}


def _largest(values: Array) -> float:
    """A NaN counts as the largest."""
    return float(np.nan_to_num(np.abs(widen(values)), nan=np.inf, posinf=np.inf).max(initial=0))


def _distance(first: Leaf, second: Leaf) -> float:
    if same_bits(first.values, second.values):
        return 0.0
    after, before = widen(first.values), widen(second.values)
    differing = (after != before) & ~(np.isnan(after) & np.isnan(before))
    return _largest(after[differing] - before[differing]) / (largest_finite(before) or 1)
