"""TF32 in torch's matmuls, in cuDNN and in Triton's `tl.dot`. The last two use it unless they are told not to."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ..._core.exceptions import call_user
from ..._core.private import convenience

_THAW = "__allow_nonbracketed_mutation"
_TRITON_SETTING = "TRITON_F32_DEFAULT"
_launched: set[bool] = (
    set()
)  # for each compiled Triton kernel that the running check has launched, whether it uses TF32


@contextlib.contextmanager
def switched(enabled: bool) -> Iterator[None]:
    """In all three."""
    with _in_matmuls(enabled), _in_cudnn(enabled), _in_triton(enabled):
        yield


def without_cudnns_default() -> contextlib.AbstractContextManager[Any]:
    """cuDNN chooses TF32 or not by layout and size. A user who has switched it on for matmuls too means it."""
    return contextlib.nullcontext() if _is_on_in_matmuls() else _in_cudnn(False)


def is_in_use(device: str) -> bool:
    return device.startswith("cuda") and (_is_on_in_matmuls() or True in _launched)


def _is_on_in_matmuls() -> bool:
    matmul: Any = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _has_newer_switches() else matmul.allow_tf32)


def _has_newer_switches() -> bool:
    """torch has an older and a newer set, and the older getters raise when the two disagree.

    So the older are set first, which moves both, and the newer are put back last.
    """
    return hasattr(torch.backends.cudnn, "conv")


@contextlib.contextmanager
def _in_matmuls(enabled: bool) -> Iterator[None]:
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:
        for switch in (backends.cuda.matmul, backends.mkldnn.matmul) if _has_newer_switches() else ():
            undo.callback(_set_flag, switch, "fp32_precision", switch.fp32_precision)
        before = "highest"
        with contextlib.suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
        undo.callback(torch.set_float32_matmul_precision, before)
        torch.set_float32_matmul_precision("high" if enabled else "highest")
        yield


@contextlib.contextmanager
def _in_cudnn(enabled: bool) -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    newer = (cudnn.conv, cudnn.rnn) if _has_newer_switches() else ()
    with contextlib.ExitStack() as undo:
        for switch in newer:
            undo.callback(_set_flag, switch, "fp32_precision", switch.fp32_precision)
        before = True
        with contextlib.suppress(RuntimeError):
            before = cudnn.allow_tf32
        undo.callback(_set_flag, cudnn, "allow_tf32", before)
        _set_flag(cudnn, "allow_tf32", enabled)
        for switch in newer:
            _set_flag(switch, "fp32_precision", "tf32" if enabled else "ieee")
        yield


def _set_flag(holder: Any, name: str, value: Any) -> None:
    """torch's own test utilities freeze these flags when they are imported."""
    with contextlib.ExitStack() as thawed:
        if torch.backends.flags_frozen():
            with convenience("switch TF32 beside torch's test utilities"):
                thawed.enter_context(getattr(torch.backends, _THAW)())
        with contextlib.suppress(RuntimeError) if torch.backends.flags_frozen() else contextlib.nullcontext():
            setattr(holder, name, value)


@contextlib.contextmanager
def _in_triton(enabled: bool) -> Iterator[None]:
    """Triton reads its setting when it compiles, and keeps the kernel for any setting. So each gets its own cache."""
    setting, before = "tf32" if enabled else "ieee", os.environ.get(_TRITON_SETTING)

    def launch(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(kernel, "device_caches"):
            return call_user(original, kernel, *args, **kwargs)
        caches = vars(kernel).setdefault(f"mlnumerics_{setting}", collections.defaultdict(kernel.create_binder))
        with mock.patch.object(kernel, "device_caches", caches):
            return call_user(original, kernel, *args, **kwargs)

    try:
        os.environ[_TRITON_SETTING] = setting
        with _around_launches(launch):
            yield
    finally:
        os.environ.pop(_TRITON_SETTING, None)
        os.environ.update({} if before is None else {_TRITON_SETTING: before})


@contextlib.contextmanager
def noting_triton_kernels() -> Iterator[None]:
    """Around a check. Only a kernel's compiled code says whether it multiplies in TF32."""

    def launch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiled = call_user(original, *args, **kwargs)
        with convenience("tell whether a Triton kernel uses TF32"):
            _launched.add(compiled is not None and multiplies_in_tf32(compiled.asm["ttir"]))
        return compiled

    try:
        with _around_launches(launch):
            yield
    finally:
        _launched.clear()


def multiplies_in_tf32(code: str) -> bool:
    """In Triton's own IR. A product of 16-bit blocks bears the same mark, to no effect."""
    dots = (line for line in code.splitlines() if "inputPrecision = tf32 " in line)
    return any("xf32> * " in line for line in dots)


def _around_launches(around: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        return contextlib.nullcontext()
    original = jit.JITFunction.run
    return mock.patch.object(jit.JITFunction, "run", lambda *args, **kwargs: around(original, *args, **kwargs))
