"""Requires two arrangements of a batch to give the same results, and finds the first position where they do not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import FLOAT32, FLOAT64, DType, coarser
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Finding, Report, Stop, inconclusive, wrong
from ..._core.keys import Key, Kind
from ..._judge.compare import compare
from ..._judge.measurement import Test
from ..._judge.pairs import Pair
from ..._judge.sides import Side
from ..._report.words.common import Frame
from ..._report.words.sequences import Place, Untestable
from ..._report.words.skips import Part, Why
from ..._run.cotangents import cotangents_of
from ..._run.runner import execute
from ..._run.runs import Results, Run
from .batch import Batch
from .subject import Subject


def first_difference(subject: Subject, actual: Batch, expected: Batch, *, is_row_by_row: bool) -> Finding | None:
    """The first wrong result. With `is_row_by_row`, the expected side calls the function on each row alone."""
    __tracebackhide__ = True
    doubt = None
    # The wider run is sharper, and finds the place better. The other may take a kernel of its own.
    for dtype in reversed(subject.dtypes):
        report = _compare_in(dtype, subject, actual, expected, is_row_by_row)
        if report.wrong and subject.is_random:
            raise Stop(inconclusive(Untestable.RANDOM()))
        if report.wrong:
            return report.failure
        is_sharpest = dtype is subject.dtypes[-1] or subject.report.has_skipped(Part.FLOAT32_RUN())
        if is_sharpest and doubt is None:
            doubt = report.failure
    if doubt:
        raise Stop(inconclusive(Frame.OF_RESULT(key=doubt.key, problem=doubt.problem)))
    return None


def _compare_in(dtype: DType | None, subject: Subject, actual: Batch, expected: Batch, is_row_by_row: bool) -> Report:
    """The outputs and then, unless one of them is wrong, the gradients."""
    __tracebackhide__ = True
    report = Report()
    keys = [Key(Kind.OUTPUT, name) for name in actual.layouts]
    outputs = _pair(subject, Run(actual, dtype), Run(expected, dtype), keys)
    if outputs is None:
        return report
    report.add(_compare(subject, outputs, is_row_by_row))
    if report.wrong or not subject.has_gradients:
        return report

    cotangents = cotangents_of(outputs.expected.floating_outputs, subject.policy.seed)
    keys = [Key(Kind.GRADIENT, actual.inputs[index].name) for index in actual.checked]
    actual_run, expected_run = (side.run.with_cotangents(cotangents) for side in (outputs.actual, outputs.expected))
    if gradients := _pair(subject, actual_run, expected_run, keys):
        report.add(_compare(subject, gradients, is_row_by_row))
    return report


def _pair(subject: Subject, actual: Run, expected: Run, keys: list[Key]) -> Pair | None:
    """None if the runs are widened, and the function declines that."""
    __tracebackhide__ = True
    sides: list[Results] = []
    for run in actual, expected:
        results = attempt(execute, run, keys) if run.dtype else execute(run, keys)
        if isinstance(results, Unsupported):
            subject.report.skip(Part.FLOAT32_RUN(), Why.NO_FLOAT32(error=results))
            return None
        sides.append(results)

    for key in keys:
        shape, expected_shape = (side[key].shape for side in sides)
        if shape != expected_shape:
            raise Stop(wrong(Place.OTHER_SHAPE(key=key, shape=shape[1:], expected=expected_shape[1:])))
    return Pair(sides[0], sides[1], keys=keys)


def _compare(subject: Subject, pair: Pair, is_row_by_row: bool) -> Report:
    __tracebackhide__ = True
    pair, policy, run = replace(pair, shifts_positions=is_row_by_row), subject.policy, pair.actual.run
    if is_row_by_row:
        pair = replace(pair, keys=_not_explained_by_length(subject, pair))
    report = compare(pair, policy)
    # A function may name its arguments' 16-bit dtype, as for a cache, and so round to it even in a widened run.
    if report.wrong and run.dtype and not policy.precision and _coarsest_eps(pair.actual) > FLOAT32.eps:
        report = compare(pair, replace(policy, precision=run.program.input_dtype))
    subject.report.skips += report.skips
    return report


def _not_explained_by_length(subject: Subject, pair: Pair) -> list[Key]:
    """The results in which the rows alone differ from the batch by more than the batch's own rounding.

    A batch has longer sums and larger positions than a row alone, whose rounding cannot show what those lose. So the
    batch is the expected side here, unless it rounds to a narrower dtype, which must not excuse itself.
    """
    __tracebackhide__ = True
    batch, rows, policy = pair.actual, pair.expected, subject.policy
    report = compare(replace(pair, actual=rows, expected=batch), policy)
    subject.report.skips += report.skips
    if batch.recordings:  # or else no result needed any explanation
        allowed = coarser(batch.run.program.input_dtype, policy.precision or FLOAT64).eps
        if _coarsest_eps(batch) > allowed and _coarsest_eps(batch) > _coarsest_eps(rows):
            return list(batch)
    # After a wrong formula, the precision of the other results has not been judged.
    return list(batch) if _is_about_the_formula(report) else _keys(report.not_passed)


def _is_about_the_formula(report: Report) -> bool:
    return any(finding.measurement and finding.measurement.test is Test.FORMULA for finding in report.wrong)


def _keys(findings: Sequence[Finding]) -> list[Key]:
    return [finding.key for finding in findings if finding.key]


def _coarsest_eps(results: Results) -> float:
    """That of the narrowest dtype to which a run is seen to round."""
    return max((dtype.eps for dtype in Side(results, results.keys()).dtypes), default=0.0)


class WrongRow(NamedTuple):
    row: int
    position: int | None  # the first wrong one. A pooled output has none


def wrong_rows(batch: Batch, finding: Finding) -> list[WrongRow]:
    """The rows in which a result is wrong, the one with the earliest position first. A parameter has no rows."""
    key, measurement = finding.key, finding.measurement
    assert key is not None and measurement is not None
    index = np.unravel_index(measurement.wrong_elements(), measurement.actual.shape or (1,))
    if key.is_derivative:
        if key.name not in batch.axes:
            return []
        rows, positions = index[0] * batch.has_rows, index[batch.axes[key.name]]
    elif batch.is_pooled(key.name):
        return [WrongRow(int(row), None) for row in np.unique(index[0])]
    else:
        rows, positions = (axis[index[0]] for axis in np.nonzero(batch.real))
    first = {int(row): int(positions[rows == row].min()) for row in np.unique(rows)}
    return [WrongRow(row, first[row]) for row in sorted(first, key=first.__getitem__)]


def has_wrong_nan(finding: Finding) -> bool:
    """Whether the actual side has a NaN or an infinity that the expected side lacks."""
    measurement = finding.measurement
    return measurement is not None and measurement.budget is None and not np.isfinite(measurement.actual.values).all()
