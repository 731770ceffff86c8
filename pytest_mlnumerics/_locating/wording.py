"""Says what an operation was given, when it made a NaN or an infinity."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._backends.watching import Operation
from .._core.dtypes import Array, largest_finite, widen

_SIGNS = {"mul": "*", "div": "/", "add": "+", "sub": "-", "pow": "**", "integer_pow": "**", "add_any": "+"}
_POLES = (
    "log",
    "log2",
    "log10",
    "log1p",
    "rsqrt",
    "reciprocal",
    "atanh",
    "erfinv",
    "erf_inv",
    "logit",
    "lgamma",
    "digamma",
)
_CASTS = ("to_copy", "convert_element_type", "copy")


def given(operation: Operation, fresh: Array, *, backward: bool) -> str:
    """`fresh` marks the elements of its result that it made."""
    name, result = operation.name, widen(operation.result)
    index = tuple(map(int, np.argwhere(fresh)[0]))
    value, dtype = result[index], operation.result.dtype.name
    if operation.is_opaque:
        return f"code outside the framework's operators wrote {_number(value)} at {list(index)}"
    arrays = [widen(x) for x in operation.operands if isinstance(x, np.ndarray)]
    if "softmax" in name and not backward and arrays and arrays[0].shape == result.shape:
        for axis in reversed(range(result.ndim)):
            row = index[:axis] + index[axis + 1 :]
            if (np.moveaxis(arrays[0], axis, -1)[row] == -np.inf).all():
                return f"row {list(row)} of its input is all -inf"
    is_elementwise = bool(arrays) and _broadcast(arrays) == result.shape and not _mixes(name)
    if not is_elementwise:
        largest = max(map(largest_finite, arrays), default=0.0)
        if any(np.isinf(x).any() for x in arrays):
            return f"it makes {_number(value)} at {list(index)} from an input that holds infinities"
        what = f"{dtype} overflow" if np.isinf(value) and largest > 1 else f"it makes {_number(value)}"
        return f"{what} at {list(index)}, from inputs of sizes up to {largest:.3g}"
    values = [np.broadcast_to(widen(np.asarray(x)), result.shape)[index] for x in operation.operands]
    texts = list(map(_number, values))
    formula = (
        f" {_SIGNS[name]} ".join(texts[:2]) if name in _SIGNS and len(texts) > 1 else f"{name}({', '.join(texts)})"
    )
    is_pole = name in _POLES or 0 in values
    if np.isinf(value) and not is_pole:
        return f"{dtype} overflow: {texts[0] if name in _CASTS else formula}"
    if backward and np.isinf(value):
        at = operation.forward_values
        known = at is not None and at.shape == result.shape
        where = f" of {_number(widen(at)[index])}" if at is not None and known else ""
        return f"{operation.within or name}{where} has an infinite slope" + ("" if known else f" ({formula})")
    return f"{formula} is {_number(value)}"


def _mixes(name: str) -> bool:
    """Whether an operator's result may have its input's shape, and yet depend on several of its elements."""
    return any(
        part in name
        for part in ("::", "mm", "dot", "conv", "norm", "cum", "softmax", "attention", "linalg", "chol", "std", "var")
    )


def _broadcast(arrays: list[Array]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(x.shape for x in arrays))
    except ValueError:
        return None


def _number(value: Any) -> str:
    return "NaN" if value != value else f"{value:.4g}"
