"""Lays out measured results: a table of all of them, and the elements of the worst in detail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._backends.protocols import View
from .._compare.engine import ArrayMismatch
from .._compare.misses import find_misses
from .._compare.report import details, summary, table
from .._core.dtypes import widen
from .._core.findings import Finding, Verdict
from .._core.messages import Message
from .._judge.budget import Budget, Trend
from .._judge.measurement import Measurement
from .words.common import Remark

_Word: TypeAlias = Callable[[Any], str]

# A longer table leaves out the results that have passed.
MAX_TABLE_ROWS = 24
# An error that is this many times the true value is not worth giving as a share of it.
MAX_RELATIVE_ERROR = 1e4
_HEADER = ["at the worst element of", "dtype", "f's error", "reference's", "budget", ""]
_VERDICT_LABELS = {Verdict.OK: "ok", Verdict.WRONG: "WRONG", Verdict.INCONCLUSIVE: "unclear"}
_BIASES = {Trend.TOWARD_ZERO: "toward zero", Trend.UPWARD: "upward"}


def table_of(findings: Sequence[Finding], word: _Word) -> list[str]:
    shown = findings
    if len(findings) > MAX_TABLE_ROWS:
        shown = [finding for finding in findings if finding.verdict is not Verdict.OK][:MAX_TABLE_ROWS]
    rows = [[word(finding), *_cells(finding.measurement), _VERDICT_LABELS[finding.verdict]] for finding in shown]
    lines = table([_HEADER, *rows])
    if len(shown) < len(findings):
        lines.append(f"and {len(findings) - len(shown)} more")
    return lines


def _cells(measurement: Measurement | None) -> list[str]:
    """The dtype, and at the worst element the error, the baseline's error and the budget."""
    if measurement is None:
        return ["-"] * 4
    if not measurement.expected.size:
        return [str(measurement.actual.dtype), "-", "-", "-"]

    rule, worst, baseline = measurement.rule, measurement.worst_element(), measurement.baseline
    expected = np.array([worst.expected])

    def error_of(value: complex) -> str:
        return "0" if value == worst.expected else f"{rule.error(np.array([value]), expected)[0]:.3g}"

    baseline_error = "-"
    if baseline is not None and baseline.size == measurement.expected.size:
        baseline_error = error_of(widen(baseline.take(np.array([worst.position])))[0])
    allowed = np.ravel(worst.allowed / rule.unit(expected))[0]
    return [str(measurement.actual.dtype), error_of(worst.actual), baseline_error, f"{allowed:.3g}"]


def in_detail(findings: Sequence[Finding], word: _Word) -> list[str]:
    lines = []
    for finding in findings:
        measurement = finding.measurement
        if measurement is None:
            lines += ["", word(finding.problem)]
            continue

        name = word(finding)
        if not measurement.actual.dtype.inexact:
            name += " must match exactly" if measurement.rule.is_exact else " must match"
        remarks = [f"  {word(remark)}" for remark in remarks_on(measurement)]
        mismatch = _mismatch(measurement)
        if mismatch.misses.count:
            lines += ["", f"{name}: {summary(mismatch)}", *remarks, *details(mismatch, _budget_line(measurement))]
        elif remarks:
            lines += ["", f"{name}:", *remarks]
    return lines


def summary_of(measurement: Measurement) -> str:
    return summary(_mismatch(measurement))


def details_of(measurement: Measurement) -> list[str]:
    """For two runs of one function, so without the first two lines, which describe each side's array."""
    lines = details(_mismatch(measurement), _budget_line(measurement))[2:]
    return [line.removeprefix("  ") for line in lines]


def remarks_on(measurement: Measurement) -> list[Message]:
    """What can be said of the result as a whole."""
    budget = measurement.budget
    if not isinstance(budget, Budget):
        return []
    remarks = [_rms_error(measurement, budget)]
    for trend, statistic in budget.statistics().items():
        if statistic.is_over and trend is Trend.GAIN:
            remarks.append(Remark.GAIN(gain=1 + statistic.value, limit=statistic.limit))
        elif statistic.is_over:
            remarks.append(Remark.BIAS(direction=_BIASES[trend], mean=statistic.value, limit=statistic.limit))
    return remarks


def _rms_error(measurement: Measurement, budget: Budget) -> Message:
    error, baseline = budget.rms_error(), measurement.baseline
    if error > MAX_RELATIVE_ERROR:
        return Remark.SHOULD_BE_ZERO()
    if baseline is not None:
        return Remark.RMS_BESIDE_BASELINE(error=error, dtype=baseline.dtype, other=budget.rms_error_of(baseline))
    if sampled := budget.median_rms_error_of_samples():
        return Remark.RMS_BESIDE_SAMPLES(error=error, other=sampled)
    return Remark.RMS(error=error)


def views_of(measurement: Measurement) -> tuple[View, View]:
    return measurement.actual.on_host().view(), measurement.expected.on_host().view("the reference, as")


def _mismatch(measurement: Measurement) -> ArrayMismatch:
    """The elements that miss their budget or, if the result fails only as a whole, their tolerance."""
    actual, expected = views_of(measurement)
    misses = find_misses(actual, expected, measurement.rule, measurement.added_by_samples())
    if not misses.count:
        misses = find_misses(actual, expected, measurement.rule)
    return ArrayMismatch(actual, expected, measurement.rule, misses, 0)


def _budget_line(measurement: Measurement) -> str:
    is_measured = isinstance(measurement.budget, Budget) and measurement.budget.limits.factor
    return "plus the rounding that was measured" if is_measured else "and no measured budget"
