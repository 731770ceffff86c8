"""Differentiates JAX functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._core.dtypes import Array
from ..._core.exceptions import call_user
from ..protocols import Autodiff, Flat, Pullback

# A missing transpose is not among these: it means a JVP rule that is not linear, and that crashes `jax.grad`.
_NO_RULE = re.compile(
    "forward-mode autodiff|Reverse-mode differentiation does not work|do not support JVP|cannot be differentiated"
    "|(Differentiation|Linearization) rule .*not implemented|not support (forward|reverse)",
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

    def needs_forward_mode(self, error: Exception) -> bool:
        return "Reverse-mode differentiation does not work" in str(error)  # for a loop of unknown length

    def over_batch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def mapped(first: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call_user(jax.vmap(lambda x: function(first, x, *args, **kwargs)), batch)

        return mapped

    def no_tangent(self, leaf: Any) -> Any:
        return np.zeros(np.shape(leaf), jax.dtypes.float0)

    def conjugate(self, values: Array) -> Array:
        return values.conj() if values.dtype.kind == "c" else values


AUTODIFF = JaxAutodiff()
