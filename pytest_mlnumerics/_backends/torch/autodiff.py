"""Differentiates torch functions."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..protocols import Autodiff, Flat, Slot
from .arrays import ARRAYS

_NO_RULE = (
    *("forward ad", "forward mode", "forward-mode", "jvp", "is not implemented"),
    *("on tensor that requires grad", "support automatic differentiation"),
)


class TorchAutodiff(Autodiff):
    # torch drops the inner tangent of a custom Function when forward mode is nested.
    nests_forward_mode = False

    def vjp(self, function: Flat, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        live = [(y, u) for y, u in zip(function(inputs), cotangents, strict=True) if y.requires_grad]
        if not live or not inputs:
            return [torch.zeros_like(x) for x in inputs]
        gradients = torch.autograd.grad(
            [y for y, _ in live],
            inputs,
            [u for _, u in live],
            allow_unused=True,
            create_graph=any(u.requires_grad for u in cotangents),
        )
        return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, gradients, strict=True)]

    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        _load_forward_mode()
        with forward_ad.dual_level():
            # A tangent takes its primal's layout, which must then have room for every element.
            duals = [
                forward_ad.make_dual(x.contiguous() if _overlaps(x) else x, v)
                for x, v in zip(inputs, tangents, strict=True)
            ]
            found = map(forward_ad.unpack_dual, function(duals))
            return [torch.zeros_like(y) if tangent is None else tangent for y, tangent in found]

    def lacks_mode(self, error: Exception) -> bool:
        said = isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _NO_RULE)
        return said or isinstance(error, NotImplementedError)

    def tracked(self, array: torch.Tensor) -> torch.Tensor:
        return array.requires_grad_()

    def writable(self, array: torch.Tensor) -> torch.Tensor:
        # autograd forbids writing to a leaf, so hand over a copy that lies in memory the same way.
        layout = ARRAYS.layout(array)
        if layout is None:
            return array.clone()
        if _overlaps(array):
            return array
        return array.new_full((layout.span,), 7).as_strided(*layout).copy_(array)

    def asks_for_gradient(self, array: torch.Tensor) -> bool:
        return array.requires_grad

    def is_differentiable(self, output: Any) -> bool:
        return bool(output.requires_grad)

    def module_state(self, value: Any) -> dict[str, Slot] | None:
        module = getattr(value, "__self__", value)
        if not isinstance(module, torch.nn.Module):
            return None
        # A tied tensor has one name and several places.
        places: dict[int, tuple[str, torch.Tensor, list[tuple[Any, str]]]] = {}
        for prefix, part in module.named_modules():
            for table in (part._parameters, part._buffers):
                for key, tensor in table.items():
                    if tensor is not None:
                        name = f"{prefix}.{key}".replace("_orig_mod.", "").lstrip(".")
                        places.setdefault(id(tensor), (name, tensor, []))[2].append((table, key))
        return {
            name: Slot(tensor, tensor.requires_grad, functools.partial(_assign, tables))
            for name, tensor, tables in places.values()
        }

    def randomness(self, devices: Sequence[str]) -> Callable[[], None]:
        modules = {device: torch.get_device_module(device) for device in devices if device != "cpu"}
        states = {device: module.get_rng_state(device) for device, module in modules.items()}
        cpu = torch.get_rng_state()

        def rewind() -> None:
            torch.set_rng_state(cpu)
            for device, state in states.items():
                modules[device].set_rng_state(state, device)

        return rewind

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad():
            yield


def _assign(places: list[tuple[Any, str]], tensor: torch.Tensor) -> None:
    for table, key in places:
        table[key] = tensor


def _overlaps(array: torch.Tensor) -> bool:
    reach = 0
    for stride, side in sorted(zip(array.stride(), array.shape, strict=True)):
        if side > 1 and stride <= reach:
            return True
        reach += stride * max(side - 1, 0)
    return False


@functools.cache
def _load_forward_mode() -> None:
    # The first dual tensor makes torch warn about its own use of torch.jit, which is not the user's doing.
    with warnings.catch_warnings(), forward_ad.dual_level():
        warnings.simplefilter("ignore")
        forward_ad.make_dual(torch.zeros(1), torch.zeros(1))


AUTODIFF = TorchAutodiff()
