"""Finds what would turn a failure into a pass, for its report."""

from __future__ import annotations

from dataclasses import replace

from .._core.dtypes import FLOAT16, FLOAT32, TF32, DType, as_dtype
from .._execution.keys import Results
from .._numerics.budget import Budget
from .findings import Expectation, Findings, Standard, not_passed, wrong
from .judge import NARROW_RMS, judge

_SMALLEST_RMS = 1 / 64  # eps. Rounding to a dtype leaves more than this, so a smaller error has another cause
_FINEST_NOISE, _COARSEST_NOISE = 2e-3, 0.35  # RMS errors: of int8 weights, and of two float4 operands
_MANY = 32  # elements, in fewer of which no pattern shows


def explaining_precision(ours: Results, findings: Findings, expected: Expectation, standard: Standard) -> DType | None:
    """The finest `precision=` with which the wrong results would pass."""
    failed = {key: ours[key] for key in wrong(findings) if key in ours}
    errors = [found.budget.rms_error() for found in wrong(findings).values() if isinstance(found.budget, Budget)]
    if not failed or len(errors) < len(wrong(findings)) or standard.is_autocast:
        return None
    current = standard.precision or standard.working
    for dtype in (FLOAT32, TF32, FLOAT16, as_dtype("bfloat16")):
        applies = current is FLOAT32 if dtype is TF32 else dtype.eps > current.eps
        could_explain = applies and _SMALLEST_RMS < max(errors) / dtype.eps <= NARROW_RMS
        if could_explain and not not_passed(judge(failed, expected, replace(standard, precision=dtype))):
            return dtype
    return None


def looks_quantized(findings: Findings) -> bool:
    """Whether an output is off all over, by noise of the size that 4 to 8 bits leave, and by no common factor."""
    for key, found in wrong(findings).items():
        if not key.is_derivative and isinstance(budget := found.budget, Budget) and budget.size >= _MANY:
            error, gain = budget.rms_error(), budget.statistics().get("gain")
            is_widespread = budget.missed.size > budget.size * (0.05 if found.actual.dtype.eps > FLOAT32.eps else 0.5)
            if is_widespread and _FINEST_NOISE < error < _COARSEST_NOISE and not (gain and abs(gain.value) > error / 2):
                return True
    return False
