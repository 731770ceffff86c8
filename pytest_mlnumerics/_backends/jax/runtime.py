"""Probes JAX's devices, and switches its global settings."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from ..._core.dtypes import DType
from ..protocols import Device, Runtime

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def device_name(device: Any) -> str:
    """Spelled as in torch, except that a first device has no index."""
    kind = "cuda" if device.platform == "gpu" else device.platform.lower().replace("metal", "mps")
    return f"{kind}:{device.id}" if device.id else str(kind)


@functools.cache
def _devices() -> list[Any]:
    # Starting the GPU backend would otherwise take 75% of its memory from the rest of the suite.
    chosen = _PREALLOCATE in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        return [device for device in jax.local_devices() if device.platform != "cpu"]
    finally:
        if not chosen:
            del os.environ[_PREALLOCATE]


def _allocators_share() -> float:
    """Of a card's memory. `bytes_limit` is this share, where `memory_gb` means the whole."""
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return float(share or 0.75)


def _cpus() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cpu"))
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return []


def _kind(device: Any) -> str:
    rocm = device.platform == "gpu" and "rocm" in device.client.platform_version.lower()
    return "rocm" if rocm else device_name(device).partition(":")[0]


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    # The global setting, since JAX's own context managers do not reach threads that a test starts.
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


class JaxRuntime(Runtime):
    def version(self) -> str:
        return str(jax.__version__)

    def counts(self) -> dict[str, int]:
        return dict(collections.Counter(map(_kind, _devices())))

    def details(self, kind: str) -> list[Device]:
        found = []
        for device in _devices():
            if _kind(device) == kind:
                major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
                memory = (device.memory_stats() or {}).get("bytes_limit")
                if memory and device.platform == "gpu":
                    memory /= _allocators_share()
                capability = (int(major), int(minor)) if kind == "cuda" else None
                found.append(Device(device.device_kind, capability, memory and memory / 1e9))
        return found

    def try_dtype(self, dtype: DType, device: str) -> None:
        jax.device_put(np.ones(2, dtype.numpy), self.device_object(device)).block_until_ready()

    def device_object(self, device: str) -> Any:
        kind, _, index = device.partition(":")
        kind = "cuda" if kind == "gpu" else kind
        name = kind if index in ("", "0") else f"{kind}:{index}"
        accelerators = _devices()
        for candidate in _cpus() if kind == "cpu" else accelerators:
            if device_name(candidate) == name:
                return candidate
        raise ValueError(f"JAX has no device {device!r} here")

    def device_name(self, device: Any) -> str | None:
        return device_name(device) if isinstance(device, jax.Device) else None

    def x64(self, enabled: bool) -> AbstractContextManager[Any]:
        return _setting("jax_enable_x64", enabled)

    def tf32(self, enabled: bool) -> AbstractContextManager[Any]:
        return _setting("jax_default_matmul_precision", "tensorfloat32" if enabled else "highest")


RUNTIME = JaxRuntime()
