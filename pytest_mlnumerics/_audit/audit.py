"""Measures a call to another library's assertion, by that assertion's own rule and defaults."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .._backends import NUMPY, owner, trees
from .._backends.protocols import View
from .._compare.elements import Rule
from .._compare.margin import Margin
from .._core.dtypes import Array, coarser
from .._core.tolerances import Layer, Tolerance, resolve

_Compared = Iterator[tuple[View, View, Tolerance, bool]]
_TORCH_DEFAULTS = [Layer("", preset="torch")]


def measure(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], outcome: Any) -> Margin | None:
    """None for a call that cannot be measured, such as one on traced arrays. That must not disturb the test."""
    try:
        with np.errstate(all="ignore"):
            margin = Margin(failed=not (outcome.all() if owner(outcome) else outcome), arrays=1)
            margin.note_written(rtol=kwargs.get("rtol"), atol=kwargs.get("atol"))
            for actual, expected, tolerance, equal_nan in _RULES[name](*args, **kwargs):
                if 0 not in expected.shape:
                    dtype = coarser(actual.dtype, expected.dtype)
                    rule = (_Larger if name == "pytest.approx" else Rule)(
                        dtype, tolerance, tolerance.atol or 0.0, None, bool(equal_nan)
                    )
                    margin.add(actual, expected, rule, not margin.failed)
            # A NaN that is written out is what the test is about. Only a computed one hides a comparison.
            if margin.has_only_nan and len(args) > 1 and _holds_literal_nan(args[1]):
                margin.has_only_nan, margin.elements = False, margin.elements + 1
    except Exception:
        return None
    return margin


class _Larger(Rule):
    """`approx` allows the larger of its two tolerances, not their sum."""

    def allowed(self, expected: Array) -> Array:
        return np.maximum(self.tolerance.rtol * np.abs(expected), self.atol)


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


def _almost_equal(default: int, *args: Any, **kwargs: Any) -> _Compared:
    names = ("actual", "desired", "decimal")
    given = dict(zip(names, args, strict=False)) | {
        {"x": "actual", "y": "desired"}.get(k, k): v for k, v in kwargs.items()
    }
    return _allclose(given["actual"], given["desired"], 0, 1.5 * 10.0 ** -given.get("decimal", default), True)


def _approx(actual: Any, expected: Any, rel: Any = None, abs: Any = None, nan_ok: bool = False) -> _Compared:
    rtol = rel if rel is not None else 1e-6 if abs is None else 0
    if isinstance(expected, Mapping):
        actual, expected = [actual[key] for key in expected], list(expected.values())
    return _allclose(actual, expected, rtol, 1e-12 if abs is None else abs, nan_ok)


def _trees_close(*given: Any, rtol: Any = 1e-6, atol: Any = 0, **_: Any) -> _Compared:
    for other in given[1:]:
        for pair in trees.pairs(given[0], other, strict=False):
            if pair.actual is not None:
                yield from _allclose(pair.actual, pair.expected, rtol, atol, True)


def _trees_within_ulps(*given: Any, maxulp: int = 1, **_: Any) -> _Compared:
    for left, right, _tolerance, equal_nan in _trees_close(*given):
        yield left, right, Tolerance(maxulp * right.dtype.eps, None, maxulp), equal_nan


_RULES: dict[str, Callable[..., _Compared]] = {
    "numpy.allclose": _allclose,
    "numpy.testing.assert_allclose": _assert_allclose,
    "torch.allclose": _torch_allclose,
    "torch.testing.assert_close": _assert_close,
    "jax.numpy.allclose": _allclose,
    "numpy.isclose": _allclose,
    "torch.isclose": _torch_allclose,
    "jax.numpy.isclose": _allclose,
    "numpy.testing.assert_array_almost_equal": functools.partial(_almost_equal, 6),
    "numpy.testing.assert_almost_equal": functools.partial(_almost_equal, 7),
    "chex.assert_trees_all_close": _trees_close,
    "chex.assert_trees_all_close_ulp": _trees_within_ulps,
    "pytest.approx": _approx,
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
