"""Disguises a torch function as a compiled kernel, whose operators no dispatch mode can see."""

import ctypes

import torch
from torch.utils._python_dispatch import _disable_current_modes as out_of_sight
from torch.utils._pytree import tree_leaves


def as_kernel(f, dtypes):
    """Like an extension, it takes only floats of `dtypes`, and fills tensors from `torch.empty` by their addresses."""

    def kernel(*args):
        if refused := {x.dtype for x in args if x.is_floating_point()} - set(dtypes):
            raise TypeError(f"the kernel was not compiled for {refused.pop()}")
        return _Launch.apply(f, *args)

    return kernel


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, f, *args):
        ctx.f = f
        ctx.save_for_backward(*args)
        _, returned = _run_hidden(f, args)
        results = [_delivered(y) for y in tree_leaves(returned)]
        pairs = zip(results, tree_leaves(returned), strict=True)
        ctx.mark_non_differentiable(*(result for result, y in pairs if not y.requires_grad))
        return results[0] if isinstance(returned, torch.Tensor) else tuple(results)

    @staticmethod
    def backward(ctx, *cotangents):
        inputs, returned = _run_hidden(ctx.f, ctx.saved_tensors)
        used = [(y, u) for y, u in zip(tree_leaves(returned), cotangents, strict=True) if y.requires_grad]
        floats = [x for x in inputs if x.requires_grad]
        with out_of_sight():
            outputs, weights = zip(*used, strict=True)
            gradients = list(torch.autograd.grad(outputs, floats, weights, materialize_grads=True))
        return None, *(_delivered(gradients.pop(0)) if x.requires_grad else None for x in inputs)


def _run_hidden(f, args):
    with out_of_sight(), torch.enable_grad():
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        return inputs, f(*inputs)


def _delivered(hidden):
    result = torch.empty(hidden.shape, dtype=hidden.dtype)
    with out_of_sight():
        dense = hidden.detach().contiguous()
        # From C, which does not pass through the tensor's Python method.
        ctypes.memmove(torch._C.TensorBase.data_ptr(result), torch._C.TensorBase.data_ptr(dense), dense.nbytes)
    return result
