"""Checks what a float64 run cannot: the outputs and the derivative in the caller's own dtype."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array, DType, finite_size, largest_finite, widen
from ..._core.tolerances import Tolerance, default_rtol
from ..._execution.cotangents import random_factors
from ..._execution.keys import Key, Kind, Results, keyed
from ..._execution.leaves import Leaf, same_bits
from ..._execution.runs import Backward, Call
from ..._execution.sampling import Run
from ..._judging import wording
from ..._judging.findings import Allowance, Expectation, Finding, Standard, not_passed, wrong
from ..._judging.hints import explaining_precision
from ..._judging.judge import judge
from .derived import Derivative
from .point import Point, element_name
from .rules import CannotTell, Settings, WrongDerivative

_APART = 4  # inputs, up to which forward mode takes them one by one


def standard_of(own: Point, settings: Settings | None = None, rtol: float = 0.0) -> Standard:
    """Every result has the tolerance of the coarsest dtype, since there is no reference to show what reaches it."""
    dtype = own.coarsest

    def allowance(leaf: Leaf) -> Allowance:
        atol, given = settings.explicit(leaf.dtype) if settings else (None, None)
        if atol is None and given is None:
            return Allowance(dtype, Tolerance(rtol or default_rtol(dtype)))
        return Allowance(dtype, Tolerance(given or 0, atol), atol is None and (given or 0) >= dtype.eps)

    return Standard(allowance, dtype, own.inside, equal_nan=True)


def within_range(ours: Results, truth: Results) -> Results:
    """Near the end of a dtype's range a step on the way may overflow, and where the truth is not finite all is lost."""
    found = dict(ours)
    for key, leaf in ours.items():
        true = truth[key.plain].values
        if (is_beyond := ~(np.abs(true) <= leaf.dtype.largest / 2)).any():
            found[key] = replace(leaf, values=np.where(is_beyond, leaf.dtype.store(true), leaf.values))
    return found


def check_outputs(own: Point, wide: Point | None) -> None:
    """Raise if the outputs themselves are lost, so that their derivative means nothing."""
    if wide is not None:
        fits = np.concatenate(
            [np.abs(wide.base[s]) <= y.dtype.largest for y, s in zip(own.outputs, own.spans, strict=True)]
        )
        lost = fits & ~np.isfinite(own.base)
        if not isinstance(own.program, Derivative):  # whose precision the order below has judged
            lost |= _collapsed(own, wide)
        if lost.any():
            position = int(lost.argmax())
            raise WrongDerivative(
                "",
                f"{own.output_name(position)} is {own.base[position]:.9g},"
                f" but {wide.base[position]:.9g} in {wide.precision}",
                f"verdict: the precision is lost; something overflows or underflows in {own.coarsest}",
            )
    if np.isfinite(own.base).all():
        return
    if (broken := np.isnan(own.base)).any():
        raise WrongDerivative("", f"{own.output_name(int(broken.argmax()))} is NaN, so it has no derivative")
    overflowed = np.isinf(own.base) if wide is None else np.isinf(own.base) & np.isfinite(wide.base)
    if overflowed.all() or (own.base[overflowed] > 0).any() or np.isinf(own.base).all():
        name = own.output_name(int(np.isinf(own.base).argmax()))
        raise CannotTell(f"{name} is infinite; use arguments whose results fit in {own.coarsest}")


def _collapsed(own: Point, wide: Point) -> Array:
    """Zeros in place of sizeable values, which go away at inputs near 1. A dropout mask's zeros would stay."""
    zeroed: Array = own.base == 0
    for output, span in zip(own.outputs, own.spans, strict=True) if zeroed.any() else ():
        size = finite_size(wide.base[span])
        zeroed[span] &= size > max(size.max(initial=0) / 4, output.dtype.smallest_normal)
    if zeroed.any():
        near_one = [x / 2.0 ** np.frexp(largest_finite(x))[1] for x in own.values]
        zeroed &= own.evaluate(near_one) != 0
    return zeroed & bool(zeroed.any() and outputs_differ(own, wide, grossly=True))


def outputs_differ(own: Point, wide: Point, *, grossly: bool) -> bool:
    """Whether widening changed the function itself, as it does a default eps or a random mask."""
    error, size = finite_size(own.base - wide.base), finite_size(wide.base)
    if grossly and not error.max() > size.max() / 2:
        return False
    ours, truth = (keyed(Kind.OUTPUT, {y.name: y for y in point.outputs}) for point in (own, wide))
    expected = Expectation(Run(own.program, wide.precision, own.seeds(np.zeros(own.base.size))), truth)
    return bool(not_passed(judge(within_range(ours, truth), expected, standard_of(own, rtol=own.coarsest.eps))))


def check_primal(own: Point, first: Call, mode: str, returned: Mapping[str, Leaf]) -> None:
    """Raise unless the outputs that a mode `returned` beside its derivative are those of the plain call."""
    differing = {name: y for name, y in returned.items() if not same_bits(y.values, first.outputs[name].values)}
    expected = Expectation(Run(own.program), keyed(Kind.OUTPUT, first.outputs))
    for key, found in not_passed(judge(keyed(Kind.OUTPUT, differing), expected, standard_of(own))).items():
        where, ours, theirs, _ = worst_element(key, found)
        raise WrongDerivative(
            mode,
            f"{key} changes when the function is differentiated",
            where,
            f"differentiated: {ours:.9g}",
            f"called plainly: {theirs:.9g}",
            "verdict: a custom rule, a path for gradients or the first call returns another value",
        )


def questions(own: Point, mode: str, rng: np.random.Generator) -> list[dict[str, Leaf]]:
    """The cotangents or the tangents under which the precision of a mode is judged."""
    if mode == "rev":
        # Weights of one sign show an accumulator that stalls.
        return [own.seeds(random_factors(rng, own.base)), own.seeds(rng.uniform(0.5, 1, own.base.size))]
    checked = [own.program.inputs[index] for index in own.program.checked]
    tangents = [replace(x, values=x.dtype.store(random_factors(rng, x.values)), role="seed") for x in checked]
    groups = [[leaf] for leaf in tangents] if len(tangents) <= _APART else [tangents]
    return [{leaf.name: leaf for leaf in group} for group in groups]


class Exercise(NamedTuple):
    """A mode's questions, and the answer to the first, which shows that the mode works."""

    questions: list[dict[str, Leaf]]
    first: Backward

    @classmethod
    def of(cls, point: Point, mode: str, questions: list[dict[str, Leaf]]) -> Exercise:
        __tracebackhide__ = True
        return cls(questions, point.answer(mode, questions[0]))


def check_precision(
    own: Point,
    wide: Point,
    mode: str,
    exercises: tuple[Exercise, Exercise],
    settings: Settings,
    skipped: dict[str, str],
) -> float:
    """Compare with the verified wide derivative, element by element. Return the share of the budget used."""
    used = 0.0
    kind, standard = Kind.GRADIENT if mode == "rev" else Kind.TANGENT, standard_of(own, settings)
    for number, seeds in enumerate(exercises[0].questions):
        runs = (
            point.answer(mode, seeds) if number else x.first for point, x in zip((own, wide), exercises, strict=True)
        )
        ours, truth = (keyed(kind, run.gradients) for run in runs)
        run = Run(own.program, wide.precision, *((seeds, {}) if mode == "rev" else ({}, seeds)))
        ours, expected = within_range(ours, truth), Expectation(run, truth)
        findings = judge(ours, expected, standard)
        for key, found in wrong(findings).items():
            of = (
                key.name
                if mode == "rev"
                else ", ".join(list(seeds)[:_APART]) + (", ..." if len(seeds) > _APART else "")
            )
            raise _imprecise(
                key, found, of, mode, own.coarsest, wide, explaining_precision(ours, findings, expected, standard)
            )
        for key, found in not_passed(findings).items():
            skipped[f"the precision in {own.coarsest}"] = f"the {key} is ill-conditioned ({wording.remarks(found)[0]})"
        used = max([used, *(found.used for found in findings.values())])
    return used


def worst_element(key: Key, found: Finding) -> tuple[str, complex, complex, float]:
    """Its description, both values, and what it was allowed."""
    misses = wording.mismatch_of(found).misses
    position = misses.worst[0].position if misses.worst else int(np.abs(widen(found.expected.data)).argmax())
    ours, theirs = (widen(view.data.reshape(-1)[position : position + 1])[0] for view in (found.actual, found.expected))
    name = element_name(Leaf(key.name, found.actual.data, found.actual.dtype.part), position)
    where = f"worst element: {name}, one of {misses.count:,} in {found.actual.data.size:,} that miss"
    return where, ours, theirs, abs(ours - theirs) / misses.worst[0].times_tolerance if misses.worst else 0.0


def _imprecise(
    key: Key, found: Finding, of: str, mode: str, dtype: DType, wide: Point, hint: DType | None
) -> WrongDerivative:
    where, ours, theirs, allowed = worst_element(key, found)
    return WrongDerivative(
        mode,
        f"the derivative with respect to {of} is wrong in {dtype}",
        where,
        f"in {dtype}: {ours:.9g}",
        f"in {wide.precision}: {theirs:.9g}, which finite differences confirm",
        f"allowed: {allowed:.3g}, for a random {'cotangent' if mode == 'rev' else 'tangent'}",
        *wording.remarks(found),
        f"verdict: the formula is right in {wide.precision}, but its precision is lost in {dtype};"
        " look for a narrow accumulator, an overflow, or code that only this dtype runs",
        *wording.precision_hint(hint),
        is_explained=hint is not None,
    )
