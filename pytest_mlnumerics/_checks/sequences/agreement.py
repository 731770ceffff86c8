"""Requires two arrangements of a batch to give the same results, and finds the first position where they do not."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..._core.dtypes import Array, DType
from ..._core.exceptions import Unsupported, attempt
from ..._execution.cotangents import cotangents_of
from ..._execution.keys import Key, Kind, Results
from ..._judging.findings import not_passed, wrong
from ..._judging.wording import DOUBTS
from ..._locating.origins import began_at
from .batch import Batch
from .pairs import PartialRun, compared, worst_difference
from .setup import Subject, no_float32


@dataclass(frozen=True)
class Disagreement:
    key: Key
    is_nan: bool
    lines: list[str]
    precision: DType | None
    places: list[tuple[int, int | None]]  # each wrong row with its first wrong position, the earliest first


def find_disagreement(subject: Subject, ours: Batch, theirs: Batch, *, shifts: bool) -> Disagreement | None:
    """With `shifts`, a position may have another index in `ours`, and so another entry of a table of positions."""
    __tracebackhide__ = True
    doubt = None
    # The wider run is sharper, and finds the place better. The other may take a kernel of its own.
    for precision in reversed(subject.precisions):
        runs = [PartialRun(batch, precision, moves_tables=shifts) for batch in (ours, theirs)]
        keys = [Key(Kind.OUTPUT, name) for name in ours.out_axes]
        for is_backward in (False, True)[: 1 + subject.has_gradients]:
            results = [attempt(run.results, keys) if precision else run.results(keys) for run in runs]
            if isinstance(results[0], Unsupported) or isinstance(results[1], Unsupported):
                subject.skipped["a run in float32"] = no_float32(next(x for x in results if isinstance(x, Unsupported)))
                break
            found, expected = ({key: side[key] for key in keys} for side in (results[0], results[1]))
            _require_same_shapes(subject, found, expected)
            findings = compared(runs[0], found, runs[1], expected)
            for key, finding in wrong(findings).items():
                if subject.is_random:
                    raise subject.inconclusive(
                        "f draws random numbers, which differ with the shape; switch dropout off"
                    )
                lines = [worst_difference(key, finding, precision)]
                if is_nan := finding.budget is None and not np.isfinite(finding.actual.data).all():
                    lines.append(f"began at: {began_at(ours, key, runs[0].cotangents).text}")
                return Disagreement(
                    key, is_nan, lines, precision, _places(ours, key, finding.actual.shape, finding.wrong_elements())
                )
            if precision is subject.precisions[-1] or "a run in float32" in subject.skipped:
                doubt = doubt or next((f"{key}: {DOUBTS[x.verdict]}" for key, x in not_passed(findings).items()), None)
            if not is_backward:
                floats = {key.name: y for key, y in expected.items() if y.dtype.inexact}
                runs = [replace(run, cotangents=cotangents_of(floats, subject.seed)) for run in runs]
                keys = [Key(Kind.GRADIENT, ours.inputs[index].name) for index in ours.checked]
    if doubt:
        raise subject.inconclusive(doubt)
    return None


def _require_same_shapes(subject: Subject, found: Results, expected: Results) -> None:
    __tracebackhide__ = True
    for key, y in expected.items():
        if found[key].values.shape != y.values.shape:
            each = (side.values.shape[1:] for side in (found[key], y))
            raise AssertionError(f"{subject.title}: {key} has shape {next(each)} at each position, not {next(each)}")


def _places(batch: Batch, key: Key, shape: tuple[int, ...], elements: Array) -> list[tuple[int, int | None]]:
    index = np.unravel_index(elements, shape or (1,))
    if key.is_derivative and key.name not in batch.axes:
        return []
    if key.is_derivative:
        rows, positions = index[0] * batch.has_rows, index[batch.axes[key.name]]
    elif batch.out_axes[key.name] is None:
        return [(int(row), None) for row in np.unique(index[0])]
    else:
        rows, positions = (axis[index[0]] for axis in np.nonzero(batch.real))
    first = {int(row): int(positions[rows == row].min()) for row in np.unique(rows)}
    return [(row, first[row]) for row in sorted(first, key=first.__getitem__)]
