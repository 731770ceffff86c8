"""The one comparison engine: pairs two trees, and decides for each leaf."""

from __future__ import annotations

import inspect
import math
import numbers
import reprlib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .._backends import NUMPY, held_array, owner, trees
from .._backends.labelled import Labels
from .._backends.protocols import View
from .._core import scope
from .._core.arguments import check_keywords, checked_flag, checked_number
from .._core.dtypes import Array, DType, coarser
from .._core.tolerances import Amount, Layer, Tolerance, amount_for, resolve, scaled_atol
from .._core.trees import Path, render, type_name
from .elements import PYTHON, Rule, compared_blocks
from .ignoring import Ignored
from .margin import Margin
from .misses import Misses, find_misses
from .scale import typical_magnitude

_NUMBERS = (bool, int, float, complex)
_EXACT = Tolerance(0.0, 0.0, source="only floating arrays have a tolerance here")
_NOTHING_SET = Layer("the call")


@dataclass(slots=True)
class Options:
    """What one call asked for."""

    layer: Layer
    outliers: float = 0
    equal_nan: bool = False
    check_dtype: bool = True
    check_device: bool = False
    strict: bool = False  # about types, and `==` for all but floating arrays
    margin: Margin | None = None
    resolved: dict[Any, Tolerance] = field(default_factory=dict)
    ignored: Ignored | None = None

    def tolerance(self, dtype: DType, device: str) -> Tolerance:
        found = self.resolved.get((dtype, device))
        if found is None:
            kind = device.partition(":")[0]
            layers = (self.layer, *scope.current.tolerance_layers(dtype, kind))
            found = self.resolved[dtype, device] = resolve(dtype, kind, layers)
        return found

    def outliers_among(self, count: int) -> int:
        """How many of `count` finite elements may miss. It is always under half."""
        share = self.outliers if isinstance(self.outliers, int) else self.outliers * count
        return max(0, min(math.floor(share * (1 + 1e-12)), (count - 1) // 2))

    def is_explicit(self, dtype: DType) -> bool:
        """Whether the call itself set a tolerance for `dtype`."""
        amounts = self.layer.rtol, self.layer.atol, self.layer.ulps
        return any(amount_for(amount, dtype) is not None for amount in amounts)


def make_options(
    rtol: Amount = None,
    atol: Amount = None,
    ulps: Amount = None,
    outliers: float = 0,
    preset: str | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
    check_device: bool = False,
) -> Options:
    """Check a call's arguments."""
    if outliers != 0:
        amount = checked_number("outliers", outliers)
        if isinstance(outliers, numbers.Integral):
            outliers = int(outliers)
        elif amount >= 0.5:
            raise ValueError(f"outliers={outliers} is a share and must be below 0.5; pass an int for a count")
    running = scope.current
    if rtol is None and atol is None and ulps is None and preset is None:
        layer, resolved = _NOTHING_SET, running.resolved
    else:
        layer, resolved = Layer("the call", rtol, atol, ulps, preset), {}
    margin = Margin() if running.recording else None
    for name, flag in (("equal_nan", equal_nan), ("check_dtype", check_dtype), ("check_device", check_device)):
        if type(flag) is not bool:
            checked_flag(name, flag)
    return Options(layer, outliers, equal_nan, check_dtype, check_device, False, margin, resolved)


def options_from_keywords(closeness: dict[str, Any]) -> tuple[Options, str]:
    """The options and the `err_msg` of a check that passes `assert_close`'s keywords on."""
    check_keywords(closeness, [*inspect.signature(make_options).parameters, "err_msg"])
    return make_options(**{k: v for k, v in closeness.items() if k != "err_msg"}), closeness.get("err_msg", "")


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


def compare(actual: Any, expected: Any, options: Options, root: Path = None) -> Comparison:
    mismatches = []
    leaves = 0
    with np.errstate(all="ignore"):
        pairs = trees.pairs(actual, expected, strict=options.strict, path=root, ignored=options.ignored)
        for path, left, right, problem in pairs:
            leaves += 1
            found = Mismatch(path, problem, True) if problem else _compare_leaves(path, left, right, options)
            if found is not None:
                mismatches.append(found)
    if options.ignored is not None:
        prefix = render(root)
        options.ignored.require_matches(
            prefix + render(path) for side in (actual, expected) for path, _ in trees.leaves(side)
        )
    return Comparison(leaves, tuple(mismatches))


def _compare_values(actual: View, expected: View, dtype: DType, options: Options) -> ArrayMismatch | None:
    if 0 in expected.shape:
        if options.margin is not None:
            options.margin.arrays += 1
        return None
    exact = options.strict and not dtype.inexact
    tolerance = _EXACT if exact else options.tolerance(dtype, actual.device)
    if options.margin is None and _screen(actual, expected, dtype, tolerance, options.equal_nan):
        return None
    return apply_rule(actual, expected, Rule.of(expected, dtype, tolerance, options.equal_nan), options)


def apply_rule(
    actual: View, expected: View, rule: Rule, options: Options, extra: Array | None = None
) -> ArrayMismatch | None:
    """Judge two arrays of one shape. `extra` adds to what each element is allowed."""
    misses = find_misses(actual, expected, rule, extra)
    outliers = options.outliers_among(misses.finite)
    passed = not misses.non_finite and misses.count <= outliers
    if options.margin is not None:
        options.margin.add(compared_blocks(actual, expected, rule, extra), rule, expected.shape, passed)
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
    if left_owner is not None and right_owner is not None:
        actual, expected = left_owner.view(left), right_owner.view(right)
        dtype = coarser(actual.dtype, expected.dtype)
        if problem := _attributes(left, actual, right, expected, options):
            return Mismatch(path, problem, True)
    else:
        views = None if options.strict else _with_numbers(left, right)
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
    return None


def _with_numbers(left: Any, right: Any) -> tuple[View, View, DType] | None:
    """Views of a pair in which Python numbers face an array or each other, and the dtype that judges it."""
    left_owner, right_owner = owner(left), owner(right)
    if not (left_owner or right_owner or (isinstance(left, _NUMBERS) and isinstance(right, _NUMBERS))):
        return None
    actual = left_owner.view(left) if left_owner else _view_numbers(left)
    expected = right_owner.view(right) if right_owner else _view_numbers(right)
    if actual is None or expected is None:
        return None
    if isinstance(right, _NUMBERS) and 0 not in actual.shape:
        data = np.broadcast_to(expected.data, actual.shape)
        if actual.mask is not None:
            data = np.where(actual.mask, 0, data)
        expected = replace(expected, data=data, shape=actual.shape)
    if left_owner or right_owner:
        return actual, expected, actual.dtype if left_owner else expected.dtype
    return actual, expected, coarser(actual.dtype, expected.dtype)


def _view_numbers(value: Any) -> View | None:
    if not isinstance(value, (*_NUMBERS, list, tuple)):
        return None
    if not all(isinstance(leaf, (*_NUMBERS, np.number, np.bool_)) for _, leaf in trees.leaves(value)):
        return None
    try:
        values = np.array(value)
    except ValueError:  # ragged
        return None
    return None if owner(values) is None else replace(NUMPY.view(values), framework=PYTHON)


def _compare_objects(path: Path, left: Any, right: Any, options: Options) -> Mismatch | None:
    if any(owner(side) or trees.open(side) for side in (left, right)):
        return Mismatch(path, f"types differ: {type_name(left)} and {type_name(right)}", True)
    if options.equal_nan and isinstance(left, _NUMBERS) and left != left and right != right:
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
