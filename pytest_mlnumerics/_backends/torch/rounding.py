"""Runs a torch function, forward and backward, with each operator's result rounded at random."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map

from ..._core.dtypes import FLOAT32, FLOAT64, Array, DType, as_dtype, coarser
from ..._core.exceptions import call_user
from ..protocols import Flat
from ..rounding import Operation, Rounder, Rounding, noise_of
from .arrays import ARRAYS
from .modes import each_operator, is_dense

_ORDERING = re.compile(r"(arg|cum|nan)?(max|min|sort|topk|kthvalue|median)|.*max_pool\dd(_with_indices)?")
_UNTOUCHED = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
_GELU = ("gelu", "gelu_backward")
_CASTS = ("_to_copy", "copy_")  # they lack the tag, and have no terms that could cancel


class TorchRounder(Rounder):
    xp = torch

    def __init__(self, rounding: Rounding, seed: int) -> None:
        super().__init__(rounding, seed)
        self._varying: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # what depends on an argument

    def evaluate(self, function: Flat, arrays: Sequence[Any], constant: Sequence[bool]) -> list[Any]:
        given = (x for x, is_constant in zip(arrays, constant, strict=True) if not is_constant and is_dense(x))
        self._varying.update(x.untyped_storage() for x in given)
        with _plain_attention(narrow=self.rounding.narrow_attention), each_operator(self._operator):
            return function(arrays)

    def dtype_of(self, array: Any) -> DType:
        return as_dtype(array.dtype)

    def cast(self, array: Any, dtype: DType) -> Any:
        array = array.cpu() if dtype.part is FLOAT64 and not ARRAYS.has_float64(array.device.type) else array
        return array.to(ARRAYS.dtype_object(dtype))

    def scaled(self, array: Any, factors: Array, noise: float) -> Any:
        return torch.addcmul(array, array, torch.from_numpy(factors).to(array.device), value=noise)

    def _row_sum_error(self, incoming: torch.Tensor, probabilities: torch.Tensor, axis: int, own: DType) -> Any:
        """A fused attention takes the sum that softmax's backward pass subtracts from its own rounded output.

        In that sum, terms of the size of the incoming gradient may have cancelled. With one key the output is exact.
        """
        wide = self.dtype_of(incoming).in_precision(FLOAT32)
        rows = self.cast(incoming, wide).square().mean(axis, True)
        terms = rows.maximum(rows.nanmedian() * (rows > 0)).sqrt()
        rounded_to = coarser(own, self.rounding.dtype)
        accumulator = rounded_to.in_precision(FLOAT32)
        # It also computes the scores anew, with other rounding. Their size is about half the range of the logarithms.
        scores = -self.cast(probabilities, wide).log().nan_to_num(0, 0, 0).amin(axis, True) / 2
        noise = (accumulator.eps * scores).clamp(min=noise_of(rounded_to if incoming.shape[axis] > 1 else accumulator))
        # A difference of two near values would have so few bits that it passed for exact.
        between_minus_one_and_one = self.moved(torch.full_like(terms, 2), 0.5) - 2
        return terms * between_minus_one_and_one * noise

    def _operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, tensors = op.__name__.partition(".")[0], [x for x in tree_leaves((args, kwargs)) if is_dense(x)]
        # A 16-bit kernel may round the means that all elements of a row share, and gelu's 1 + erf cancels in its tail.
        is_narrow = self.rounding.dtype.eps > FLOAT32.eps
        if (name.endswith("norm_backward") if is_narrow else name in _GELU) and op in decomposition_table:
            with each_operator(self._operator):
                return call_user(decomposition_table[op], *args, **kwargs)
        operands = [x for x in tensors if _is_floating(x)]
        # A kernel may write anything into empty memory, and a closure may hold a model's weights.
        varies = "empty" in name or any(x.requires_grad or x.untyped_storage() in self._varying for x in tensors)
        is_rounded = operands and not (
            op.is_view or _UNTOUCHED & set(op.tags) or "empty" in name or "c10d" in op.namespace
        )
        is_mutable = op._schema.is_mutable
        before = {id(x): x.clone() if is_mutable and is_rounded else x for x in tensors}

        def rerun(others: Sequence[Any], dtype: DType | None) -> list[Any]:
            given = before | {id(x): other for x, other in zip(operands, others, strict=True)}

            def replaced(x: Any) -> Any:
                if dtype and isinstance(x, torch.dtype) and (x.is_floating_point or x.is_complex):
                    return ARRAYS.dtype_object(as_dtype(x).with_parts(dtype))
                # Batch norm writes its statistics without saying so.
                return (
                    given[id(x)].clone() if id(x) in given and (is_mutable or "norm" in name) else given.get(id(x), x)
                )

            new_args, new_kwargs = tree_map(replaced, (args, kwargs))
            found = _results(call_user(op, *new_args, **new_kwargs), new_args)
            # A kernel may round the logsumexp that it subtracts, unless that is of one element.
            if name in _SOFTMAXES and args[0].ndim and args[0].shape[args[1]] > 1:
                total = new_args[0].logsumexp(args[1], True).nan_to_num(0, 0, 0)
                shift = total - self.moved(total, noise_of(self.dtype_of(args[0]).in_precision(FLOAT32)))
                found[0] = found[0] + shift if name == "_log_softmax" else (found[0] * shift.exp()).clamp(max=1)
            if name == "_softmax_backward_data" and args[0].ndim and args[0].numel():
                incoming, probabilities, axis = new_args[:3]
                error = self._row_sum_error(incoming, probabilities, axis, self.dtype_of(args[0]))
                found[0] = found[0] + probabilities * error
            return found

        returned = call_user(op, *args, **kwargs)
        results = _results(returned, args)
        if varies:
            self._varying.update(y.untyped_storage() for y in results)
        if is_rounded:
            is_pointwise = torch.Tag.pointwise in op.tags or name in _CASTS or name.startswith("_foreach")
            is_ordering = bool(_ORDERING.fullmatch(name)) and not all(map(_is_floating, results))
            originals, is_opaque = [before[id(x)] for x in operands], op.namespace not in ("aten", "prims")
            operation = Operation(name, originals, rerun, is_pointwise, not varies, is_ordering, is_opaque)
            for y, new in zip(results, self.rounded(operation, results), strict=True):
                if new is not y:
                    y.copy_(new)
        return returned


@contextlib.contextmanager
def _plain_attention(*, narrow: bool) -> Iterator[None]:
    """A fused attention hides its matmuls. torch's plain formula upcasts to float32, unless it is told not to."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(narrow or before)  # it holds on the CPU too
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


def _results(returned: Any, args: Any) -> list[torch.Tensor]:
    """An operator that returns nothing has written its first argument."""
    return [y for y in tree_leaves(args[0] if returned is None and args else returned) if is_dense(y)]


def _is_floating(tensor: torch.Tensor) -> bool:
    return as_dtype(tensor.dtype).inexact


ROUNDING = TorchRounder
