"""Python numbers, NumPy scalars and lists of them, which take the tolerance of the array that they face."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from .._backends import NUMPY, owner
from .._backends.protocols import View
from .._core.dtypes import FLOAT64, Array, DType, coarser
from .._core.tolerances import zero_atol
from .elements import PYTHON
from .options import Options

NUMBERS = (bool, int, float, complex)
_MOST_AXES = 64  # NumPy's limit
_SAFELY = 1 - 1e-9  # of a tolerance, so that the shortcut's own rounding passes nothing


def with_numbers(left: Any, right: Any, *, check_dtype: bool) -> tuple[View, View, DType] | None:
    """Views of a pair in which numbers face an array or each other, and the dtype that judges it."""
    is_arrays = owner(left) is not None and owner(right) is not None
    left_owner = None if is_arrays and not isinstance(right, np.generic) else owner(left)
    right_owner = None if is_arrays and isinstance(right, np.generic) else owner(right)
    if not (left_owner or right_owner or (isinstance(left, NUMBERS) and isinstance(right, NUMBERS))):
        return None
    actual = left_owner.view(left) if left_owner else _view(left)
    expected = right_owner.view(right) if right_owner else _view(right)
    if actual is None or expected is None:
        return None
    if isinstance(right, (*NUMBERS, np.generic)) and 0 not in actual.shape:
        data = np.broadcast_to(expected.data, actual.shape)
        if actual.mask is not None:
            data = np.where(actual.mask, 0, data)
        expected = replace(expected, data=data, shape=actual.shape)
    # Where dtypes may differ, a scalar's own rounding counts too.
    if not (left_owner or right_owner) or (is_arrays and not check_dtype):
        return actual, expected, coarser(actual.dtype, expected.dtype)
    return actual, expected, actual.dtype if left_owner else expected.dtype


def _view(value: Any) -> View | None:
    if not _holds_only_numbers(value):
        return None
    try:
        values = np.array(value)
    except ValueError:  # ragged
        return None
    return None if owner(values) is None else replace(NUMPY.view(values), framework=PYTHON)


def _holds_only_numbers(value: Any) -> bool:
    level = [value]
    for _ in range(_MOST_AXES):
        kinds = set(map(type, level))
        if not kinds or not all(issubclass(kind, list | tuple) for kind in kinds):
            return all(issubclass(kind, (*NUMBERS, np.generic)) for kind in kinds)
        level = list(itertools.chain.from_iterable({id(part): part for part in level}.values()))
    return False


class Shortcut:
    """Passes the numbers in a pair of lists that are certainly close, without making an array of each."""

    def __init__(self, options: Options) -> None:
        self._options, self.passed = options, 0

    def doubtful(self, left: Any, right: Any) -> list[int] | None:
        """The positions that still have to be compared, or None unless both are flat sequences of numbers."""
        if type(left) not in (list, tuple) or type(right) not in (list, tuple) or len(left) != len(right):
            return None
        if self._options.margin is not None or not right or type(right[0]) not in NUMBERS:
            return None
        kinds = {*map(type, left), *map(type, right)}
        if kinds == {float}:
            found = self._doubtful_floats(np.array(left), np.array(right))
        elif kinds <= set(NUMBERS) and (len(kinds) == 1 or not self._options.strict):
            found = [index for index, (a, e) in enumerate(zip(left, right, strict=True)) if a != e]
        else:
            return None
        self.passed += len(right) - len(found)
        return found

    def _doubtful_floats(self, actual: Array, expected: Array) -> list[int]:
        options, is_close = self._options, actual == expected
        tolerance = options.tolerance(FLOAT64, "cpu")
        if tolerance.ulps is None and (not options.strict or options.is_explicit(FLOAT64)):
            allowed = tolerance.rtol * np.abs(expected) + (tolerance.atol or 0)
            if tolerance.atol is None and tolerance.rtol and not options.measured:
                allowed[expected == 0] = zero_atol(FLOAT64)
            is_close |= np.abs(actual - expected) < allowed * _SAFELY
        return list(np.flatnonzero(~is_close).tolist())
