"""The one comparison of two runs. It asks whether their formula is the same, and whether the actual one is as precise.

docs/error-model.md explains the method.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from .. import _backends
from .._core.dtypes import FLOAT32
from .._core.findings import Finding, Report, Verdict, wrong
from .._core.keys import Key
from .._core.tolerances import Tolerance
from .._report.words.common import Checked
from .._report.words.skips import Part, Why
from .._run.elements import difference, same_bits, shifted
from .._run.leaves import Leaf
from .first_look import first_look
from .formula import Formula, ask_formula
from .literals import differs_by_literals
from .measurement import Measurement, Test
from .outcomes import finding_for, findings_for
from .own_noise import sample_own_noise
from .pairs import Agreement, Allowance, Comparison, Pair
from .policy import Policy
from .precision import sample_precision
from .sampling import Budgets, Sampler
from .sides import Side
from .truth import Truth, exact_truth
from .whole import SHORTEST_ROW


def compare(pair: Pair, policy: Policy) -> Report:
    """A finding for each of the pair's keys, and a skip for any question or sample that was not possible."""
    __tracebackhide__ = True
    keys = list(pair.actual if pair.keys is None else pair.keys)
    report, comparison, findings = Report(), Comparison(pair, policy), {}
    for key in keys:
        if pair.agreement is Agreement.BITWISE or pair.actual[key].shape != pair.expected[key].shape:
            findings[key] = _compare_bits(key, pair)

    sampler, pending = Sampler(), [key for key in keys if key not in findings]
    if pending and pair.is_reference:
        findings |= _against_a_reference(pending, comparison, sampler, report)
    elif pending:
        findings |= _against_itself(pending, comparison, sampler, report)
    report.findings = [findings[key] for key in keys]
    report.skips += sampler.skips
    return report


def _compare_bits(key: Key, pair: Pair) -> Finding:
    if problem := difference(key, pair.actual[key], pair.expected[key]):
        return wrong(problem, key=key, reason=pair.reason, pair=pair)
    return Finding(Verdict.OK, key=key, reason=pair.reason)


def _against_a_reference(
    keys: Collection[Key], comparison: Comparison, sampler: Sampler, report: Report
) -> dict[Key, Finding]:
    __tracebackhide__ = True
    truth = exact_truth(Side(comparison.pair.expected, keys), keys, sampler)
    asked = [key for key in keys if _has_a_formula(key, comparison) and truth.is_repeatable]
    # Ranks must all call f equally often, whatever their results are.
    if not _backends.is_distributed():
        stored = truth.as_stored(truth.leaves)
        asked = [key for key in asked if not _shows_its_formula(key, stored[key], comparison)]
    return _two_questions(keys, asked, comparison, truth, report)


def _against_itself(
    keys: Collection[Key], comparison: Comparison, sampler: Sampler, report: Report
) -> dict[Key, Finding]:
    """Without complete records of both runs there is no truth, and the expected run must stand for it."""
    __tracebackhide__ = True
    pair = comparison.pair
    asked = [key for key in keys if _has_a_formula(key, comparison)]
    asked = [key for key in asked if not _shows_its_formula(key, pair.expected[key], comparison)]
    asked = [key for key in asked if not same_bits(pair.actual[key], pair.expected[key])]
    expected = pair.replayed or Side(pair.expected, keys)
    asked = [key for key in asked if expected.gap(key) is None]
    actual = Side(pair.actual, asked, pair.loss_scale)
    exact = expected.exact([key for key in asked if actual.gap(key) is None])

    findings = {}
    truth = Truth(expected, exact, pair.expected.run, sampler, pair.shifts_positions)
    if exact and comparison.is_symmetric:
        findings = _two_questions(list(exact), list(exact), comparison, truth, report)
    elif exact:  # autocast has said how it rounds, which the plain run's budget must be told
        findings = _wrong_formula(ask_formula(list(exact), comparison, actual, truth), comparison)

    truth = replace(truth, leaves=dict(pair.expected), is_exact=pair.replayed is not None)
    measurements = {
        key: _measure(key, comparison.actual(key), pair.expected[key], Test.ELEMENTS, comparison)
        for key in keys
        if key not in findings
    }
    sample_own_noise(_open_budgets(measurements), comparison, truth)
    return findings | findings_for(measurements, {}, comparison, truth)


def _has_a_formula(key: Key, comparison: Comparison) -> bool:
    """A tolerance that the user has set replaces both questions."""
    actual = comparison.actual(key)
    is_default = actual.dtype.inexact and comparison.allowance(actual).is_default and bool(comparison.policy.factor)
    return is_default and comparison.pair.agreement is Agreement.ROUNDING


def _shows_its_formula(key: Key, truth: Leaf, comparison: Comparison) -> bool:
    """Whether a real result of 32 bits or more is itself as near to the truth as a formula must be."""
    actual = comparison.actual(key)
    allowance = comparison.allowance(actual)
    if allowance.dtype.eps > FLOAT32.eps or comparison.formula_rtol < allowance.tolerance.rtol:
        return False
    budget = first_look(key, actual, truth, allowance, comparison, Test.ELEMENTS).budget
    return budget is not None and not budget.misses()


def _two_questions(
    keys: Collection[Key], asked: Collection[Key], comparison: Comparison, truth: Truth, report: Report
) -> dict[Key, Finding]:
    """The formula is `asked` of some of the keys. A wrong one makes it pointless to ask more of any of those."""
    __tracebackhide__ = True
    pair = comparison.pair
    side = Side(pair.actual, asked)
    formula = ask_formula(asked, comparison, side, truth) if asked else Formula()
    _note_how_sharply(formula, comparison, report)
    findings = _wrong_formula(formula, comparison)

    real = {key: _without_approximation(key, formula, side, comparison, truth) for key in keys if key not in findings}
    passed, settled = set(formula.ours), formula.settled
    del formula, side  # they hold all of the actual side in float64
    stored = truth.as_stored(truth.leaves)
    measurements = {
        key: _measure_real_result(key, actual, stored[key], key in passed, key in settled, comparison)
        for key, actual in real.items()
    }
    needs_precision = sample_precision(_open_budgets(measurements), comparison, truth)
    return findings | findings_for(measurements, needs_precision, comparison, truth)


def _wrong_formula(formula: Formula, comparison: Comparison) -> dict[Key, Finding]:
    findings = {}
    for key in formula.ours if formula.wrong else ():
        verdict = Verdict.WRONG if key in formula.wrong else Verdict.OK
        measurement = formula.measurements.get(key)
        if measurement is not None:
            measurement = replace(measurement, run_in=formula.run_in.get(key))
        findings[key] = finding_for(key, verdict, measurement, comparison.pair)
    return findings


def _without_approximation(key: Key, formula: Formula, side: Side, comparison: Comparison, truth: Truth) -> Leaf:
    """The real result, less what is no loss of precision: the caller's `formula_rtol`, or how its literals round."""
    actual = comparison.actual(key)
    if key not in formula.ours:
        return actual
    if comparison.policy.formula_rtol is None and not differs_by_literals(key, side, truth, comparison):
        return actual
    return replace(shifted(actual, formula.ours[key], truth.leaves[key]), dtype=actual.dtype)


def _measure_real_result(
    key: Key, actual: Leaf, true: Leaf, has_formula: bool, is_settled: bool, comparison: Comparison
) -> Measurement:
    """Each element is judged too, unless the formula is settled and the caller asks for no extra precision."""
    expected = comparison.pair.expected
    forbids_roundings = comparison.precision and comparison.precision.eps < comparison.working_dtype.eps
    test = Test.WHOLE if is_settled and not forbids_roundings else Test.WHOLE | Test.ELEMENTS
    has_baseline = expected.run.dtype is None or comparison.is_symmetric
    allowance = comparison.allowance(actual)
    is_wide = has_formula and has_baseline and allowance.is_default and allowance.dtype.eps <= FLOAT32.eps
    if is_wide and _is_one_16_bit_rounding(expected[key], true, comparison):
        # One rounding is typically off by a quarter of an eps. A whole eps would hide a running sum in 16 bits.
        source = f"one rounding to {comparison.working_dtype}, as in the reference"
        allowance = allowance._replace(tolerance=Tolerance(comparison.working_dtype.eps / 4, source=source))
    measurement = _measure(key, actual, true, test, comparison, allowance, has_formula=has_formula)
    if has_formula:
        measurement = replace(measurement, formula_rtol=comparison.formula_rtol)
    if has_baseline:
        measurement = replace(measurement, baseline=expected[key])
        if measurement.budget and measurement.budget.is_measured:
            measurement.budget.add(expected[key], is_baseline=True)
    return measurement


def _is_one_16_bit_rounding(expected: Leaf, true: Leaf, comparison: Comparison) -> bool:
    """Whether the expected side has rounded a few numbers, such as a loss, to 16 bits, whatever it then cast them to.

    How near to the truth so few roundings fall is luck, which samples of the same values would only repeat.
    """
    dtype = comparison.working_dtype
    if expected.size >= SHORTEST_ROW or dtype.eps <= FLOAT32.eps or dtype.is_narrow or expected.dtype.is_complex:
        return False
    values = expected.cast(FLOAT32)
    is_on_the_grid = same_bits(values.cast(dtype).cast(FLOAT32), values)
    return is_on_the_grid and not same_bits(values, true.cast(FLOAT32))


def _measure(
    key: Key,
    actual: Leaf,
    expected: Leaf,
    test: Test,
    comparison: Comparison,
    allowance: Allowance | None = None,
    *,
    has_formula: bool = False,
) -> Measurement:
    allowance = allowance or comparison.allowance(actual)
    if not allowance.is_default:
        test = Test.ELEMENTS
    elif (formula_rtol := comparison.policy.formula_rtol) and not has_formula:
        # What is formula and what is rounding cannot be told apart here, so the result may be off by both.
        rtol = allowance.tolerance.rtol + formula_rtol
        allowance, test = allowance._replace(tolerance=Tolerance(rtol, source="formula_rtol")), Test.ELEMENTS
    return first_look(key, actual, expected, allowance, comparison, test)


def _open_budgets(measurements: Mapping[Key, Measurement]) -> Budgets:
    return {key: each.budget for key, each in measurements.items() if each.budget and each.budget.is_measured}


def _note_how_sharply(formula: Formula, comparison: Comparison, report: Report) -> None:
    """Say so where 16-bit arguments have left the formula less sharply checked than a replay would."""
    if comparison.working_dtype.eps <= FLOAT32.eps or not comparison.pair.is_reference:
        return
    if any(formula.run_in.get(key) is FLOAT32 for key in formula.ours):
        report.checked.append(Checked.FORMULA_IN_FLOAT32())
    if formula.is_out_of_reach:
        report.skip(Part.FORMULA(), Why.FORMULA_IS_OUT_OF_REACH(dtype=comparison.working_dtype))
