"""The forms in which autograd may hand a backward pass its incoming gradients: strided, absent, or a second time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.blocks import sample_positions
from .._core.dtypes import widen
from .._core.exceptions import Unsupported, attempt
from .._core.keys import Key
from .._core.layouts import LAYOUTS, Layout, named_layout
from .elements import differing_positions, is_all_zero, same_bits, zeros_like
from .leaves import Leaf
from .runner import execute, session
from .runs import Results

_BackwardPass = Callable[[Mapping[str, Leaf]], Results]


class Form(NamedTuple):
    """Cotangents as a backward pass may get them. They must give the gradients that plain ones of those values do."""

    cotangents: Mapping[str, Leaf]
    layout: str = "contiguous"
    absent: tuple[str, ...] = ()  # the outputs that the loss does not use. Their cotangents here are zeros
    is_repeat: bool = False  # the second backward pass through one graph


class Deviation(NamedTuple):
    """A form in which the backward pass raises, or gives other gradients than for plain cotangents."""

    form: Form
    actual: Results | Unsupported
    expected: Results
    keys: list[Key]  # the gradients that differ


def is_first_pass(form: Form) -> bool:
    return not form.is_repeat


def deviations(plain: Results, tries: Callable[[Form], bool] = is_first_pass) -> list[Deviation]:
    """Run the backward pass of `plain` in each form that it `tries`."""
    __tracebackhide__ = True
    forms, repeat = list(filter(tries, _forms(plain))), Form(plain.run.cotangents, is_repeat=True)
    tries_repeat = tries(repeat)
    if not forms and not tries_repeat:
        return []

    repeated: list[Deviation] = []
    with session(plain.run) as start:
        backward = start(plain.run, keeps_graph=True).backward
        in_one_graph = _deviations_among(forms, plain, backward)
        if tries_repeat and all(form.absent for form in forms):  # none of which need reach the function's own code
            backward(repeat.cotangents)
        if in_one_graph or tries_repeat:
            repeated = _deviations_among([repeat], plain, backward)
    if not repeated:
        return in_one_graph

    # The kernel overwrites what it saved, so each form needs a forward pass of its own.
    apart = _deviations_among(forms, plain, lambda cotangents: execute(plain.run.with_cotangents(cotangents)))
    return apart + repeated if tries_repeat else apart


def _deviations_among(forms: list[Form], plain: Results, backward: _BackwardPass) -> list[Deviation]:
    __tracebackhide__ = True
    deviating: list[Deviation] = []
    for form in forms:
        actual = attempt(backward, {name: leaf for name, leaf in form.cotangents.items() if name not in form.absent})
        if isinstance(actual, Unsupported):
            return [*deviating, Deviation(form, actual, plain, [])]
        expected = _expected_for(form, plain, backward)
        keys = [key for key, gradient in actual.derivatives.items() if not _is_within_an_ulp(gradient, expected[key])]
        if keys:
            deviating.append(Deviation(form, actual, expected, keys))
    return deviating


def _expected_for(form: Form, plain: Results, backward: _BackwardPass) -> Results:
    """The gradients for contiguous cotangents with the values of `form`."""
    __tracebackhide__ = True
    if form.absent and all(map(is_all_zero, form.cotangents.values())):
        zeros = {key: zeros_like(gradient) for key, gradient in plain.derivatives.items()}
        expected = plain.holding({**plain, **zeros})
    elif form.absent or form.layout == "expanded":
        expected = backward({name: replace(leaf, layout=None) for name, leaf in form.cotangents.items()})
    else:
        expected = plain
    # Samples get the form's layout, for which the function may have a kernel that rounds more.
    return replace(expected, run=plain.run.with_cotangents(form.cotangents))


def _forms(plain: Results) -> Iterator[Form]:
    program, cotangents = plain.run.program, plain.run.cotangents
    if program.arrays.has_layouts:
        for layout in LAYOUTS[1:]:
            laid_out = {name: _laid_out(leaf, layout) for name, leaf in cotangents.items()}
            if any(leaf.layout for leaf in laid_out.values()):
                yield Form(laid_out, layout)
    if program.omits_cotangents:
        names = [name for name in cotangents if name in plain.differentiable]
        for absent in (*_halves(names), list(cotangents)):
            zeros = {name: zeros_like(cotangents[name]) for name in absent}
            yield Form({**cotangents, **zeros}, absent=tuple(absent))


def _halves(names: list[str]) -> Iterator[list[str]]:
    """Ways to halve the names, so that any two are apart in one of them."""
    for bit in range((len(names) - 1).bit_length()):
        for side in (0, 1):
            yield [name for index, name in enumerate(names) if index >> bit & 1 == side]


class _RoomyLayout(Layout):
    """With memory for every element, so that a kernel which ignores a stride of 0 reads wrong values, and goes on."""

    __slots__ = ()

    @property
    def span(self) -> int:
        return max(Layout(*self).span, math.prod(self.shape))


def _laid_out(cotangent: Leaf, name: str) -> Leaf:
    values = cotangent.values
    layout = named_layout(name, values.shape)
    if not values.size or layout == named_layout("contiguous", values.shape):
        return cotangent
    if name != "expanded":
        return replace(cotangent, layout=layout)
    if values.size == 1 or not values.all():  # a repeated weight would fall on a masked output
        return cotangent
    return replace(cotangent, data=layout.view(layout.fill(values)), layout=_RoomyLayout(*layout))


def _is_within_an_ulp(actual: Leaf, expected: Leaf) -> bool:
    """Another layout may sum in another order. An ulp of that is no news, and the plain gradient is judged anyway."""
    if same_bits(actual, expected):
        return True
    positions = differing_positions(actual, expected)
    left, right = widen(actual.take(positions)), widen(expected.take(positions))
    typical = np.median(np.abs(widen(expected.take(sample_positions(expected.size)))))
    return bool((np.abs(left - right) <= actual.dtype.eps * (np.abs(right) + typical)).all())
