"""Runs a module that is spread over ranks, as if it held whole tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

from ..._core.exceptions import call_user, decline
from .distributed import is_sharded, whole
from .modules import TorchModule


def module_of(value: Any) -> TorchModule:
    root = getattr(value, "__self__", value)
    if any(_reduces_gradients(part) for part in root.modules()):
        return DataParallelModule(value)
    return TensorParallelModule(value) if any(map(is_sharded, root.parameters())) else TorchModule(value)


def _is_fsdp(module: torch.nn.Module) -> bool:
    return (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None and isinstance(module, fsdp.FSDPModule)


def _reduces_gradients(module: torch.nn.Module) -> bool:
    return _is_fsdp(module) or isinstance(module, torch.nn.parallel.DistributedDataParallel)


def _sharded_like(own: Any, tensor: torch.Tensor) -> Any:
    """This rank's part of `tensor`, through which a gradient flows back whole."""
    if not is_sharded(own):
        return tensor
    from torch.distributed.tensor import DTensor, Replicate

    copies = call_user(DTensor.from_local, tensor, own.device_mesh, [Replicate()] * own.device_mesh.ndim)
    return call_user(copies.redistribute, placements=own.placements)


class TensorParallelModule(TorchModule):
    """Its slots are whole tensors, which each run shards as the module's own are."""

    takes_absent_gradients = False  # autograd would hand DTensor's own functions plain zeros

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._own = {name: slot.value for name, slot in self.slots.items()}
        self.slots = {
            name: slot._replace(value=whole(slot.value).requires_grad_(slot.trainable))
            if is_sharded(slot.value)
            else slot
            for name, slot in self.slots.items()
        }

    def holding(self, arrays: Mapping[str, Any]) -> tuple[Any, Callable[[], Mapping[str, Any]]]:
        # A layer below an FSDP2 module gets whole tensors from that, and is here called on its own.
        if getattr(self._root, "_is_fsdp_managed_module", False):
            return super().holding(arrays)
        return super().holding({name: _sharded_like(self._own[name], array) for name, array in arrays.items()})

    def restore(self, *, was_held: bool) -> None:
        for name, table, key in self._places:
            table[key] = self._own[name]


class DataParallelModule(TensorParallelModule):
    """DDP and FSDP2 reduce gradients in hooks on their own parameters. So a run's values are copied into those, and
    the gradients are read from there after a real backward pass."""

    def __init__(self, value: Any) -> None:
        _reshard(getattr(value, "__self__", value))
        super().__init__(value)
        self._parameters = {name: self._own[name] for name, slot in self.slots.items() if slot.is_parameter}

    def holding(self, arrays: Mapping[str, Any]) -> tuple[Any, Callable[[], Mapping[str, Any]]]:
        for name, table, key in self._places:
            if name not in self._parameters:
                table[key] = _sharded_like(self._own[name], arrays[name])
        values = [arrays[name] for name in self._parameters]

        def read() -> Mapping[str, Any]:
            return {name: arrays[name] if name in self._parameters else table[key] for name, table, key in self._places}

        if inspect.ismethod(self.value):
            return functools.partial(self._call, self.value, values), read
        # Code that has captured the module calls it by itself.
        plain_call = functools.partial(type(self._root)._call_impl, self._root)
        vars(self._root)["_call_impl"] = functools.partial(self._call, plain_call, values)
        return self.value, read

    def restore(self, *, was_held: bool) -> None:
        vars(self._root).pop("_call_impl", None)
        super().restore(was_held=was_held)

    def _call(self, function: Callable[..., Any], values: list[Any], /, *args: Any, **kwargs: Any) -> Any:
        if any(value.dtype != own.dtype for value, own in zip(values, self._parameters.values(), strict=True)):
            decline(TypeError("DDP and FSDP2 run only in the dtypes of their own parameters"))
        step = _Step(self, function, (args, kwargs))
        outputs = call_user(_ThroughOwnParameters.apply, step, *step.inputs, *values)
        return step.result_with(outputs)

    @contextlib.contextmanager
    def loaded(self, values: list[Any]) -> Iterator[list[Any]]:
        """Its own parameters, with `values` in them and without gradients."""
        parameters = list(self._parameters.values())
        with torch.no_grad():
            before = [(_local(own).clone(), own.grad) for own in parameters]
        try:
            with torch.no_grad():
                for own, value in zip(parameters, values, strict=True):
                    _local(own).copy_(_local(_sharded_like(own, value.detach())))
                    own.grad = None
            yield parameters
        finally:
            _reshard(self._root)
            with torch.no_grad():
                for own, (value, gradient) in zip(parameters, before, strict=True):
                    _local(own).copy_(value)
                    own.grad = gradient


def _local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def _reshard(root: Any) -> None:
    """After a forward pass, the root of FSDP2 keeps whole parameters in place of its shards."""
    for part in filter(_is_fsdp, root.modules()):
        part.reshard()


class _Step:
    """One call of the module as a function of flat tensors, which can be made again with the same draws."""

    def __init__(self, module: DataParallelModule, function: Callable[..., Any], arguments: Any) -> None:
        self.module, self._function = module, function
        self._arguments = arguments
        self._result: Any = None
        self.inputs = _tensors(arguments)
        self._cards = sorted({x.get_device() for x in self.inputs if x.is_cuda})
        self._random = torch.get_rng_state(), [torch.cuda.get_rng_state(card) for card in self._cards]
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}

    def run(self, inputs: list[Any]) -> list[Any]:
        args, kwargs = _with_tensors(self._arguments, inputs)
        self._result = call_user(self._function, *args, **kwargs)
        return _tensors(self._result)

    def run_again(self, inputs: list[Any]) -> list[Any]:
        with torch.random.fork_rng(self._cards), torch.enable_grad(), contextlib.ExitStack() as regions:
            torch.set_rng_state(self._random[0])
            for card, state in zip(self._cards, self._random[1], strict=True):
                torch.cuda.set_rng_state(state, card)
            for kind, dtype in self._autocast.items():
                regions.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            return self.run(inputs)

    def result_with(self, outputs: Any) -> Any:
        return _with_tensors(self._result, outputs)


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _with_tensors(tree: Any, tensors: Any) -> Any:
    remaining = iter(tensors)
    return _pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), tree)


class _ThroughOwnParameters(torch.autograd.Function):
    """The wrappers expect one backward pass right after each forward pass, so the backward pass repeats that.

    Neither pass is recorded, since a replay could not repeat what their hooks do.
    """

    @staticmethod
    def forward(ctx: Any, step: _Step, *tensors: torch.Tensor) -> tuple[Any, ...]:
        ctx.step, count = step, len(step.inputs)
        ctx.save_for_backward(*tensors)
        with _disable_current_modes(), step.module.loaded(list(tensors[count:])):
            return tuple(step.run(list(tensors[:count])))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[Any, ...]:
        step, tensors, count = ctx.step, ctx.saved_tensors, len(ctx.step.inputs)
        with _disable_current_modes(), step.module.loaded(list(tensors[count:])) as parameters:
            inputs = [x.detach().requires_grad_(x.requires_grad) for x in tensors[:count]]
            pairs = [(y, u) for y, u in zip(step.run_again(inputs), cotangents, strict=True) if y.requires_grad]
            call_user(torch.autograd.backward, [y for y, _ in pairs], [u for _, u in pairs])
            gradients = [x.grad for x in (*inputs, *parameters)]
            return None, *(whole(x) if is_sharded(x) else None if x is None else x.clone() for x in gradients)
