"""Checks what a float64 run cannot: the outputs and the derivative in the caller's own dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..._core import rounding
from ..._core.dtypes import FLOAT64, Array, DType, finite_size, largest_finite
from .claims import CannotTell, Settings, WrongDerivative
from .derived import Derivative
from .subject import Subject, element_name, flat

# The claim in one subject, for a cotangent or a tangent, at some inputs.
_Ask = Callable[[Subject, Array, Sequence[Array]], list[Array]]
_TRIES = 24  # a lone rounding, as in the mean of two or in terms that cancel wholly, shows only in some tries


def check_outputs(own: Subject, wide: Subject | None) -> None:
    """Raise if the outputs themselves are lost, so that their derivative means nothing."""
    broken = np.isnan(own.base)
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
    if broken.any():
        raise WrongDerivative("", f"{own.output_name(int(broken.argmax()))} is NaN, so it has no derivative")
    overflowed = np.isinf(own.base) if wide is None else np.isinf(own.base) & np.isfinite(wide.base)
    if overflowed.all() or (own.base[overflowed] > 0).any() or np.isinf(own.base).all():
        name = own.output_name(int(np.isinf(own.base).argmax()))
        raise CannotTell(f"{name} is infinite; use arguments whose results fit in {own.coarsest}")


def _collapsed(own: Subject, wide: Subject) -> Array:
    """Zeros in place of sizeable values, which go away at inputs near 1. A dropout mask's zeros would stay."""
    size = finite_size(wide.base)
    zeroed = np.zeros(size.shape, bool)
    for output, span in zip(own.outputs, own.spans, strict=True):
        sizeable = size[span] > max(size[span].max(initial=0) / 4, output.dtype.smallest_normal)
        zeroed[span] = sizeable & (own.base[span] == 0)
    if zeroed.any():
        zeroed &= size > 8 * _explained_outputs(own, wide)
    if zeroed.any():
        near_one = [x / 2.0 ** np.frexp(largest_finite(x))[1] for x in own.values]
        zeroed &= own.evaluate(near_one) != 0
    return zeroed


def outputs_differ(own: Subject, wide: Subject, *, grossly: bool) -> bool:
    """Whether widening changed the function itself, as it does a default eps or a random mask."""
    finite = np.isfinite(own.base) & np.isfinite(wide.base)
    size, error = np.where(finite, np.abs(wide.base), 0), np.where(finite, np.abs(own.base - wide.base), 0)
    dtype = own.coarsest
    allowed = (size.max() / 2 if grossly else dtype.eps * (size + size.mean())) + dtype.subnormal
    if not (error > allowed).any():
        return False
    tries = (_explained_outputs(own, wide, seed) / 2 for seed in range(_TRIES))
    return bool((error > _with_rounding(allowed, tries, error, size)).mean() > (0 if grossly else 0.02))


def check_precision(own: Subject, wide: Subject, mode: str, settings: Settings) -> float:
    """Compare with the verified wide derivative, element by element. Return the share of the tolerance used."""
    inputs, rng = own.program.inputs, settings.rng
    if mode == "rev":
        checked = own.program.checked
        signs = own.cotangent(rounding.random_factors(rng, own.base))
        # Weights of one sign show an accumulator that stalls. They can also cancel, so the signs set the scale.
        questions = [signs, own.cotangent(rng.uniform(0.5, 1, signs.size))]
        return _compare(own, wide, mode, checked, lambda s, u, x: list(s.pull(u, x).values()), questions, settings)
    used = 0.0
    for index in own.program.checked:
        along = inputs[index].dtype.part.round(rounding.random_factors(rng, flat(own.values[index])))
        ask = functools.partial(lambda i, s, v, x: [s.push(i, v, x)], index)
        used = max(used, _compare(own, wide, mode, [index], ask, [along], settings))
    return used


def _compare(
    own: Subject, wide: Subject, mode: str, indices: list[int], ask: _Ask, questions: list[Array], settings: Settings
) -> float:
    dtype, used = own.coarsest, 0.0
    scales = [0.0] * len(indices)
    unit = min(1.0, float(finite_size(wide.base).max()))
    for question in questions:
        explained = functools.cache(functools.partial(_explained, own, wide, ask, question, unit))
        answers = zip(indices, ask(own, question, own.values), ask(wide, question, own.values), strict=True)
        for number, (index, found, truth) in enumerate(answers):
            leaf = own.program.inputs[index]
            held = leaf.dtype if mode == "rev" else dtype
            size = finite_size(truth)
            scales[number] = max(scales[number], float(size.max(initial=0)))
            error = np.where(
                size > held.largest / 2, 0, np.nan_to_num(np.abs(found - truth), nan=np.inf, posinf=np.inf)
            )
            atol, rtol = settings.explicit(leaf.dtype)
            allowed = (rtol or 0) * size + (_default_atol(dtype, rtol, scales[number]) if atol is None else atol)
            if atol is None and (rtol is None or rtol >= dtype.eps) and (error > allowed).any():
                tries = (explained(seed)[number] for seed in range(_TRIES))
                allowed = _with_rounding(allowed + own.hidden.rules.get((mode, index), 0), tries, error, size)
            excess = np.where(error > 0, error / allowed, 0)
            used = max(used, float(excess.max(initial=0)))
            if used > 1:
                worst = int(excess.argmax())
                raise WrongDerivative(
                    mode,
                    f"the derivative with respect to {leaf.name} is wrong in {dtype}",
                    f"worst element: {element_name(leaf, worst) if mode == 'rev' else own.output_name(worst)},"
                    f" one of {np.count_nonzero(excess > 1):,} in {excess.size:,} that miss",
                    f"in {dtype}: {found[worst]:.9g}",
                    f"in {wide.precision}: {truth[worst]:.9g}, which finite differences confirm",
                    f"allowed: {allowed[worst]:.3g}, for a random {'cotangent' if mode == 'rev' else 'tangent'}",
                    f"verdict: the formula is right in {wide.precision}, but its precision is lost in {dtype};"
                    " look for a narrow accumulator, an overflow, or code that only this dtype runs",
                    miss=float(error[worst]),
                )
    return used


def _default_atol(dtype: DType, rtol: float | None, scale: float) -> float:
    if rtol is None:
        return 4 * dtype.eps * scale + 4 * dtype.subnormal
    return min(rtol, 4 * dtype.eps) * scale + dtype.subnormal


def _with_rounding(plain: Array | float, tries: Iterable[Array], error: Array, size: Array) -> Array:
    """`plain` plus the rounding that was measured, trying again while only rounding may be left to explain."""
    allowed = np.zeros_like(error)
    for explained in tries:
        allowed = np.maximum(allowed, plain + explained)
        missed = error > allowed
        may_be_rounding = ((size < 1e-6 * error) | (error < 100 * allowed)) & np.isfinite(error)
        if not missed.any() or not may_be_rounding[missed].all():
            break
    return allowed


def _explained_outputs(own: Subject, wide: Subject, seed: int = 0) -> Array:
    return _explained(own, wide, lambda subject, _, values: [subject.evaluate(values)], np.zeros(0), 0, seed)[0]


def _explained(own: Subject, wide: Subject, ask: _Ask, question: Array, unit: float, seed: int) -> list[Array]:
    """A bound on the error that honest rounding in the caller's dtype causes."""
    rng, eps, precision = np.random.default_rng(seed), own.coarsest.eps, wide.precision or FLOAT64

    def run(values: Sequence[Array]) -> list[Array]:
        return ask(wide, values[-1], values[:-1])

    values = [*own.values, question]
    # With every bit in use, or the mean of two arguments would never round.
    noise = rounding.predicted_noise(run, values, precision, eps, rng, unit, ulps=1)
    jumps = rounding.jumps(run, values, eps, rng)
    # Beyond this a saturated term no longer moves in the wide run, so its noise does not show.
    unseen = unit * min(precision.eps**0.6, eps)
    return [
        6 * np.maximum(n, np.median(n) if n.size else 0) + 2 * j + unseen for n, j in zip(noise, jumps, strict=True)
    ]
