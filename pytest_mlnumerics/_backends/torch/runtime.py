"""Probes torch's devices, and switches its global settings."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._core.dtypes import FLOAT64, DType
from ..protocols import Device, Runtime
from . import tf32
from .arrays import ARRAYS

_OPENING = 120  # seconds. A driver that hangs must not hang the test run


class TorchRuntime(Runtime):
    def version(self) -> str:
        return str(torch.__version__)

    def counts(self) -> dict[str, int]:
        # Not cuda.is_available(), which breaks later forks and can be true with no visible device.
        found = {
            "rocm" if torch.version.hip else "cuda": torch.cuda.device_count(),
            "mps": int(torch.backends.mps.is_available()),
            "xpu": torch.xpu.device_count(),
        }
        return {kind: count for kind, count in found.items() if count}

    def details(self, kind: str) -> list[Device]:
        if kind not in ("cuda", "rocm"):
            return [Device(kind)] * self.counts().get(kind, 0)
        found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        # ROCm fills in major and minor too, but they are not CUDA's compute capability.
        return [Device(p.name, (p.major, p.minor) if kind == "cuda" else None, p.total_memory / 1e9) for p in found]

    def try_open(self, kind: str) -> None:
        # The count comes from NVML, which also lists a card that is busy, or whose driver does not fit.
        if kind in ("cuda", "rocm") and not torch.cuda.is_initialized():
            # In another process, since starting CUDA in this one would break later forks.
            program = "import torch; torch.zeros(1, device='cuda').item()"
            tried = subprocess.run(
                [sys.executable, "-c", program], capture_output=True, text=True, check=False, timeout=_OPENING
            )
            if tried.returncode:
                raise RuntimeError(
                    next((line for line in tried.stderr.splitlines()[::-1] if "Error" in line), "a crash")
                )

    def try_dtype(self, dtype: DType, device: str) -> None:
        # Many XPU devices can allocate float64, but not compute in it.
        if device.startswith("xpu") and dtype.part is FLOAT64 and not torch.xpu.get_device_properties(device).has_fp64:
            raise TypeError("this XPU has no float64 arithmetic")
        torch.empty(2, dtype=ARRAYS.dtype_object(dtype), device=device)

    def try_amp(self, dtype: DType, device: str) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            weight = torch.ones(8, 8, dtype=torch.float32, device=device, requires_grad=True)
            with self.autocast(dtype, device):
                product = weight @ weight
            if product.dtype != ARRAYS.dtype_object(dtype):
                raise RuntimeError(f"a matmul under autocast gave {product.dtype}")
            scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=4.0)
            scaler.scale(product.float().sum()).backward()
            if weight.grad is None or weight.grad[0, 0].item() != 64:
                raise RuntimeError("GradScaler did not scale the gradient")
            scaler.unscale_(torch.optim.SGD([weight]))

    def device_object(self, device: str) -> torch.device:
        return torch.device(device)

    def device_name(self, device: Any) -> str | None:
        return str(device) if isinstance(device, torch.device) else None

    def autocast(self, dtype: DType | None, device: str) -> AbstractContextManager[Any]:
        low = None if dtype is None else ARRAYS.dtype_object(dtype)
        # Its cache of cast weights lasts as long as the region, and so would hide an optimizer's step.
        return torch.autocast(torch.device(device).type, low, enabled=low is not None, cache_enabled=False)

    @contextlib.contextmanager
    def default_dtype(self, dtype: DType) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(ARRAYS.dtype_object(dtype))
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def tf32(self, enabled: bool) -> AbstractContextManager[Any]:
        return tf32.switched(enabled)


RUNTIME = TorchRuntime()
