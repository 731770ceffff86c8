"""The examples for an op that is declared by a signature: drawn ones, long ones, and ones with large values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from .._core.dtypes import FLOAT64, as_dtype
from .._core.under_hypothesis import print_as
from .._strategies import sizes
from .._strategies.drawing import Request
from .._strategies.elements import spread_seed
from .._strategies.operands import operand_tuples
from .._strategies.recipe import Recipe, Values

# Some blocks and a part of one, a whole number of blocks, and one element past the largest usual block.
LONG_SIDES = (321, 1024, 4097)
SHORT_SIDE = 3
_MOST_ELEMENTS = 1 << 21  # of an operand in a long example
_SIDE_FOR_LARGE_VALUES = 7
_ATTEMPTS = 3  # of a fixed example, where a check is inconclusive


@dataclass(frozen=True)
class Examples:
    signature: list[list[str]]
    requests: Sequence[Request]
    dims: Mapping[str, Any]  # the sizes that the caller has chosen

    @property
    def free_sides(self) -> list[str]:
        named = (axis for axes in self.signature for axis in axes if axis.isidentifier())
        return [name for name in dict.fromkeys(named) if name not in self.dims]

    def drawn(self, longest: Mapping[str, int]) -> st.SearchStrategy[tuple[Any, ...]]:
        """Shapes, layouts and values that shrink."""
        shorter = {name: (1, side) for name, side in longest.items() if side < sizes.DEFAULT_SIDE}
        return operand_tuples(self.signature, self.requests, {**self.dims, **shorter})

    def fits(self, name: str, side: int) -> bool:
        return all(math.prod(shape) <= _MOST_ELEMENTS for shape in self._shapes({name: side}))

    def with_sides(self, sides: Mapping[str, int]) -> st.SearchStrategy[tuple[Any, ...]]:
        """One example. Each other side is short."""
        return self._fixed(sides, [request.values for request in self.requests])

    def built(self, sides: Mapping[str, int]) -> tuple[Any, ...]:
        recipes = self._recipes(self._shapes(sides), [request.values for request in self.requests], 0)
        return tuple(recipe.build() for recipe in recipes)

    def with_large_values(self) -> Iterator[st.SearchStrategy[tuple[Any, ...]]]:
        """Each operand in turn, so far out that `exp` overflows, and then so that it is zero everywhere."""
        sides = dict.fromkeys(self.free_sides, _SIDE_FOR_LARGE_VALUES)
        for position, request in enumerate(self.requests):
            dtype, values = as_dtype(request.dtype), [other.values for other in self.requests]
            if not dtype.inexact or request.values.is_structured:
                continue
            reach = min(1200 if dtype.part is FLOAT64 else 160, dtype.largest)
            least, most = request.values.min_value, request.values.max_value
            for low, high in (-reach, reach), (-reach, -0.75 * reach):
                low = low if least is None else max(low, least)
                high = high if most is None else min(high, most)
                if low < high and None in (least, most):  # between two bounds, drawn values use all the room
                    values[position] = Values(min_value=low, max_value=high)
                    yield self._fixed(sides, list(values))

    def _fixed(self, sides: Mapping[str, int], values: Sequence[Values]) -> st.SearchStrategy[tuple[Any, ...]]:
        """Hypothesis would begin with all ones, and these examples are too costly to waste."""
        chosen = {name: size for name, size in self.dims.items() if isinstance(size, st.SearchStrategy)}

        @st.composite
        def fixed(draw: st.DrawFn) -> tuple[Any, ...]:
            attempt = draw(st.integers(0, _ATTEMPTS - 1))
            shapes = self._shapes({**sides, **{name: draw(size) for name, size in chosen.items()}})
            arrays = []
            for recipe in self._recipes(shapes, values, attempt):
                arrays.append(recipe.build())
                print_as(arrays[-1], recipe.code)
            return tuple(arrays)

        return fixed()

    def _shapes(self, sides: Mapping[str, Any]) -> list[tuple[int, ...]]:
        def sizes_of(axis: str) -> Sequence[int]:
            if axis in sides:
                return sides[axis] if isinstance(sides[axis], Sequence) else [sides[axis]]
            size = self.dims.get(axis, int(axis) if axis.isdigit() else SHORT_SIDE)
            if isinstance(size, st.SearchStrategy):
                return [SHORT_SIDE]
            return [min(max(SHORT_SIDE, size[0]), size[1]) if isinstance(size, Sequence) else size]

        return [tuple(side for axis in axes for side in sizes_of(axis)) for axes in self.signature]

    def _recipes(self, shapes: Sequence[tuple[int, ...]], values: Sequence[Values], attempt: int) -> Iterator[Recipe]:
        for position, (request, shape, own) in enumerate(zip(self.requests, shapes, values, strict=True)):
            seed = spread_seed(attempt * len(shapes) + position)
            plain = replace(own, values="typical") if own.values == "edge" else own
            yield Recipe(shape, as_dtype(request.dtype), seed, {}, request.framework, request.device, values=plain)
