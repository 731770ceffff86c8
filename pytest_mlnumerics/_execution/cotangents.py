"""The incoming gradients of a backward pass: their values, and the forms in which autograd may hand them over."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.blocks import sample_positions
from .._core.dtypes import Array, DType, as_dtype, widen
from .._core.exceptions import Unsupported, attempt
from .._core.layouts import LAYOUTS, Layout, named_layout
from .leaves import Leaf, same_bits
from .program import Program
from .runs import Derivatives, backward, differentiating

_TABLE = 1024


def random_factors(rng: np.random.Generator, like: Array) -> Array:
    """Random signs, with sizes from 0.5 to 2: never so small that they hide an element."""
    return _factors(rng, like.shape, as_dtype("complex128" if like.dtype.kind == "c" else "float64"), positive=0.5)


def cotangents_of(outputs: Mapping[str, Leaf], seed: int | np.random.Generator) -> dict[str, Leaf]:
    """They have both signs, so that little cancels, and a mean, so that a lost sum over a wide row shows.

    An output that is not finite gets none.
    """
    rng, found = np.random.default_rng(seed), {}
    for name, y in outputs.items():
        values = _factors(rng, y.values.shape, y.dtype, positive=0.75)
        values[~np.isfinite(y.values)] = 0
        found[name] = replace(y, values=values, role="number" if y.role == "number" else "vector", layout=None)
    return found


def _factors(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType, positive: float) -> Array:
    """Many are picked from a short table, which takes a fraction of the time of drawing and rounding each."""
    size = math.prod(shape)
    draws = rng.random((1 + dtype.is_complex, min(size, _TABLE)))
    parts = np.where(draws < positive, 0.5 + 1.5 * draws / positive, 1.5 * (draws - 1) / (1 - positive) - 0.5)
    table = dtype.store(parts[0] + 1j * parts[1] if dtype.is_complex else parts[0])
    return (table if size <= _TABLE else table[rng.integers(0, _TABLE, size, np.uint16)]).reshape(shape)


class Form(NamedTuple):
    """Cotangents as a backward pass may get them. They must give the gradients that plain ones of those values do."""

    cotangents: Mapping[str, Leaf]
    layout: str = "contiguous"
    absent: tuple[str, ...] = ()  # the outputs that the loss does not use. Their cotangents here are zeros
    is_repeat: bool = False  # the second backward pass through one graph

    @property
    def has_other_values(self) -> bool:
        return self.layout == "expanded" or bool(self.absent)


class Deviation(NamedTuple):
    form: Form
    gradients: dict[str, Leaf] | Unsupported  # those that differ, or the exception
    plain: Mapping[str, Leaf]


def in_each_form(
    program: Program, cotangents: Mapping[str, Leaf], plain: Derivatives, *, repeats: bool = False
) -> list[Deviation]:
    """The forms in which the backward pass raises, or gives other gradients than `plain`."""
    __tracebackhide__ = True
    forms = list(_forms(program, cotangents, plain))
    if not forms:
        return []

    def deviations(forms: list[Form], run: Callable[[Mapping[str, Leaf]], Derivatives]) -> list[Deviation]:
        __tracebackhide__ = True
        found: list[Deviation] = []
        for form in forms:
            outcome = attempt(run, {name: u for name, u in form.cotangents.items() if name not in form.absent})
            if isinstance(outcome, Unsupported):
                return [*found, Deviation(form, outcome, {})]
            expected = plain.gradients
            if form.absent and not any(u.values.any() for u in form.cotangents.values()):
                expected = {name: replace(g, values=np.zeros_like(g.values)) for name, g in expected.items()}
            elif form.has_other_values:
                expected = run({name: replace(u, layout=None) for name, u in form.cotangents.items()}).gradients
            if differing := {n: g for n, g in outcome.gradients.items() if not _within_an_ulp(g, expected[n])}:
                found.append(Deviation(form, differing, expected))
        return found

    with differentiating(program, twice=True) as forward:
        found = deviations(forms, forward.backward)
        repeated = deviations([Form(cotangents, is_repeat=True)], forward.backward) if found or repeats else []
    if repeated:  # the kernel overwrites what it saved, so each form needs a forward pass of its own
        found = deviations(forms, lambda given: backward(program, given))
    return found + repeated * repeats


def _forms(program: Program, cotangents: Mapping[str, Leaf], plain: Derivatives) -> Iterator[Form]:
    for name in LAYOUTS[1:] if program.arrays.has_layouts else ():
        laid_out = {key: _laid_out(u, name) for key, u in cotangents.items()}
        if any(u.layout for u in laid_out.values()):
            yield Form(laid_out, name)
    if program.omits_cotangents:
        names = [name for name in cotangents if name in plain.differentiable]
        # Any two outputs are apart in one of these halves.
        halves = [(bit, side) for bit in range((len(names) - 1).bit_length()) for side in (0, 1)]
        for absent in (*([n for i, n in enumerate(names) if i >> bit & 1 == side] for bit, side in halves), cotangents):
            zeros = {name: replace(cotangents[name], values=np.zeros_like(cotangents[name].values)) for name in absent}
            yield Form({**cotangents, **zeros}, absent=tuple(absent))


class _Roomy(Layout):
    """A kernel that takes an expanded tensor for a contiguous one reads wrong values, and does not crash."""

    __slots__ = ()

    @property
    def span(self) -> int:
        return max(Layout(*self).span, math.prod(self.shape))


def _laid_out(cotangent: Leaf, name: str) -> Leaf:
    values = cotangent.values
    if not values.size or (layout := named_layout(name, values.shape)) == named_layout("contiguous", values.shape):
        return cotangent
    if name != "expanded":
        return replace(cotangent, layout=layout)
    if values.size == 1 or not values.all():  # a repeated weight would fall on a masked output
        return cotangent
    return replace(cotangent, values=layout.view(layout.fill(values)), layout=_Roomy(*layout))


def _within_an_ulp(first: Leaf, second: Leaf) -> bool:
    """Another layout may sum in another order. An ulp of that is no news, and the plain gradient is judged anyway."""
    if same_bits(first.values, second.values):
        return True
    bits = (x.view(f"u{x.itemsize}") if x.itemsize < 4 else x for x in (first.values, second.values))
    differing = np.not_equal(*bits)
    left, right = widen(first.values[differing]), widen(second.values[differing])
    typical = np.median(np.abs(widen(second.values.flat[sample_positions(second.values.size)])))
    return bool((np.abs(left - right) <= first.dtype.eps * (np.abs(right) + typical)).all())
