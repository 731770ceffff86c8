"""Runs one check on examples from a strategy, under Hypothesis."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import hypothesis
from hypothesis import strategies as st

from .._core.exceptions import is_device_fault


class _StopDrawing(BaseException):
    """After a device fault every example fails, so Hypothesis would shrink to one that is innocent."""

    def __init__(self, fault: Exception) -> None:
        self.fault = fault


@dataclass(frozen=True)
class Trials:
    name: str  # of the check
    keywords: Mapping[str, Any]  # all of its arguments but `args`
    key: str  # keeps the saved examples apart from those of any other test

    def run(self, arguments: st.SearchStrategy[Any], count: int, check: Callable[..., None]) -> None:
        """It shrinks a failure, and saves it for the next run."""
        __tracebackhide__ = True
        phases = set(hypothesis.settings().phases) - {hypothesis.Phase.explain}
        self._run(arguments, check, max_examples=count, phases=phases)

    def run_fixed(self, arguments: st.SearchStrategy[Any], check: Callable[..., None], count: int = 1) -> None:
        """If the check is inconclusive at each attempt, that counts toward the test's share of such examples."""
        __tracebackhide__ = True
        try:
            self._run(arguments, check, max_examples=count, phases=[hypothesis.Phase.generate], database=None)
        except hypothesis.errors.Unsatisfiable:
            return

    def _run(self, arguments: st.SearchStrategy[Any], check: Callable[..., None], **settings: Any) -> None:
        __tracebackhide__ = True

        def example(**call: Any) -> None:
            __tracebackhide__ = True
            try:
                check(**call)
            except Exception as error:
                if not is_device_fault(error):
                    raise
                raise _StopDrawing(error) from None

        # Hypothesis prints a failure as a call of this function, which is then the call that reproduces it.
        example.__name__ = example.__qualname__ = self.name
        vars(example)["_hypothesis_internal_add_digest"] = self.key.encode()
        drawn = hypothesis.given(args=arguments, **{name: st.just(value) for name, value in self.keywords.items()})
        configured = hypothesis.settings(
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.data_too_large],
            **settings,
        )
        try:
            configured(drawn(example))()
        except _StopDrawing as stop:
            raise stop.fault from stop.fault.__cause__
        except AssertionError as error:
            raise error.with_traceback(_below_the_suite(error)) from error.__cause__


def _below_the_suite(error: BaseException) -> TracebackType | None:
    """Hypothesis's stand-in for `example` claims a line of this file, and pytest would report that."""
    found = entry = error.__traceback__
    while entry is not None:
        found = entry.tb_next if entry.tb_frame.f_code.co_filename == __file__ else found
        entry = entry.tb_next
    return found
