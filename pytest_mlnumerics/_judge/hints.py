"""Says which question a result has failed, where, and what would turn that into a pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT16, FLOAT32, TF32, DType, as_dtype, widen
from .._core.exceptions import Unsupported, attempt
from .._core.findings import Finding
from .._core.messages import Message
from .._report.words.common import NAME_OF_ERROR, Doubt, Hint, Question
from .._run.elements import shifted
from .budget import GROSS_ERROR, Budget, Trend
from .compare import compare
from .measurement import Test
from .pairs import Comparison
from .policy import Policy
from .precision import FEW_ROUNDINGS
from .sides import Side
from .whole import Whole

# Rounding to a dtype leaves an RMS error of more than this many eps, so a smaller error has another cause.
SMALLEST_ROUNDING_ERROR = 1 / 64
# Quantisation leaves an RMS error between those of int8 weights and of two float4 operands.
FINEST_QUANTISATION_ERROR = 2e-3
COARSEST_QUANTISATION_ERROR = 0.35
# Fewer elements than this show no pattern.
ENOUGH_ELEMENTS = 32
# A line is named only if its rounding alone takes this share of what the real result takes of its limit.
TELLING_SHARE = 1 / 4


def explanation(failed: Sequence[Finding], policy: Policy) -> list[Message]:
    """The notes on some findings of `compare`, which are all wrong or all inconclusive."""
    __tracebackhide__ = True
    if of_formula := [each for each in failed if each.measurement and each.measurement.test is Test.FORMULA]:
        return _on_the_formula(of_formula, policy)
    wrong = [finding for finding in failed if finding.is_wrong]
    imprecise = wrong or [finding for finding in failed if finding.says(Doubt.NARROW_ROUNDING)]
    return [*_on_the_precision(imprecise), *precision_hint(wrong, policy)]


def _on_the_formula(wrong: Sequence[Finding], policy: Policy) -> list[Message]:
    def size_of(finding: Finding) -> float:
        """The smallest `formula_rtol` that each element is within."""
        measurement = finding.measurement
        assert measurement is not None and isinstance(measurement.budget, Budget)
        budget, tolerance = measurement.budget, measurement.rule.tolerance
        sizes = abs(widen(measurement.expected.take(budget.missed))) + measurement.typical
        return max(float((budget.error / sizes).max(initial=0)), tolerance.rtol)

    worst = max(wrong, key=size_of)
    assert worst.measurement is not None and worst.pair is not None
    size, run_in, comparison = size_of(worst), worst.measurement.run_in, Comparison(worst.pair, policy)
    how = Question.RUN_IN(dtype=run_in) if run_in else Question.REPLAYED()
    notes = [Question.FORMULA(how=how, key=worst.key, size=size)]
    if size < GROSS_ERROR:
        unit = 10 ** math.floor(math.log10(size))
        notes.append(Question.FORMULA_RTOL(rtol=math.ceil(1.1 * size / unit) * unit, now=comparison.formula_rtol))
    if run_in and size < FEW_ROUNDINGS * comparison.working_dtype.eps:
        notes.append(Question.ROUNDS_ANYWAY(dtype=comparison.working_dtype))
    return notes


def _on_the_precision(failed: Sequence[Finding]) -> list[Message]:
    __tracebackhide__ = True
    wholes = []
    for finding in failed:
        budget = finding.measurement and finding.measurement.budget
        if isinstance(budget, Budget) and budget.whole and budget.whole.loss:
            wholes.append((finding, budget.whole, budget.whole.loss))
    if not wholes:
        return []

    finding, whole, loss = wholes[0]
    assert finding.measurement is not None and finding.pair is not None
    whose = Question.OF_THE_REFERENCE() if finding.pair.is_reference else Question.OF_THE_OTHER_RUN()
    wording = Question.MULTIPLE if loss.multiple < math.inf else Question.EXACT
    described = wording(error=NAME_OF_ERROR[loss.kind], key=finding.key, multiple=loss.multiple, whose=whose)
    is_formula_right = finding.measurement.formula_rtol is not None
    notes = [(Question.PRECISION if is_formula_right else Question.EITHER)(loss=described)]
    line = attempt(_lossiest_line, finding, whole) if is_formula_right else None
    return notes if line is None or isinstance(line, Unsupported) else [*notes, Question.LINE(line=line)]


def _lossiest_line(finding: Finding, whole: Whole) -> str | None:
    """Replay f with the results of only some lines rounded, and bisect over the lines."""
    key, pair, measurement = finding.key, finding.pair, finding.measurement
    assert key is not None and pair is not None and measurement is not None
    side = Side(pair.actual, [key])
    if (exact := side.exact([key]).get(key)) is None:
        return None

    def loss_of(lines: Sequence[str | None]) -> float:
        rounded = side.rounded([key], Rounding(lines=frozenset(lines)))[key]
        return whole.used_by(shifted(rounded, exact, whole.truth_like(exact)))

    lines = side.lines(key)
    while len(lines) > 1:
        lines = max(lines[: len(lines) // 2], lines[len(lines) // 2 :], key=loss_of)
    is_telling = lines and loss_of(lines) >= TELLING_SHARE * whole.used_by(measurement.actual)
    return lines[0] if is_telling else None


def precision_hint(wrong: Sequence[Finding], policy: Policy) -> list[Message]:
    """Name the finest `precision=` with which these wrong results would pass, if there is one."""
    budgets = [finding.measurement and finding.measurement.budget for finding in wrong]
    errors = [budget.rms_error() for budget in budgets if isinstance(budget, Budget)]
    if not wrong or wrong[0].pair is None or len(errors) < len(wrong) or policy.autocast:
        return []

    pair = wrong[0].pair
    pair = replace(pair, keys=[finding.key for finding in wrong if finding.key and finding.pair is pair])
    comparison = Comparison(pair, policy)
    may_round_more = not comparison.precision and comparison.working_dtype.eps > FLOAT32.eps
    if may_round_more and all(map(_misses_only_as_a_whole, budgets)):
        return [Hint.PRECISION(dtype=comparison.working_dtype)]
    for dtype in _coarser_precisions(comparison.precision or comparison.working_dtype):
        could_explain = SMALLEST_ROUNDING_ERROR < max(errors) / dtype.eps <= FEW_ROUNDINGS
        if could_explain and not compare(pair, replace(policy, precision=dtype)).not_passed:
            return [Hint.TF32() if dtype is TF32 else Hint.PRECISION(dtype=dtype)]
    return []


def _misses_only_as_a_whole(budget: object) -> bool:
    if not isinstance(budget, Budget) or any(statistic.is_over for statistic in budget.statistics().values()):
        return False
    return budget.has_each_element_within_its_bound()


def _coarser_precisions(current: DType) -> list[DType]:
    coarser = [dtype for dtype in (FLOAT32, FLOAT16, as_dtype("bfloat16")) if dtype.eps > current.eps]
    return [TF32, *coarser] if current is FLOAT32 else coarser


def quantisation_hint(wrong: Sequence[Finding]) -> list[Message]:
    return [Hint.QUANTISED()] if any(map(_looks_quantised, wrong)) else []


def _looks_quantised(finding: Finding) -> bool:
    """Whether an output is off all over, by noise of the size that 4 to 8 bits leave, and by no common factor."""
    measurement = finding.measurement
    if measurement is None or finding.key is None or finding.key.is_derivative:
        return False
    budget = measurement.budget
    if not isinstance(budget, Budget) or budget.size < ENOUGH_ELEMENTS:
        return False

    error, gain = budget.rms_error(), budget.statistics().get(Trend.GAIN)
    least_share = 0.05 if measurement.actual.dtype.eps > FLOAT32.eps else 0.5  # a 16-bit tolerance hides most of it
    is_widespread = budget.missed.size > least_share * budget.size
    is_common_factor = gain is not None and abs(gain.value) > error / 2
    return is_widespread and not is_common_factor and FINEST_QUANTISATION_ERROR < error < COARSEST_QUANTISATION_ERROR
