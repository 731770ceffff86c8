"""The one comparison of two runs: is each result as near the truth as rounding the reference leaves it?

docs/error-model.md gives the steps in words.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, FLOAT64, TF32, DType, as_dtype, coarser, widen
from .._execution.keys import Key, Results
from .._execution.sampling import Run
from .._numerics.budget import GROSS, Budget, Choices
from .findings import Expectation, Finding, Findings, Standard, Verdict
from .tails import in_a_tail
from .tolerance import first_look

_Budgets = dict[Key, Budget | Choices]
_Sampler = Callable[[Collection[Key], int], Results]

# After so many samples, a result with more misses than this is given up if they have stopped falling. Doubling the
# samples more than halves the misses of noise, but a flipped ReLU shows in only one sample of three, so a few wait.
_HOPELESS = {2: 1024, 4: 256, 8: 16, 16: 0}
_FALLING = 0.75
_NEAR = 1.25  # times its bound. The largest of twice as many samples is often that much larger
_MOST_SAMPLES = 32  # after which one such flip in 100,000 has not shown
NARROW_RMS = 4  # eps. A right kernel that rounds a few times where the reference does not stays within it
_LOST = GROSS / 4  # an error of 400,000 float32 eps is no loss of digits, but the residue of a zero
_LUCKY_SAMPLES = 8  # since a result of few elements may be lucky in some
_FEW_ELEMENTS = 8


def judge(ours: Results, expected: Expectation, standard: Standard) -> Findings:
    """The function under test is not run here, unless it is its own reference."""
    __tracebackhide__ = True
    findings = {key: first_look(key, leaf, expected.truth[key.plain], standard) for key, leaf in ours.items()}
    doubtful = {key: x.budget for key, x in findings.items() if x.budget and x.budget.is_measured and x.budget.misses()}
    narrowed: dict[Key, DType] = {}
    if expected.is_f and doubtful:
        _sample_f(doubtful, expected, standard)
    elif doubtful:
        narrowed = _sample_reference(doubtful, expected, standard)
    verdicts = {key: _verdict(found, narrowed.get(key), standard) for key, found in findings.items()}
    if expected.baseline and not expected.is_f and standard.working.eps > FLOAT32.eps:
        suspects = {key: findings[key] for key in doubtful if verdicts[key] is Verdict.WRONG}
        verdicts |= _with_shared_losses(suspects, expected.run, standard)
    wrong = [key for key in doubtful if verdicts[key] is Verdict.WRONG]
    if not expected.is_f and all(key.is_derivative for key in wrong):
        verdicts |= dict.fromkeys(_tied({key: doubtful[key] for key in wrong}, expected.run), Verdict.TIE)
    left = {key: x for key, x in doubtful.items() if verdicts[key] is Verdict.WRONG and isinstance(x, Budget)}
    if standard.doubts_tails and all(budget.limits.factor for budget in left.values()):
        verdicts |= dict.fromkeys(in_a_tail(left, expected.run, standard.working), Verdict.TAIL)
    for key in _zeros(
        {key: x for key, x in doubtful.items() if verdicts[key] is Verdict.ILL_CONDITIONED}, expected.run
    ):
        verdicts[key] = Verdict.OK
    return {key: found.concluded(verdicts[key]) for key, found in findings.items()}


def _sample(budgets: _Budgets, sampler: _Sampler) -> _Budgets:
    """Return those that still miss. Bounds only grow, so a result that has passed needs no more samples."""
    before = {key: budget.misses() for key, budget in budgets.items()}
    running = {key: budget for key, budget in budgets.items() if before[key]}
    for count in range(1, _MOST_SAMPLES + 1):
        if not running:
            break
        found = sampler({key.plain for key in running}, count)
        for key, budget in list(running.items()):
            if key.plain in found and found[key.plain].values.size == budget.size:
                budget.add(found[key.plain].values)
            misses = budget.misses()
            is_stuck = misses > max(_HOPELESS.get(count, math.inf), _FALLING * before[key])
            if not misses or (is_stuck and not _is_near(budget)):
                del running[key]
            before[key] = misses if count in _HOPELESS else before[key]
    return {key: budget for key, budget in budgets.items() if budget.misses()}


def _is_near(budget: Budget | Choices) -> bool:
    """Whether only elements miss, and each by so little that more samples may still explain it."""
    if not isinstance(budget, Budget) or budget.misses() > budget.elements_over():
        return False
    return bool((budget.error <= _NEAR * budget.bounds()).all())


def _sample_f(budgets: _Budgets, expected: Expectation, standard: Standard) -> None:
    """A fault that outlasts a call, such as a stale workspace, shifts all later runs alike. That shift is no noise."""
    sampler, truth = _of_f(expected, standard), expected.truth
    if standard.is_autocast or expected.run.precision not in (None, standard.working):
        _sample(budgets, sampler)
        return
    for key, budget in budgets.items():
        budget.add(truth[key.plain].values)  # f's own run is no more exact than a sample, so it is one
    shifts = {
        key: widen(now.values) - widen(truth[key].values)
        for key, now in expected.run.sample({key.plain for key in budgets}, None, 0).items()
        if key in truth and now.dtype.inexact and now.values.shape == truth[key].values.shape
    }

    def unshifted(keys: Collection[Key], seed: int) -> Results:
        return {
            key: replace(y, values=widen(y.values) - shifts[key]) if key in shifts and shifts[key].any() else y
            for key, y in sampler(keys, seed).items()
        }

    _sample(budgets, unshifted)


def _of_f(expected: Expectation, standard: Standard) -> _Sampler:
    """f may be a kernel whose operations cannot be seen, so its inputs move too."""
    run, dtype = expected.run, standard.precision or standard.working
    if standard.precision:
        rounding = Rounding(dtype, pointwise=dtype is not TF32 and not standard.is_autocast)
    else:  # what was widened goes back to the working dtype, and an upcast stays one
        rounding = Rounding(dtype, only=run.precision) if run.precision else Rounding(narrow_attention=True)
    return lambda keys, seed: run.moved(dtype, seed).sample(keys, rounding, seed)


def _sample_reference(budgets: _Budgets, expected: Expectation, standard: Standard) -> dict[Key, DType]:
    """As it computes, and then with more of it rounded to f's precision. Return the results that needed that."""
    baseline = expected.baseline({key.plain for key in budgets}) if expected.baseline else {}
    for key, budget in budgets.items() if baseline else ():
        budget.add(baseline[key.plain].values, is_baseline=True)
    wide, accumulator = expected.run, standard.working.in_precision(FLOAT32)
    run, own = (replace(wide, precision=None), Rounding()) if baseline else (wide, Rounding(accumulator))
    is_opaque: dict[Key, bool] = {}

    def sampler(rounding: Rounding, keys: Collection[Key], seed: int) -> Results:
        visible = [key for key in keys if not is_opaque.get(key)]
        found = run.sample(visible, rounding, seed) if visible else {}
        for key in found.keys() - is_opaque.keys():
            retries = range(_LUCKY_SAMPLES * (found[key].values.size <= _FEW_ELEMENTS))
            others = (run.sample([key], rounding, _MOST_SAMPLES + 1 + retry) for retry in retries)
            is_opaque[key] = all(_is_opaque(key, x, baseline, expected) for x in itertools.chain([found], others))
        if opaque := [key for key in keys if is_opaque.get(key)]:  # it is one operation, so its operands move
            found |= wide.moved(coarser(rounding.dtype, accumulator), seed).sample(opaque, None, seed)
        return found

    missing = _sample(budgets, functools.partial(sampler, own))
    given = as_dtype("bfloat16") if standard.working.is_narrow else standard.working
    precision = standard.precision or coarser(given, own.coarsest)
    hides_roundings = any(is_opaque.values()) or (own.saw_sums_of_products and precision.eps > FLOAT32.eps)
    if not hides_roundings and all(dtype.eps >= precision.eps for dtype in own.seen):
        return {}
    # A kernel with a float32 result may feed 16-bit operands to a matmul, but has no reason to round the rest.
    wider = [key for key in missing if baseline and 0 < baseline[key.plain].dtype.eps < precision.eps]
    wider = list(missing) if precision is TF32 else [] if standard.precision else wider
    for keys, pointwise in ((missing.keys() - set(wider), True), (wider, False)):
        _sample({key: missing[key] for key in keys}, functools.partial(sampler, Rounding(precision, pointwise)))
    return dict.fromkeys(missing, precision)


def _is_opaque(key: Key, sample: Results, baseline: Results, expected: Expectation) -> bool:
    """Whether rounding happened where no sample can see it, as in NumPy or in a Triton kernel."""
    if key not in sample:
        return True
    plain, truth = (widen((baseline or expected.truth)[key].values), widen(expected.truth[key].values))
    is_exact = bool(baseline and expected.run.precision) and np.array_equal(plain, truth, equal_nan=True)
    return not is_exact and np.array_equal(widen(sample[key].values), plain, equal_nan=True)


def _with_shared_losses(suspects: Findings, run: Run, standard: Standard) -> dict[Key, Verdict]:
    """New verdicts where f shares an operation with the reference that sums in 16 bits, as torch's layer norm does.

    Errors that go with the reference's are the sign of that. Without it, a float32 sum could lose a row and pass.
    """
    budgets = {key: x.budget for key, x in suspects.items() if isinstance(x.budget, Budget)}
    shared = {key: budget for key, budget in budgets.items() if budget.follows_baseline()}
    run, rounding = replace(run, precision=None), Rounding(keeps_losses=True)
    if shared:
        run.sample({key.plain for key in shared}, rounding, 0)
    if not rounding.lossy:
        return {}
    missing = _sample(dict(shared), lambda keys, seed: run.sample(keys, rounding, seed))
    return {  # a larger loss could hide a fault, such as a lost row
        key: _verdict(suspects[key], None, standard)
        if shared[key].rms_error() <= NARROW_RMS * standard.working.eps
        else Verdict.SHARED_BIAS
        for key in shared.keys() - missing.keys()
    }


def _tied(budgets: _Budgets, run: Run) -> set[Key]:
    """The derivatives that are wrong only where arguments lie exactly on a kink, and any slope is a convention."""
    missing = _sample(budgets, lambda keys, seed: run.moved(FLOAT32, seed, ties=True).sample(keys, None, seed))
    return budgets.keys() - missing.keys()


def _verdict(found: Finding, narrowed: DType | None, standard: Standard) -> Verdict:
    budget = found.budget
    if budget is None:
        return found.verdict
    if isinstance(budget, Choices):
        if budget.misses():
            return Verdict.TIE if (budget.matched | budget.varies).all() else Verdict.WRONG
        return Verdict.NARROW_ROUNDING if narrowed and budget.missed.size > GROSS * budget.size else found.verdict
    over = [test for test in budget.statistics().values() if test.is_over]
    if budget.elements_over():
        return Verdict.WRONG
    if over:  # no baseline excuses the loss of everything
        is_shared = all(abs(test.value) <= test.limit + standard.factor * abs(test.baseline) for test in over)
        return Verdict.SHARED_BIAS if is_shared and found.actual.data.any() else Verdict.WRONG
    if found.verdict is not Verdict.OK or not budget.limits.factor or not budget.missed.size:
        return found.verdict
    gain = budget.statistics().get("gain")
    is_hidden = gain and gain.limit >= GROSS and abs(gain.value) > NARROW_RMS * standard.working.eps
    if budget.rms_error() > GROSS or is_hidden:
        return Verdict.ILL_CONDITIONED
    if narrowed and not standard.precision and budget.rms_error() > NARROW_RMS * narrowed.eps:
        return Verdict.NARROW_ROUNDING
    return Verdict.OK


def _zeros(budgets: _Budgets, run: Run) -> set[Key]:
    """The results that are zero but for the truth's own rounding, and the derivatives that even float32 loses."""
    zeros = {key for key, budget in budgets.items() if isinstance(budget, Budget) and budget.is_zero}
    in_float32, rounding = replace(run, precision=run.precision and FLOAT32), Rounding(breaks_ties=False)
    for seed in range(_LUCKY_SAMPLES):  # the first is a plain run, which is nearly always enough
        derivatives = {key.plain for key in budgets.keys() - zeros if key.is_derivative}
        others = {key.plain for key in budgets.keys() - zeros} - derivatives
        found = in_float32.sample(derivatives, rounding if seed else None, seed) if derivatives else {}
        found |= run.moved(FLOAT64, seed).sample(others, rounding if seed else None, seed) if others else {}
        for key, budget in budgets.items():
            if (
                key.plain in found
                and isinstance(budget, Budget)
                and budget.rms_error_of(found[key.plain].values) > _LOST
            ):
                zeros.add(key)
    return zeros
