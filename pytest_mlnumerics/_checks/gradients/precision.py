"""A derivative in the caller's own dtype must agree with the wide one that finite differences have confirmed."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT64, DType
from ..._core.findings import Finding, Report, Stop
from ..._core.messages import Message
from ..._judge.budget import Budget
from ..._judge.compare import compare
from ..._judge.hints import precision_hint
from ..._judge.measurement import WorstElement
from ..._judge.pairs import Agreement, Pair
from ..._judge.policy import Policy
from ..._judge.sides import Side
from ..._report.words.common import Difference
from ..._report.words.gradients import Derivative
from ..._report.words.skips import Part, Why
from ..._run.cotangents import cotangents_of
from ..._run.elements import non_finite_positions, rms_distance, rms_size
from ..._run.leaves import Leaf
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run
from .failures import wrong_in
from .point import Point, element_name

# Up to this many inputs, forward mode takes them one by one, so that a report can name one.
MAX_SEPARATE_INPUTS = 4


class ModeRuns(NamedTuple):
    """The runs on which the precision of one mode is judged. Only the first has been made."""

    first: Results
    others: list[Run]

    @classmethod
    def of(cls, point: Point, mode: str, rng: np.random.Generator) -> ModeRuns:
        __tracebackhide__ = True
        if mode == "rev" and all(leaf.dtype.part is FLOAT64 for leaf in (*point.program.inputs, *point.outputs)):
            return cls(point.backward, [])  # float64 has no precision to judge
        each = _cotangents(point, rng) if mode == "rev" else _tangents(point, rng)
        first, *others = (Run(point.program, None, Mode(mode), vectors) for vectors in each)
        return cls(execute(first), others)

    def widened(self, dtype: DType) -> ModeRuns:
        __tracebackhide__ = True
        first = execute(replace(self.first.run, dtype=dtype))
        return ModeRuns(first, [replace(run, dtype=dtype) for run in self.others])


def _cotangents(point: Point, rng: np.random.Generator) -> list[dict[str, Leaf]]:
    mixed = cotangents_of({y.name: y for y in point.outputs}, rng)
    # Weights of one sign show an accumulator that stalls.
    return [mixed, {name: replace(u, data=u.dtype.store(np.abs(u.values))) for name, u in mixed.items()}]


def _tangents(point: Point, rng: np.random.Generator) -> list[dict[str, Leaf]]:
    tangents = cotangents_of({x.name: x for x in point.program.inputs if x.checked}, rng)
    if point.coarsest is FLOAT64 or len(tangents) > MAX_SEPARATE_INPUTS:
        return [tangents]
    return [{name: tangent} for name, tangent in tangents.items()]


def check_precision(own: ModeRuns, wide: ModeRuns, dtype: DType, policy: Policy, report: Report) -> float:
    """`dtype` is the caller's. Return the share of the budget that was used."""
    __tracebackhide__ = True
    used = _check_pair(own.first, wide.first, dtype, policy, report)
    for own_run, wide_run in zip(own.others, wide.others, strict=True):
        narrow, true = execute(own_run), execute(wide_run)
        if own_run.mode is Mode.FORWARD or not _is_within_one_rounding(narrow, true):
            used = max(used, _check_pair(narrow, true, dtype, policy, report))
    return used


def _is_within_one_rounding(own: Results, wide: Results) -> bool:
    """As a whole. Then no accumulator has stalled, which is all that a second cotangent is for."""
    return all(
        not non_finite_positions(leaf).size and rms_distance(leaf, wide[key]) <= leaf.dtype.eps * rms_size(wide[key])
        for key, leaf in own.derivatives.items()
    )


def check_precision_by_replays(own: ModeRuns, dtype: DType, policy: Policy, report: Report) -> float:
    """As `check_precision`, for a function whose records are complete."""
    __tracebackhide__ = True
    used = 0.0
    for results in itertools.chain([own.first], map(execute, own.others)):
        side = Side(results, results.keys())
        wide = Results(replace(results.run, dtype=FLOAT64), side.without_noise(results.derivatives))
        used = max(used, _check_pair(results, wide, dtype, policy, report, side))
    return used


def _check_pair(
    own: Results, wide: Results, dtype: DType, policy: Policy, report: Report, replayed: Side | None = None
) -> float:
    __tracebackhide__ = True
    wide = wide.holding(wide.derivatives)
    pair = Pair(within_range(own, wide), wide, keys=wide.keys(), agreement=Agreement.ELEMENTS, replayed=replayed)
    compared = compare(pair, policy)
    report.skips += compared.skips
    if compared.wrong:
        raise _imprecise(compared, wide.run, dtype, policy)

    for finding in compared.not_passed:
        if finding.measurement and isinstance(budget := finding.measurement.budget, Budget):
            report.skip(Part.PRECISION(dtype=dtype), Why.ILL_CONDITIONED(key=finding.key, error=budget.rms_error()))
    return max((finding.measurement.used for finding in compared.findings if finding.measurement), default=0.0)


def _imprecise(compared: Report, wide: Run, dtype: DType, policy: Policy) -> Stop:
    failure = compared.wrong[0]
    assert failure.key is not None
    where, worst = worst_element(failure)
    is_reverse = wide.mode is Mode.REVERSE
    return wrong_in(
        wide.mode.value,
        Derivative.IMPRECISE(names=[failure.key.name] if is_reverse else list(wide.vectors), dtype=dtype),
        where,
        Derivative.BOTH_PRECISIONS(
            worst=worst, dtype=dtype, wide=wide.dtype, vector="cotangent" if is_reverse else "tangent"
        ),
        Difference.REMARKS(measurement=failure.measurement),
        Derivative.PRECISION_IS_LOST(wide=wide.dtype, dtype=dtype),
        *precision_hint(compared.wrong, policy),
    )


def within_range(own: Results, wide: Results) -> Results:
    """`own`, with the true value wherever that is not finite, or so large that a step on the way may overflow."""
    leaves = dict(own)
    for key, true in wide.items():
        leaf = own[key]
        if (is_beyond := ~(np.abs(true.values) <= leaf.dtype.largest / 2)).any():
            leaves[key] = replace(leaf, data=np.where(is_beyond, leaf.dtype.store(true.values), leaf.values))
    return own.holding(leaves)


def worst_element(finding: Finding) -> tuple[Message, WorstElement]:
    measurement = finding.measurement
    assert measurement is not None and finding.key is not None
    worst, actual = measurement.worst_element(), measurement.actual
    name = element_name(replace(actual, name=finding.key.name, dtype=actual.dtype.part), worst.position)
    return Difference.WORST_ELEMENT(name=name, worst=worst, size=actual.size), worst
