"""Probes torch's devices, and switches its global settings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._core.dtypes import DType
from ..protocols import Device, Runtime
from .arrays import ARRAYS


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

    def try_dtype(self, dtype: DType, device: str) -> None:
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
        return torch.autocast(torch.device(device).type, low, enabled=low is not None)

    @contextlib.contextmanager
    def tf32(self, enabled: bool) -> Iterator[None]:
        backends: Any = torch.backends
        matmul, cudnn = backends.cuda.matmul, backends.cudnn
        # torch has an older and a newer set of switches, and the older getters raise when the two disagree.
        # So set the older, which moves both, and put the newer back last.
        newer = [matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul] if hasattr(cudnn, "conv") else []
        with contextlib.ExitStack() as undo:
            for switch in newer:
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            before = "highest", True
            with contextlib.suppress(RuntimeError):
                before = torch.get_float32_matmul_precision(), before[1]
            with contextlib.suppress(RuntimeError):
                before = before[0], cudnn.allow_tf32
            undo.callback(torch.set_float32_matmul_precision, before[0])
            undo.callback(setattr, cudnn, "allow_tf32", before[1])
            torch.set_float32_matmul_precision("high" if enabled else "highest")
            cudnn.allow_tf32 = enabled
            for switch in newer[1:3]:
                switch.fp32_precision = "tf32" if enabled else "ieee"
            yield


RUNTIME = TorchRuntime()
