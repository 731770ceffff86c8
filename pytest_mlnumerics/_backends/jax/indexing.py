"""Takes parts of JAX arrays, sharded ones too, and compiles as little as possible for that."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ..._core.dtypes import Array


def fitted(placement: Any, shape: tuple[int, ...]) -> Any:
    """The same sharding, except along the axes whose sizes it does not divide."""
    if not isinstance(placement, NamedSharding):
        return placement
    spec = [
        names if size % _count(placement, names) == 0 else None
        for names, size in zip(placement.spec, shape, strict=False)
    ]
    return placement if spec == list(placement.spec) else NamedSharding(placement.mesh, PartitionSpec(*spec))


def shards_of_rows(placement: Any) -> int:
    return _count(placement, placement.spec[0]) if isinstance(placement, NamedSharding) and len(placement.spec) else 1


def _count(sharding: NamedSharding, names: Any) -> int:
    return math.prod(sharding.mesh.shape[name] for name in ([names] if isinstance(names, str) else names or ()))


def taken(array: Any, axis: int, indices: tuple[Array, ...]) -> Any:
    """`array` indexed with one index array for each axis from `axis` on."""
    return _taken(array, _Selection(axis, indices, array.shape, _sharding_of(array)))


class _Selection:
    def __init__(self, axis: int, indices: tuple[Array, ...], shape: tuple[int, ...], sharding: Any) -> None:
        self.axis, self.indices, self.shape, self.sharding = axis, indices, shape, sharding
        self.index: Any = (slice(None),) * axis + indices


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _taken(array: Any, selection: _Selection) -> Any:
    """Eager indexing compiles several operations for each shape, so values that are known go through NumPy."""
    if _is_on_cpu(array):
        part = np.asarray(array)[selection.index]
    else:
        part = _gather(_placed(array, _replicated(selection.sharding)), selection.axis, selection.indices)
    keeps_axes = part.ndim == len(selection.shape)
    return _placed(part, fitted(selection.sharding, part.shape) if keeps_axes else _replicated(selection.sharding))


def _spread(selection: _Selection, _: None, cotangent: Any) -> tuple[Any]:
    if _is_on_cpu(cotangent):
        whole = np.zeros(selection.shape, cotangent.dtype)
        np.add.at(whole, selection.index, np.asarray(cotangent))
    else:
        cotangent = _placed(cotangent, _replicated(selection.sharding))
        whole = _scatter(cotangent, selection.axis, selection.indices, selection.shape)
    return (_placed(whole, selection.sharding),)


_taken.defvjp(lambda array, selection: (_taken(array, selection), None), _spread)


@functools.partial(jax.jit, static_argnums=1)
def _gather(array: Any, axis: int, indices: tuple[Array, ...]) -> Any:
    return array[(slice(None),) * axis + indices]


@functools.partial(jax.jit, static_argnums=(1, 3))
def _scatter(part: Any, axis: int, indices: tuple[Array, ...], shape: tuple[int, ...]) -> Any:
    return jax.numpy.zeros(shape, part.dtype).at[(slice(None),) * axis + indices].add(part)


def _is_on_cpu(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray) or all(device.platform == "cpu" for device in array.devices())


def _sharding_of(array: Any) -> Any:
    """A tracer knows only the explicit axes of its mesh."""
    if not isinstance(array, jax.core.Tracer):
        return array.sharding if array.committed else None
    sharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def _replicated(sharding: Any) -> Any:
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def _placed(array: Any, sharding: Any) -> Any:
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        return jax.sharding.reshard(array, sharding)
    return jax.device_put(array, sharding) if sharding or isinstance(array, np.ndarray) else array
