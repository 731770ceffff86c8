"""Words what the sequence checks have found."""

from __future__ import annotations

from collections.abc import Sequence

from ..._compare.margin import Margin
from ..._core import scope
from .agreement import Disagreement
from .batch import Batch
from .dependence import Leak
from .layers import first_wrong_layer
from .setup import Subject


def leak_failure(subject: Subject, leak: Leak, place: str, causes: Sequence[str]) -> AssertionError:
    if leak.key.is_derivative:
        return _failure(subject, f"{place}, in the backward pass alone", [leak.detail, *causes])
    probe = leak.probe
    layer = first_wrong_layer(subject, probe.changed_batch(), probe.batch, probe.observed, probe.precision)
    return _failure(subject, place, [*layer, leak.detail, *causes])


def disagreement_failure(
    subject: Subject, found: Disagreement, sides: tuple[Batch, Batch], place: str, causes: Sequence[str]
) -> AssertionError:
    if found.key.is_derivative:
        return _failure(subject, f"{place}, in the backward pass alone", [*found.lines, *causes])
    layer = first_wrong_layer(subject, *sides, sides[0].real, found.precision)
    return _failure(subject, place, [*layer, *found.lines, *causes])


def _failure(subject: Subject, place: str, lines: Sequence[str]) -> AssertionError:
    if scope.current.recording:
        scope.current.record(subject.title.partition(" ")[0], Margin(failed=True))
    return AssertionError("\n  ".join([f"{subject.title}: {place}", *lines]))
