"""`assert_close`, `allclose`, `objects_are_equal` and `tolerance`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from .._core import scope
from .._core.dtypes import as_dtype
from .._core.errors import StructureMismatch, UncheckedResultWarning
from .._core.tolerances import Amount, Tolerance
from .._core.trees import ITEM, Path
from .._core.under_hypothesis import relax_deadline
from .engine import Comparison, compare
from .ignoring import Ignored
from .options import Options, make_options
from .report import headline, report


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: Amount = None,
    atol: Amount = None,
    ulps: Amount = None,
    outliers: float = 0,
    preset: str | None = None,
    equal_nan: bool = False,
    check_dtype: bool | None = None,
    check_device: bool = False,
    ignore: Sequence[str] | None = None,
    err_msg: str = "",
) -> None:
    """Assert that two arrays, or trees of arrays, agree up to rounding.

        assert_close(fused(x), plain(x))

    An element passes when `|actual - expected| <= atol + rtol * |expected|`.

    Args:
        actual: An array, a number, or a tree of those.
        expected: What it should be. Its magnitude scales the default `atol`.
        rtol: The relative tolerance, or a `{dtype: number}` mapping. By default it follows the dtype.
        atol: The absolute tolerance, or such a mapping. By default it follows the typical magnitude of each expected
            array.
        ulps: A number of steps of the dtype, in place of `rtol` and `atol`.
        outliers: How many (an int) or what share (a float) of the elements may miss.
        preset: The source of the defaults: "scaled", "exact", "torch" or "jax".
        equal_nan: Whether NaN matches NaN.
        check_dtype: Whether dtypes must match. If they may differ, the coarser one sets the tolerance.
        check_device: Whether devices must match.
        ignore: Paths to leave out, as reports print them, such as `["['step']"]`.
        err_msg: A first line for the report.

    Raises:
        AssertionError: With the worst elements, where they lie, and a likely cause.
    """
    __tracebackhide__ = True
    options = make_options(rtol, atol, ulps, outliers, preset, equal_nan, check_dtype, check_device)
    comparison = run_comparison("assert_close", actual, expected, options, ignore)
    if comparison.mismatches:
        raise AssertionError(report(comparison, err_msg))


class Closeness:
    """The result of `allclose`: true or false, and `str()` gives the report."""

    __slots__ = ("_report", "_scope", "_summary", "_unchecked_at")

    def __init__(self, comparison: Comparison, err_msg: str) -> None:
        frame, self._scope = scope.caller(), scope.current
        self._unchecked_at: scope.Line | None = scope.Line(frame.f_code.co_filename, frame.f_lineno)
        # Written now, since the arrays may have changed by the time that someone reads it.
        self._report = report(comparison, err_msg) if comparison.mismatches else ""
        self._summary = headline(comparison.mismatches[0]) if comparison.mismatches else "all close"
        if self._report and self._scope.is_test:
            self._scope.unread_rejections[self._unchecked_at] = self._report

    def _looked_at(self) -> None:
        self._scope.unread_rejections.pop(self._unchecked_at, None)
        self._unchecked_at = None

    def __bool__(self) -> bool:
        self._looked_at()
        if self._report:
            frame = scope.caller()
            scope.current.last_rejection = ((frame.f_code.co_filename, frame.f_lineno), repr(self), self._report)
        return not self._report

    def __eq__(self, other: object) -> bool:
        return bool(self) == (bool(other) if isinstance(other, Closeness) else other)

    def __str__(self) -> str:
        self._looked_at()
        return self._report or self._summary

    def __repr__(self) -> str:
        self._looked_at()
        return f"<allclose: {self._summary[:150]}>"

    def __del__(self) -> None:
        if (line := getattr(self, "_unchecked_at", None)) and not (self._report and self._scope.is_test):
            message = f"the result of allclose at {line} was never used; is `assert` missing?"
            warnings.warn_explicit(message, UncheckedResultWarning, line.file, line.number)


def allclose(
    actual: Any,
    expected: Any,
    rtol: Amount = None,
    atol: Amount = None,
    *,
    ulps: Amount = None,
    outliers: float = 0,
    preset: str | None = None,
    equal_nan: bool = False,
    check_dtype: bool | None = None,
    check_device: bool = False,
    ignore: Sequence[str] | None = None,
    err_msg: str = "",
) -> Closeness:
    """`assert_close` as a truth value, which lets dtypes differ.

        assert allclose(fused(x), plain(x))

    Args:
        actual: An array, a number, or a tree of those.
        expected: What it should be. Its magnitude scales the default `atol`.
        rtol: The relative tolerance, or a `{dtype: number}` mapping. By default it follows the dtype.
        atol: The absolute tolerance, or such a mapping. By default it follows the typical magnitude of each expected
            array.
        ulps: A number of steps of the dtype, in place of `rtol` and `atol`.
        outliers: How many (an int) or what share (a float) of the elements may miss.
        preset: The source of the defaults: "scaled", "exact", "torch" or "jax".
        equal_nan: Whether NaN matches NaN.
        check_dtype: Whether dtypes must match. If they may differ, the coarser one sets the tolerance.
        check_device: Whether devices must match.
        ignore: Paths to leave out, as reports print them, such as `["['step']"]`.
        err_msg: A first line for the report.

    Returns:
        A true or false value. Under pytest a failure shows the report of `assert_close`, as `str()` of it does.
    """
    check_dtype = bool(scope.current.check_dtype) if check_dtype is None else check_dtype
    options = make_options(rtol, atol, ulps, outliers, preset, equal_nan, check_dtype, check_device)
    return Closeness(run_comparison("allclose", actual, expected, options, ignore), err_msg)


def objects_are_equal(
    a: Any,
    b: Any,
    raise_exception: bool = False,
    dict_key: Any = None,
    rtol: Amount = None,
    atol: Amount = None,
    *,
    equal_nan: bool = False,
    ignore: Sequence[str] | None = None,
) -> bool:
    """Whether two nested objects have the same types, keys, shapes, dtypes, devices and values.

        assert objects_are_equal(restored.state_dict(), saved.state_dict(), raise_exception=True)

    Floating arrays are compared by tolerance, by default no more loosely than float32. All else is compared by `==`.
    So are Python floats, and scalars that are whole numbers such as Adam's `step`, unless a tolerance is given.

    Args:
        a: The actual object.
        b: The expected object.
        raise_exception: Whether a mismatch raises `AssertionError` with a report, in place of returning False.
        dict_key: A key that prefixes the paths in the report.
        rtol: The relative tolerance, or a `{dtype: number}` mapping. By default it follows the dtype.
        atol: The absolute tolerance, or such a mapping. By default it follows the typical magnitude of each expected
            array.
        equal_nan: Whether NaN matches NaN.
        ignore: Paths to leave out, as reports print them, such as `["['step']"]`.
    """
    __tracebackhide__ = True
    options = make_options(rtol, atol, equal_nan=equal_nan).for_equality()
    root: Path = None if dict_key is None else (None, ITEM, dict_key)
    comparison = run_comparison("objects_are_equal", a, b, options, ignore, root)
    if comparison.mismatches and raise_exception:
        structural = any(mismatch.structural for mismatch in comparison.mismatches)
        raise (StructureMismatch if structural else AssertionError)(report(comparison))
    return not comparison.mismatches


def tolerance(dtype: Any, preset: str | None = None) -> Tolerance:
    """The tolerance that `assert_close` would use on the CPU, in the running test.

        assert tolerance("bfloat16").rtol == 1.6e-2

    Args:
        dtype: A dtype of any framework, or its name.
        preset: The source of the defaults: "scaled", "exact", "torch" or "jax".
    """
    return make_options(preset=preset).tolerance(as_dtype(dtype), "cpu")


def run_comparison(
    check: str, actual: Any, expected: Any, options: Options, ignore: Any = None, root: Path = None
) -> Comparison:
    relax_deadline()
    options.ignored = None if ignore is None else Ignored(ignore)
    comparison = compare(actual, expected, options, root)
    if options.margin is not None:
        options.margin.failed = bool(comparison.mismatches)
        scope.current.record(check, options.margin)
    return comparison
