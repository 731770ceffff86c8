"""Views and builds the arrays of a library that has no backend of its own here. Values are compared on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.dtypes import FLOAT32, Array, DType, as_dtype
from ..._core.layouts import Layout
from ..numpy.storage import HOST
from ..protocols import Arrays, View


@dataclass(frozen=True)
class Backend:
    """How to read another library's arrays. Return one from the hook `pytest_mlnumerics_backend`.

        Backend("ragged", to_numpy=lambda array: array.padded())

    Attributes:
        name: The name of the library, for reports.
        to_numpy: A function from one of its arrays to a NumPy array.
        from_numpy: The reverse, which is needed only to pass such arrays to a check as arguments.
        device: A function from an array to a name such as "cuda", for tolerances by device.
    """

    name: str
    to_numpy: Callable[[Any], Any]
    from_numpy: Callable[[Any], Any] | None = None
    device: Callable[[Any], str] = lambda _: "cpu"


class GeneralArrays(Arrays):
    has_layouts = False

    def __init__(self, backend: Backend) -> None:
        self.name, self._backend = backend.name, backend

    def view(self, array: Any) -> View:
        values = self.to_numpy(array)
        return View(values, HOST, as_dtype(values.dtype), values.shape, self.name, self._backend.device(array))

    def describe(self, array: Any) -> tuple[DType | None, str]:
        return as_dtype(self.to_numpy(array).dtype), self._backend.device(array)

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(self._backend.to_numpy(array))

    def from_numpy(self, values: Array, device: str = "cpu", layout: Layout | None = None) -> Any:
        if self._backend.from_numpy is None:
            raise TypeError(f"a check must copy its {self.name} arguments; give that Backend a from_numpy")
        return self._backend.from_numpy(np.array(values))

    def replicas(self, arrays: Sequence[Any]) -> list[Any]:
        return [self.from_numpy(self.to_numpy(array)) for array in arrays]

    def dtype_object(self, dtype: DType) -> Any:
        raise ValueError(f"strategies draw NumPy, torch and JAX arrays; convert those to {self.name}")

    def literal(self, values: str, dtype: DType, device: str) -> str:
        return self.dtype_object(dtype)  # type: ignore[no-any-return]


def standard_backend(value: Any) -> Backend | None:
    """For an array that follows the Array API standard, or that array-api-compat brings up to it."""
    if not hasattr(type(value), "shape"):
        return None
    import array_api_compat

    if not array_api_compat.is_array_api_obj(value):
        return None
    namespace = array_api_compat.array_namespace(value)
    name = type(value).__module__.partition(".")[0]
    return Backend(name, functools.partial(_to_numpy, namespace), namespace.asarray, _device)


def _to_numpy(namespace: Any, array: Any) -> Array:
    if str(array.dtype).endswith("bfloat16"):  # which NumPy cannot take through DLPack
        return as_dtype("bfloat16").store(
            _to_numpy(namespace, namespace.astype(array, getattr(namespace, FLOAT32.name)))
        )
    if not hasattr(array, "__dlpack__"):  # a lazy or a sparse one
        return np.asarray(array.todense() if hasattr(array, "todense") else array)
    return np.from_dlpack(array) if _device(array) == "cpu" else np.from_dlpack(array, device="cpu")


def _device(array: Any) -> str:
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (1, 0)
    name = {1: "cpu", 2: "cuda", 8: "mps", 10: "cuda", 14: "xpu"}.get(int(kind), "accelerator")  # DLDeviceType
    return f"{name}:{index}" if index else name
