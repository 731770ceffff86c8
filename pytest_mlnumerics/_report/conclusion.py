"""The start and the end of every check. `conclude` is the only place where a check fails."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from .. import _backends
from .._compare.engine import apply_rule
from .._compare.margin import Margin
from .._core import scope
from .._core.errors import InconclusiveCheck
from .._core.findings import Finding, Location, Report, Stop
from .._core.messages import Message
from .._core.results import CheckResult
from .._judge.hints import explanation, quantisation_hint
from .._judge.policy import Policy
from .._run.checking import running_check
from .measurements import views_of
from .text import indented, word
from .words.common import Difference, Frame
from .words.reference import Reference
from .words.skips import NOTHING_TO_DO, Why

# The report of a comparison shows the elements of this many results.
RESULTS_IN_DETAIL = 2


class checking:
    """Surrounds the runs of a check, and gives it an empty report. A `Stop` inside concludes that report.

    It is a class, since a generator would put contextlib's frames into the traceback of each such failure.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._report = Report()
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Report:
        self._running.enter_context(running_check(word(self._policy.title)))
        for name in () if self._policy.has_reference or self._policy.precision else _backends.loaded():
            self._running.enter_context(_backends.state(name).without_erratic_tf32())
        return self._report

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        if not isinstance(error, Stop):
            self._running.__exit__(kind, error, trace)
            return
        with self._running:
            self._report.findings.insert(0, error.finding)
            conclude(self._policy, self._report)


def conclude(policy: Policy, report: Report) -> CheckResult:
    """Raise unless every finding is OK, and tell pytest's summary what was left out."""
    __tracebackhide__ = True
    if scope.current.recording:
        _record(policy, report)

    if failure := report.failure:
        text = "\n".join(_failure_lines(failure, policy, report))
        if failure.is_wrong:
            raise AssertionError(text) from failure.cause
        error = InconclusiveCheck(text)
        error._blames_arguments = all(finding.blames_arguments for finding in report.not_passed)
        raise error from failure.cause

    for skip in report.skips:
        why = skip.why.facts["why"] if skip.why.topic is Why.ACCEPT_WITH_SKIP else skip.why
        if not skip.is_requested and why.topic not in NOTHING_TO_DO:
            scope.current.left_out[word(skip.part)] = word(skip.why)
    checked = dict.fromkeys(word(each) for each in (*report.findings, *report.checked))
    return CheckResult(tuple(checked), {word(skip.part): word(skip.why) for skip in report.skips})


def _failure_lines(failure: Finding, policy: Policy, report: Report) -> list[str]:
    problem, notes = failure.problem, list(failure.notes)
    details: list[Message] = []
    if failure.pair is not None:  # it comes straight from `compare`, and the check has not put it in its own words
        problem, notes, details = _comparison_parts(failure, policy, report)
    elif failure.reason is not None:
        problem = Frame.WITH_REASON(reason=failure.reason, problem=problem)

    frame = Frame.WRONG if failure.is_wrong else Frame.INCONCLUSIVE
    body = [*_location_notes(report.location), *notes, *report.notes, *_left_out(report)]
    return [word(frame(title=policy.title, problem=problem)), *indented(body), *map(word, details)]


def _comparison_parts(
    failure: Finding, policy: Policy, report: Report
) -> tuple[Message | None, list[Message], list[Message]]:
    """The headline, the notes under it, and the details that end the report."""
    problem = failure.problem
    if failure.is_wrong:
        problem = Difference.WRONG_RESULTS(count=len(report.wrong), total=len(report.findings))
    hints = [*explanation(report.wrong or report.not_passed, policy), *quantisation_hint(report.wrong)]
    if report.location.layer:  # nearly every row of the table would be wrong, and say nothing
        return problem, [Reference.WRONG_IN_MODEL(names=report.wrong), *hints], []
    worst = (report.wrong or report.not_passed)[:RESULTS_IN_DETAIL]
    return problem, [Difference.TABLE(findings=report.findings), *hints], [Difference.IN_DETAIL(findings=worst)]


def _location_notes(location: Location) -> Sequence[Message]:
    if location.began_at is None:
        return location.layer_notes
    return [Frame.BEGAN_AT(origin=location.began_at), *location.layer_notes]


def _left_out(report: Report) -> list[str]:
    lines = (Frame.LEFT_OUT(part=skip.part, why=skip.why) for skip in report.skips if not skip.is_requested)
    return list(dict.fromkeys(map(word, lines)))


def _record(policy: Policy, report: Report) -> None:
    """Hand the audit and the JSON report what the check has used of its tolerance, and where it has failed."""
    margin = report.margin
    if policy.closeness is not None and (margin := policy.closeness.margin) is not None:
        for finding in report.findings:
            measurement = finding.measurement
            if measurement is not None and measurement.expected.size:
                actual, expected = views_of(measurement)
                apply_rule(actual, expected, measurement.rule, policy.closeness, measurement.added_by_samples())
    if margin is None and not report.wrong:
        return

    margin = margin or Margin()
    margin.failed = report.failure is not None
    place: dict[str, Any] = {}
    if report.location.judged_layers is not None:
        place |= {"layer": report.location.layer, "layers": report.location.judged_layers}
    if report.location.began_at is not None:
        place["began_at"] = word(report.location.began_at)
    if bars := report.location.histogram:
        place["histogram"] = [{"label": word(bar.label), "share": bar.share, "expected": bar.expected} for bar in bars]
    margin.place = place or None
    scope.current.record(policy.check, margin)
