"""Runs a torch module with other tensors in place of its own."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch

from ..protocols import Enter, Leave, Module, Slot

# The attributes under which torch.compile, activation checkpointing and FSDP keep what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class TorchModule(Module):
    """The module itself is changed, since hooks, closures and compiled code all refer to it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._root = cast(torch.nn.Module, value.__self__ if inspect.ismethod(value) else value)
        slots: dict[str, Slot] = {}
        # A tied tensor has one name and several places.
        names: dict[int, str] = {}
        self._places: list[tuple[str, Any, str]] = []
        for prefix, part in _named_modules(self._root):
            for table in (part._parameters, part._buffers):
                for key, tensor in table.items():
                    if tensor is None:
                        continue
                    name = names.setdefault(id(tensor), f"{prefix}.{key}".lstrip("."))
                    if torch.nn.parameter.is_lazy(tensor):
                        raise ValueError(
                            f"the module's {name} has no values yet; call the module once before the check"
                        )
                    slots.setdefault(name, Slot(tensor, table is part._parameters, tensor.requires_grad))
                    self._places.append((name, table, key))
        self.slots = slots

    def holding(self, arrays: Mapping[str, Any]) -> tuple[Any, Callable[[], Mapping[str, Any]]]:
        for name, table, key in self._places:
            table[key] = arrays[name]
        return self.value, lambda: {name: table[key] for name, table, key in self._places if key in table}

    def restore(self, *, was_held: bool) -> None:
        for name, table, key in self._places:
            if not isinstance(table, dict):  # TorchScript's lie in C++
                table[key] = self.slots[name].value

    def layers(self) -> dict[str, Any]:
        return {name: part for name, part in _named_modules(self._root) if name}

    @contextlib.contextmanager
    def watching(self, enter: Enter, leave: Leave) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, layer in self.layers().items():
                before = functools.partial(lambda name, _, args, kwargs: enter(name, args, kwargs), name)
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                hooks.enter_context(layer.register_forward_hook(lambda _, __, result: leave(result), always_call=True))
            yield


def _named_modules(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each by the name that it would have without wrappers, so that it pairs with a plain model's."""
    names: dict[str, tuple[str, torch.nn.Module]] = {}
    for full, part in root.named_modules():
        name = ""
        if full:
            above, _, key = full.rpartition(".")
            name, parent = names[above]
            is_parallel = isinstance(parent, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
            name = name if key in _WRAPPED or is_parallel else f"{name}.{key}".lstrip(".")
        names[full] = name, part
        yield name, part
