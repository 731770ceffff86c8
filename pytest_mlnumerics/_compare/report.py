"""Turns a comparison into text."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._backends.protocols import View
from .._core.dtypes import DType
from .._core.trees import render
from .causes import likely_cause, typed_decimals
from .elements import Rule
from .engine import ArrayMismatch, Comparison, Mismatch

_IN_DETAIL, _LISTED = 3, 100  # leaves
_LONGEST = 2000  # characters of the line for one leaf


def report(comparison: Comparison, err_msg: str = "") -> str:
    mismatches = comparison.mismatches
    lines = [err_msg] if err_msg else []
    if not comparison.is_whole:
        lines.append(f"{len(mismatches):,} leaves differ, and the rest were not compared")
    elif comparison.leaves > 1:
        lines.append(f"{len(mismatches):,} of {comparison.leaves:,} leaves differ")
    if len(mismatches) > 1:
        lines += [f"  {headline(mismatch)}" for mismatch in mismatches[:_LISTED]]
        lines += [f"  and {len(mismatches) - _LISTED:,} more"] * (len(mismatches) > _LISTED)
        with_values = [(m.arrays.misses.worst[0].severity, m) for m in mismatches if m.arrays]
        mismatches = tuple(m for _, m in sorted(with_values, key=lambda pair: -pair[0])[:_IN_DETAIL])
    for mismatch in mismatches:
        lines += ["", headline(mismatch)] if len(comparison.mismatches) > 1 else [headline(mismatch)]
        if mismatch.arrays:
            lines += details(mismatch.arrays)
    return "\n".join(lines)


def headline(mismatch: Mismatch) -> str:
    path = render(mismatch.path, whole=False)
    text = summary(mismatch.arrays) if mismatch.arrays else mismatch.problem
    return ": ".join(part if len(part) <= _LONGEST else f"{part[:_LONGEST]}..." for part in (path, text) if part)


def summary(found: ArrayMismatch) -> str:
    count, size = found.misses.count, math.prod(found.expected.shape)
    allowed = f"; {found.outliers:,} finite outliers were allowed" if found.outliers else ""
    return f"{count:,} of {size:,} elements ({100 * count / size:.3g}%) are not close{allowed}"


def details(found: ArrayMismatch, budget: str | None = None) -> list[str]:
    """`budget` describes an allowance that a reference check measured on top of the tolerance."""
    misses, rule = found.misses, found.rule
    lines = [
        f"actual:    {_describe(found.actual)}",
        f"expected:  {_describe(found.expected)}",
        f"tolerance: {_tolerance(rule)}",
        *([f"           {budget}"] if budget else []),
        *table(_worst_rows(found)),
    ]
    for name, (left, right) in (("NaN", misses.nans), ("infinite", misses.infinities)):
        if left or right:
            lines.append(f"{name}: {left:,} in actual, {right:,} in expected")
    if all(misses.nans) and not rule.equal_nan:
        lines.append("NaN matches NaN only with equal_nan=True")
    if misses.density.size > 1 and misses.density.min() < 1:
        lines.append("where (last axis across; . none, : some, + most, # all):")
        shades = [".:+#"[(d > 0) + (d > 0.5) + (d == 1)] for d in misses.density.ravel().tolist()]
        lines += ["  " + "".join(row) for row in np.reshape(shades, misses.density.shape)]
    with np.errstate(all="ignore"):
        cause = (None if budget else typed_decimals(found)) or likely_cause(found)
    if cause:
        lines.append(f"likely cause: {cause}")
    if rule.scale == 0 and not misses.non_finite:
        why = "is all zeros, so atol is torch's default" if rule.atol else "gives no scale, so zeros must match exactly"
        lines += [] if budget else [f"expected {why}; pass atol to change that"]
    elif not (cause or budget or misses.non_finite) and rule.scale is not None:
        lines.append("If heavy cancellation went into these values, check_reference measures a budget for it.")
    return [f"  {line}" for line in lines]


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def number(value: Any, dtype: DType) -> str:
    """With enough digits to tell neighbours apart."""
    if not dtype.inexact:
        return str(bool(value) if dtype.name == "bool" else int(value))
    return f"{value:.{min(17, math.ceil(-math.log10(dtype.eps)) + 2)}g}"


def index_text(position: int, shape: tuple[int, ...]) -> str:
    return str([int(i) for i in np.unravel_index(position, shape)])


def _describe(view: View) -> str:
    return f"{view.framework} {view.label or view.dtype} {view.shape} on {view.device}"


def _tolerance(rule: Rule) -> str:
    tolerance = rule.tolerance
    if tolerance.ulps is not None:
        return f"ulps={tolerance.ulps:g} ({tolerance.source})"
    scaled = f", scaled to a typical magnitude of {rule.scale:.3g}" if rule.scale else ""
    return f"rtol={tolerance.rtol:g}, atol={rule.atol:.3g}{scaled} ({tolerance.source})"


def _worst_rows(found: ArrayMismatch) -> list[list[str]]:
    rows = [["worst at", "actual", "expected", "difference", "x tolerance", "ULPs"]]
    for miss in found.misses.worst:
        sizes = (miss.distance, miss.times_tolerance, miss.ulps)
        rows.append(
            [
                index_text(miss.position, found.expected.shape),
                number(miss.actual, found.actual.dtype),
                number(miss.expected, found.expected.dtype),
                *(f"{size:.4g}" if math.isfinite(size) else "-" for size in sizes),
            ]
        )
    return rows
