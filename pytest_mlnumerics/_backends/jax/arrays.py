"""Views and builds JAX arrays. On the CPU a view costs no copy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import jax
import jax.experimental
import numpy as np

from ..._core.dtypes import Array, DType, as_dtype
from ..._core.layouts import Layout
from ..._core.trees import ATTRIBUTE, Node
from ..numpy.storage import HOST
from ..protocols import Arrays, View
from . import indexing
from .runtime import RUNTIME, device_name

_transferred = jax.jit(lambda values: values)  # a third of the time of `asarray`, which also compiles for each shape


class JaxArrays(Arrays):
    name = "jax"
    has_layouts = False
    flushes_subnormals = True

    def view(self, array: Any) -> View:
        dtype, device = self.describe(array)
        label = None if dtype else str(array.dtype)
        values = self.to_numpy(array)
        return View(values, HOST, as_dtype(values.dtype), values.shape, "jax", device, label)

    def describe(self, array: Any) -> tuple[DType | None, str]:
        dtype = None if _is_key(array) or array.dtype == jax.dtypes.float0 else as_dtype(array.dtype)
        return dtype, min(map(device_name, array.devices())) if _has_data(array) else "cpu"

    def to_numpy(self, array: Any) -> Array:
        if not _has_data(array):
            raise ValueError(
                f"this {type(array).__name__} has no data: it is abstract, traced or deleted."
                " Check concrete arrays, outside jit, vmap and grad"
            )
        if array.dtype == jax.dtypes.float0:
            return np.zeros(array.shape, bool)
        array = jax.random.key_data(array) if _is_key(array) else array
        if len(array.sharding.device_set) > 1:
            _require_agreeing_replicas(array)
        return np.asarray(array)

    def from_numpy(self, values: Array, device: str = "cpu", layout: Layout | None = None) -> Any:
        return self.adopt(np.array(values), device)

    def adopt(self, values: Array, device: str | None, layout: Layout | None = None, placement: Any = None) -> Any:
        if placement is None and device is not None:
            target = RUNTIME.device_object(device)
            # An array placed by hand refuses to meet one from elsewhere, so leave it free where that is the same.
            default = jax.config.jax_default_device or jax.devices()[0]  # type: ignore[attr-defined]
            placement = None if target == default else target
        if placement is None and isinstance(array := _transferred(values), jax.Array):  # not so under `disable_jit`
            return array
        return jax.device_put(values, indexing.fitted(placement, values.shape))

    def placement(self, array: Any) -> Any:
        return array.sharding if _has_data(array) and array.committed else None

    def shards_of_rows(self, placement: Any) -> int:
        return indexing.shards_of_rows(placement)

    def rows_placement(self, placement: Any) -> Any:
        if not isinstance(placement, jax.sharding.NamedSharding):
            return None
        return jax.sharding.NamedSharding(placement.mesh, jax.sharding.PartitionSpec(*placement.spec[:1]))

    def taken(self, array: Any, axis: int, *indices: Array) -> Any:
        return super().taken(array, axis, *indices) if _is_key(array) else indexing.taken(array, axis, indices)

    def strict_traits(self, array: Any) -> dict[str, str]:
        traits = {"weak types": "weak" if getattr(array, "weak_type", False) else "not weak", "shardings": "one device"}
        if _has_data(array) and len(array.sharding.device_set) > 1:
            parts = sorted(array.sharding.devices_indices_map(array.shape).items(), key=lambda pair: pair[0].id)
            ranges = (
                (x, (f"{cut.indices(n)[0]}:{cut.indices(n)[1]}" for cut, n in zip(index, array.shape, strict=True)))
                for x, index in parts
            )
            traits["shardings"] = ", ".join(f"[{', '.join(cuts)}] on {device_name(x)}" for x, cuts in ranges)
        return traits

    def replicas(self, arrays: Sequence[Any]) -> list[Any]:
        with self.wide(), jax.ensure_compile_time_eval():  # or a float64 array is narrowed, and a key is traced
            return [array.copy() for array in arrays]

    def from_number(self, value: complex) -> Any:
        return jax.numpy.asarray(value)

    def dtype_object(self, dtype: DType) -> Any:
        found = getattr(jax.numpy, dtype.name, None)
        if found is None or dtype.name.startswith("float6_"):
            raise ValueError(f"JAX {jax.__version__} has no {dtype}; use another dtype or framework")
        narrowed = jax.dtypes.canonicalize_dtype(found)
        if narrowed != found:
            raise ValueError(f"JAX turns {dtype} into {narrowed} while x64 is off; use @pytest.mark.x64, or {narrowed}")
        return found

    def literal(self, values: str, dtype: DType, device: str) -> str:
        where = "" if device == device_name(jax.devices()[0]) else f", device={_device_code(device)}"
        return f"jnp.array({values}, dtype=jnp.{dtype}{where})"

    def open(self, value: Any) -> Node | None:
        if jax.tree_util.all_leaves([value]):
            return None
        structure: Any
        found, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda x: x is not value)
        names = [getattr(path[0], "name", None) for path, _ in found]
        children = [child for _, child in found]
        if all(names):
            named = dict(zip(names, children, strict=True))
            return Node(type(value).__qualname__, named, structure.unflatten, ATTRIBUTE, structure)
        return Node(type(value).__qualname__, dict(enumerate(children)), structure.unflatten, static=structure)

    def wide(self) -> AbstractContextManager[Any]:
        home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
        return cast(AbstractContextManager[Any], home.enable_x64(True))


def _require_agreeing_replicas(array: Any) -> None:
    """JAX reads one copy of a replicated part, and trusts the others."""
    first: dict[str, Any] = {}
    for shard in array.addressable_shards:
        other = first.setdefault(str(shard.index), shard)
        if other is not shard and np.asarray(other.data).tobytes() != np.asarray(shard.data).tobytes():
            raise AssertionError(
                f"the replicas of an array of shape {array.shape} differ between {other.device} and {shard.device},"
                " though its sharding says that they are copies; look for a missing psum or pmean"
            )


def _device_code(device: str) -> str:
    kind, _, index = device.partition(":")
    return f"jax.devices({kind!r})[{index or 0}]"


def _is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype) and bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def _has_data(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct) and not array.is_deleted()


ARRAYS = JaxArrays()
