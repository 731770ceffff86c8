"""The one comparison of two runs: is each result as near to the expected one as the expected side's rounding allows?"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

from .._core.dtypes import FLOAT32, DType
from .._core.findings import Finding, Report, Verdict, inconclusive, wrong
from .._core.keys import Key
from .._report.words.common import Difference, Doubt
from .._run.elements import difference, is_all_zero
from .budget import GROSS_ERROR, Budget, Choices, Trend
from .first_look import first_look
from .measurement import Measurement
from .own_noise import sample_own_noise
from .pairs import Agreement, Comparison, Pair
from .policy import Policy, Samples
from .reference_noise import sample_reference_noise
from .sampling import Budgets, Sampler
from .special_cases import explained_by_shared_sums, explained_by_ties, true_zeros
from .tails import explained_by_tails

# A correct kernel that rounds a few times where the reference does not has an RMS error within this many eps.
FEW_ROUNDINGS = 4

_Outcome: TypeAlias = Verdict | Doubt  # OK, WRONG, or the reason for which the comparison cannot tell


def compare(pair: Pair, policy: Policy) -> Report:
    """A finding for each of the pair's keys, and a skip for any sample that could not be taken.

    It runs only the expected side, and only if a result misses its tolerance.
    """
    __tracebackhide__ = True
    keys = list(pair.actual if pair.keys is None else pair.keys)
    findings = {}
    for key in keys:
        if pair.agreement is Agreement.BITWISE or pair.actual[key].shape != pair.expected[key].shape:
            findings[key] = _compare_bits(key, pair)

    report, comparison = Report(), Comparison(pair, policy)
    pending = [key for key in keys if key not in findings]
    for samples in policy.samples:
        sampler = Sampler(rounds_operations=samples is Samples.THOROUGH)
        findings |= _compare_values(pending, comparison, sampler)
        pending = [key for key in pending if findings[key].verdict is not Verdict.OK]
        report.skips += sampler.skips
    report.findings = [findings[key] for key in keys]
    return report


def _compare_bits(key: Key, pair: Pair) -> Finding:
    if problem := difference(key, pair.actual[key], pair.expected[key]):
        return wrong(problem, key=key, reason=pair.reason, pair=pair)
    return Finding(Verdict.OK, key=key, reason=pair.reason)


def _compare_values(keys: Collection[Key], comparison: Comparison, sampler: Sampler) -> dict[Key, Finding]:
    __tracebackhide__ = True
    measurements = {key: first_look(key, comparison) for key in keys}
    budgets: Budgets = {}
    for key, measurement in measurements.items():
        if measurement.budget and measurement.budget.is_measured and measurement.budget.misses():
            budgets[key] = measurement.budget

    narrowed: dict[Key, DType] = {}
    if budgets and comparison.pair.is_reference:
        narrowed = sample_reference_noise(budgets, comparison, sampler)
    elif budgets:
        sample_own_noise(budgets, comparison, sampler)

    outcomes = {key: _outcome(measurements[key], narrowed.get(key), comparison) for key in keys}
    if budgets:
        _apply_special_cases(outcomes, measurements, budgets, comparison, sampler)
    return {key: _finding(key, outcomes[key], measurements[key].with_final_figures(), comparison.pair) for key in keys}


def _outcome(measurement: Measurement, narrowed: DType | None, comparison: Comparison) -> _Outcome:
    """`narrowed` is set if the budget has needed samples that round to that dtype where the reference does not."""
    budget = measurement.budget
    if budget is None:
        return Verdict.WRONG
    if isinstance(budget, Choices):
        return _outcome_of_integers(budget, narrowed)
    if budget.elements_over():
        return Verdict.WRONG

    statistics = budget.statistics()
    if failing := [statistic for statistic in statistics.values() if statistic.is_over]:
        factor = comparison.policy.factor
        is_shared = all(abs(each.value) <= each.limit + factor * abs(each.baseline) for each in failing)
        # No bias of the reference excuses a result that has lost everything.
        return Doubt.SHARED_BIAS if is_shared and not is_all_zero(measurement.actual) else Verdict.WRONG
    if measurement.has_undefined:
        return Doubt.UNDEFINED
    if not budget.limits.factor or not budget.missed.size:
        return Verdict.OK

    gain = statistics.get(Trend.GAIN)
    hides_gain = gain and gain.limit >= GROSS_ERROR and abs(gain.value) > FEW_ROUNDINGS * comparison.working_dtype.eps
    if budget.rms_error() > GROSS_ERROR or hides_gain:
        return Doubt.ILL_CONDITIONED
    if narrowed and not comparison.precision and budget.rms_error() > FEW_ROUNDINGS * narrowed.eps:
        return Doubt.NARROW_ROUNDING
    return Verdict.OK


def _outcome_of_integers(choices: Choices, narrowed: DType | None) -> _Outcome:
    if choices.misses():
        return Doubt.TIE if (choices.matched | choices.varies).all() else Verdict.WRONG
    if narrowed and choices.missed.size > GROSS_ERROR * choices.size:
        return Doubt.NARROW_ROUNDING
    return Verdict.OK


def _apply_special_cases(
    outcomes: dict[Key, _Outcome],
    measurements: Mapping[Key, Measurement],
    budgets: Budgets,
    comparison: Comparison,
    sampler: Sampler,
) -> None:
    pair, dtype = comparison.pair, comparison.working_dtype
    run = pair.expected.run

    def floats_that_are(outcome: _Outcome) -> dict[Key, Budget]:
        return {key: each for key, each in budgets.items() if outcomes[key] is outcome and isinstance(each, Budget)}

    if pair.baseline and dtype.eps > FLOAT32.eps:
        suspects = floats_that_are(Verdict.WRONG)
        for key in explained_by_shared_sums(suspects, run, sampler):
            if suspects[key].rms_error() <= FEW_ROUNDINGS * dtype.eps:
                outcomes[key] = _outcome(measurements[key], None, comparison)
            else:  # so large a loss could hide a fault, such as a lost row
                outcomes[key] = Doubt.SHARED_BIAS

    still_wrong = {key: budget for key, budget in budgets.items() if outcomes[key] is Verdict.WRONG}
    if pair.is_reference and all(key.is_derivative for key in still_wrong):
        outcomes.update(dict.fromkeys(explained_by_ties(still_wrong, run, sampler), Doubt.TIE))

    suspects = floats_that_are(Verdict.WRONG)
    doubts_tails = comparison.policy.doubts_tails and not comparison.precision
    if doubts_tails and all(budget.limits.factor for budget in suspects.values()):
        outcomes.update(dict.fromkeys(explained_by_tails(suspects, run, dtype, sampler), Doubt.TAIL))

    outcomes.update(dict.fromkeys(true_zeros(floats_that_are(Doubt.ILL_CONDITIONED), run, sampler), Verdict.OK))


def _finding(key: Key, outcome: _Outcome, measurement: Measurement, pair: Pair) -> Finding:
    if outcome is Verdict.OK:
        return Finding(Verdict.OK, key=key, reason=pair.reason, measurement=measurement)
    if isinstance(outcome, Doubt):
        return inconclusive(outcome(), key=key, reason=pair.reason, measurement=measurement, pair=pair)
    problem = Difference.NOT_CLOSE(key=key, measurement=measurement)
    return wrong(problem, key=key, reason=pair.reason, measurement=measurement, pair=pair)
