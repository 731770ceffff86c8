"""Decides for each result whether rounding explains its distance from the truth. See docs/error-model.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from .._backends.numpy.storage import HOST
from .._backends.protocols import View
from .._compare.elements import Rule, compared_blocks
from .._compare.scale import largest_magnitude
from .._core.dtypes import Array, DType, coarser, finite_size, widen
from .._core.tolerances import Tolerance, default_rtol
from .._execution.leaves import Leaf
from .._numerics.budget import COARSEST, Limits, deviations
from .._numerics.nearby import PAIRS
from .._numerics.probe import Probe
from .sampling import Experiment, Watched, sample_absorbed, sample_errors, sample_jumps, sample_truth, unsaturated

OK, WRONG, BIASED_BASELINE, TOO_NOISY, UNDEFINED = "ok", "wrong", "biased baseline", "too noisy", "undefined"
_FIRST_LOOK = 1 << 16  # of a leaf's misses, where it is likely to be wrong and the worst will show that
_LIKELY_WRONG = 0.5  # the share of a leaf's elements that miss, past which rounding is rarely the cause
_PROBES = 4096  # elements, whose gain has a 64th of the noise of one
_FEW = 4  # samples: a near pair and a far one. With fewer, a spread says nothing
_MARGIN = 2  # by which a spread from that few may be too small
_AFTER_A_NAN = 8  # leaves that are still measured for the report, when the check has failed already
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Standard:
    """What the results are held to."""

    tolerance: Callable[[Leaf], tuple[DType, Tolerance]]
    coarsest: DType  # of all that goes in, comes out, or is known to be used inside
    factor: float = 2.0
    equal_nan: bool = False
    outliers: Callable[[int], int] = lambda _: 0
    unbiased: bool = False
    may_overflow: bool = True  # whether infinity is right where the truth is too large for our dtype


@dataclass(frozen=True)
class Finding:
    """The verdict on one result."""

    actual: View
    expected: View
    rule: Rule
    status: str
    used: float  # the largest error, as a share of its budget
    resolution: float
    missed: Array = field(default_factory=lambda: _NONE)  # the positions that miss the tolerance
    explained: Array = field(default_factory=lambda: np.zeros(0))  # what rounding adds to it there
    remark: str = ""
    is_finite: bool = True
    is_defined: bool = True  # whether the truth has a gradient wherever we have one
    gain: float = 0.0  # the relative error of the leaf as a whole
    is_powerless: bool = False  # whether it passes only as the small rest of terms that cancel
    at_jumps: int = 0  # the elements that pass only because the truth jumps there

    def extra(self) -> Array | None:
        """`explained`, for every element."""
        if not self.explained.size:
            return None
        extra = np.full(self.expected.shape, float(np.median(self.explained)))
        extra.reshape(-1)[self.missed] = self.explained
        return extra


def judge(
    ours: Mapping[str, Leaf], truth: Mapping[str, Leaf], standard: Standard, experiment: Experiment | None
) -> dict[str, Finding]:
    """With no `experiment` the tolerance is the whole budget."""
    findings = _at_the_point(ours, truth, standard, experiment)
    powerless = {name: truth[name] for name, found in findings.items() if found.is_powerless}
    if experiment is None or not powerless or any(found.status == WRONG for found in findings.values()):
        return findings
    # A lost or scaled result that saturation hides here shows at smaller arguments.
    for moved, ours_there, truth_there in unsaturated(experiment, powerless):
        for name, there in _at_the_point(ours_there, truth_there, standard, moved).items():
            if there.status == WRONG and there.is_finite:
                is_same = there.gain * findings[name].gain > 0
                remark = f"It is saturated at these arguments, and wrong at smaller ones. {there.remark}".strip()
                findings[name] = replace(findings[name], status=WRONG if is_same else TOO_NOISY, remark=remark)
    return findings


def share_beside_baseline(
    findings: Mapping[str, Finding], baseline: Callable[[], Mapping[str, Leaf]], factor: float
) -> float | None:
    """Without samples: the largest error, as a share of the tolerance or of `factor` times the baseline's.

    Errors are paired by rank, so that a few large ones in the baseline excuse only as many of ours. None if there
    is no baseline, or something is not finite.
    """
    used = max((found.used for found in findings.values() if found.status == OK), default=0.0)
    doubtful = {name: found for name, found in findings.items() if found.status != OK}
    theirs = baseline() if doubtful else {}
    for name, found in doubtful.items():
        if name not in theirs or not found.is_finite or found.status != WRONG:
            return None
        everywhere = np.arange(found.actual.data.size)
        sides = found, replace(found, actual=replace(found.actual, data=theirs[name].values))
        own, other = (np.divide(*_errors(side, everywhere)) for side in sides)
        shares = np.sort(np.nan_to_num(own)) / np.maximum(factor * np.sort(finite_size(other)), 1)
        used = max(used, float(shares.max()))
    return used


def _at_the_point(
    ours: Mapping[str, Leaf], truth: Mapping[str, Leaf], standard: Standard, experiment: Experiment | None
) -> dict[str, Finding]:
    findings = {name: _by_tolerance(ours[name], leaf, standard) for name, leaf in truth.items()}
    doubtful = [
        name
        for name, found in findings.items()
        if found.is_finite and found.actual.dtype.inexact and (found.status == WRONG or standard.unbiased)
    ]
    if experiment is None or not doubtful:
        return findings
    if not all(found.is_finite for found in findings.values()):
        doubtful = doubtful[:_AFTER_A_NAN]
    leaves = [*truth.values(), *(Leaf("", x.values, x.dtype) for x in experiment.inputs)]
    size = max(largest_magnitude(_view(leaf.values, leaf)) for leaf in leaves)
    measured: dict[str, Finding] = {}
    for brief in (True, False):
        chosen = {name: _worst(findings[name]) if brief else findings[name].missed for name in doubtful}
        watched = {name: _watch(findings[name], truth[name], chosen[name]) for name in doubtful}
        measured |= _measure(findings, watched, standard, experiment, size)
        doubtful = [name for name in doubtful if chosen[name].size < findings[name].missed.size]
        if not doubtful or any(found.status == WRONG for found in measured.values()):
            break
    return findings | measured


def _measure(
    findings: Mapping[str, Finding],
    watched: dict[str, Watched],
    standard: Standard,
    experiment: Experiment,
    size: float,
) -> dict[str, Finding]:
    limits = Limits(standard.coarsest, standard.factor / 2, experiment.has_baseline)

    def judged(name: str, samples: int, limits: Limits = limits) -> Finding:
        return _by_samples(findings[name], watched[name], samples, limits, standard, size)

    large, samples = [name for name in watched if findings[name].actual.data.size > _FIRST_LOOK], 0
    for samples in sample_errors(experiment, watched):
        if samples == _FEW and (steady := [name for name in large if watched[name].elements.are_steady]):
            sample_truth(experiment, watched, briefly=True)
            # An error that is the same in each sample, and wrong by a wide margin, needs no more of them.
            lenient = limits._replace(factor=_MARGIN * limits.factor)
            if plain := [name for name in steady if judged(name, 2 * PAIRS, lenient).status == WRONG]:
                return {name: judged(name, 2 * PAIRS if name in plain else samples) for name in watched}
    if samples < _FEW:
        remark = "Rounding could not be measured: the functions raise at arguments a few eps away."
        return {name: replace(findings[name], remark=remark) for name in watched}
    sample_truth(experiment, watched)
    found = {name: judged(name, samples) for name in watched}
    failing = {name: leaf for name, leaf in watched.items() if found[name].status != OK}
    if failing:
        sample_absorbed(experiment, failing)
        sample_jumps(experiment, failing)
        found |= {name: judged(name, samples) for name in failing}
    return found


def _view(values: Array, like: Leaf, framework: str | None = None) -> View:
    return View(values, HOST, like.dtype, values.shape, framework or like.backend.name, like.device or "cpu")


def _by_tolerance(ours: Leaf, truth: Leaf, standard: Standard) -> Finding:
    held, undefined = ours.dtype.store(truth.values), False
    if not standard.may_overflow and ours.dtype.inexact and not ours.dtype.is_complex:
        held = np.where(
            np.isfinite(truth.values), ours.dtype.store(np.clip(held, -ours.dtype.largest, ours.dtype.largest)), held
        )
    if truth.role == "gradient" and np.isnan(truth.values.sum()):
        # Where the reference has no gradient, a number is not wrong.
        lacking = np.isnan(truth.values) & np.isfinite(ours.values)
        held, undefined = np.where(lacking, ours.values, held), bool(lacking.any())
    actual, expected = _view(ours.values, ours), _view(held, ours, "the reference, as")
    dtype, tolerance = standard.tolerance(ours)
    rule = Rule.of(expected, dtype, tolerance, standard.equal_nan, measured=True)
    missed, start, used, largest, is_finite = [_NONE], 0, 0.0, 0.0, True
    for block in compared_blocks(actual, expected, rule) if held.size else ():
        share = np.divide(block.error, block.allowed, out=np.zeros(block.error.shape), where=block.error > 0)
        if (worst := float(share.max())) > 1:
            missed.append(np.flatnonzero(share > 1) + start)
            is_finite &= block.finite is None or bool(block.finite[share > 1].all())
        sizes = np.abs(block.expected) if block.finite is None else finite_size(block.expected)
        start, used, largest = start + share.size, max(used, worst), max(largest, float(sizes.max()))
    positions = np.concatenate(missed)
    passed = is_finite and positions.size <= standard.outliers(held.size)
    resolution = 0.0
    if largest and dtype.inexact:
        at_largest = np.array([largest])
        resolution = float((rule.allowed(at_largest) * rule.unit(at_largest))[0]) / largest
        resolution = max(resolution, default_rtol(coarser(standard.coarsest, dtype)) if rule.scale else 0.0)
    status = WRONG if not passed else UNDEFINED if undefined else OK
    return Finding(
        actual, expected, rule, status, used, resolution, positions, is_finite=is_finite, is_defined=not undefined
    )


def _errors(found: Finding, positions: Array) -> tuple[Array, Array]:
    """The errors at some positions, and their tolerances."""
    actual, expected = (widen(view.data.reshape(-1)[positions]) for view in (found.actual, found.expected))
    return np.abs(actual - expected), found.rule.allowed(expected) * found.rule.unit(expected)


def _worst(found: Finding) -> Array:
    if found.missed.size <= max(_FIRST_LOOK, _LIKELY_WRONG * found.actual.data.size):
        return found.missed
    error, tolerance = _errors(found, found.missed)
    return np.sort(found.missed[np.argpartition(tolerance / error, _FIRST_LOOK)[:_FIRST_LOOK]])


def _watch(found: Finding, truth: Leaf, positions: Array) -> Watched:
    error, tolerance = _errors(found, positions)
    return Watched.of(found.actual.data, truth.values, positions, error + tolerance, _probes(found))


def _probes(found: Finding) -> Array:
    """The largest live element of each stretch, so that a sparse leaf is probed where it has values."""
    sizes = finite_size(HOST.computable(found.expected.data)).reshape(-1)
    sizes[sizes > largest_magnitude(found.expected)] = 0
    length = max(-(-sizes.size // _PROBES), 1)
    stretches = np.pad(sizes, (0, -sizes.size % length)).reshape(-1, length)
    positions = stretches.argmax(axis=1) + length * np.arange(len(stretches))
    live: Array = positions[sizes[positions] > 0]
    # Where the truth is all zeros, the probes are there to tell whether it is so at any input.
    return live if live.size else positions[np.isfinite(found.expected.data.reshape(-1)[positions])]


def _by_samples(
    found: Finding, watched: Watched, samples: int, limits: Limits, standard: Standard, size: float
) -> Finding:
    probe, count = watched.probe, found.actual.data.size
    limits = probe.limits(limits, size)
    error, tolerance = _errors(found, watched.positions)
    bounds = watched.bounds(tolerance, deviations(count, samples), limits)
    excused, is_over = standard.outliers(count), error > tolerance + bounds.explained
    used = float((error / (tolerance + bounds.explained)).max(initial=0)) if error.size else found.used
    judged = replace(found, status=OK, used=used, resolution=0.0, missed=watched.positions, explained=bounds.explained)
    judged = replace(judged, at_jumps=int(bounds.at_jump.sum()))
    if np.count_nonzero(is_over) > excused:
        is_shared = np.count_nonzero(error > tolerance + bounds.with_bias) <= excused
        judged = replace(judged, status=BIASED_BASELINE if is_shared else WRONG)
    else:  # outliers, and a few elements at jumps, say nothing of a common factor
        apart, at_jump = (np.isin(watched.probes, watched.positions[mask]) for mask in (is_over, bounds.at_jump))
        apart |= at_jump & (at_jump.sum() <= COARSEST * at_jump.size)
        probe = probe.keeping(np.repeat(~apart, watched.parts)) if apart.any() else probe
    if not limits.dust and probe.truth.any():
        judged = _as_a_whole(judged, probe, found.resolution, limits)
        if standard.unbiased and judged.status == OK and (bias := probe.bias(found.actual.dtype)):
            remark = "Its errors are biased: their mean is {:.2g} of the truth, and chance explains {:.2g}."
            judged = replace(judged, status=WRONG, remark=remark.format(*bias))
    if judged.status == BIASED_BASELINE and not found.actual.data.any():  # no baseline excuses the loss of everything
        return replace(judged, status=WRONG)
    return replace(judged, status=UNDEFINED) if judged.status == OK and not found.is_defined else judged


def _as_a_whole(found: Finding, probe: Probe, tolerance: float, limits: Limits) -> Finding:
    gain = probe.gain(tolerance, limits)
    used = max(found.used, abs(gain.error) / gain.limit if gain.error else 0.0)
    found = replace(found, used=used, resolution=gain.limit, gain=gain.error)
    factor = f"As a whole it is {1 + gain.error:.4g} times the truth"
    if abs(gain.error) > gain.limit:
        status = BIASED_BASELINE if gain.is_shared and found.status != WRONG else WRONG
        return replace(found, status=status, remark=f"{factor}, where rounding explains {gain.limit:.2g}.")
    if gain.limit <= COARSEST or gain.measured <= tolerance or found.status != OK:
        return found
    remark = f"Its rounding would hide an error of {gain.limit:.0%}."
    if not probe.is_cancelled(limits):
        return replace(found, status=TOO_NOISY, remark=remark)
    if limits.has_baseline and gain.is_ours_alone and abs(gain.error) > COARSEST / 2:
        # A right method may lose it, as `1 - y * y` does, but so does a wrong one, and the baseline does not.
        remark = f"{factor}. It is saturated, so that may be rounding, but the baseline has no such error."
        return replace(found, status=TOO_NOISY, remark=remark, resolution=0.0, is_powerless=True)
    return replace(found, remark=remark, resolution=0.0, is_powerless=True)
