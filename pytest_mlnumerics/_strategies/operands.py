"""The operands of a signature: tuples of arrays with linked sizes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from . import drawing, recipe, sizes

_FOR_EACH = ("dtype", "values", "min_value", "max_value", "exact_in")


def check_signature(signature: list[list[str]], dims: Any, values: Mapping[str, Any]) -> None:
    """As far as that is possible without a dtype."""
    sizes.linked_shapes(signature, dims, recipe.MOST_ELEMENTS)
    each = {name: _for_each(name, given, len(signature)) for name, given in values.items()}
    for position in range(len(signature)):
        recipe.Values(**{name: entries[position] for name, entries in each.items()})


def requests_for(count: int, given: Mapping[str, Any]) -> list[drawing.Request]:
    """One for each operand, from keywords of `tensors` that may have an entry for each."""
    each = {name: _for_each(name, given[name], count) for name in _FOR_EACH if name in given}
    requests = []
    for position in range(count):
        own = {**given, **{name: entries[position] for name, entries in each.items()}}
        for end in ("min", "max"):
            if own.get(f"{end}_value") is None and any(bound is not None for bound in each.get(f"{end}_value", ())):
                own.pop(f"exclude_{end}", None)  # it is for the operands that have the bound
        if own.get("exact_in") is None and any(each.get("exact_in", ())):  # likewise
            own = {name: value for name, value in own.items() if name not in recipe.EXACT_KEYWORDS}
        requests.append(drawing.Request(**own))
    return requests


def _for_each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, tuple | list):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, and the signature {count} operands; give one for each")
    return list(given)


def operand_tuples(
    signature: list[list[str]], requests: Sequence[drawing.Request], dims: Any, *, broadcast: bool = False
) -> st.SearchStrategy[tuple[Any, ...]]:
    linked = functools.cache(functools.partial(sizes.linked_shapes, signature, dims, broadcast=broadcast))
    linked(recipe.MOST_ELEMENTS)  # checks `dims` now

    @st.composite
    def operand_tuple(draw: st.DrawFn) -> tuple[Any, ...]:
        shared: dict[int, Any] = {}
        common = [request.draw_common(draw, shared) for request in requests]
        drawn = draw(linked(min(drawing.limit(elements) for elements, _ in common)))
        with recipe.as_invalid_argument():
            drawn = list(map(recipe.checked_shape, drawn))
        return tuple(r.draw_array(draw, shape, *both) for r, shape, both in zip(requests, drawn, common, strict=True))

    return operand_tuple()
