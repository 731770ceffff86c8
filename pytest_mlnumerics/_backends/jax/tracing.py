"""Shows an observer each primitive that meets or makes a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..protocols import Flat
from ..watching import Observer, Operation, Origins, Site
from .jaxprs import Evaluator, Value, bind, is_floating, place_of, tags_of


def trace(
    function: Flat, inputs: Sequence[Any], origins: Sequence[Origins], observer: Observer, layers: Mapping[int, str]
) -> Sequence[tuple[Any, Origins]]:
    return _Tracing(observer).trace(function, list(map(Value, inputs, origins)))


class _Tracing(Evaluator):
    def __init__(self, observer: Observer) -> None:
        self._observer, self._count = observer, 0

    def primitive(self, equation: Any, inputs: list[Value], calls: tuple[Any, ...]) -> list[Value]:
        self._count += 1
        found, name = [], equation.primitive.name
        for result in bind(equation, [x.array for x in inputs]):
            origins: Origins = frozenset()
            if _is_bad(result):
                operands = [np.asarray(x.array) for x in inputs if is_floating(x.array)]
                operands += [equation.params["y"]] if name == "integer_pow" else []
                line, within = place_of((*calls, equation))
                operation = Operation(self._count, name, Site(line), operands, np.asarray(result), within or name)
                origins, heals = self._observer(operation, tags_of([x for x in inputs if _is_bad(x.array)]))
                result = jnp.nan_to_num(result, nan=1.0, posinf=1.0, neginf=-1.0) if heals else result
            found.append(Value(result, origins))
        return found


def _is_bad(value: Any) -> bool:
    return is_floating(value) and not np.isfinite(np.asarray(value)).all()


TRACING = trace
