"""What the end of a run says about skips, inconclusive examples, what checks left out, and goldens."""

from __future__ import annotations

import collections
from typing import Any

import pytest

from .goldens import Goldens
from .running import SHARED
from .settings import names

_MOST_NAMED = 8


class Summary:
    def __init__(self, config: pytest.Config, goldens: Goldens) -> None:
        self._config, self._goldens = config, goldens
        self._skips: collections.Counter[str] = collections.Counter()
        self._inconclusive: list[str] = []
        self._left_out: collections.Counter[str] = collections.Counter()
        self._first_left_out: dict[str, tuple[str, str]] = {}  # a test, and its reason with the remedy
        self._displaced: collections.Counter[str] = collections.Counter()
        self._ran_on: set[str] = set()  # "cpu", "accelerator", or "case" for one that the matrix kept
        self._unmet: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        facts = getattr(report, "mlnumerics", {})
        for what, why in facts.get("left_out", {}).items():
            self._left_out[what] += 1
            self._first_left_out.setdefault(what, (report.nodeid, why))
        self._displaced.update(facts.get("displaced", ()))
        if report.when == "call" and not report.skipped:
            self._ran_on.add(
                "case" if "device" in facts else "accelerator" if "needs_gpu" in report.keywords else "cpu"
            )
        if "missing" in facts:
            self._skips[facts["missing"]] += 1
        if "inconclusive" in facts:
            count, total = facts["inconclusive"]
            self._inconclusive.append(f"{report.nodeid}: {count} of {total} examples were inconclusive")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        if is_worker(config) or config.option.collectonly:
            return
        if required := config.stash[SHARED].required:
            from .requires import unmet

            self._unmet = unmet(required)
        if devices := [name.lower() for name in names(config.option.mlnumerics_devices)]:
            kinds = {"case", *("cpu" if name.startswith("cpu") else "accelerator" for name in devices)}
            if not kinds & self._ran_on:
                self._unmet.append(f"--mlnumerics-devices={','.join(devices)}, but no test ran there")
        if self._unmet:
            fail_run(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = list(self._inconclusive)
        if self._skips:
            counts = ", ".join(f"{name}: {count}" for name, count in self._skips.most_common())
            lines.append(f"skipped for a missing capability: {counts}")
        for what, count in self._left_out.most_common(None if self._config.option.verbose > 0 else _MOST_NAMED):
            test, why = self._first_left_out[what]
            lines += [f"not checked in {test}{f' and {count - 1:,} more' * (count > 1)}: {what}", f"  {why}"]
        if len(self._left_out) > _MOST_NAMED and self._config.option.verbose <= 0:
            lines.append(f"{len(self._left_out) - _MOST_NAMED} more things were not checked; -v lists all")
        for name, count in self._displaced.items():
            lines.append(
                f"mlnumerics: the {name}s marker stood in for the project's fixture {name!r} in {count:,} tests"
            )
        lines += self._goldens.lines()
        if lines or self._unmet:
            terminalreporter.section("mlnumerics")
        for line in lines:
            terminalreporter.line(line)
        for line in self._unmet:
            terminalreporter.line(f"ERROR: {line}", red=True, bold=True)


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def fail_run(session: pytest.Session) -> None:
    if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
