"""What a JAX function may hold besides plain arrays: modules, their variables, and keys."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import jax

from ..._core.exceptions import Unsupported, attempt, call_user
from ..protocols import Flat, Module, State
from . import holders, modules

_KEYS_AT_ONCE = 100


class JaxState(State):
    def is_module(self, value: Any) -> bool:
        return modules.kind_of(value) is not None or holders.is_bound_linen(value)

    def module(self, value: Any) -> Module | None:
        return holders.holder_of(value)

    def is_ref(self, value: Any) -> bool:
        return holders.is_ref(value)

    def is_weights(self, value: Any) -> bool:
        return "flax.linen" in sys.modules and isinstance(value, Mapping) and isinstance(value.get("params"), Mapping)

    def is_statistics(self, value: Any) -> bool:
        return modules.is_state(value)

    def is_variable(self, value: Any) -> bool:
        return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(value, nnx.Variable)

    def is_generator(self, value: Any) -> bool:
        if not isinstance(value, jax.Array):
            return False
        is_raw_key = value.dtype.name == "uint32" and value.shape == (2,)
        return is_raw_key or jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)

    def new_keys(self, key: Any, seed: int) -> Iterator[Any]:
        is_typed = jax.numpy.issubdtype(key.dtype, jax.dtypes.prng_key)
        root, shape = (key.reshape(-1)[0], key.shape) if is_typed else (key, ())
        root = jax.random.fold_in(root, seed % 2**32)
        for number in itertools.count():
            yield from jax.random.split(jax.random.fold_in(root, number), (_KEYS_AT_ONCE, *shape))

    def draws(self, function: Flat, arrays: Sequence[Any]) -> bool:
        traced = attempt(call_user, jax.make_jaxpr(function), arrays)
        return not isinstance(traced, Unsupported) and "random_bits" in str(traced)

    def uses_tf32(self, device: str) -> bool:
        is_exact = cast(Any, jax.config).jax_default_matmul_precision in ("highest", "float32", "F32_F32_F32")
        return device.startswith("cuda") and not is_exact

    def during_check(self) -> list[Callable[[], AbstractContextManager[Any]]]:
        return [_allowing_transfers]


def _allowing_transfers() -> AbstractContextManager[Any]:
    return jax.transfer_guard("allow")  # a check builds its arrays from the host, and reads results there


STATE = JaxState()
