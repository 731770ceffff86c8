"""Finds what would turn a failure into a pass, for its report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._core.dtypes import FLOAT16, FLOAT32, TF32, DType, as_dtype
from .._core.findings import Finding
from .._core.messages import Message
from .._report.words.common import Hint
from .budget import Budget, Trend
from .compare import FEW_ROUNDINGS, compare
from .pairs import Comparison
from .policy import Policy

# Rounding to a dtype leaves an RMS error of more than this many eps, so a smaller error has another cause.
SMALLEST_ROUNDING_ERROR = 1 / 64
# Quantisation leaves an RMS error between those of int8 weights and of two float4 operands.
FINEST_QUANTISATION_ERROR = 2e-3
COARSEST_QUANTISATION_ERROR = 0.35
# Fewer elements than this show no pattern.
ENOUGH_ELEMENTS = 32


def precision_hint(wrong: Sequence[Finding], policy: Policy) -> list[Message]:
    """Name the finest `precision=` with which these wrong results would pass, if there is one."""
    budgets = [finding.measurement and finding.measurement.budget for finding in wrong]
    errors = [budget.rms_error() for budget in budgets if isinstance(budget, Budget)]
    if not wrong or wrong[0].pair is None or len(errors) < len(wrong) or policy.autocast:
        return []

    pair = wrong[0].pair
    pair = replace(pair, keys=[finding.key for finding in wrong if finding.key and finding.pair is pair])
    comparison = Comparison(pair, policy)
    for dtype in _coarser_precisions(comparison.precision or comparison.working_dtype):
        could_explain = SMALLEST_ROUNDING_ERROR < max(errors) / dtype.eps <= FEW_ROUNDINGS
        if could_explain and not compare(pair, replace(policy, precision=dtype)).not_passed:
            return [Hint.TF32() if dtype is TF32 else Hint.PRECISION(dtype=dtype)]
    return []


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
