"""Compares two runs of one function by the error model, with either of them as the reference."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..._backends.rounding import Rounder, Rounding, noise_of
from ..._core.dtypes import FLOAT32, Array, DType, widen
from ..._core.tolerances import Tolerance, default_rtol
from ..._execution.keys import Key, Results
from ..._execution.leaves import Leaf, coarsest
from ..._execution.sampling import Run
from ..._judging.findings import Allowance, Expectation, Finding, Findings, Standard, not_passed, wrong
from ..._judging.judge import judge
from ..._numerics.budget import Budget


@dataclass(frozen=True)
class PartialRun(Run):
    """A run of which only some elements count."""

    picks: Mapping[Key, Array] = field(default_factory=dict)  # a mask over the first axes of a result
    # A table of positions in 16 bits is rounded differently at each position, and stays so when it is widened.
    moves_tables: bool = False
    is_quick: bool = False  # its samples have moved inputs alone, which gives less noise in a tenth of the time

    def sample(self, keys: Collection[Key], rounding: Rounding | None, seed: int) -> Results:
        return super().sample(keys, None if self.is_quick else rounding, seed)

    def results(self, keys: Collection[Key], rounder: Rounder | None = None) -> Results:
        __tracebackhide__ = True
        found = super().results(keys, rounder)
        return {k: replace(y, values=y.values[self.picks[k]]) if k in self.picks else y for k, y in found.items()}

    def moved(self, dtype: DType, seed: int, *, ties: bool = False) -> Run:
        run, rounder = super().moved(dtype, seed, ties=ties), Rounder(Rounding(), seed)

        def table(before: Leaf, leaf: Leaf) -> Leaf:
            if not self.moves_tables or leaf is before or leaf.role != "buffer" or leaf.dtype is before.dtype:
                return leaf
            return replace(leaf, values=rounder.moved(leaf.values, noise_of(before.dtype)))

        return replace(
            run, program=replace(run.program, inputs=tuple(map(table, self.program.inputs, run.program.inputs)))
        )


def standard_for(run: Run, results: Results, *, exact: bool = False) -> Standard:
    """With `exact`, the runs make the same operations on the same values, and only what was sampled may differ."""
    inputs = (replace(x, dtype=x.dtype.in_precision(run.precision)) for x in run.program.inputs)
    working = coarsest([*inputs, *results.values()])

    def allowance(y: Leaf) -> Allowance:
        if not y.dtype.inexact:
            return Allowance(y.dtype, Tolerance(0.0, 0.0))
        return Allowance(working, Tolerance(working.eps if exact else default_rtol(working)))

    return Standard(allowance, working, equal_nan=True)


def judged(ours: Results, run: PartialRun, theirs: Results, *, exact: bool = False) -> Findings:
    """What quick samples explain needs no others."""
    __tracebackhide__ = True
    standard = standard_for(run, theirs, exact=exact)
    findings = judge(ours, Expectation(replace(run, is_quick=True), theirs), standard)
    if not run.is_quick:
        findings |= judge({key: ours[key] for key in not_passed(findings)}, Expectation(run, theirs), standard)
    return findings


def compared(first: PartialRun, ours: Results, second: PartialRun, theirs: Results) -> Findings:
    """Either run may be the one that rounds more, as a recurrence does beside its parallel form."""
    __tracebackhide__ = True
    findings = judged(ours, replace(second, is_quick=True), theirs)
    if again := {key: theirs[key] for key, found in wrong(findings).items() if found.budget is not None}:
        other_way = judged(again, first, ours)
        findings |= {key: found for key, found in other_way.items() if key not in wrong(other_way)}
    return findings | judged({key: ours[key] for key in not_passed(findings)}, second, theirs)


def is_coarse(ours: Leaf, theirs: Leaf) -> bool:
    """Whether two results differ by more than float32's rounding could."""
    expected = widen(theirs.values)
    return bool(
        np.abs(widen(ours.values) - expected).max(initial=0) > FLOAT32.eps**0.5 * np.abs(expected).max(initial=0)
    )


def worst_difference(key: Key, found: Finding, precision: DType | None) -> str:
    actual, expected = (widen(view.data.reshape(-1)) for view in (found.actual, found.expected))
    elements = found.wrong_elements()
    worst = elements[np.abs(actual[elements] - expected[elements]).argmax()]
    line = f"at worst, the {key} has {actual[worst]:.6g} in place of {expected[worst]:.6g}"
    if isinstance(budget := found.budget, Budget) and worst in budget.missed:
        line += f"; rounding explains {budget.bounds()[np.searchsorted(budget.missed, worst)]:.2g}"
    return f"{line} ({found.actual.dtype}{', with the arguments widened' * bool(precision)})"
