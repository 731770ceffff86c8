"""Evaluates a JAX function with each primitive's result rounded at random. The noise is added on the host."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._core.dtypes import FLOAT32, FLOAT64, DType, as_dtype
from ..protocols import Flat
from ..rounding import Operation, Rounder, noise_of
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
        if name == "shard_map" and (found := self.in_shards(equation, inputs, calls)) is not None:
            return found
        if _POINTWISE.fullmatch(name):
            arrays = [
                x.array if x.tags else self._constant(x.array, var.aval)
                for x, var in zip(inputs, equation.invars, strict=True)
            ]
        results = bind(equation, arrays)
        if any(isinstance(y, jax.core.Tracer) for y in results):  # one shard, whose values cannot be read
            is_exact = _EXACT.fullmatch(name) or name == "pvary"
            return [Value(y if is_exact or not is_floating(y) else self._in_place(y), tags) for y in results]
        floating = {index: var.aval.dtype for index, var in enumerate(equation.invars) if is_floating(var.aval)}
        if floating and not _EXACT.fullmatch(name) and all(isinstance(y.dtype, np.dtype) for y in results):

            def rerun(others: Sequence[Any], dtype: DType | None) -> list[Any]:
                merged = list((dict(enumerate(arrays)) | dict(zip(floating, others, strict=True))).values())
                params = {key: _in(dtype, value) for key, value in equation.params.items()}
                with ARRAYS.wide() if dtype is FLOAT64 else contextlib.nullcontext():
                    return list(map(np.asarray, bind(equation, merged, params)))

            operands = [np.asarray(arrays[index], dtype) for index, dtype in floating.items()]
            # An inner jaxpr, as in a Pallas kernel, has its dtypes fixed.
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

    def _constant(self, value: Any, aval: Any) -> Any:
        """A number such as 0.999 was rounded when it was traced, and `1 - 0.999**step` magnifies that."""
        if aval.shape or aval.dtype != np.float32 or isinstance(value, jax.core.Tracer):
            return value
        number = np.asarray(value, np.float32)
        is_exact = self._holds(number, as_dtype("float16"))
        return value if is_exact else np.nextafter(number, np.float32(self._rng.choice((-np.inf, np.inf))))

    def _in_place(self, result: Any) -> Any:
        """It has been rounded already, so a move of less than an eps would be lost."""
        dtype = as_dtype(result.dtype)
        factors = self.moved(
            np.full(result.shape, 2, dtype.in_precision(FLOAT32).numpy), max(dtype.eps, noise_of(dtype))
        )
        return (result * (factors / 2)).astype(result.dtype)


def _in(dtype: DType | None, parameter: Any) -> Any:
    is_dtype = isinstance(parameter, np.dtype) and jax.numpy.issubdtype(parameter, jax.numpy.inexact)
    return as_dtype(parameter).with_parts(dtype).numpy if dtype and is_dtype else parameter


ROUNDING = JaxRounder
