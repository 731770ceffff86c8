"""Checks the outputs themselves, without which a derivative means nothing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._core.dtypes import FLOAT32, Array, finite_size, largest_finite
from ..._core.findings import Report, Stop, wrong
from ..._judge.compare import compare
from ..._judge.pairs import Agreement, Pair
from ..._judge.policy import Policy
from ..._report.words.gradients import Derivative, Undecided
from ..._run.derivatives import changed_outputs
from ..._run.runs import Results
from .derived import Differentiated
from .failures import cannot_tell, wrong_in
from .point import Point
from .precision import within_range, worst_element

# Nothing overflows at inputs whose largest element is within this factor of 1.
MODERATE_SIZE = 16


def check_outputs(own: Point, wide: Point | None, policy: Policy, report: Report) -> None:
    """Stop if the outputs are lost in the caller's dtype, or are not finite."""
    if wide is not None:
        _require_nothing_lost(own, wide, policy, report)
    if np.isfinite(own.base).all():
        return
    if (is_nan := np.isnan(own.base)).any():
        raise Stop(wrong(Derivative.OUTPUT_IS_NAN(name=own.output_name(int(is_nan.argmax())))))

    # Some outputs of -inf are a mask. Any other infinity leaves nothing to differentiate.
    is_infinite = np.isinf(own.base)
    overflows = is_infinite if wide is None else is_infinite & np.isfinite(wide.base)
    if is_infinite.all() or (own.base[overflows] > 0).any():
        name = own.output_name(int(is_infinite.argmax()))
        raise cannot_tell(Undecided.INFINITE_OUTPUT(name=name, dtype=own.coarsest))


def _require_nothing_lost(own: Point, wide: Point, policy: Policy, report: Report) -> None:
    fits = [np.abs(wide.base[span]) <= y.dtype.largest for y, span in zip(own.outputs, own.spans, strict=True)]
    is_lost = np.concatenate(fits) & ~np.isfinite(own.base)
    if not isinstance(own.program, Differentiated):  # whose precision the order below has judged
        is_collapsed = _collapsed(own, wide)
        if is_collapsed.any() and outputs_differ_grossly(own, wide, policy, report):
            is_lost |= is_collapsed
    if is_lost.any():
        position = int(is_lost.argmax())
        values = {"value": own.base[position], "wide_value": wide.base[position]}
        problem = Derivative.OUTPUT_IS_LOST(name=own.output_name(position), wide=wide.precision, **values)
        raise Stop(wrong(problem, Derivative.OUT_OF_RANGE(dtype=own.coarsest)))


def _collapsed(own: Point, wide: Point) -> Array:
    """Zeros in place of sizeable values, which go away at inputs near 1. A dropout mask's zeros would stay."""
    is_zeroed: Array = own.base == 0
    if not is_zeroed.any():
        return is_zeroed
    if all(1 / MODERATE_SIZE <= largest_finite(x) <= MODERATE_SIZE for x in own.values):
        is_zeroed &= finite_size(wide.base) > FLOAT32.eps  # a tinier value lies in a tail, as gelu's does at -6
    for output, span in zip(own.outputs, own.spans, strict=True):
        sizes = finite_size(wide.base[span])
        is_zeroed[span] &= sizes > max(sizes.max(initial=0) / 4, output.dtype.smallest_normal)
    if is_zeroed.any():
        near_one = [x / 2.0 ** np.frexp(largest_finite(x))[1] for x in own.values]
        is_zeroed &= own.evaluate(near_one) != 0
    return is_zeroed


def outputs_differ(own: Point, wide: Point, policy: Policy, report: Report) -> bool:
    """Whether widening changed the function itself, as it does a default eps or a random mask."""
    pair = Pair(within_range(own.results, wide.results), wide.results, agreement=Agreement.LAST_BIT)
    compared = compare(pair, replace(policy, precision=own.inside, formula_rtol=None))
    report.skips += compared.skips
    return bool(compared.not_passed)


def outputs_differ_grossly(own: Point, wide: Point, policy: Policy, report: Report) -> bool:
    is_gross = finite_size(own.base - wide.base).max() > finite_size(wide.base).max() / 2
    return bool(is_gross) and outputs_differ(own, wide, policy, report)


def check_same_when_differentiated(plain: Results, differentiated: Results, policy: Policy, report: Report) -> None:
    __tracebackhide__ = True
    compared = compare(Pair(differentiated, plain, keys=changed_outputs(plain, differentiated)), policy)
    report.skips += compared.skips
    if failure := compared.failure:
        where, worst = worst_element(failure)
        values = Derivative.BOTH_OUTPUTS(differentiated=worst.actual, plain=worst.expected)
        problem = Derivative.OUTPUT_CHANGES(key=failure.key)
        raise wrong_in(differentiated.run.mode.value, problem, where, values, Derivative.OTHER_PATH())
