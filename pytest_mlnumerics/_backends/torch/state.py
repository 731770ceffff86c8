"""What a torch function may hold or change besides its arguments: modules, generators and compiled code."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..protocols import Draws, Module, Randomness, State
from . import tf32
from .compiling import staying_compiled
from .interpreter.patching import is_in_use, work_done
from .parallel import module_of
from .shared_draws import TorchDraws
from .sparse import SparseTensor


class TorchState(State):
    def is_module(self, value: Any) -> bool:
        return isinstance(value.__self__ if inspect.ismethod(value) else value, torch.nn.Module)

    def module(self, value: Any) -> Module | None:
        if isinstance(value, torch.Tensor):
            return SparseTensor(value) if "sparse" in str(value.layout) else None
        return module_of(value) if self.is_module(value) else None

    def generator_copy(self, value: Any) -> Any:
        return value.clone_state() if isinstance(value, torch.Generator) else None

    def is_distributed(self) -> bool:
        return torch.distributed.is_available() and torch.distributed.is_initialized()

    def accelerators(self) -> list[str]:
        started = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized()]
        found = [f"{kind}:{index}" for kind in started for index in range(getattr(torch, kind).device_count())]
        return found + ["mps"] * torch.backends.mps.is_available()

    def randomness(self) -> Randomness:
        modules = {device: torch.get_device_module(device) for device in self.accelerators()}

        def read() -> list[torch.Tensor]:
            return [torch.get_rng_state(), *(module.get_rng_state(device) for device, module in modules.items())]

        states = read()

        def rewind() -> None:
            torch.set_rng_state(states[0])
            for (device, module), state in zip(modules.items(), states[1:], strict=True):
                module.set_rng_state(state, device)

        return Randomness(rewind, lambda: not all(map(torch.equal, read(), states)))

    def new_draws(self) -> Draws:
        return TorchDraws()

    def uses_tf32(self, device: str) -> bool:
        return tf32.is_in_use(device)

    def without_erratic_tf32(self) -> AbstractContextManager[Any]:
        return tf32.without_cudnns_default()

    def may_interpret(self) -> bool:
        return is_in_use()

    def interpreted_operations(self) -> int:
        return work_done["operations"]

    def during_check(self) -> list[Callable[[], AbstractContextManager[Any]]]:
        settings: list[Callable[[], AbstractContextManager[Any]]] = []
        if "torch._dynamo" in sys.modules:
            settings.append(staying_compiled)
        if "triton" in sys.modules and torch.cuda.is_initialized():
            settings.append(tf32.noting_triton_kernels)
        if is_in_use():
            from .interpreter.repairs import repaired  # it needs ml_dtypes, which is slow to import

            settings.append(repaired)
        return settings


STATE = TorchState()
