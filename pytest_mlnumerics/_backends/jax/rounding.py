"""Evaluates a JAX function with each primitive's result rounded at random. The noise is added on the host."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._core.dtypes import FLOAT64, DType, as_dtype
from ..protocols import Flat
from ..rounding import Operation, Rounder
from .arrays import ARRAYS
from .jaxprs import Evaluator, Value, bind, is_floating, tags_of

_POINTWISE = re.compile(
    r"add(_any)?|sub|mul|div|rem|(integer_)?pow|square|r?sqrt|cbrt|exp(2|m1)?|log(1p|istic)?|erf(c|_inv)?"
    r"|a?(sin|cos|tan)h?|atan2|(l|di)gamma|convert_element_type"
)
# These would be found to be exact too, but only after compiling them for float64.
_EXACT = re.compile(
    r"broadcast_in_dim|reshape|transpose|squeeze|(dynamic_(update_)?)?slice|gather|scatter|pad|concatenate|split|rev"
    r"|copy|select_n|neg|(reduce_)?(max|min)|stop_gradient|device_put"
)
_ORDERING = ("argmax", "argmin", "top_k", "sort")
_VARYING = frozenset({0})  # the tag of what depends on an argument


class JaxRounder(Rounder, Evaluator):
    def evaluate(self, function: Flat, arrays: Sequence[Any], constant: Sequence[bool]) -> list[Any]:
        inputs = [
            Value(x) if is_constant else Value(x, _VARYING) for x, is_constant in zip(arrays, constant, strict=True)
        ]
        return [value.array for value in self.trace(function, inputs)]

    def primitive(self, equation: Any, inputs: list[Value], calls: tuple[Any, ...]) -> list[Value]:
        name, arrays, tags = equation.primitive.name, [x.array for x in inputs], tags_of(inputs)
        results = bind(equation, arrays)
        floating = {index: var.aval.dtype for index, var in enumerate(equation.invars) if is_floating(var.aval)}
        if floating and not _EXACT.fullmatch(name) and all(isinstance(y.dtype, np.dtype) for y in results):

            def rerun(others: Sequence[Any], dtype: DType | None) -> list[Any]:
                merged = list((dict(enumerate(arrays)) | dict(zip(floating, others, strict=True))).values())
                params = {key: _in(dtype, value) for key, value in equation.params.items()}
                with ARRAYS.wide() if dtype is FLOAT64 else contextlib.nullcontext():
                    return list(map(np.asarray, bind(equation, merged, params)))

            operands = [np.asarray(arrays[index], dtype) for index, dtype in floating.items()]
            # An inner jaxpr, as in a shard_map or a Pallas kernel, has its dtypes fixed.
            is_opaque = any(hasattr(value, "eqns") for value in equation.params.values())
            is_ordering = name in _ORDERING and not all(map(is_floating, results))
            operation = Operation(
                name, operands, rerun, bool(_POINTWISE.fullmatch(name)), not tags, is_ordering, is_opaque
            )
            on_host = list(map(np.asarray, results))
            results = [
                y if new is old else ARRAYS.adopt(np.asarray(new, old.dtype), None, None, ARRAYS.placement(y))
                for y, old, new in zip(results, on_host, self.rounded(operation, on_host), strict=True)
            ]
        return [Value(y, tags) for y in results]


def _in(dtype: DType | None, parameter: Any) -> Any:
    is_dtype = isinstance(parameter, np.dtype) and jax.numpy.issubdtype(parameter, jax.numpy.inexact)
    return as_dtype(parameter).with_parts(dtype).numpy if dtype and is_dtype else parameter


ROUNDING = JaxRounder
