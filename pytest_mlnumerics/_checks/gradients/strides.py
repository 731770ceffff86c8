"""Checks that a cotangent gives the same gradient however it lies in memory."""

from __future__ import annotations

import numpy as np

from ..._core.dtypes import Array, finite_size, largest_finite
from ..._core.layouts import LAYOUTS, named_layout
from ..._core.rounding import random_factors
from .claims import Settings, WrongDerivative
from .subject import Subject, element_name, flat, unflat


def check_layouts(own: Subject, settings: Settings) -> None:
    signs = own.cotangent(random_factors(settings.rng, own.base))
    plain = own.pull(signs)
    shapes = [output.values.shape for output in own.outputs]
    for layout in LAYOUTS:
        if any(named_layout(layout, shape) != named_layout("contiguous", shape) for shape in shapes):
            weights = _as_held(own, signs, layout)
            if np.array_equal(weights, own.cotangent(weights)):  # else a repeated weight fell on a masked output
                expected = plain if np.array_equal(weights, signs) else own.pull(weights)
                _check_layout(own, layout, weights, expected, plain)


def _as_held(own: Subject, weights: Array, name: str) -> Array:
    """`weights` as a layout holds them. An expanded one repeats some in place of others."""
    held = weights.copy()
    for output, span in zip(own.outputs, own.spans, strict=True):
        layout = named_layout(name, output.values.shape)
        held[span] = flat(layout.view(layout.fill(unflat(weights[span], output.values))))
    return held


def _check_layout(
    own: Subject, layout: str, weights: Array, expected: dict[int, Array], plain: dict[int, Array]
) -> None:
    """Repeated weights can cancel in `expected`, so `plain`, the gradient for random ones, sets the scale too."""
    described = f"a non-contiguous incoming gradient (layout {layout!r})"
    try:
        gradients = own.pull(weights, layout=layout)
    except Exception as error:
        raise WrongDerivative(
            "rev", f"the backward pass raises for {described}", f"{type(error).__name__}: {error}"
        ) from error
    for index, found in gradients.items():
        misses = np.nan_to_num(np.abs(found - expected[index]), nan=np.inf) * np.isfinite(expected[index])
        allowed = 16 * own.coarsest.eps * largest_finite(np.concatenate([plain[index], expected[index]]))
        if not (misses > allowed).any():
            continue
        # Another layout may sum in another order. Rescaling shows how much rounding can differ.
        noise = [own.pull(weights * k)[index] / k - expected[index] for k in (0.75, 1.25, 1.375, 0.8125)]
        if (misses > allowed + 8 * finite_size(np.array(noise)).max()).any():
            leaf, worst = own.program.inputs[index], int(np.nan_to_num(misses).argmax())
            raise WrongDerivative(
                "rev",
                f"the derivative with respect to {leaf.name} is wrong for {described}",
                f"worst element: {element_name(leaf, worst)}",
                f"with that layout: {found[worst]:.9g}",
                f"when contiguous:  {expected[index][worst]:.9g}",
                "verdict: the backward pass ignores strides; call .contiguous() on the incoming gradient",
            )
