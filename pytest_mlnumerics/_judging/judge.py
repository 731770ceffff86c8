"""The one comparison of two runs: is each result as near the truth as rounding the reference leaves it?

docs/error-model.md gives the steps in words.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT16, FLOAT32, FLOAT64, TF32, DType, as_dtype, coarser, widen
from .._core.exceptions import Unsupported, attempt
from .._execution.keys import Key, Results
from .._numerics.budget import GROSS, Budget, Choices
from .findings import Expectation, Finding, Findings, Standard, Verdict, not_passed, wrong
from .tolerance import first_look

_Budgets = dict[Key, Budget | Choices]
_Sampler = Callable[[Collection[Key], int], Results | Unsupported]

# After so many samples, a result with more misses than this is given up if they have stopped falling. Doubling the
# samples more than halves the misses of noise, but a flipped ReLU shows in only one sample of three, so a few wait.
_HOPELESS = {2: math.inf, 4: 256, 8: 16, 16: 0}
_FALLING = 0.75
_MOST_SAMPLES = 32  # after which one such flip in 100,000 has not shown
_NARROW_RMS = 4  # eps. A right kernel that rounds a few times where the reference does not stays within it
_LOST = GROSS / 4  # an error in float32 of a million eps is no loss of digits, but the residue of a zero
_ZERO_SAMPLES = 8


def judge(ours: Results, expected: Expectation, standard: Standard) -> Findings:
    """The function under test is not run here, unless it is its own reference."""
    __tracebackhide__ = True
    findings = {key: first_look(key, leaf, expected.truth[key.plain], standard) for key, leaf in ours.items()}
    doubtful = {key: found.budget for key, found in findings.items() if found.budget and found.budget.misses()}
    doubtful = {key: budget for key, budget in doubtful.items() if budget.is_measured}
    baseline = expected.baseline({key.plain for key in doubtful}) if doubtful and expected.baseline else {}
    for key, budget in doubtful.items() if baseline else ():
        budget.add(baseline[key.plain].values, is_baseline=True)
    narrowed, tied = dict[Key, DType](), set[Key]()
    if expected.is_f:
        _sample(doubtful, _of_f(expected, standard))
    else:
        narrowed = _sample_reference(doubtful, expected, baseline, standard)
    verdicts = {key: _verdict(found, narrowed.get(key), standard) for key, found in findings.items()}
    if not expected.is_f:
        missing = {key: doubtful[key] for key in doubtful if verdicts[key] is Verdict.WRONG and key.is_derivative}
        tied = _tied(missing, expected)
    lost = [key for key, verdict in verdicts.items() if verdict is Verdict.ILL_CONDITIONED]
    verdicts |= dict.fromkeys(tied, Verdict.TIE) | dict.fromkeys(_zeros(lost, findings, expected), Verdict.OK)
    return {key: _concluded(found, verdicts[key]) for key, found in findings.items()}


def explaining_precision(ours: Results, findings: Findings, expected: Expectation, standard: Standard) -> DType | None:
    """The finest `precision=` with which the wrong results would pass."""
    budgets = [found.budget for found in wrong(findings).values()]
    if not budgets or standard.is_autocast or not all(isinstance(budget, Budget) for budget in budgets):
        return None
    worst = max(budget.rms_error() for budget in budgets if isinstance(budget, Budget))
    current, failed = standard.precision or standard.working, {key: ours[key] for key in wrong(findings) if key in ours}
    for dtype in (FLOAT32, TF32, FLOAT16, as_dtype("bfloat16")):
        applies = current is FLOAT32 if dtype is TF32 else dtype.eps > current.eps
        could_explain = applies and dtype.eps / 64 < worst <= _NARROW_RMS * dtype.eps
        if could_explain and failed and not not_passed(judge(failed, expected, replace(standard, precision=dtype))):
            return dtype
    return None


def _sample(budgets: _Budgets, sampler: _Sampler) -> _Budgets:
    """Return those that still miss. Bounds only grow, so a result that has passed needs no more samples."""
    running = {key: budget for key, budget in budgets.items() if budget.misses()}
    before: dict[Key, float] = dict.fromkeys(running, math.inf)
    for count in range(1, _MOST_SAMPLES + 1):
        if not running:
            break
        found = sampler({key.plain for key in running}, count)
        for key, budget in list(running.items()):
            if not isinstance(found, Unsupported) and found[key.plain].values.size == budget.size:
                budget.add(found[key.plain].values)
            misses = budget.misses()
            if not misses or misses > max(_HOPELESS.get(count, math.inf), _FALLING * before[key]):
                del running[key]
            before[key] = misses if count in _HOPELESS else before[key]
    return {key: budget for key, budget in budgets.items() if budget.misses()}


def _of_f(expected: Expectation, standard: Standard) -> _Sampler:
    """f may be a kernel whose operations cannot be seen, so its inputs move too."""
    run, dtype = expected.run, standard.precision or standard.working
    if standard.precision:
        rounding = Rounding(dtype, pointwise=dtype is not TF32 and not standard.is_autocast)
    else:  # what was widened goes back to the working dtype, and an upcast stays one
        rounding = Rounding(dtype, only=run.precision) if run.precision else Rounding()
    return lambda keys, seed: run.moved(dtype, seed).sample(keys, rounding, seed)


def _sample_reference(
    budgets: _Budgets, expected: Expectation, baseline: Results, standard: Standard
) -> dict[Key, DType]:
    """As it computes, and then with more of it rounded to f's precision. Return the results that needed that."""
    wide = expected.run
    run, own = (replace(wide, precision=None), Rounding()) if baseline else (wide, Rounding(_finest(standard)))
    is_seen: dict[Key, bool] = {}

    def sampler(rounding: Rounding, keys: Collection[Key], seed: int) -> Results | Unsupported:
        visible = [key for key in keys if is_seen.get(key, True)]
        found = run.sample(visible, rounding, seed) if visible else {}
        if isinstance(found, Unsupported):
            return found
        for key in set(visible) - set(is_seen):
            is_seen[key] = not _is_opaque(key, found, baseline, expected)
        if opaque := [key for key in keys if not is_seen[key]]:  # one operation, so its operands are what can move
            moved = attempt(wide.moved(coarser(rounding.dtype, _finest(standard)), seed).results, opaque)
            return moved if isinstance(moved, Unsupported) else found | {key: moved[key] for key in opaque}
        return found

    missing = _sample(budgets, functools.partial(sampler, own))
    given = as_dtype("bfloat16") if standard.working.is_narrow else standard.working
    precision = standard.precision or coarser(given, own.coarsest)
    if all(is_seen.values()) and all(dtype.eps >= precision.eps for dtype in own.seen):
        return {}
    # A kernel with a float32 result may feed 16-bit operands to a matmul, but has no reason to round the rest.
    everywhere = [
        key for key in missing if _dtype_of(key, baseline, expected).eps >= precision.eps or standard.precision
    ]
    for keys, pointwise in ((everywhere, precision is not TF32), (missing.keys() - set(everywhere), False)):
        _sample({key: missing[key] for key in keys}, functools.partial(sampler, Rounding(precision, pointwise)))
    return dict.fromkeys(missing, precision)


def _finest(standard: Standard) -> DType:
    """What a kernel accumulates in."""
    return standard.working.in_precision(FLOAT32)


def _dtype_of(key: Key, baseline: Results, expected: Expectation) -> DType:
    return baseline[key.plain].dtype if baseline else as_dtype("bfloat16")


def _is_opaque(key: Key, sample: Results, baseline: Results, expected: Expectation) -> bool:
    """Whether rounding happened where no sample can see it, as in NumPy or in a Triton kernel."""
    plain, truth = (widen((baseline or expected.truth)[key].values), widen(expected.truth[key].values))
    is_exact = bool(baseline and expected.run.precision) and np.array_equal(plain, truth, equal_nan=True)
    return not is_exact and np.array_equal(widen(sample[key].values), plain, equal_nan=True)


def _tied(budgets: _Budgets, expected: Expectation) -> set[Key]:
    """The derivatives that are wrong only where arguments lie exactly on a kink, and any slope is a convention."""
    run = expected.run
    return budgets.keys() - _sample(
        budgets, lambda keys, seed: attempt(run.moved(FLOAT32, seed, ties=True).results, keys)
    )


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
    is_hidden = gain and gain.limit >= GROSS and abs(gain.value) > _NARROW_RMS * standard.working.eps
    if budget.rms_error() > GROSS or is_hidden:
        return Verdict.ILL_CONDITIONED
    if narrowed and not standard.precision and budget.rms_error() > _NARROW_RMS * narrowed.eps:
        return Verdict.NARROW_ROUNDING
    return Verdict.OK


def _zeros(keys: Collection[Key], findings: Findings, expected: Expectation) -> list[Key]:
    """Those whose truth is zero, but for its own rounding. A derivative also is if float32 loses it, as in saturation."""
    run, zeros = expected.run, list[Key]()
    for seed in range(_ZERO_SAMPLES + 1):
        for is_derivative in (False, True):
            if not (group := [key for key in keys if key.is_derivative == is_derivative and key not in zeros]):
                continue
            narrow = replace(run, precision=FLOAT32) if is_derivative and run.precision else run
            plain = {key.plain for key in group}
            if seed:
                found = narrow.moved(FLOAT32 if is_derivative else FLOAT64, seed).sample(plain, Rounding(), seed)
            else:
                found = attempt(narrow.results, plain)
            for key in () if isinstance(found, Unsupported) else group:
                budget = findings[key].budget
                if isinstance(budget, Budget) and budget.rms_error_of(found[key.plain].values) > _LOST:
                    zeros.append(key)
    return zeros


def _concluded(found: Finding, verdict: Verdict) -> Finding:
    budget = found.budget
    if not isinstance(budget, Budget):
        return replace(found, verdict=verdict, used=min(found.used, 1.0) if verdict is Verdict.OK else found.used)
    used = float((budget.error / budget.bounds()).max()) if budget.missed.size else found.used
    gain = budget.statistics().get("gain")
    if gain is None or not 0 < gain.limit < GROSS:
        return replace(found, verdict=verdict, used=used)
    resolution = max(found.resolution, gain.limit)
    return replace(found, verdict=verdict, used=max(used, abs(gain.value) / gain.limit), resolution=resolution)
