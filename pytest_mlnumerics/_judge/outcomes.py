"""Turns the measurements of real results into findings, once their budgets have all their samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from .._core.dtypes import DType
from .._core.findings import Finding, Verdict, inconclusive, wrong
from .._core.keys import Key
from .._report.words.common import Difference, Doubt
from .._run.elements import is_all_zero
from .budget import GROSS_ERROR, Budget, Trend
from .choices import Choices
from .measurement import Measurement, Test
from .pairs import Comparison, Pair
from .precision import FEW_ROUNDINGS, NEAR_MISS
from .special_cases import explained_by_ties, true_zeros
from .tails import explained_by_tails
from .truth import Truth

_Outcome: TypeAlias = Verdict | Doubt  # OK, WRONG, or the reason for which the comparison cannot tell


def findings_for(
    measurements: Mapping[Key, Measurement], needs_precision: Mapping[Key, DType], comparison: Comparison, truth: Truth
) -> dict[Key, Finding]:
    __tracebackhide__ = True
    outcomes = {key: _outcome(key, each, key in needs_precision, comparison) for key, each in measurements.items()}
    if not truth.is_repeatable:
        outcomes = dict.fromkeys(outcomes, Doubt.NOT_REPEATABLE)
    _apply_special_cases(outcomes, measurements, comparison, truth)
    return {
        key: finding_for(key, outcome, measurements[key], comparison.pair, dtype=needs_precision.get(key))
        for key, outcome in outcomes.items()
    }


def finding_for(key: Key, outcome: _Outcome, measurement: Measurement | None, pair: Pair, **facts: object) -> Finding:
    measurement = measurement and measurement.with_final_figures()
    if outcome is Verdict.OK:
        return Finding(Verdict.OK, key=key, reason=pair.reason, measurement=measurement)
    if isinstance(outcome, Doubt):
        finding = inconclusive(outcome(**facts), key=key, reason=pair.reason, measurement=measurement, pair=pair)
        return replace(finding, blames_arguments=outcome is not Doubt.NARROW_ROUNDING or _is_near_miss(measurement))
    problem = Difference.NOT_CLOSE(key=key, measurement=measurement)
    return wrong(problem, key=key, reason=pair.reason, measurement=measurement, pair=pair)


def _is_near_miss(measurement: Measurement | None) -> bool:
    budget = measurement and measurement.budget
    loss = budget.whole.loss if isinstance(budget, Budget) and budget.whole else None
    return loss is None or loss.share_of_limit <= NEAR_MISS


def _outcome(key: Key, measurement: Measurement, needs_precision: bool, comparison: Comparison) -> _Outcome:
    budget = measurement.budget
    if budget is None:
        return Verdict.WRONG
    if isinstance(budget, Choices):
        return _outcome_of_integers(budget, needs_precision)
    if budget.elements_over() or (budget.whole and budget.whole.misses()):
        return Verdict.WRONG

    statistics = budget.statistics()
    if failing := [statistic for statistic in statistics.values() if statistic.is_over]:
        factor = comparison.policy.factor
        is_shared = all(abs(each.value) <= each.limit + factor * abs(each.baseline) for each in failing)
        if not is_shared:
            return Verdict.WRONG
        # No bias of the reference excuses a result that has lost everything, but a derivative may be truly saturated.
        if is_all_zero(measurement.actual):
            return Doubt.ILL_CONDITIONED if key.is_derivative else Verdict.WRONG
        # Steps of one size that are rounded to nearest all err alike. With the formula settled, that is all it is.
        is_small = all(abs(each.value) <= FEW_ROUNDINGS * comparison.working_dtype.eps for each in failing)
        if Test.ELEMENTS in measurement.test or not is_small or comparison.policy.unbiased:
            return Doubt.SHARED_BIAS
    if measurement.has_undefined:
        return Doubt.UNDEFINED

    if budget.limits.factor and budget.missed.size:
        gain, eps = statistics.get(Trend.GAIN), comparison.working_dtype.eps
        hides_gain = gain and gain.limit >= GROSS_ERROR and abs(gain.value) > FEW_ROUNDINGS * eps
        if budget.rms_error() > GROSS_ERROR or hides_gain:
            return Doubt.ILL_CONDITIONED
    return Doubt.NARROW_ROUNDING if needs_precision else Verdict.OK


def _outcome_of_integers(choices: Choices, needs_precision: bool) -> _Outcome:
    if choices.misses():
        may_be_ties = choices.matched | (choices.varies & ~choices.repeats)
        return Doubt.TIE if may_be_ties.all() else Verdict.WRONG
    return Doubt.NARROW_ROUNDING if needs_precision else Verdict.OK


def _apply_special_cases(
    outcomes: dict[Key, _Outcome], measurements: Mapping[Key, Measurement], comparison: Comparison, truth: Truth
) -> None:
    __tracebackhide__ = True

    def floats_that_are(*kinds: _Outcome) -> dict[Key, Budget]:
        budgets = {key: measurements[key].budget for key, outcome in outcomes.items() if outcome in kinds}
        return {key: each for key, each in budgets.items() if isinstance(each, Budget) and each.is_measured}

    suspects = floats_that_are(Verdict.WRONG)
    if comparison.pair.is_reference and all(key.is_derivative for key in suspects):
        # A tie would have shown in the formula.
        unsettled = {key: budget for key, budget in suspects.items() if budget.judges_elements}
        outcomes.update(dict.fromkeys(explained_by_ties(dict(unsettled), truth), Doubt.TIE))

    suspects = floats_that_are(Verdict.WRONG)
    doubts_tails = comparison.policy.doubts_tails and not comparison.precision
    if suspects and doubts_tails and all(budget.limits.factor for budget in suspects.values()):
        tails = explained_by_tails(suspects, truth.wide_run(suspects), comparison.working_dtype, truth.sampler)
        outcomes.update(dict.fromkeys(tails, Doubt.TAIL))

    outcomes.update(dict.fromkeys(true_zeros(floats_that_are(Doubt.ILL_CONDITIONED), truth), Verdict.OK))
