"""Ends a sequence check at a wrong result, with the layer at which it began and the evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from ..._core.findings import Finding, Stop, wrong
from ..._core.messages import Message
from ..._judge.hints import explanation
from ..._locating.origins import began_at
from ..._report.words.common import Difference
from ..._report.words.sequences import Evidence, Place
from ..._run.elements import largest_size
from .batch import Batch
from .dependence import Locator
from .differences import has_wrong_nan
from .layers import first_wrong_layer
from .probes import InGradients
from .subject import Subject


def stop_at_leak(
    subject: Subject, finding: Finding, locator: Locator, place: Message, causes: Sequence[Message]
) -> NoReturn:
    __tracebackhide__ = True
    key, probe, measurement = finding.key, locator.probe, finding.measurement
    assert key is not None and measurement is not None
    if not key.is_derivative:
        subject.report.location = first_wrong_layer(
            subject, probe.changed_batch(), probe.batch, probe.observed, probe.dtype
        )

    evidence = _worst_value(finding)
    if isinstance(locator.measure, InGradients):
        gradient = measurement.expected
        evidence = Evidence.GRADIENT_IS_NOT_ZERO(key=key, largest=largest_size(gradient), dtype=gradient.dtype)
    _stop(finding, place, [evidence, *causes])


def stop_at_difference(subject: Subject, finding: Finding, place: Message, causes: Sequence[Message]) -> NoReturn:
    __tracebackhide__ = True
    key, pair, report = finding.key, finding.pair, subject.report
    assert key is not None and pair is not None
    run, actual, expected = pair.actual.run, pair.actual.run.program, pair.expected.run.program
    assert isinstance(actual, Batch) and isinstance(expected, Batch)
    if not key.is_derivative:
        report.location = first_wrong_layer(subject, actual, expected, actual.real, run.dtype)
    if has_wrong_nan(finding):
        report.location = replace(report.location, began_at=began_at(replace(run, dtype=None), key))

    hints = explanation([finding], subject.policy)
    _stop(finding, place, [_worst_value(finding), *hints, *causes])


def _worst_value(finding: Finding) -> Message:
    measurement, pair = finding.measurement, finding.pair
    assert measurement is not None and pair is not None
    evidence = Evidence.WORST_WHEN_WIDENED if pair.actual.run.dtype else Evidence.WORST
    value = Difference.WORST_VALUE(key=finding.key, worst=measurement.worst_element())
    return evidence(value=value, dtype=measurement.actual.dtype)


def _stop(finding: Finding, place: Message, notes: Sequence[Message]) -> NoReturn:
    __tracebackhide__ = True
    if finding.key and finding.key.is_derivative:
        place = Place.IN_BACKWARD_PASS(place=place)
    raise Stop(wrong(place, *notes, key=finding.key))
