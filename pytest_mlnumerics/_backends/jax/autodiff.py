"""Differentiates JAX functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..._core.dtypes import Array
from ..protocols import Autodiff, Flat

_NO_RULE = ("forward-mode autodiff", "Reverse-mode differentiation does not work", "do not support JVP")


class JaxAutodiff(Autodiff):
    differentiates_numbers = True

    def vjp(self, function: Flat, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        _, pullback = jax.vjp(function, list(inputs))
        return list(pullback(list(cotangents))[0])

    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        return list(jax.jvp(function, (list(inputs),), (list(tangents),))[1])

    def lacks_mode(self, error: Exception) -> bool:
        untraceable = isinstance(error, NotImplementedError | jax.errors.JAXTypeError)
        return untraceable or any(text in str(error) for text in _NO_RULE)

    def no_tangent(self, leaf: Any) -> Any:
        return np.zeros(np.shape(leaf), jax.dtypes.float0)

    def conjugate(self, values: Array) -> Array:
        return values.conj() if values.dtype.kind == "c" else values


AUTODIFF = JaxAutodiff()
