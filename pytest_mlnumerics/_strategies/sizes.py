"""Strategies for sizes and shapes, and the signatures that link them."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

from hypothesis import strategies as st

from .._core.arguments import checked_int
from .recipe import MOST_ELEMENTS

DEFAULT_SIDE = 129
DEFAULT_ELEMENTS = 1 << 14  # keeps a hundred examples quick
_LARGE = 1 << 20  # elements, past which a shape grows only as far as the caller's own sizes need
_DEFAULT_DIMS = 4
_LEAST_REACH = 3  # of a free size: a first row, a last one, and one between


@functools.lru_cache(maxsize=1024)
def _favoured(low: int, high: int) -> list[int]:
    """Where kernels go wrong: 1, small and odd sizes, and powers of two with their neighbours."""
    near_powers = {(1 << exponent) + offset for exponent in range(28) for offset in (-1, 0, 1)}
    return sorted(n for n in {*range(low, low + 4), 7, high, *near_powers} if low <= n <= high)


def draw_side(draw: st.DrawFn, low: int, high: int) -> int:
    if low >= high:
        return low
    favoured = _favoured(low, high)
    # One choice whose order is that of the sizes, so that shrinking it shrinks the size. The fractions in
    # between stand for the sizes that are not favoured.
    rank, between = divmod(draw(st.integers(0, 4 * len(favoured) + 3)), 4)
    rank = max(rank - 1, 0)
    if between == 3 and rank + 1 < len(favoured) and favoured[rank + 1] - favoured[rank] > 1:
        return draw(st.integers(favoured[rank] + 1, favoured[rank + 1] - 1))
    return favoured[rank]


def _check_range(low_name: str, low: Any, high_name: str, high: Any) -> None:
    if checked_int(low_name, low, 0) > checked_int(high_name, high, 0):
        raise ValueError(f"{low_name}={low} is above {high_name}={high}; swap them, or raise {high_name}")


def shape_strategy(
    min_dims: int, max_dims: int | None, min_side: int, max_side: int | None, most: int | None = None
) -> st.SearchStrategy[tuple[int, ...]]:
    """Without `most`, shapes stay small unless the sides that were asked for need more room."""
    _check_range("min_dims", min_dims, "max_dims", min_dims if max_dims is None else max_dims)
    _check_range("min_side", min_side, "max_side", min_side if max_side is None else max_side)
    if max_dims is None:
        ranks = range(min_dims, min(max(_DEFAULT_DIMS, min_dims + (min_dims > _DEFAULT_DIMS)), 32) + 1)
        max_dims = max((rank for rank in ranks if min_side**rank <= _LARGE), default=min_dims)
    longest = max(DEFAULT_SIDE, 2 * min_side) if max_side is None else max_side
    if max_dims > 32 or longest > MOST_ELEMENTS or min_side**max_dims > MOST_ELEMENTS:
        raise ValueError(
            f"such shapes can pass the limit of {MOST_ELEMENTS:,} elements in 32 dimensions;"
            " lower the sides or the number of dimensions"
        )
    budget = most or max(DEFAULT_ELEMENTS, longest, min(longest**2, _LARGE))

    @st.composite
    def shapes(draw: st.DrawFn) -> tuple[int, ...]:
        rank = draw(st.integers(min_dims, max_dims))
        # Each side can be the longest, if the others are the shortest.
        room = most or min(max(budget, longest * min_side ** max(rank - 1, 0)), MOST_ELEMENTS)
        sides: list[int] = []
        # The last axis first: kernels loop over it, so it gets the pick of the room.
        for remaining in reversed(range(rank)):
            sides.append(draw_side(draw, min_side, min(longest, room // max(min_side, 1) ** remaining)))
            room //= max(sides[-1], 1)
        return tuple(reversed(sides))

    return shapes()


def parse_signature(signature: Any) -> list[list[str]]:
    if not isinstance(signature, str) or not signature.strip():
        raise ValueError(f"the signature must be a string like 'b t d, d h', not {signature!r}")
    operands = [part.split() for part in signature.split(",")]
    for axes in operands:
        if (
            not axes
            or axes.count("...") > 1
            or (not all(re.fullmatch(r"[^\W\d]\w*|[0-9]+|\.\.\.", a) for a in axes) and axes != ["()"])
        ):
            raise ValueError(
                f"{' '.join(axes)!r} in the signature {signature!r} is malformed. Separate operands with commas,"
                " and their axes with spaces. An axis is a name, a number, or one '...'; '()' is a scalar"
            )
    return [[] if axes == ["()"] else axes for axes in operands]


def linked_shapes(
    operands: list[list[str]], dims: Any, limit: int, *, broadcast: bool = False
) -> st.SearchStrategy[list[tuple[int, ...]]]:
    """Free sizes never take an operand past `limit` elements."""
    names = list(dict.fromkeys(axis for axes in operands for axis in reversed(axes) if not axis.isdigit()))
    given = _checked_dims({} if dims is None else dims, names)
    if broadcast and "..." not in names:
        raise ValueError("broadcast=True varies the dimensions of '...', and the signature has none; write '... d'")

    @st.composite
    def linked(draw: st.DrawFn) -> list[tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = {a: (int(a),) for axes in operands for a in axes if a.isdigit()}
        for name in (name for name in names if name in given):
            drawn = draw(given[name]) if isinstance(given[name], st.SearchStrategy) else draw_side(draw, *given[name])
            found[name] = tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)
        budgets = [min(_budget(axes, found), limit) for axes in operands]
        for name in (name for name in names if name not in given):
            sharing = ((axes, most) for axes, most in zip(operands, budgets, strict=True) if name in axes)
            room = min(int((most // _size(axes, found)) ** (1 / axes.count(name)) + 1e-9) for axes, most in sharing)
            if name == "..." and broadcast and room >= _LEAST_REACH**2:  # the operands bring their own sides of 1
                found[name] = draw(shape_strategy(2, 3, 2, 5, room))
            elif name == "...":
                found[name] = draw(shape_strategy(0, 2, 1, 5, max(room, 1)))
            else:
                found[name] = (draw_side(draw, 1, min(DEFAULT_SIDE, room)),)
        shapes = []
        for axes in operands:
            own = {"...": _broadcastable(draw, found["..."], axes[0] == "...")} if broadcast and "..." in axes else {}
            shapes.append(tuple(side for axis in axes for side in (found | own)[axis]))
        return shapes

    return linked()


def _size(axes: list[str], found: dict[str, tuple[int, ...]]) -> int:
    """The product of the sizes that are known so far."""
    return math.prod(max(side, 1) for axis in axes for side in found.get(axis, ()))


def _budget(axes: list[str], fixed: dict[str, tuple[int, ...]]) -> int:
    """Fixed sizes must leave room for the free ones, or every batch would be of one."""
    free = min(sum(axis not in fixed for axis in axes), _DEFAULT_DIMS)
    return max(DEFAULT_ELEMENTS, int(_size(axes, fixed) * _LEAST_REACH**free))


def _broadcastable(draw: st.DrawFn, shape: tuple[int, ...], is_leading: bool) -> tuple[int, ...]:
    """With some sides of 1 and, if nothing stands before it, without its first dimensions."""
    sides = [1 if draw(st.booleans()) else side for side in shape]
    return tuple(sides[draw(st.sampled_from([0, *range(len(shape) + 1)])) if is_leading else 0 :])


def _checked_dims(dims: Any, names: list[str]) -> dict[str, Any]:
    if not hasattr(dims, "items"):
        raise TypeError(f"dims must map names to sizes, like {{'d': 64}}, not {dims!r}")
    checked = {}
    for name, size in dims.items():
        if name not in names:
            raise ValueError(
                f"dims names {name!r}, which is not in the signature; it has {', '.join(names) or 'no names'}"
            )
        if not isinstance(size, st.SearchStrategy):
            size = tuple(size) if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
            _check_range(f"the low of dims[{name!r}]", size[0], f"the high of dims[{name!r}]", size[1])
            if size[1] > MOST_ELEMENTS:
                raise ValueError(f"dims[{name!r}] is past the limit of {MOST_ELEMENTS:,} elements; use a smaller size")
        checked[name] = size
    return checked
