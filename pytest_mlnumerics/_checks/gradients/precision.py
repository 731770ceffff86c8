"""Checks what a float64 run cannot: the outputs and the derivative in the caller's own dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array, DType, finite_size, largest_finite, widen
from ..._core.tolerances import Tolerance, default_rtol
from ..._execution.leaves import Leaf, same_bits
from ..._execution.runs import Backward, Call, call, evaluate
from ..._judging.judge import TOO_NOISY, WRONG, Finding, Standard, judge
from ..._judging.sampling import Experiment
from ..._judging.wording import mismatch_of
from ..._numerics.nearby import Input, random_factors
from .derived import Derivative
from .point import Point, element_name
from .rules import CannotTell, Settings, WrongDerivative

# Results by name, from values for the program's inputs and from cotangents or tangents by name.
Run = Callable[[Sequence[Array], Mapping[str, Array]], Mapping[str, Leaf]]
_APART = 4  # inputs, up to which forward mode takes them one by one


def judged(
    own: Point,
    ours: Run,
    truth: Run,
    seeds: Mapping[str, Leaf],
    precision: DType | None = None,
    settings: Settings | None = None,
    rtol: float = 0.0,
    known: tuple[Mapping[str, Leaf], Mapping[str, Leaf]] | None = None,
) -> dict[str, Finding]:
    """The error model's findings on two ways to compute the same thing, the second in `precision`."""
    program, dtype = own.program, own.coarsest
    split, at_point = len(program.inputs), [*program.values, *(leaf.values for leaf in seeds.values())]

    def runner(run: Run) -> Callable[[Sequence[Array]], Mapping[str, Leaf]]:
        return lambda values: run(values[:split], dict(zip(seeds, values[split:], strict=True)))

    def tolerance(leaf: Leaf) -> tuple[DType, Tolerance]:
        atol, own_rtol = settings.explicit(leaf.dtype) if settings else (None, None)
        return dtype, Tolerance(
            (rtol or default_rtol(dtype)) if own_rtol is None and atol is None else own_rtol or 0, atol
        )

    found, true = map(dict, known or (runner(ours)(at_point), runner(truth)(at_point)))
    for name, leaf in true.items():
        # Near the end of a dtype's range a step on the way may overflow, and where the truth is not finite all is lost.
        if (is_beyond := ~(np.abs(leaf.values) <= found[name].dtype.largest / 2)).any():
            held = found[name].dtype.store(leaf.values)
            found[name] = replace(found[name], values=np.where(is_beyond, held, found[name].values))
    atol, own_rtol = settings.explicit(dtype) if settings else (None, None)
    inputs = [Input(x.values, x.dtype, dtype.eps, x.role == "seed") for x in (*program.inputs, *seeds.values())]
    is_measured = atol is None and (own_rtol is None or own_rtol >= dtype.eps)
    experiment = Experiment(inputs, runner(ours), runner(truth), precision or dtype) if is_measured else None
    return judge(found, true, Standard(tolerance, dtype, equal_nan=True), experiment)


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
    ours, truth = (functools.partial(lambda p, x, _: evaluate(own.program, p, x), p) for p in (None, wide.precision))
    return any(
        found.status == WRONG for found in judged(own, ours, truth, {}, wide.precision, rtol=own.coarsest.eps).values()
    )


def check_primal(own: Point, first: Call, mode: str, returned: Mapping[str, Leaf]) -> None:
    """Raise unless the outputs that a mode `returned` beside its derivative are those of the plain call."""
    if all(same_bits(y.values, returned[name].values) for name, y in first.outputs.items()):
        return
    program = own.program

    def differentiated(values: Sequence[Array], _: object) -> Mapping[str, Leaf]:
        return own.answer(mode, {}, values).outputs

    def plain(values: Sequence[Array], _: object) -> Mapping[str, Leaf]:
        is_first = all(new is old for new, old in zip(values, program.values, strict=True))
        return first.outputs if is_first else call(program, None, values).outputs

    for name, found in judged(own, differentiated, plain, {}).items():
        if found.status == WRONG:
            where, ours, theirs, _ = worst_element(found, replace(first.outputs[name], name=name))
            raise WrongDerivative(
                mode,
                f"{name} changes when the function is differentiated",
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
        return cls(questions, point.answer(mode, {name: leaf.values for name, leaf in questions[0].items()}))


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
    ours, truth = (functools.partial(lambda p, x, seeds: p.answer(mode, seeds, x).gradients, p) for p in (own, wide))
    for number, seeds in enumerate(exercises[0].questions):
        known = None if number else (exercises[0].first.gradients, exercises[1].first.gradients)
        for name, found in judged(own, ours, truth, seeds, wide.precision, settings, known=known).items():
            if found.status == WRONG:
                of = (
                    name
                    if mode == "rev"
                    else ", ".join(list(seeds)[:_APART]) + (", ..." if len(seeds) > _APART else "")
                )
                raise _imprecise(found, name, of, mode, own.coarsest, wide)
            used = max(used, found.used)
            if found.status == TOO_NOISY or found.is_powerless:
                skipped[f"the precision in {own.coarsest}"] = f"the derivative for {name} is noisy. {found.remark}"
    return used


def worst_element(found: Finding, like: Leaf) -> tuple[str, complex, complex, float]:
    """Its description, both values, and what it was allowed."""
    misses = mismatch_of(found).misses
    position = misses.worst[0].position if misses.worst else int(np.abs(widen(found.expected.data)).argmax())
    ours, theirs = (widen(view.data.reshape(-1)[position : position + 1])[0] for view in (found.actual, found.expected))
    name = element_name(replace(like, values=found.actual.data, dtype=like.dtype.part), position)
    where = f"worst element: {name}, one of {misses.count:,} in {found.actual.data.size:,} that miss"
    return where, ours, theirs, abs(ours - theirs) / misses.worst[0].times_tolerance if misses.worst else 0.0


def _imprecise(found: Finding, name: str, of: str, mode: str, dtype: DType, wide: Point) -> WrongDerivative:
    where, ours, theirs, allowed = worst_element(found, Leaf(name, found.actual.data, found.actual.dtype))
    return WrongDerivative(
        mode,
        f"the derivative with respect to {of} is wrong in {dtype}",
        where,
        f"in {dtype}: {ours:.9g}",
        f"in {wide.precision}: {theirs:.9g}, which finite differences confirm",
        f"allowed: {allowed:.3g}, for a random {'cotangent' if mode == 'rev' else 'tangent'}. {found.remark}".strip(),
        f"verdict: the formula is right in {wide.precision}, but its precision is lost in {dtype};"
        " look for a narrow accumulator, an overflow, or code that only this dtype runs",
    )
