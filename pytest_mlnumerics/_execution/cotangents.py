"""The incoming gradients of a backward pass: their values, and the ways in which they may lie in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.blocks import sample_positions
from .._core.dtypes import Array, DType, as_dtype, widen
from .._core.exceptions import Unsupported, attempt
from .._core.layouts import LAYOUTS, Layout, named_layout
from .leaves import Leaf, same_bits
from .program import Program
from .runs import Backward, backward, differentiating

_TABLE = 1024


def random_factors(rng: np.random.Generator, like: Array) -> Array:
    """Random signs, with sizes from 0.5 to 2: never so small that they hide an element."""
    return _factors(rng, like.shape, as_dtype("complex128" if like.dtype.kind == "c" else "float64"), positive=0.5)


def _factors(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType, positive: float) -> Array:
    """Picked from a short table, which takes a fraction of the time of drawing and rounding each."""
    parts = rng.uniform(0.5, 2, (2, _TABLE)) * np.where(rng.random((2, _TABLE)) < positive, 1, -1)
    table = dtype.store(parts[0] + 1j * parts[1] if dtype.is_complex else parts[0])
    return np.asarray(table[rng.integers(0, _TABLE, shape, np.uint16)])


def cotangents_of(outputs: Mapping[str, Leaf], seed: int = 0) -> dict[str, Leaf]:
    """They have both signs, so that little cancels, and a mean, so that a lost sum over a wide row shows.

    An output that is not finite gets none.
    """
    rng, found = np.random.default_rng(seed), {}
    for name, y in outputs.items():
        values = _factors(rng, y.values.shape, y.dtype, positive=0.75)
        values[~np.isfinite(y.values)] = 0
        found[name] = replace(y, values=values, role="seed")
    return found


class LaidOut(NamedTuple):
    """A layout of the cotangents for which the backward pass gives other gradients, or raises."""

    layout: str
    cotangents: Mapping[str, Leaf]  # in that layout. An expanded one repeats some values in place of others
    gradients: dict[str, Leaf] | Unsupported  # those that differ
    contiguous: Mapping[str, Leaf]


def in_each_layout(program: Program, cotangents: Mapping[str, Leaf], plain: Mapping[str, Leaf]) -> list[LaidOut]:
    """`plain` has the gradients for the cotangents as they are."""
    __tracebackhide__ = True
    layouts = [name for name in LAYOUTS if any(_layout(name, u) for u in cotangents.values())]
    if not layouts or not program.arrays.has_layouts:
        return []

    def differences(run: Callable[[Mapping[str, Leaf]], Backward]) -> list[LaidOut]:
        found = []
        for name in layouts:
            laid_out = {key: replace(u, layout=_layout(name, u)) for key, u in cotangents.items()}
            laid_out = {key: _as_held(u) for key, u in laid_out.items()} if name == "expanded" else laid_out
            if isinstance(outcome := attempt(run, laid_out), Unsupported):
                return [LaidOut(name, laid_out, outcome, plain)]
            contiguous = plain
            if name == "expanded":
                contiguous = run({key: replace(u, layout=None) for key, u in laid_out.items()}).gradients
            if differing := _differing(outcome.gradients, contiguous):
                found.append(LaidOut(name, laid_out, differing, contiguous))
        return found

    def on_one_graph() -> list[LaidOut] | None:
        with differentiating(program, twice=True) as forward:
            found = differences(forward.backward)
            return None if found and _differing(forward.backward(cotangents).gradients, plain) else found

    # Some kernels overwrite what they saved, and then each layout needs a forward pass of its own.
    shared = attempt(on_one_graph)
    if isinstance(shared, list) and not any(isinstance(found.gradients, Unsupported) for found in shared):
        return shared
    return differences(lambda given: backward(program, given))


class _Roomy(Layout):
    """A kernel that takes an expanded tensor for a contiguous one reads wrong values, and does not crash."""

    __slots__ = ()

    @property
    def span(self) -> int:
        return max(Layout(*self).span, math.prod(self.shape))


def _layout(name: str, cotangent: Leaf) -> Layout | None:
    """None where that is the contiguous one, or would put a repeated weight on a masked output."""
    shape = cotangent.values.shape
    if (layout := named_layout(name, shape)) == named_layout("contiguous", shape) or not cotangent.values.size:
        return None
    if name == "expanded":
        return _Roomy(*layout) if cotangent.values.size > 1 and cotangent.values.all() else None
    return layout


def _as_held(cotangent: Leaf) -> Leaf:
    layout = cotangent.layout
    return replace(cotangent, values=layout.view(layout.fill(cotangent.values))) if layout else cotangent


def _differing(first: Mapping[str, Leaf], second: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Another layout may sum in another order. An ulp of that is no news, and the contiguous ones are judged anyway."""
    return {name: leaf for name, leaf in first.items() if not _within_an_ulp(leaf, second[name])}


def _within_an_ulp(first: Leaf, second: Leaf) -> bool:
    if same_bits(first.values, second.values):
        return True
    differing = np.not_equal(
        *(x.values.view(f"u{x.values.itemsize}") if x.values.itemsize < 4 else x.values for x in (first, second))
    )
    left, right = widen(first.values[differing]), widen(second.values[differing])
    typical = np.median(np.abs(widen(second.values.flat[sample_positions(second.values.size)])))
    return bool((np.abs(left - right) <= first.dtype.eps * (np.abs(right) + typical)).all())
