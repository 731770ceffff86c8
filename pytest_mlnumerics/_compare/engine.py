"""The one comparison engine: pairs two trees, and decides for each leaf."""

from __future__ import annotations

import io
import math
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._backends import held_array, owner, trees
from .._backends.labelled import Labels
from .._backends.protocols import View
from .._core.dtypes import FLOAT32, FLOAT64, Array, DType, coarser
from .._core.tolerances import Tolerance, default_rtol, scaled_atol
from .._core.trees import Path, render, type_name
from .elements import Rule
from .misses import Misses, find_misses
from .numbers import NUMBERS, Shortcut, with_numbers
from .options import Options
from .scale import typical_magnitude

_BUFFERS = (io.BytesIO, io.StringIO)
_EXACT = Tolerance(0.0, 0.0, source="only floating arrays have a tolerance here")
_COUNTS = Tolerance(0.0, 0.0, source="scalars that are whole numbers are counts")
_MOST_MISMATCHES = 1000  # after which more would tell nothing, and take long


class ArrayMismatch(NamedTuple):
    actual: View
    expected: View
    rule: Rule
    misses: Misses
    outliers: int  # how many misses would have been let through


class Mismatch(NamedTuple):
    """One failing leaf: arrays whose values differ, or a one-line `problem`."""

    path: Path
    problem: str = ""
    structural: bool = False
    arrays: ArrayMismatch | None = None


class Comparison(NamedTuple):
    leaves: int
    mismatches: tuple[Mismatch, ...]
    is_whole: bool = True  # or else it stopped at too many mismatches


def compare(actual: Any, expected: Any, options: Options, root: Path = None) -> Comparison:
    with np.errstate(all="ignore"):
        if options.ignored is None and owner(actual) and owner(expected):  # most calls have no tree to walk
            found = _compare_leaves(root, actual, expected, options)
            return Comparison(1, () if found is None else (found,))
        comparison = _compare_trees(actual, expected, options, root)
    if (ignored := options.ignored) is not None:
        sides = (trees.paths(side, root, ignored.reaches_below) for side in (actual, expected))
        ignored.require_matches(path for side in sides for path in side)
    return comparison


def _compare_trees(actual: Any, expected: Any, options: Options, root: Path) -> Comparison:
    mismatches: list[Mismatch] = []
    leaves, shortcut = 0, Shortcut(options)
    pairs = trees.pairs(
        actual, expected, strict=options.strict, path=root, ignored=options.ignored, doubtful=shortcut.doubtful
    )
    for path, left, right, problem in pairs:
        if len(mismatches) == _MOST_MISMATCHES:
            return Comparison(leaves + shortcut.passed, tuple(mismatches), False)
        leaves += 1
        found = Mismatch(path, problem, True) if problem else _compare_leaves(path, left, right, options)
        if found is not None:
            mismatches.append(found)
    return Comparison(leaves + shortcut.passed, tuple(mismatches))


def _compare_values(actual: View, expected: View, dtype: DType, options: Options) -> ArrayMismatch | None:
    if 0 in expected.shape:
        if options.margin is not None:
            options.margin.arrays += 1
        return None
    tolerance = _EXACT if options.strict and not dtype.inexact else options.tolerance(dtype, actual.device)
    if options.strict and not options.is_explicit(dtype) and _is_count(actual) and _is_count(expected):
        tolerance = _COUNTS
    rounds_as = dtype
    if options.strict and tolerance.rtol <= default_rtol(FLOAT32):  # a narrow dtype's subnormal step is too much then
        rounds_as = dtype.in_precision(FLOAT32)
    is_plain = rounds_as is dtype and not options.measured
    if options.margin is None and _screen(
        actual, expected, dtype, tolerance if is_plain else _EXACT, options.equal_nan
    ):
        return None
    rule = Rule.of(expected, rounds_as, tolerance, options.equal_nan, measured=options.measured)
    if options.margin is not None and options.margin.written and not options.strict:
        default = Rule.of(
            expected, dtype, options.without_own_tolerance().tolerance(dtype, actual.device), rule.equal_nan
        )
        options.margin.try_default(actual, expected, rule, default)
    return apply_rule(actual, expected, replace(rule, dtype=dtype), options)


def _is_count(view: View) -> bool:
    """As is an optimizer's step, which torch keeps in float32. Past 2 / eps every float is whole, and no count."""
    if math.prod(view.shape) != 1 or view.dtype not in (FLOAT32, FLOAT64):
        return False
    value = view.storage.host(view.data).item()
    return bool(value.is_integer() and abs(value) <= 2 / view.dtype.eps)


def apply_rule(
    actual: View, expected: View, rule: Rule, options: Options, extra: Array | None = None
) -> ArrayMismatch | None:
    """Judge two arrays of one shape. `extra` adds to what each element is allowed."""
    misses = find_misses(actual, expected, rule, extra)
    outliers = options.outliers_among(misses.finite)
    passed = not misses.non_finite and misses.count <= outliers
    if options.margin is not None:
        options.margin.add(actual, expected, rule, passed, extra)
    return None if passed else ArrayMismatch(actual, expected, rule, misses, outliers)


def _screen(actual: View, expected: View, dtype: DType, tolerance: Tolerance, equal_nan: bool) -> bool:
    """True only if every element certainly passes. It works in the arrays' own precision, with a margin."""
    if actual.storage is not expected.storage or (
        actual.device != expected.device and not isinstance(actual.data, np.ndarray)
    ):
        return False
    if actual.dtype is not expected.dtype and (
        not (actual.dtype.inexact and expected.dtype.inexact) or dtype.is_narrow
    ):
        return False
    # A step is at least half an eps of a value, and a little less of its neighbour across a power of two.
    rtol = tolerance.rtol if tolerance.ulps is None else tolerance.ulps * dtype.eps / 4
    eps = min(dtype.eps, 2**-7)  # narrower dtypes are screened in float32
    rtol = min(rtol, 0.25) * (1 - 2 * eps) if rtol >= dtype.smallest_normal else 0.0
    if tolerance.atol == 0 and tolerance.rtol == 0:
        return actual.storage.excess(actual.data, expected.data, 0.0, equal_nan) <= 0
    excess = actual.storage.excess(actual.data, expected.data, rtol, equal_nan)
    if excess < 0 or not dtype.inexact:
        return excess <= 0
    if tolerance.ulps is not None:
        return excess == 0 and (tolerance.ulps >= 1 or not rtol)
    # `rtol * |expected|` may have been rounded up to the next subnormal, which a scaled atol always covers.
    needed = excess * (1 + 4 * eps) + (dtype.subnormal if rtol else 0)
    if tolerance.atol is not None:
        return needed <= tolerance.atol
    if excess == 0 or not excess < math.inf:
        return excess == 0
    return (
        needed <= scaled_atol(dtype, tolerance.rtol, typical_magnitude(expected), 0.0)
        or needed <= Rule.of(expected, dtype, tolerance).atol
    )


def _compare_leaves(path: Path, left: Any, right: Any, options: Options) -> Mismatch | None:
    left_owner, right_owner = owner(left), owner(right)
    if (left_owner is None) != (right_owner is None) and not options.strict:
        left, right = held_array(left), held_array(right)
        left_owner, right_owner = owner(left), owner(right)
    has_scalar = not options.strict and (isinstance(left, np.generic) or isinstance(right, np.generic))
    if left_owner is not None and right_owner is not None and not has_scalar:
        actual, expected = left_owner.view(left), right_owner.view(right)
        dtype = coarser(actual.dtype, expected.dtype)
        if problem := _attributes(left, actual, right, expected, options):
            return Mismatch(path, problem, True)
    else:
        has_tolerance = not options.strict or (isinstance(left, float | complex) and options.is_explicit(FLOAT64))
        views = with_numbers(left, right, check_dtype=options.check_dtype) if has_tolerance else None
        if views is None:
            return _compare_objects(path, left, right, options)
        actual, expected, dtype = views
    if actual.shape != expected.shape:
        return Mismatch(path, f"shapes differ: {actual.shape} and {expected.shape}", True)
    if actual.mask is not None or expected.mask is not None:
        masks = [np.False_ if view.mask is None else view.mask for view in (actual, expected)]
        differing = masks[0] ^ masks[1]
        if differing.any():
            return Mismatch(path, f"masks differ in {differing.sum():,} of {differing.size:,} elements")
    found = _compare_values(actual, expected, dtype, options)
    return None if found is None else Mismatch(path, arrays=found)


def _attributes(left: Any, actual: View, right: Any, expected: View, options: Options) -> str | None:
    if options.strict and actual.framework != expected.framework:
        return f"types differ: {type_name(left)} and {type_name(right)}"
    if (actual.dtype is not expected.dtype or actual.label != expected.label) and options.check_dtype:
        hint = "" if options.strict else " (check_dtype=False compares the values alone)"
        shapes = "" if actual.shape == expected.shape else f"; so do shapes: {actual.shape} and {expected.shape}"
        return f"dtypes differ: {actual.label or actual.dtype} and {expected.label or expected.dtype}{hint}{shapes}"
    if options.check_device and actual.device.removesuffix(":0") != expected.device.removesuffix(":0"):
        return f"devices differ: {actual.device} and {expected.device}"
    if options.strict and (backend := owner(left)) and backend is owner(right):
        is_checked = {"weak types": options.check_dtype, "shardings": options.check_device}
        theirs = backend.strict_traits(right)
        for name, ours in backend.strict_traits(left).items():
            if is_checked[name] and ours != theirs[name]:
                return f"{name} differ: {ours} and {theirs[name]}"
    return None


def _compare_objects(path: Path, left: Any, right: Any, options: Options) -> Mismatch | None:
    if isinstance(left, _BUFFERS) and isinstance(right, _BUFFERS):
        left, right = left.getvalue(), right.getvalue()
    lazy = next((x for x in (left, right) if isinstance(x, Iterator) and not isinstance(x, _BUFFERS)), None)
    if lazy is not None and left is not right:
        raise TypeError(f"comparing the {type_name(lazy)} at tree{render(path)} would use it up; pass list(...) of it")
    if any(owner(side) or trees.open(side) for side in (left, right)):
        return Mismatch(path, f"types differ: {type_name(left)} and {type_name(right)}", True)
    if options.equal_nan and isinstance(left, NUMBERS) and left != left and right != right:
        return None
    advice = "pass their arrays in a dict or list"
    try:
        verdict = left == right
    except Exception as error:
        raise TypeError(f"cannot compare {type_name(left)} objects with == ({error}); {advice}") from error
    if owner(verdict) and verdict.shape == () and "bool" in str(verdict.dtype):
        verdict = bool(verdict)
    if type(verdict) is not bool and not (type(verdict) is int and verdict in (0, 1)):
        raise TypeError(f"== on {type_name(left)} objects gives a {type_name(verdict)}, which is no verdict; {advice}")
    if verdict:
        return None
    if isinstance(left, Labels) and isinstance(right, str):
        return Mismatch(path, left.difference(right), True)
    return Mismatch(path, f"{reprlib.repr(left)} != {reprlib.repr(right)}")
