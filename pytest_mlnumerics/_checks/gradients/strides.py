"""Checks that a cotangent gives the same gradient however it lies in memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ..._core.dtypes import Array
from ..._core.layouts import LAYOUTS, named_layout
from ..._execution.leaves import Leaf, same_bits
from ..._execution.runs import backward
from ..._judging.judge import WRONG
from ..._numerics.nearby import random_factors
from .point import Point
from .precision import judged, worst_element
from .rules import Settings, WrongDerivative


def check_layouts(own: Point, settings: Settings) -> None:
    seeds = own.seeds(random_factors(settings.rng, own.base))
    given = {name: leaf.values for name, leaf in seeds.items()}
    plain = backward(own.program, given).gradients
    for layout in LAYOUTS:
        if all(named_layout(layout, u.shape) == named_layout("contiguous", u.shape) for u in given.values()):
            continue
        if layout == "expanded" and not np.isfinite(own.base).all():
            continue  # a repeated weight would fall on a masked output
        strided, contiguous = (functools.partial(_gradients, own, layout, name) for name in (layout, "contiguous"))
        described = f"a non-contiguous incoming gradient (layout {layout!r})"
        try:
            found = strided(own.program.values, given)
        except Exception as error:
            lines = f"the backward pass raises for {described}", f"{type(error).__name__}: {error}"
            raise WrongDerivative("rev", *lines) from error
        expected = contiguous(own.program.values, given) if layout == "expanded" else plain
        if all(same_bits(leaf.values, expected[name].values) for name, leaf in found.items()):
            continue
        # Another layout may sum in another order.
        for name, finding in judged(own, strided, contiguous, seeds).items():
            if finding.status == WRONG:
                where, ours, theirs, _ = worst_element(finding, found[name])
                raise WrongDerivative(
                    "rev",
                    f"the derivative with respect to {name} is wrong for {described}",
                    where,
                    f"with that layout: {ours:.9g}",
                    f"when contiguous:  {theirs:.9g}",
                    "verdict: the backward pass ignores strides; call .contiguous() on the incoming gradient",
                )


def _gradients(
    own: Point, held_as: str, layout: str, values: Sequence[Array], seeds: Mapping[str, Array]
) -> dict[str, Leaf]:
    if held_as == "expanded":  # it repeats some weights in place of others
        layouts = {name: named_layout(held_as, u.shape) for name, u in seeds.items()}
        seeds = {name: layouts[name].view(layouts[name].fill(u)) for name, u in seeds.items()}
    return backward(own.program, seeds, None, values, layout).gradients
