"""Finds the operation at which a NaN or an infinity began.

Each array that holds one carries the operations that may have made it. A fill of `-inf` is none of those, and a NaN
that is cleaned away takes its own with it. If several reach the result, reruns without them tell which matter.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _backends
from .._backends.watching import Operation, Origins
from .._core.dtypes import Array
from .._core.exceptions import described
from .._execution.keys import Key
from .._execution.leaves import Leaf
from .._execution.program import Program
from .._execution.runs import incoming_gradient
from . import wording

_RERUNS = 6  # past which too many places are in doubt to name one


@dataclass(frozen=True)
class Origin:
    text: str
    line: str | None = None
    is_mask: bool = False  # an infinite argument, which is likely to be meant


def began_at(program: Program, key: Key, cotangents: Mapping[str, Leaf], excused: Array | None = None) -> Origin:
    """`key` names an output or a gradient, whose elements in `excused` are rightly not finite. This never raises."""
    try:
        return _Search(program, key.name, cotangents if key.is_derivative else {}, excused).origin()
    except Exception as error:
        return Origin(f"unknown, since tracing it failed ({described(error)})")


class _Search:
    def __init__(self, program: Program, result: str, cotangents: Mapping[str, Leaf], excused: Array | None) -> None:
        self._program, self._result, self._cotangents, self._excused = program, result, cotangents, excused
        self._found: dict[int, Origin] = {}  # by the number of the operation; an input's is negative
        self._healed: set[int] = set()

    def origin(self) -> Origin:
        count, suspects = self._run()
        if not count:
            return Origin("unknown, since it does not recur when each operation runs alone; try check_contract")
        ordered = sorted(suspects)
        ordered = [number for number in ordered if not self._found[number].is_mask] or ordered
        if not ordered:
            return Origin("no operation: a constant or a fill of infinity reaches the result")
        # The steps of a loop are one place.
        places = list(dict.fromkeys(self._place(number) for number in ordered))
        for place in places[: min(len(places) - 1, _RERUNS)]:
            same = [number for number in ordered if self._place(number) == place]
            self._healed.update(same)
            if self._run()[0] != count:
                return self._found[same[0]]
        if len(places) > _RERUNS + 1:
            return Origin(f"unknown, since {len(places)} places make such values")
        return self._found[next(number for number in ordered if self._place(number) == places[-1])]

    def _place(self, number: int) -> str:
        return self._found[number].text.partition(": ")[0]

    def _run(self) -> tuple[int, Origins]:
        """The number of bad elements in the result, and where they may have begun."""
        program = self._program
        with program.running(differentiated=bool(self._cotangents)):
            numbers = range(-len(program.leaves), 0)
            values = [
                np.nan_to_num(x.values) if n in self._healed else x.values
                for n, x in zip(numbers, program.inputs, strict=False)
            ]
            origins = [self._of_input(number, leaf) for number, leaf in zip(numbers, program.leaves, strict=True)]
            arrays = program.build(values, None, differentiated=bool(self._cotangents) or program.framework == "jax")
            layers = {id(x): name for p in program.places if p.module for name, x in p.module.layers().items()}
            trace = _backends.tracing(program.framework)
            [(array, suspects)] = trace(self._compute, arrays, origins, self._observe, layers)
            bad = ~np.isfinite(Leaf.of("", array).values)
        return int(np.count_nonzero(bad if self._excused is None else bad & ~self._excused)), suspects

    def _compute(self, arrays: Sequence[Any]) -> list[Any]:
        program = self._program
        if not self._cotangents:
            return [program.outputs(arrays)[self._result]]
        outputs, pullback = program.vjp(arrays)
        likes = (Leaf(name, self._cotangents[name].values, *_form(program, y)) for name, y in outputs.items())
        gradients = pullback([incoming_gradient(program, like, like) for like in likes])
        return [g for i, g in zip(program.checked, gradients, strict=True) if program.inputs[i].name == self._result]

    def _of_input(self, number: int, leaf: Leaf) -> Origins:
        if not leaf.dtype.inexact or np.isfinite(leaf.values).all():
            return frozenset()
        nans = np.isnan(leaf.values)
        index = list(map(int, np.argwhere(nans if nans.any() else np.isinf(leaf.values))[0]))
        self._found[number] = Origin(
            f"{leaf.name}: it holds {leaf.values[tuple(index)]} at {index}", None, not nans.any()
        )
        return frozenset({number})

    def _observe(self, operation: Operation, inherited: Origins) -> tuple[Origins, bool]:
        arrays = [np.asarray(x) for x in operation.operands]
        is_nan = np.isnan(operation.result)
        if is_nan.any() and not any(np.isnan(x).any() for x in arrays if x.ndim or inherited):
            fresh = is_nan
        elif all(np.isfinite(x).all() for x in arrays):
            fresh = ~np.isfinite(operation.result)
        else:
            fresh = _from_finite(operation.result, arrays)
        if not fresh.any():
            return inherited, False
        if operation.number not in self._found:
            site, backward = operation.site, bool(self._cotangents)
            name = operation.within or operation.name
            parts = (site.line, name, "backward" if backward else "forward", site.layer and f"in {site.layer}")
            text = f"{', '.join(filter(None, parts))}: {wording.given(operation, fresh, backward=backward)}"
            self._found[operation.number] = Origin(text, site.line)
        return inherited | {operation.number}, operation.number in self._healed


def _from_finite(result: Array, operands: Sequence[Array]) -> Array:
    """The bad elements of an elementwise result whose own operands are finite, though others are not."""
    fresh = ~np.isfinite(result)
    for operand in operands:
        if not np.isfinite(operand).all():
            is_aligned = operand.shape == result.shape and np.array_equal(fresh | ~np.isfinite(operand), fresh)
            fresh = fresh & np.isfinite(operand) if is_aligned else np.zeros(result.shape, bool)
    return np.asarray(fresh)


def _form(program: Program, array: Any) -> tuple[Any, Any, str]:
    dtype, device = program.arrays.describe(array)
    return dtype, program.arrays, device
