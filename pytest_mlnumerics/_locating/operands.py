"""Says what an operation was given, when it made a NaN or an infinity."""

from __future__ import annotations

import numpy as np

from .._backends.watching import Operation
from .._core.dtypes import Array, largest_finite, widen
from .._core.messages import Message
from .._report.words.locating import Operands

_SIGNS = {"mul": "*", "div": "/", "add": "+", "sub": "-", "pow": "**", "integer_pow": "**", "add_any": "+"}
# These functions are infinite at some finite arguments, so their infinities are no overflow.
_LOGARITHMS = ("log", "log2", "log10", "log1p", "logit", "lgamma")
_WITH_POLES = (*_LOGARITHMS, "rsqrt", "reciprocal", "atanh", "erfinv", "erf_inv", "digamma")
_CASTS = ("to_copy", "convert_element_type", "copy")
# The result of an operator with one of these in its name may have its input's shape, and yet mix the elements.
_MIXING = ("::", "mm", "dot", "conv", "norm", "cum", "softmax", "attention", "linalg", "chol", "std", "var")


def cause_of(operation: Operation, is_new: Array, *, is_backward: bool) -> Message:
    """`is_new` marks the elements of the result that this operation made non-finite."""
    result = widen(operation.result)
    index = tuple(map(int, np.argwhere(is_new)[0]))
    if operation.is_opaque:
        return Operands.OPAQUE(value=result[index], index=list(index))

    arrays = [widen(x) for x in operation.operands if isinstance(x, np.ndarray)]
    if "softmax" in operation.name and not is_backward and arrays and arrays[0].shape == result.shape:
        for axis in reversed(range(result.ndim)):
            row = index[:axis] + index[axis + 1 :]
            if (np.moveaxis(arrays[0], axis, -1)[row] == -np.inf).all():
                return Operands.MASKED_ROW(row=list(row))

    mixes = any(part in operation.name for part in _MIXING)
    if arrays and _broadcast(arrays) == result.shape and not mixes:
        return _elementwise_cause(operation, index, is_backward=is_backward)

    if any(np.isinf(x).any() for x in arrays):
        return Operands.FROM_INFINITIES(value=result[index], index=list(index))
    largest = max(map(largest_finite, arrays), default=0.0)
    if np.isinf(result[index]) and largest > 1:
        return Operands.OVERFLOW_FROM_SIZES(dtype=operation.result.dtype.name, index=list(index), largest=largest)
    return Operands.FROM_SIZES(value=result[index], index=list(index), largest=largest)


def _elementwise_cause(operation: Operation, index: tuple[int, ...], *, is_backward: bool) -> Message:
    name, shape = operation.name, operation.result.shape
    value = widen(operation.result)[index]
    operands = [np.broadcast_to(widen(np.asarray(x)), shape)[index] for x in operation.operands]
    formula = Operands.CALL(name=name, values=[Operands.VALUE(value=operand) for operand in operands])
    if name in _SIGNS and len(operands) > 1:
        formula = Operands.INFIX(left=operands[0], sign=_SIGNS[name], right=operands[1])

    is_pole = name in _WITH_POLES or 0 in operands
    if np.isinf(value) and not is_pole:
        if name in _CASTS:
            formula = Operands.VALUE(value=operands[0])
        return Operands.OVERFLOW(dtype=operation.result.dtype.name, formula=formula)
    if np.isinf(value) and is_backward:
        name, at = operation.within or name, operation.forward_values
        if at is not None and at.shape == shape:
            return Operands.INFINITE_SLOPE_AT(name=name, value=widen(at)[index])
        return Operands.INFINITE_SLOPE(name=name, formula=formula)
    return Operands.RESULT(formula=formula, value=value)


def _broadcast(arrays: list[Array]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(x.shape for x in arrays))
    except ValueError:
        return None
