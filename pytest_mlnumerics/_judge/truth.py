"""What the actual results are measured against, and samples of how far rounding takes the expected side from that."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT64, coarser
from .._core.keys import Key, Kind
from .._report.words.skips import Part, Why
from .._run.elements import change, shifted, wide_data
from .._run.leaves import Leaf
from .._run.perturbing import with_noise, with_tables_rounded_anew
from .._run.plan import wider_precisions
from .._run.runs import Results, Run
from .._run.widening import differ_beyond_rounding, widened
from .sampling import Sample, Sampler
from .sides import Side


@dataclass
class Truth:
    side: Side
    leaves: dict[Key, Leaf]
    run: Run  # the real run that gave the leaves which no replay did
    sampler: Sampler
    shifts_positions: bool = False
    is_exact: bool = True  # or else the leaves are real results, with their rounding
    is_repeatable: bool = True  # whether that run gives the same results the next time
    _wide_run: Run | None = None
    _fresh: dict[Key, Leaf] = field(default_factory=dict)

    def sample(self, keys: Collection[Key], rounding: Rounding) -> Sample:
        """Where the record has a gap, samples take turns: its replay shows the rest, and a real run the gap."""
        __tracebackhide__ = True
        side = self.side
        complete = [key for key in keys if side.gap(key) is None]
        sample = dict(self.sampler.replay(side, complete, rounding))

        others = [key for key in keys if side.gap(key) is not None]
        replayed = others if rounding.seed % 2 else []
        centres = side.without_noise(replayed) if self.is_exact else side.recorded(replayed)
        sample |= self._centred(self.sampler.replay(side, centres, rounding), centres)
        if rerun := [key for key in others if key not in centres]:
            moved = with_noise(self.run, coarser(rounding.everything, rounding.moves_inputs or FLOAT64), rounding.seed)
            if self.shifts_positions:
                moved = with_tables_rounded_anew(moved, self.run, rounding.seed)
            sample |= self._centred(self.sampler.take(moved, rerun), self.fresh_results(rerun))
        return sample

    def wide_run(self, keys: Collection[Key]) -> Run:
        """A real run that gives about the truth, and can therefore be made on other values."""
        __tracebackhide__ = True
        if self._wide_run is None:
            wide = _widest(self.side.results, keys)[0] if self.run.dtype is None else None
            self._wide_run = wide.run if wide else self.run
        return self._wide_run

    def as_stored(self, leaves: Mapping[Key, Leaf]) -> dict[Key, Leaf]:
        """With each change as much of it as the argument's dtype can keep."""
        before = {leaf.name: leaf for leaf in self.run.program.leaves}
        stored = dict(leaves)
        for key, step in leaves.items():
            if key.kind is Kind.CHANGE:
                start = before[key.name].beside(step)
                stored[key] = change(start, replace(step, data=wide_data(start) + step.data).cast(start.dtype))
        return stored

    def _centred(self, sample: Sample, centres: Mapping[Key, Leaf]) -> dict[Key, Leaf]:
        """The truth, plus what the noise did to each of `centres`."""
        centred = dict(sample)
        for key in sample.keys() & centres.keys():
            if sample[key].dtype.inexact and sample[key].shape == centres[key].shape == self.leaves[key].shape:
                centred[key] = shifted(sample[key], centres[key], self.leaves[key])
        return centred

    def fresh_results(self, keys: Collection[Key]) -> Mapping[Key, Leaf]:
        """A fault that outlasts a call, such as a stale workspace, shifts all later runs alike. That is no noise."""
        if missing := [key for key in keys if key not in self._fresh]:
            self._fresh |= self.sampler.take(self.run, missing)
        return self._fresh


def exact_truth(side: Side, keys: Collection[Key], sampler: Sampler) -> Truth:
    """The expected side in float64: replayed if its record is complete, and else really run as wide as it goes."""
    __tracebackhide__ = True
    leaves, results = side.exact(keys), side.results
    if not (others := [key for key in keys if key not in leaves]):
        return Truth(side, leaves, results.run, sampler)

    wide, why = (None, None) if results.run.dtype else _widest(results, others)
    results = wide or results
    if why:
        sampler.skip(Part.FLOAT64_REFERENCE(), Why.NO_FLOAT64(why=why, instead=results.run.dtype or Why.GIVEN_DTYPES()))
    truth = Truth(side, leaves | {key: results[key] for key in others}, results.run, sampler, _wide_run=results.run)
    truth.is_repeatable = not differ_beyond_rounding(Results(truth.run, truth.fresh_results(others)), results)
    return truth


def _widest(results: Results, keys: Collection[Key]) -> tuple[Results | None, object]:
    """A real run in the widest dtype that works, if any does, and why that is not float64."""
    __tracebackhide__ = True
    why = None
    for dtype in wider_precisions(results.run.program):
        wide = widened(results, keys, dtype)
        if isinstance(wide, Results):
            return wide, why
        why = wide if dtype is FLOAT64 else why
    return None, why
