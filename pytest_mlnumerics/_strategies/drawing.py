"""Draws the recipe of one array."""

from __future__ import annotations

import functools
import math
from typing import Any

from hypothesis import strategies as st

from .. import _backends
from .._core.dtypes import DType, as_dtype
from .._core.under_hypothesis import print_as, relax_deadline
from .._numerics.grids import Blocks
from . import recipe, structured
from .elements import SMALLEST, Elements
from .recipe import Recipe, Values
from .sizes import DEFAULT_ELEMENTS, shape_strategy
from .unique import capacity

# Hypothesis favours small integers in a wide range. Bytes are uniform, and shrink to zero just as well.
_SEEDS = st.binary(min_size=4, max_size=4).map(lambda raw: int.from_bytes(raw, "big"))
_RANKS = {"transposed": (2, 4), "channels_last": (4, 4), "strided": (1, 4), "expanded": (1, 4)}


class Request:
    """The arguments of `tensors`. Those given as values are checked at once, the others when drawn."""

    def __init__(
        self,
        dtype: Any,
        framework: str = "torch",
        device: Any = "cpu",
        layout: Any = "contiguous",
        requires_grad: Any = False,
        **values: Any,
    ) -> None:
        self.dtype, self.framework, self.device = dtype, framework, device
        self.layout, self.requires_grad, self.values = layout, requires_grad, Values(**values)
        recipe.checked_framework(framework)
        self.arrays = _backends.arrays(framework)
        if _is_fixed(layout):
            recipe.checked_layout(framework, layout, self.values)
        self.elements = self._elements(dtype) if _is_fixed(dtype) else None
        if _is_fixed(requires_grad):
            recipe.check_requires_grad(framework, self.elements.dtype if self.elements else None, requires_grad)
        if _is_fixed(device):
            self.device = recipe.checked_device(framework, device)
            # Start the device now: inside a draw, that would trip the health check for slow generation.
            Recipe((1,), as_dtype("bool"), 0, {}, framework, self.device).build()

    def check_shape(self, shape: Any) -> None:
        """What can be known of a fixed shape before anything is drawn."""
        shape = recipe.checked_shape(shape)
        structured.check_shape(self.values.values, shape)
        Blocks.of(shape, self.values.block)
        if self.elements is not None:
            recipe.check_capacity(self.elements, shape)
        if self.layout == "channels_last" and len(shape) not in (4, 5):
            raise ValueError(f"layout='channels_last' needs 4 or 5 dimensions, not shape {shape}")

    def draw_common(self, draw: st.DrawFn, shared: dict[int, Any]) -> tuple[Elements, str]:
        """The dtype's elements and the device. Operands that have one strategy for either get its `shared` draw."""
        relax_deadline()
        if _is_fixed(self.dtype) and _is_fixed(self.device):
            return self._elements(self.dtype), self.device
        for choice in (self.dtype, self.device):
            if id(choice) not in shared:
                shared[id(choice)] = _choose(draw, choice)
        dtype, device = shared[id(self.dtype)], shared[id(self.device)]
        with recipe.as_invalid_argument():
            return self._elements(dtype), recipe.checked_device(self.framework, device)

    def draw_array(self, draw: st.DrawFn, shape: Any, elements: Elements, device: str) -> Any:
        layout, requires_grad = _choose(draw, self.layout), _choose(draw, self.requires_grad)
        with recipe.as_invalid_argument():
            layouts = recipe.checked_layout(self.framework, layout, self.values)
            recipe.check_requires_grad(self.framework, elements.dtype, requires_grad)
        layout = layouts[0] if len(layouts) == 1 else draw(st.sampled_from(layouts))
        kind = self.values.values
        if shape is None:
            least, most = _RANKS.get(layout, (0, 4))
            least = max(least, len(self.values.block)) if isinstance(self.values.block, tuple) else least
            shape = _default_shapes(
                max(least, structured.least_dimensions(kind)), most, min(DEFAULT_ELEMENTS, limit(elements))
            )
            shape = shape.map(_square) if kind in structured.MATRICES else shape
        shape = _choose(draw, shape)
        with recipe.as_invalid_argument():
            shape = recipe.checked_shape(shape)
            recipe.check_capacity(elements, shape)
            structured.check_shape(kind, shape)
            Blocks.of(shape, self.values.block)
        seed, size = draw(_SEEDS), math.prod(shape)
        is_free = size and kind not in structured.KINDS and not self.values.exact_in
        edits = {position % size: value for position, value in draw(_edits(elements))} if is_free else {}
        found = Recipe(shape, elements.dtype, seed, edits, self.framework, device, layout, requires_grad, self.values)
        array = found.build()
        print_as(array, found.code)
        return array

    def _elements(self, spelling: Any) -> Elements:
        dtype: DType = as_dtype(spelling)
        self.arrays.dtype_object(dtype)
        return recipe.elements_for(self.values, dtype, self.arrays.flushes_subnormals)


def limit(elements: Elements) -> int:
    """The most elements that a shape may have."""
    return min(recipe.MOST_ELEMENTS, capacity(elements.range)) if elements.unique else recipe.MOST_ELEMENTS


def with_drawn_sides(shape: Any) -> Any:
    """A strategy, if `shape` has one among its sides."""
    if not isinstance(shape, tuple | list) or all(map(_is_fixed, shape)):
        return shape
    recipe.checked_shape([side for side in shape if _is_fixed(side)])
    return st.tuples(*(st.just(side) if _is_fixed(side) else side for side in shape))


def _square(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *[min(shape[-2:])] * 2)


def _is_fixed(argument: Any) -> bool:
    return not isinstance(argument, st.SearchStrategy)


def _choose(draw: st.DrawFn, argument: Any) -> Any:
    return argument if _is_fixed(argument) else draw(argument)


@functools.lru_cache(maxsize=64)
def _default_shapes(min_dims: int, max_dims: int, most: int) -> st.SearchStrategy[tuple[int, ...]]:
    return shape_strategy(min_dims, max_dims, 1, None, most)


@functools.lru_cache(maxsize=256)
def _edits(elements: Elements) -> st.SearchStrategy[list[tuple[int, Any]]]:
    """A few single elements that Hypothesis chooses, and shrinks, by itself."""
    low, high = elements.window
    choices: list[st.SearchStrategy[Any]]
    if not elements.dtype.inexact:
        choices = [st.integers(low, high)]
    else:
        # Subnormals come from the specials: st.floats refuses them once the process flushes to zero.
        signed = [(max(low, SMALLEST), high), (low, min(high, -SMALLEST))]
        spans = [span for span in signed if span[0] <= span[1]]
        choices = [st.floats(*span, allow_subnormal=False) for span in spans] or [st.sampled_from([low, high])]
    if elements.ends:
        choices.append(st.sampled_from(elements.ends))
    if elements.edge:
        choices.append(st.sampled_from(elements.specials))
    if elements.non_finite:
        choices.append(st.sampled_from(elements.non_finite))
    return st.lists(st.tuples(st.integers(0, recipe.MOST_ELEMENTS), st.one_of(choices)), max_size=2)
