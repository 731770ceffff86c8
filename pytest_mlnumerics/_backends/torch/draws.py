"""Makes torch's random operators give each element the same draw in any memory layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_SEED_WORDS = 2  # a seed and an offset


def is_draw(func: Any) -> bool:
    # Attention has this tag even without dropout.
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and "attention" not in func.__name__


def may_be_seed(result: Any) -> bool:
    """Whether a draw may seed a kernel's own generator, whose draws cannot be pinned."""
    is_integer = isinstance(result, torch.Tensor) and not (result.is_floating_point() or result.is_complex())
    return is_integer and result.numel() <= _SEED_WORDS


def in_index_order(run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
    """torch draws in the order of memory, and CUDA's dropout by the alignment too.

    So the operator gets fresh contiguous copies, and its results are laid out anew.
    """
    loose = [
        x
        for x in args
        if type(x) is torch.Tensor and x.layout == torch.strided and (x.storage_offset() or not x.is_contiguous())
    ]
    if not loose:
        return run(func, args, kwargs)
    copies = {id(x): x.clone(memory_format=torch.contiguous_format) for x in loose}
    result = run(func, [copies.get(id(x), x) for x in args], kwargs)
    for x, parameter in zip(args, func._schema.arguments, strict=False):
        if id(x) in copies and parameter.alias_info and parameter.alias_info.is_write:
            x.copy_(copies[id(x)])
    originals = {id(copies[id(x)]): x for x in loose}

    def laid_out(y: Any) -> Any:
        if id(y) in originals or func._schema.is_mutable or getattr(y, "shape", None) != loose[0].shape:
            return originals.get(id(y), y)
        if kwargs.get("memory_format") not in (None, torch.preserve_format):
            return y
        return torch.empty_like(loose[0], dtype=y.dtype, device=y.device).copy_(y)

    return tuple(map(laid_out, result)) if isinstance(result, tuple) else laid_out(result)
