"""Checks what a float64 run cannot: the outputs and the derivative in the caller's own dtype."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, FLOAT64, Array, finite_size, largest_finite, widen
from ..._core.tolerances import Tolerance
from ..._execution.cotangents import cotangents_of
from ..._execution.keys import Key, Kind, Results, keyed
from ..._execution.leaves import Leaf
from ..._execution.runs import Call, Derivatives, changed_outputs, differentiate
from ..._execution.sampling import Run
from ..._judging import wording
from ..._judging.backward import own_standard
from ..._judging.findings import Allowance, Expectation, Finding, Standard, not_passed, wrong
from ..._judging.hints import explaining_precision
from ..._judging.judge import judge
from .derived import Derivative
from .failures import CannotTell, WrongDerivative
from .point import Point, element_name
from .rules import Settings

_APART = 4  # inputs, up to which forward mode takes them one by one


def standard_of(own: Point, settings: Settings) -> Standard:
    standard = own_standard(dtype := own.coarsest, own.inside)

    def allowance(leaf: Leaf) -> Allowance:
        atol, rtol = settings.explicit(leaf.dtype)
        if atol is None and rtol is None:
            return standard.allowance(leaf)
        return Allowance(dtype, Tolerance(rtol or 0, atol), atol is None and (rtol or 0) >= dtype.eps)

    return replace(standard, allowance=allowance)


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
                (f"verdict: the precision is lost; something overflows or underflows in {own.coarsest}",),
            )
    if np.isfinite(own.base).all():
        return
    if (broken := np.isnan(own.base)).any():
        raise WrongDerivative("", f"{own.output_name(int(broken.argmax()))} is NaN, so it has no derivative")
    overflowed = np.isinf(own.base) if wide is None else np.isinf(own.base) & np.isfinite(wide.base)
    if overflowed.all() or (own.base[overflowed] > 0).any() or np.isinf(own.base).all():
        name = own.output_name(int(np.isinf(own.base).argmax()))
        raise CannotTell(f"{name} is infinite; use arguments whose results fit in {own.coarsest}", is_infinite=True)


def _collapsed(own: Point, wide: Point) -> Array:
    """Zeros in place of sizeable values, which go away at inputs near 1. A dropout mask's zeros would stay."""
    zeroed: Array = own.base == 0
    # Nothing overflows at moderate inputs, so a tiny value that is lost there lies in a tail, as gelu's does at -6.
    if zeroed.any() and all(1 / 16 <= largest_finite(x) <= 16 for x in own.values):
        zeroed &= finite_size(wide.base) > FLOAT32.eps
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
    standard = own_standard(own.coarsest, own.inside)
    standard = replace(standard, allowance=lambda _: Allowance(own.coarsest, Tolerance(own.coarsest.eps)))
    return bool(not_passed(judge(within_range(ours, truth), Expectation(wide.run(), truth), standard)))


def check_primal(own: Point, first: Call, mode: str, run: Derivatives) -> None:
    """Raise unless the outputs that a mode returned beside its derivative are those of the plain call."""
    __tracebackhide__ = True
    differing, expected = changed_outputs(first, run), Expectation(Run(own.program), keyed(Kind.OUTPUT, first.outputs))
    for key, found in not_passed(judge(keyed(Kind.OUTPUT, differing), expected, own_standard(own.coarsest))).items():
        where, ours, theirs, _ = worst_element(key, found)
        verdict = "verdict: a custom rule, a path for gradients or the first call returns another value"
        lines = where, f"differentiated: {ours:.9g}", f"called plainly: {theirs:.9g}", verdict
        raise WrongDerivative(mode, f"{key} changes when the function is differentiated", lines)


class Exercise(NamedTuple):
    """The cotangents or tangents under which a mode's precision is judged, and its run with the first of them."""

    vectors: list[dict[str, Leaf]]
    first: Derivatives

    @classmethod
    def of(cls, point: Point, mode: str, rng: np.random.Generator) -> Exercise:
        __tracebackhide__ = True
        if mode == "rev":
            mixed = cotangents_of({y.name: y for y in point.outputs}, rng)
            # Weights of one sign show an accumulator that stalls.
            vectors = [mixed, {name: replace(u, values=u.dtype.store(np.abs(u.values))) for name, u in mixed.items()}]
        else:
            tangents = cotangents_of({x.name: x for x in point.program.inputs if x.checked}, rng)
            is_widened = point.coarsest is not FLOAT64  # or else there is no precision to judge
            vectors = (
                [{name: v} for name, v in tangents.items()] if is_widened and len(tangents) <= _APART else [tangents]
            )
        return cls(vectors, differentiate(point.program, mode, vectors[0]))

    def at(self, wide: Point, mode: str) -> Exercise:
        """The same in another precision, of which only the derivatives are wanted."""
        return Exercise(
            self.vectors, replace(differentiate(wide.program, mode, self.vectors[0], wide.precision), outputs={})
        )


def check_precision(
    own: Point, wide: Point, mode: str, exercises: tuple[Exercise, Exercise], settings: Settings
) -> tuple[float, str | None]:
    """Compare with the verified wide derivative. Return the share of the budget used, and what could not be judged."""
    __tracebackhide__ = True
    used, doubt = 0.0, None
    kind, standard = Kind.GRADIENT if mode == "rev" else Kind.TANGENT, standard_of(own, settings)
    for number, vectors in enumerate(exercises[0].vectors):
        runs = (differentiate(own.program, mode, vectors, precision) for precision in (None, wide.precision))
        ours, truth = (keyed(kind, run.gradients) for run in (runs if number else (x.first for x in exercises)))
        ours, expected = (
            within_range(ours, truth),
            Expectation(Run(own.program, wide.precision).with_vectors(mode, vectors), truth),
        )
        findings = judge(ours, expected, standard)
        for key, found in wrong(findings).items():
            of = key.name if mode == "rev" else ", ".join(list(vectors)[:_APART]) + ", ..." * (len(vectors) > _APART)
            where, value, true, allowed = worst_element(key, found)
            lines = (
                where,
                f"in {own.coarsest}: {value:.9g}",
                f"in {wide.precision}: {true:.9g}, which finite differences confirm",
                f"allowed: {allowed:.3g}, for a random {'cotangent' if mode == 'rev' else 'tangent'}",
                *wording.remarks(found),
                f"verdict: the formula is right in {wide.precision}, but its precision is lost in {own.coarsest};"
                " look for a narrow accumulator, an overflow, or code that only this dtype runs",
            )
            headline = f"the derivative with respect to {of} is wrong in {own.coarsest}"
            raise WrongDerivative(
                mode, headline, lines, explained_by=explaining_precision(ours, findings, expected, standard)
            )
        for key, found in not_passed(findings).items():
            doubt = f"the {key} is ill-conditioned ({wording.remarks(found)[0]}); use arguments at which less cancels"
        used = max([used, *(found.used for found in findings.values())])
    return used, doubt


def worst_element(key: Key, found: Finding) -> tuple[str, complex, complex, float]:
    """Its description, both values, and what it was allowed."""
    misses = wording.mismatch_of(found).misses
    position = misses.worst[0].position if misses.worst else int(np.abs(widen(found.expected.data)).argmax())
    ours, theirs = (widen(view.data.reshape(-1)[position : position + 1])[0] for view in (found.actual, found.expected))
    name = element_name(Leaf(key.name, found.actual.data, found.actual.dtype.part), position)
    where = f"worst element: {name}, one of {misses.count:,} in {found.actual.data.size:,} that miss"
    return where, ours, theirs, abs(ours - theirs) / misses.worst[0].times_tolerance if misses.worst else 0.0
