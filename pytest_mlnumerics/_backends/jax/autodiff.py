"""Differentiates JAX functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from ..._core.dtypes import Array
from ..._core.exceptions import Unsupported, attempt, call_user
from ..protocols import Autodiff, Flat, Pullback

# A missing transpose is not among these: it means a JVP rule that is not linear, and that crashes `jax.grad`.
_NO_RULE = re.compile(
    "forward-mode autodiff|Reverse-mode differentiation does not work|do not support JVP|cannot be differentiated"
    "|(Differentiation|Linearization) rule .*not implemented|not support (forward|reverse)",
    re.IGNORECASE,
)
_AT_ONCE = 64  # forward passes, where a gradient is made of one for each element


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

    def needs_reverse_mode(self, error: Exception) -> bool:
        return "forward-mode autodiff (jvp) to a custom_vjp" in str(error)

    def vjp_by_forward_mode(self, function: Flat, inputs: Sequence[Any]) -> tuple[list[Any], Pullback]:
        def through_reverse_mode(inputs: Sequence[Any]) -> list[Any]:
            outputs, pullback = self.vjp(function, inputs)
            return pullback(outputs)

        gradient = attempt(call_user, jax.make_jaxpr(through_reverse_mode), list(inputs))
        if not (isinstance(gradient, Unsupported) and self.needs_forward_mode(gradient.error)):
            return self.vjp(function, inputs)
        flat, unflatten = ravel_pytree(list(inputs))

        def gradients(cotangents: Sequence[Any]) -> list[Any]:
            def slope(index: Any, unit: complex) -> Any:
                tangent = unflatten(jax.numpy.zeros_like(flat).at[index].set(unit))
                return sum(
                    (u * t).real.sum() for u, t in zip(cotangents, self.jvp(function, inputs, tangent)[1], strict=True)
                )

            def slopes(unit: complex) -> Any:
                return jax.lax.map(lambda index: slope(index, unit), jax.numpy.arange(flat.size), batch_size=_AT_ONCE)

            found = slopes(1) - 1j * slopes(1j) if flat.dtype.kind == "c" else slopes(1)
            return list(unflatten(found.astype(flat.dtype)))

        return call_user(function, list(inputs)), gradients

    def over_batch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def mapped(first: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call_user(jax.vmap(lambda x: function(first, x, *args, **kwargs)), batch)

        return mapped

    def no_tangent(self, leaf: Any) -> Any:
        return np.zeros(np.shape(leaf), jax.dtypes.float0)

    def conjugate(self, values: Array) -> Array:
        return values.conj() if values.dtype.kind == "c" else values


AUTODIFF = JaxAutodiff()
