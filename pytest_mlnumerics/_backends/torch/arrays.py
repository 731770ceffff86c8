"""Views and builds torch tensors."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._core.blocks import SAMPLE
from ..._core.dtypes import Array, DType, as_dtype
from ..._core.layouts import Layout
from ..._core.private import convenience
from ..._core.trees import Node, plain_object
from ..numpy.storage import HOST
from ..protocols import Arrays, View
from .storage import TENSORS

_SMALL = 1 << 15  # up to here NumPy's cheaper calls beat torch's threads
_IN_NUMPY = {
    dtype: as_dtype(dtype)
    for dtype in (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.bool)
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_PACKED = getattr(torch, "float4_e2m1fn_x2", None)
# The dtypes for which every accelerator has the operators that a check's comparison needs.
_COMPARED_ON_DEVICE = (*_IN_NUMPY, torch.bfloat16)
_FEW_KERNELS = (torch.uint16, torch.uint32, torch.uint64)


class _Alias(torch.autograd.Function):
    """Makes a tensor need a gradient, in the memory where it lies."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, None]:
        return None, None


class TorchArrays(Arrays):
    name = "torch"
    device_storage = TENSORS

    def view(self, array: torch.Tensor) -> View:
        dtype = _IN_NUMPY.get(array.dtype)
        if dtype and type(array) in _PLAIN and array.is_cpu and array.numel() <= _SMALL:
            try:
                values = array.numpy()
                return View(values, HOST, dtype, values.shape, "torch")
            except (RuntimeError, TypeError):
                pass  # it needs the decoding below
        if array.dtype == _PACKED:
            values = self.to_numpy(array)
            return View(values, HOST, as_dtype(values.dtype), values.shape, "torch", str(array.device), str(_PACKED))
        label = str(array.dtype) if array.is_quantized or array.dtype == torch.complex32 else None
        data = _dense(array)
        dtype = as_dtype(data.dtype if array.is_quantized else array.dtype)
        if (data.is_cpu and data.numel() <= _SMALL) or data.dtype in _FEW_KERNELS:
            return View(self.to_numpy(data), HOST, dtype, tuple(data.shape), "torch", str(data.device), label)
        return View(data, TENSORS, dtype, tuple(data.shape), "torch", str(data.device), label)

    def describe(self, array: torch.Tensor) -> tuple[DType | None, str]:
        plain = array.layout == torch.strided and not array.is_quantized and array.dtype != _PACKED
        return as_dtype(array.dtype) if plain else None, str(array.device)

    def is_plain(self, array: torch.Tensor) -> bool:
        return super().is_plain(array) and not _is_wrapper(array)

    def stays_on_device(self, array: torch.Tensor) -> bool:
        # A comparison reads a sample of each result anyway, so a smaller one comes to the host whole.
        if array.is_cpu or array.is_meta or array.numel() <= SAMPLE:
            return False
        return type(array) in _PLAIN and array.dtype in _COMPARED_ON_DEVICE and not _is_storageless(array)

    def densified(self, array: torch.Tensor) -> torch.Tensor:
        return array if array.layout == torch.strided else array.to_dense()

    def to_numpy(self, array: torch.Tensor) -> Array:
        if array.dtype == _PACKED:  # two values in each byte, the first in its low half
            codes = np.atleast_1d(array.detach().view(torch.uint8).cpu().numpy())
            halves = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
            return halves.view(as_dtype("float4_e2m1fn").numpy)
        data = _dense(array).cpu()
        if data.is_floating_point() and data.dtype not in _IN_NUMPY:
            bits = data.view(torch.int16 if data.itemsize == 2 else torch.uint8)
            return bits.numpy().view(as_dtype(data.dtype).numpy)
        return data.numpy()

    def from_numpy(self, values: Array, device: str = "cpu", layout: Layout | None = None) -> torch.Tensor:
        return self.adopt(np.array(values, order="C") if layout is None else values, device, layout)

    def adopt(
        self, values: Array, device: str | None, layout: Layout | None = None, placement: Any = None
    ) -> torch.Tensor:
        buffer = np.require(values, requirements="C") if layout is None else layout.fill(values)
        dtype = self.dtype_object(as_dtype(values.dtype))
        if dtype.is_floating_point and dtype not in _IN_NUMPY:
            buffer = buffer.view(np.int16 if buffer.itemsize == 2 else np.uint8)
        tensor = torch.from_numpy(buffer).view(dtype).to(device)
        return (tensor if layout is None else tensor.as_strided(*layout)).detach()

    def replicas(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        storages: dict[tuple[int, torch.device], torch.UntypedStorage] = {}

        def replica(array: torch.Tensor) -> torch.Tensor:
            data = array.detach()
            if type(data) is not torch.Tensor or data.layout != torch.strided or data.is_quantized or data.is_nested:
                return data.clone()
            key = data.untyped_storage().data_ptr(), data.device
            if key not in storages:
                storages[key] = data.untyped_storage().clone()
            found = data.new_empty(0).set_(storages[key], data.storage_offset(), data.shape, data.stride())
            found = found.conj() if data.is_conj() else found
            return -found if data.is_neg() else found

        def tracked_alike(copied: torch.Tensor, array: torch.Tensor) -> torch.Tensor:
            if isinstance(array, torch.nn.Parameter):
                copied = torch.nn.Parameter(copied, array.requires_grad)
                vars(copied).update(vars(array))
                return copied
            # No leaf, so that a function may write to it as it may to any intermediate result.
            alias: Any = _Alias
            return alias.apply(torch.zeros((), requires_grad=True), [copied]) if array.requires_grad else copied

        return [tracked_alike(replica(array), array) for array in arrays]

    def snapshot(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach().clone()

    def version(self, array: torch.Tensor) -> object:
        return object() if array.is_inference() else array._version

    def dtype_object(self, dtype: DType) -> torch.dtype:
        found = getattr(torch, dtype.name, None)
        # torch names some sub-byte integers, but has no operations for them.
        if not isinstance(found, torch.dtype) or dtype.name in ("int2", "int4", "uint2", "uint4"):
            raise ValueError(f"torch {torch.__version__} has no {dtype}; use another dtype or framework")
        return found

    def literal(self, values: str, dtype: DType, device: str) -> str:
        where = "" if device == "cpu" else f", device={device!r}"
        return f"torch.tensor({values}, dtype=torch.{dtype}{where})"

    def layout(self, array: torch.Tensor) -> Layout | None:
        offset = int(array.storage_offset()) % 64  # all that alignment can depend on
        if array.is_contiguous() and not offset:
            return None
        return Layout(tuple(array.shape), array.stride(), offset)

    def open(self, value: Any) -> Node | None:
        if isinstance(value, torch.Tensor):  # only a nested tensor gets here
            return Node(
                "nested tensor",
                dict(enumerate(value.unbind())),
                lambda parts: torch.nested.as_nested_tensor(parts, layout=value.layout),
            )
        if isinstance(value, torch.nn.Sequential) and (node := plain_object(value)):
            return node._replace(static=f"layers in the order {', '.join(node.children['_modules'])}")
        registered = None
        with convenience("open the containers that are registered with torch"):
            registered = importlib.import_module("torch.utils._pytree").SUPPORTED_NODES.get(type(value))
        if registered is None:
            return None
        children, static = registered.flatten_fn(value)
        return Node(
            type(value).__qualname__,
            dict(enumerate(children)),
            lambda new: registered.unflatten_fn(new, static),
            static=static,
        )


def _is_wrapper(array: torch.Tensor) -> bool:
    """Whether a subclass computes by rules of its own, so that its storage need not hold its values."""
    return type(array) not in _PLAIN and type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _unwrapped(array: Any) -> torch.Tensor:
    """The values that a distributed or a quantised tensor stands for."""
    for method in ("full_tensor", "wait", "dequantize"):
        if getattr(type(array), method, None) not in (None, getattr(torch.Tensor, method, None)):
            with torch.no_grad():
                return _dense(getattr(array, method)()).to(array.dtype)
    raise TypeError(
        f"cannot read the values of a {type(array).__name__}; convert it to a plain tensor,"
        " or register it with the hook pytest_mlnumerics_backend"
    )


def _is_storageless(array: torch.Tensor) -> bool:
    """Autograd returns such a tensor for a derivative that is zero."""
    with convenience("recognise autograd's zero tensors"):
        return bool(array._is_zerotensor())
    return False


def _dense(array: torch.Tensor) -> torch.Tensor:
    if array.is_meta or type(array).__name__ == "FakeTensor":
        raise ValueError("a meta tensor has no data to compare; create it on a real device, such as 'cpu'")
    data = _unwrapped(array) if _is_wrapper(array) else array.detach()
    if data.is_quantized:
        data = data.dequantize()
    elif data.layout != torch.strided:
        data = data.to_dense()
    elif _is_storageless(data):
        data = torch.zeros(data.shape, dtype=data.dtype, device=data.device)
    elif data.dtype == torch.complex32:
        data = data.to(torch.complex64)
    return data.resolve_conj().resolve_neg()


ARRAYS = TorchArrays()
