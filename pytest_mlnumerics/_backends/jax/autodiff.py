"""Differentiates JAX functions."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._core.dtypes import Array
from ..._core.exceptions import call_user
from ..protocols import Autodiff, Flat, Module, Pullback
from . import modules

_NO_RULE = re.compile(
    "forward-mode autodiff|Reverse-mode differentiation does not work|do not support JVP|cannot be differentiated"
    "|(Differentiation|Transpose|Linearization) rule .*not implemented|not support (forward|reverse)",
    re.IGNORECASE,
)


class JaxAutodiff(Autodiff):
    differentiates_numbers = True

    def vjp(self, function: Flat, inputs: Sequence[Any], *, twice: bool = False) -> tuple[list[Any], Pullback]:
        outputs, pullback = call_user(jax.vjp, function, list(inputs))

        def gradients(cotangents: Sequence[Any]) -> list[Any]:
            alike = [u if u.dtype == y.dtype else u.astype(y.dtype) for u, y in zip(cotangents, outputs, strict=True)]
            return list(call_user(pullback, alike)[0])

        return outputs, gradients

    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, found = call_user(jax.jvp, function, (list(inputs),), (list(tangents),))
        return outputs, found

    def lacks_mode(self, error: Exception) -> bool:
        return isinstance(error, jax.errors.JAXTypeError) or bool(_NO_RULE.search(str(error)))

    def is_module(self, value: Any) -> bool:
        return modules.kind_of(value) is not None

    def module(self, value: Any) -> Module:
        return modules.adapt(value)

    def is_state(self, value: Any) -> bool:
        return modules.is_state(value)

    def is_variable(self, value: Any) -> bool:
        return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(value, nnx.Variable)

    def is_generator(self, value: Any) -> bool:
        if not isinstance(value, jax.Array):
            return False
        return jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key) or (value.dtype.name, value.shape) == (
            "uint32",
            (2,),
        )

    def over_batch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def mapped(first: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call_user(jax.vmap(lambda x: function(first, x, *args, **kwargs)), batch)

        return mapped

    def no_tangent(self, leaf: Any) -> Any:
        return np.zeros(np.shape(leaf), jax.dtypes.float0)

    def conjugate(self, values: Array) -> Array:
        return values.conj() if values.dtype.kind == "c" else values


AUTODIFF = JaxAutodiff()
