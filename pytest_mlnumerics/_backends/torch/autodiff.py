"""Differentiates torch functions."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad

from ..._core.dtypes import DType
from ..._core.exceptions import call_user
from ..protocols import Autodiff, Flat, Pullback

# How torch says that a rule is missing. A rule that is broken says other things, which may well mention "jvp".
_NO_RULE = re.compile(
    r"forward AD.*(does not|not) support|(does not|doesn't|not) support.* forward.(AD|mode)"
    r"|must implement (either )?the (jvp|backward)"
    r"|derivative for .* is not implemented|on Tensor that requires grad|variables that require grad"
    r"|support automatic differentiation|non-empty donated buffers|from the 'Sparse|[Ss]parse.*(strides|storage|layout)"
    r"|no autograd formula was registered|jvp is not implemented|formula.* not implemented",
    re.IGNORECASE | re.DOTALL,
)


class _Handover(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, since autograd forbids writing to a leaf."""

    @staticmethod
    def forward(ctx: Any, array: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return array.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> torch.Tensor:
        return tangents[0]


class _UnusedFunction(torch.autograd.Function):
    """Hands its input no gradient."""

    @staticmethod
    def forward(ctx: Any, array: torch.Tensor) -> torch.Tensor:
        return array.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None


_Unused: Any = _UnusedFunction


class TorchAutodiff(Autodiff):
    # torch drops the inner tangent of a custom Function when forward mode is nested.
    nests_forward_mode = False
    records_connections = True

    def vjp(self, function: Flat, inputs: Sequence[Any], *, twice: bool = False) -> tuple[list[Any], Pullback]:
        inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        outputs = function(inputs)

        def pullback(cotangents: Sequence[Any]) -> list[Any]:
            used = [(y, u) for y, u in zip(outputs, cotangents, strict=True) if y.requires_grad and u is not None]
            if all(u is None for u in cotangents):  # as when a later backward pass returns None
                used = [(_Unused.apply(y), y.new_zeros(())) for y in outputs if y.requires_grad]
            if not used or not inputs:
                return [None] * len(inputs)
            ys, us = zip(*used, strict=True)
            nested = any(u.requires_grad for u in us)
            options = {"retain_graph": twice or nested, "create_graph": nested, "allow_unused": True}
            return list(call_user(torch.autograd.grad, ys, inputs, us, **options))

        return outputs, pullback

    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        _load_forward_mode()
        with forward_ad.dual_level():
            # A tangent takes its primal's layout, which must then have room for every element.
            duals = [
                forward_ad.make_dual(x.contiguous() if _overlaps(x) else x, v)
                for x, v in zip(inputs, tangents, strict=True)
            ]
            found = [forward_ad.unpack_dual(y) for y in function(duals)]
            return [y for y, _ in found], [torch.zeros_like(y) if tangent is None else tangent for y, tangent in found]

    def lacks_mode(self, error: Exception) -> bool:
        return isinstance(error, RuntimeError) and bool(_NO_RULE.search(str(error)))

    def misses_tracking(self, error: Exception) -> bool:
        return isinstance(error, RuntimeError) and bool(re.search("requires? grad", str(error)))

    def zeros_like(self, array: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(array)

    def tracked(self, array: torch.Tensor) -> torch.Tensor:
        return array.requires_grad_()

    def writable(self, array: torch.Tensor) -> torch.Tensor:
        handover: Any = _Handover
        return handover.apply(array) if array.requires_grad else array

    @contextlib.contextmanager
    def with_outputs_rounded(self, outputs: Sequence[Any], dtype: DType) -> Iterator[None]:
        plain = (y for y in outputs if type(y) is torch.Tensor and y.layout == torch.strided and y.requires_grad)
        saved = [(y.data, y.detach().clone()) for y in plain if y.is_floating_point() and not _overlaps(y)]
        try:
            for output, values in saved:
                output.copy_(values.to(getattr(torch, dtype.name)))
            yield
        finally:  # an output may be a view of the caller's own tensor
            for output, values in saved:
                output.copy_(values)

    def asks_for_gradient(self, array: torch.Tensor) -> bool:
        return array.requires_grad

    def is_differentiable(self, output: Any) -> bool:
        return bool(output.requires_grad)

    def is_parameter(self, array: torch.Tensor) -> bool:
        return isinstance(array, torch.nn.Parameter)

    def sources(self, outputs: Sequence[Any], candidates: Sequence[Any]) -> list[bool]:
        seen, pending = set(), [y.grad_fn for y in outputs]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [following for following, _ in node.next_functions]
        leaves = {id(node.variable) for node in seen if hasattr(node, "variable")} | set(map(id, outputs))
        return [id(x) in leaves or (x.grad_fn is not None and x.grad_fn in seen) for x in candidates]

    def is_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def enabled(self) -> AbstractContextManager[Any]:
        is_on = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        return contextlib.nullcontext() if is_on else torch.inference_mode(False)  # which also switches gradients on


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
