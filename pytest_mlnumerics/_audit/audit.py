"""Measures a call to another library's assertion, by that assertion's own rule and defaults."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._backends import NUMPY, owner, trees
from .._backends.protocols import View
from .._compare.elements import Rule, compared_blocks
from .._compare.margin import Margin
from .._core.dtypes import coarser
from .._core.tolerances import Layer, Tolerance, resolve

_Compared = Iterator[tuple[View, View, Tolerance, bool]]
_TORCH_DEFAULTS = [Layer("", preset="torch")]


def measure(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], outcome: Any) -> Margin | None:
    """None for a call that cannot be measured, such as one on traced arrays. That must not disturb the test."""
    try:
        with np.errstate(all="ignore"):
            margin = Margin(failed=not outcome, arrays=1)
            for actual, expected, tolerance, equal_nan in _RULES[name](*args, **kwargs):
                if 0 not in expected.shape:
                    dtype = coarser(actual.dtype, expected.dtype)
                    rule = Rule(dtype, tolerance, tolerance.atol or 0.0, None, bool(equal_nan))
                    margin.add(compared_blocks(actual, expected, rule), rule, expected.shape, not margin.failed)
            # A NaN that is written out is what the test is about. Only a computed one hides a comparison.
            margin.elements += not margin.elements and len(args) > 1 and _holds_literal_nan(args[1])
    except Exception:
        return None
    return margin


def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> _Compared:
    yield (*_broadcast(a, b), Tolerance(float(rtol), float(atol)), equal_nan)


def _torch_allclose(input: Any, other: Any, *args: Any, **kwargs: Any) -> _Compared:
    return _allclose(input, other, *args, **kwargs)


def _assert_allclose(
    actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, equal_nan: bool = True, *_: Any, **__: Any
) -> _Compared:
    return _allclose(actual, desired, rtol, atol, equal_nan)


def _assert_close(
    actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, equal_nan: bool = False, **_: Any
) -> _Compared:
    for pair in trees.pairs(actual, expected, strict=False):
        if pair.actual is not None or pair.expected is not None:
            left, right = _broadcast(pair.actual, pair.expected)
            default = resolve(coarser(left.dtype, right.dtype), "cpu", _TORCH_DEFAULTS)
            yield left, right, default if rtol is None else Tolerance(float(rtol), float(atol)), equal_nan


_RULES: dict[str, Callable[..., _Compared]] = {
    "numpy.allclose": _allclose,
    "numpy.testing.assert_allclose": _assert_allclose,
    "torch.allclose": _torch_allclose,
    "torch.testing.assert_close": _assert_close,
    "jax.numpy.allclose": _allclose,
}


def _broadcast(actual: Any, expected: Any) -> tuple[View, View]:
    views = _view(actual), _view(expected)
    masks = [view.mask for view in views if view.mask is not None]
    if views[0].shape == views[1].shape and not masks:
        return views
    left, right, *masks = np.broadcast_arrays(*(view.storage.host(view.data) for view in views), *masks)
    kept = ~np.logical_or.reduce(masks) if masks else ...
    left, right = left[kept], right[kept]
    return tuple(  # type: ignore[return-value]
        View(data, NUMPY.view(data).storage, view.dtype, data.shape, view.framework)
        for data, view in zip((left, right), views, strict=True)
    )


def _view(value: Any) -> View:
    if backend := owner(value):
        return backend.view(value)
    # Converting the value again may repeat a warning that the assertion has already given.
    with contextlib.ExitStack() as stack:
        if not isinstance(value, int | float | complex):
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        return NUMPY.view(np.asanyarray(value))


def _holds_literal_nan(expected: Any) -> bool:
    return any(type(leaf) in (float, complex) and math.isnan(abs(leaf)) for _, leaf in trees.leaves(expected))
