"""Turns what happened during a test into its outcome and its report."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from typing import Any

import pytest

from .._core import scope
from .._core.errors import InconclusiveCheck
from .running import Running

_NO_EXAMPLES_LEFT = ("Unsatisfiable", "FailedHealthCheck")


class TalliedExamples:
    """While it is entered, Hypothesis discards inconclusive examples. Over half of them fail the test."""

    def __init__(self, running: Running) -> None:
        self._running = running

    def __enter__(self) -> None:
        running = self._running
        running.tallies_examples, running.examples, running.inconclusive = True, 0, {}

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        running = self._running
        running.tallies_examples = False
        if 2 * len(running.inconclusive) > running.examples and (not kind or kind.__name__ in _NO_EXAMPLES_LEFT):
            raise InconclusiveCheck(_inconclusive_text(running)) from None


def require_read_rejections(running: Running) -> None:
    __tracebackhide__ = True
    for line, explanation in running.unread_rejections.items():
        running.unread_rejections.clear()
        pytest.fail(
            f"allclose at {line} is false, and was never used; is `assert` missing?\n{explanation}", pytrace=False
        )


def annotate(report: pytest.TestReport, call: pytest.CallInfo[None], running: Running) -> None:
    if call.excinfo:
        running.unread_rejections.clear()  # the test ended before it could look
    if running.must_fail and call.excinfo:
        running.must_fail, report.outcome = False, "failed"
        vars(report).pop("wasxfail", None)
    if report.failed and call.excinfo and hasattr(report.longrepr, "addsection"):
        longrepr: Any = report.longrepr
        if explanation := _rejection_behind(call.excinfo.value, running):
            longrepr.addsection("allclose", explanation)
        if running.inconclusive and call.excinfo.typename in _NO_EXAMPLES_LEFT:  # in a TestCase
            longrepr.addsection("mlnumerics", _inconclusive_text(running))
    # Plain values only, which xdist carries to the summary.
    facts: dict[str, Any] = {}
    if report.skipped and running.missing:
        facts["missing"] = running.missing
    if report.when == "call" and running.inconclusive:
        facts["inconclusive"] = [len(running.inconclusive), running.examples]
    if report.when == "call" and running.left_out:
        facts["left_out"] = dict(running.left_out)
    if report.when == "call" and running.displaced:
        facts["displaced"] = running.displaced
    if report.when == "call" and running.device and not report.skipped:
        facts["device"] = running.device
    if facts:
        vars(report)["mlnumerics"] = facts


def failed_lines(error: BaseException) -> Iterator[tuple[str, int]]:
    """Each file and line that `error` passed through."""
    for part in _parts(error):
        for frame, line in traceback.walk_tb(part.__traceback__):
            yield frame.f_code.co_filename, line
        yield from getattr(part, scope.REMOTE_LINES, ())


def _parts(error: BaseException) -> Iterator[BaseException]:
    yield error
    members = getattr(error, "exceptions", None)  # of a group, as when Hypothesis finds several failures
    for member in members if isinstance(members, tuple) else ():
        if isinstance(member, BaseException):
            yield from _parts(member)


def _rejection_behind(error: BaseException, running: Running) -> str | None:
    if running.last_rejection is None:
        return None
    where, shown, explanation = running.last_rejection
    quoted = any(isinstance(part, AssertionError) and shown in str(part) for part in _parts(error))
    return explanation if quoted or where in failed_lines(error) else None


def _inconclusive_text(running: Running) -> str:
    first = next(iter(running.inconclusive.values()))
    return f"{len(running.inconclusive)} of {running.examples} examples were inconclusive. The first:\n{first}"
