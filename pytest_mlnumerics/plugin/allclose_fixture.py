"""The `allclose` fixture, which also takes the keywords of pytest-allclose."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._backends import owner
from .._compare import assertions
from .._core import scope
from .._core.arguments import checked_flag, checked_int
from .._core.dtypes import Array, widen

_MISSING: Any = object()


def allclose(
    actual: Any = _MISSING,
    expected: Any = _MISSING,
    rtol: Any = None,
    atol: Any = None,
    xtol: int = 0,
    equal_nan: bool = False,
    print_fail: int = 5,
    record_rmse: bool = False,
    **closeness: Any,
) -> assertions.Closeness:
    """The function `allclose`, with the keywords of pytest-allclose.

        assert allclose(filtered, signal, atol=0.01, xtol=1)

    Args:
        actual: An array, a number, or a tree of those.
        expected: What it should be. Its magnitude scales the default `atol`.
        rtol: The relative tolerance, or a `{dtype: number}` mapping. By default it follows the dtype.
        atol: The absolute tolerance, or such a mapping. By default it follows the typical magnitude of each expected
            array.
        xtol: How many places away along the first axis an element may find its match.
        equal_nan: Whether NaN matches NaN.
        print_fail: It changes nothing, since a failure always shows the worst elements.
        record_rmse: Whether to add `rmse` and `rmse_relative` to the test's `user_properties`.
        **closeness: The other keywords of `assert_close`.
    """
    actual, expected = closeness.pop("a", actual), closeness.pop("b", expected)
    if actual is _MISSING or expected is _MISSING:
        raise TypeError("allclose takes two values: the actual one, and the expected one")
    checked_int("print_fail", print_fail, 0)
    item = getattr(scope.current, "item", None)
    if checked_flag("record_rmse", record_rmse) and item is not None:
        left, right = (widen(_values(side)) for side in (actual, expected))
        rmse, size = _rms(left - right), (_rms(left) + _rms(right)) / 2
        item.user_properties += [("rmse", rmse), ("rmse_relative", rmse / size if size else 0.0)]
    if checked_int("xtol", xtol, 0):
        actual, expected = _shifted(_values(actual), _values(expected), xtol)
    return assertions.allclose(actual, expected, rtol, atol, equal_nan=equal_nan, **closeness)


def _values(value: Any) -> Array:
    return np.atleast_1d(backend.to_numpy(value) if (backend := owner(value)) else value)


def _rms(values: Array) -> float:
    return float(np.sqrt((np.abs(values) ** 2).mean())) if values.size else 0.0


def _shifted(actual: Array, expected: Array, places: int) -> tuple[Array, Array]:
    """Each element with its nearest partner. One whose partner could lie past an end is not judged."""
    actual, expected = np.broadcast_arrays(actual, expected)
    nearest = expected.copy()
    for shift in range(-places, places + 1):
        moved = np.roll(expected, shift, axis=0)
        np.copyto(nearest, moved, where=np.abs(widen(moved) - widen(actual)) < np.abs(widen(nearest) - widen(actual)))
    if len(actual) <= 2 * places:
        raise ValueError(f"xtol={places} leaves none of {len(actual)} rows to compare; use a smaller one")
    return actual[places:-places], nearest[places:-places]
