"""The first question: with rounding out of the way, do the two sides compute the same thing?"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from .. import _backends
from .._backends.records import Gap
from .._backends.rounding import Rounding
from .._compare.scale import typical_magnitude
from .._core.blocks import sample_positions
from .._core.dtypes import FLOAT32, FLOAT64, TF32, DType, widen
from .._core.keys import Key
from .._core.tolerances import Tolerance
from .._run.elements import rms_distance, rms_size, shifted
from .._run.leaves import Leaf
from .._run.plan import wider_precisions
from .._run.runs import Results
from .._run.widening import widened
from .budget import Budget
from .first_look import first_look
from .measurement import Measurement, Test
from .pairs import Allowance, Comparison
from .precision import FEW_ROUNDINGS
from .sampling import Budgets, Sample
from .sides import Side
from .special_cases import explained_by_ties
from .truth import Truth

# A wide result that is this many times further from the truth than the real one does not stand for the real one.
FAR_WORSE = 4
# A failure's table shows the errors of the right results too, unless there are more results than this.
FEW_RESULTS = 24


@dataclass
class Formula:
    """The answer for each result about which the question could be asked."""

    ours: dict[Key, Leaf] = field(default_factory=dict)  # the actual side's wide results
    run_in: dict[Key, DType] = field(default_factory=dict)  # for those that come from a real run, its dtype
    wide_run: Side | None = None  # that run
    measurements: dict[Key, Measurement] = field(default_factory=dict)
    is_out_of_reach: bool = False  # whether some result has neither a complete record nor a wide run, on either side
    wrong: set[Key] = field(default_factory=set)
    settled: set[Key] = field(default_factory=set)  # they agree so closely that only precision is left to ask

    def give_up(self, keys: Collection[Key]) -> None:
        """Leave these results to the test of each real element."""
        for key in keys:
            del self.ours[key]


def ask_formula(keys: Collection[Key], comparison: Comparison, actual: Side, truth: Truth) -> Formula:
    __tracebackhide__ = True
    formula = _wide_results([key for key in keys if _is_wide(key, truth, comparison)], comparison, actual)
    formula.is_out_of_reach = len(formula.ours) < len(keys)
    allowances = {key: _allowance(key, truth.leaves[key], comparison) for key in formula.ours}

    def measure(key: Key) -> Measurement:
        ours = formula.ours[key].cast(formula.ours[key].dtype.widened)
        return first_look(key, ours, truth.leaves[key], allowances[key], comparison, Test.FORMULA)

    budgets: Budgets = {}
    for key in list(formula.ours):
        if _is_close(formula.ours[key], truth.leaves[key], allowances[key].tolerance):
            continue
        measurement = measure(key)
        if measurement.budget is None or _is_unlike_the_real_result(key, formula, comparison, truth):
            formula.is_out_of_reach |= measurement.budget is not None and key in formula.run_in
            formula.give_up([key])
        else:
            formula.measurements[key], budgets[key] = measurement, measurement.budget

    formula.wrong = set(_unexplained(budgets, formula, comparison, actual, truth))
    for key in formula.ours.keys() - formula.wrong:
        budget = budgets.get(key)
        if not isinstance(budget, Budget) or budget.rms_error() <= comparison.formula_rtol:
            formula.settled.add(key)
    if formula.wrong and len(keys) <= FEW_RESULTS:
        formula.measurements |= {key: measure(key) for key in formula.ours if key not in formula.measurements}
    return formula


def _is_wide(key: Key, truth: Truth, comparison: Comparison) -> bool:
    """Whether the truth is so far under the arguments' rounding that a formula can be held against it."""
    is_real_and_narrow = truth.side.gap(key) is not None and truth.run.dtype is None
    return not is_real_and_narrow or comparison.accumulator is FLOAT64


def _wide_results(keys: Collection[Key], comparison: Comparison, actual: Side) -> Formula:
    """Replayed if their record is complete. Otherwise a function with 16-bit arguments may take wider ones."""
    __tracebackhide__ = True
    formula = Formula(actual.exact(keys))
    others = [key for key in keys if key not in formula.ours]
    # A kernel that is said to round to 16 bits inside may do that whatever its arguments are.
    rounds_anyway = comparison.precision not in (None, TF32, FLOAT32, FLOAT64)
    if not others or not comparison.pair.is_reference or comparison.working_dtype.eps <= FLOAT32.eps or rounds_anyway:
        return formula

    program = actual.results.run.program
    is_kernel = program.framework != "numpy" and any(actual.gap(key) is Gap.KERNEL for key in others)
    for dtype in wider_precisions(program):
        if not (is_kernel and dtype is FLOAT64) and isinstance(wide := widened(actual.results, others, dtype), Results):
            formula.ours |= wide
            formula.run_in, formula.wide_run = dict.fromkeys(others, dtype), Side(wide, others)
            if _backends.is_distributed():  # ranks must all call f equally often, whatever their results are
                formula.wide_run.record()
            break
    return formula


def _allowance(key: Key, truth: Leaf, comparison: Comparison) -> Allowance:
    """A difference that the result's dtype cannot hold, or that a GPU flushes to zero, is none."""
    dtype, rtol = comparison.actual(key).dtype, comparison.formula_rtol
    smallest = max(dtype.subnormal / 2, dtype.in_precision(FLOAT32).smallest_normal)
    atol = max(rtol * typical_magnitude(truth.view(), measured=True), smallest)
    return Allowance(dtype, Tolerance(rtol, atol, source="formula_rtol"))


def _is_close(ours: Leaf, truth: Leaf, tolerance: Tolerance) -> bool:
    """It takes no memory, where a measurement takes several times that of a large gradient."""
    if not truth.size:
        return True
    ours = ours.beside(truth)
    return truth.storage.excess(ours.data, truth.data, tolerance.rtol, True) <= (tolerance.atol or 0)


def _is_unlike_the_real_result(key: Key, formula: Formula, comparison: Comparison, truth: Truth) -> bool:
    """So it is for code that relies on rounding, and for a kernel that takes float32 but reads or stores 16 bits."""
    ours, real, true = formula.ours[key], comparison.actual(key), truth.leaves[key]
    gap, size, narrow = rms_distance(ours, true), rms_size(true), comparison.working_dtype
    if key in formula.run_in and _is_held_by(ours, narrow) and not _is_held_by(true, narrow):
        return gap < FEW_ROUNDINGS * narrow.eps * size or gap > FAR_WORSE * rms_distance(real, true)
    return gap > FAR_WORSE * rms_distance(real, true) and gap > real.dtype.eps * size


def _is_held_by(result: Leaf, dtype: DType) -> bool:
    values = widen(result.take(sample_positions(result.size))).real
    return bool(np.array_equal(dtype.round(values), values, equal_nan=True))


def _unexplained(
    budgets: Budgets, formula: Formula, comparison: Comparison, actual: Side, truth: Truth
) -> Collection[Key]:
    """The results that differ by more than float32's noise, rounded constants or a convention at a tie explain."""
    __tracebackhide__ = True
    if not any(budget.misses() for budget in budgets.values()):
        return ()
    sampler, ours, theirs = truth.sampler, actual.constants, truth.side.constants
    is_tf32 = FLOAT32 in formula.run_in.values()
    rounding = Rounding(
        everything=comparison.accumulator,
        factors=TF32 if is_tf32 else None,
        widened_to=FLOAT32,
        moves_constants=ours | theirs if comparison.pair.shifts_positions else ours ^ theirs,
    )

    def of_both_sides(keys: Collection[Key], seed: int) -> Sample:
        """The truth with the noise of either side, since each formula is ill-conditioned in its own places."""
        sample = dict(truth.sample(keys, replace(rounding, seed=seed)))
        if seed == 1:  # which settles most failures
            return sample
        replayed = [key for key in sample if key not in formula.run_in and sample[key].shape == formula.ours[key].shape]
        noisy = sampler.replay(actual, replayed, replace(rounding, seed=seed + (1 << 16)))
        return sample | {key: shifted(sample[key], leaf, formula.ours[key]) for key, leaf in noisy.items()}

    missing = sampler.fill(budgets, of_both_sides)
    if missing and _rounds_in_a_wide_run(missing, formula, truth):
        formula.is_out_of_reach = True
        formula.give_up(missing)
        return ()
    missing = _unlike_a_real_run(missing, formula, actual, truth)
    if missing and comparison.pair.is_reference and all(key.is_derivative for key in missing):
        formula.give_up(tied := explained_by_ties(missing, truth))
        return missing.keys() - tied
    return missing


def _unlike_a_real_run(missing: Budgets, formula: Formula, actual: Side, truth: Truth) -> Budgets:
    """Where a replay faces a real run, the replayed side's own real run counts as a sample.

    The two differ where a function makes its weights with `.bfloat16()`, or takes an eps from its arguments' dtype.
    """
    __tracebackhide__ = True
    if theirs := [key for key in missing if key in formula.run_in and truth.side.gap(key) is None]:
        for key, leaf in truth.sampler.take(truth.wide_run(theirs), theirs).items():
            missing[key].add(leaf)
    if ours := [key for key in missing if key not in formula.run_in and truth.side.gap(key) is not None]:
        for key, leaf in truth.sampler.take(replace(actual.results.run, dtype=truth.run.dtype), ours).items():
            missing[key].add(shifted(leaf, formula.ours[key], truth.leaves[key]))
    return {key: budget for key, budget in missing.items() if budget.misses()}


def _rounds_in_a_wide_run(missing: Collection[Key], formula: Formula, truth: Truth) -> bool:
    """Whether a real run in a wide dtype is seen to cast to 16 bits all the same."""
    __tracebackhide__ = True
    sides = [formula.wide_run] if formula.wide_run else []
    if any(truth.side.gap(key) for key in missing):
        sides.append(Side(Results(truth.run, truth.leaves), missing))
    return any(side.coarsest.eps > FLOAT32.eps for side in sides)
