"""`--mlnumerics-report` and `--mlnumerics-audit`. This plugin is registered only when one is given."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Generator
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import pytest

from .._audit import formats
from .._audit.attribution import CallLines, call_lines
from .._audit.diff import as_diff
from .._audit.edits import Edits
from .._audit.intent import read_intent
from .._audit.patching import Patches
from .._audit.sites import Site, Sites
from .._core.files import write_whole
from .outcomes import failed_lines
from .settings import as_usage_error, names
from .summary import fail_run, is_worker

if TYPE_CHECKING:
    from .._compare.margin import Margin

_WRITERS = {".json": formats.as_json, ".html": formats.as_html}
_PATCH = ".patch"
_SAW_NOTHING = (
    "The audit saw no comparison, so it says nothing of this suite. If the tests use an assertion of their own,"
    " name it in the ini option mlnumerics_audit_helpers."
)
_WORKER_KEY = "mlnumerics_audit"


class AuditPlugin:
    def __init__(self, config: pytest.Config, *, audits: bool) -> None:
        self._config = config
        self._files: list[Path] = []
        self._item: pytest.Item | None = None
        self._sites, self._modules = Sites(), 0
        # The calls since the last test report, which tells the expected failures from the real ones.
        self._passed, self._failed = Sites(), Sites()
        self._audits = audits
        self._edits: Edits | None = None  # only if a patch is asked for
        self._patch_summary = ""
        self._unwritten: dict[Path, OSError] = {}
        self._lost_workers = 0
        self._kept: list[Path] = []  # reports that this run has left alone
        given = config.getini("mlnumerics_audit_helpers") if audits else []
        with as_usage_error("mlnumerics_audit_helpers", given):
            self._helpers = names(given)  # those not yet found
            for name in self._helpers:
                if not re.fullmatch(r"\w+([.:]\w+)+", name):
                    raise ValueError(f"write module.function or module.Class.method, not {name!r}")
        self._was_cut_short = False
        self._patches = Patches(self.record, config.getini("python_files"))
        if audits:
            self._patches.install()
            config.add_cleanup(self._patches.remove)

    def record(self, check: str, margin: Margin, frame: FrameType) -> None:
        name = getattr(self._item, "originalname", self._item.name) if self._item else ""
        self._add(check, margin, call_lines(frame, name))
        if self._edits is not None:
            self._edits.record(check, margin, frame, self._item.nodeid if self._item else "")

    def record_at(self, check: str, margin: Margin, lines: CallLines) -> None:
        """For a call on a rank, whose frames are out of reach."""
        self._add(check, margin, lines)
        if self._edits is not None:
            self._edits.note_unclear(lines.called)

    def _add(self, check: str, margin: Margin, lines: CallLines) -> None:
        item = self._item
        read_intent(margin, lines)
        where = lines.in_test or (_definition(item) if item and lines.is_by_runner else lines.called)
        via = None if where == lines.called or lines.is_by_runner else lines.called
        (self._failed if margin.failed else self._passed).add(
            Site.of(*where, check, item.nodeid if item else "", margin, via)
        )

    def pytest_configure(self, config: pytest.Config) -> None:
        named = list(filter(None, config.option.mlnumerics_report or ()))
        if any(name.lower().endswith(_PATCH) for name in named):
            self._edits = Edits()
        if not is_worker(config):
            self._files = [_writable(config.invocation_params.dir / os.path.expanduser(name)) for name in named]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._settle(set())
        self._item = item
        if self._helpers and len(sys.modules) != self._modules:  # a helper's module may be imported at any time
            self._modules = len(sys.modules)
            self._helpers = [name for name in self._helpers if not self._patches.watch_helper(name)]
        try:
            return (yield)
        finally:
            self._item = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if hasattr(report, "wasxfail"):
            self._passed = Sites()
        if self._edits is not None and (not report.passed or hasattr(report, "wasxfail")):
            self._edits.note_unfinished(item.nodeid)
        failed = report.failed and call.excinfo
        self._settle({*failed_lines(failed.value), _definition(item)} if failed else set())
        return report

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        if self._edits is not None:
            for item in items:
                self._edits.note_unfinished(item.nodeid)

    def _settle(self, blamed: set[tuple[str, int]]) -> None:
        """A comparison that failed without failing its test was expected to."""
        passed, failed, self._passed, self._failed = self._passed, self._failed, Sites(), Sites()
        for site in (*passed, *(site for site in failed if (site.file, site.line) in blamed)):
            self._sites.add(site)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if (found := getattr(node, "workeroutput", {}).get(_WORKER_KEY)) is None:
            self._lost_workers += 1
            return
        for fields in found["sites"]:
            self._sites.add(Site(**fields))
        self._helpers = [name for name in self._helpers if name in found["helpers"]]
        self._patches.unmeasured += found["unmeasured"]
        if self._edits is not None:
            self._edits.add_packed(found["edits"])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._settle(set())
        config: Any = self._config
        if is_worker(config):
            sites, unmeasured = list(map(asdict, self._sites)), self._patches.unmeasured
            config.workeroutput[_WORKER_KEY] = {"sites": sites, "helpers": self._helpers, "unmeasured": unmeasured}
            config.workeroutput[_WORKER_KEY]["edits"] = self._edits and self._edits.packed()
            return
        self._was_cut_short = bool(session.shouldfail) or session.exitstatus == pytest.ExitCode.INTERRUPTED
        for file in self._files:
            if not any(True for _ in self._sites) and file.exists():
                self._kept.append(file)
                continue
            try:
                write_whole(file, self._content(file))
            except OSError as error:
                self._unwritten[file] = error
        if self._audit_error() or self._unwritten:
            fail_run(session)

    def _content(self, file: Path) -> bytes:
        if self._edits is None or file.suffix.lower() != _PATCH:
            return _WRITERS[file.suffix.lower()](self._sites, self._config.rootpath, self._gaps()).encode()
        if self._was_cut_short or self._lost_workers:
            self._patch_summary = "it is empty, since the tests that did not run may need their tolerances"
            return b""
        content, self._patch_summary = as_diff(self._edits, self._config.rootpath)
        return content

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("mlnumerics: tolerance used")
        for line in formats.as_lines(self._sites, self._config.rootpath, whole=self._config.option.verbose > 0):
            terminalreporter.line(line)
        if self._audits and not any(True for _ in self._sites):
            terminalreporter.line(_SAW_NOTHING, yellow=True)
        for gap in self._gaps():
            terminalreporter.line(f"incomplete: {gap}", yellow=True)
        for file in self._files:
            if file in self._unwritten:
                terminalreporter.line(
                    f"ERROR: cannot write {file}: {self._unwritten[file].strerror}", red=True, bold=True
                )
            elif file in self._kept:
                terminalreporter.line(f"nothing was measured, so {file} is left as it was")
            else:
                summary = f": {self._patch_summary}" if file.suffix.lower() == _PATCH else ""
                terminalreporter.line(f"report written to {file}{summary}")
        if error := self._audit_error():
            terminalreporter.line(f"ERROR: --mlnumerics-audit-fail {error}", red=True, bold=True)

    def _gaps(self) -> list[str]:
        """What the report lacks."""
        gaps = [
            f"mlnumerics_audit_helpers names {name}, but no module that was loaded has it" for name in self._helpers
        ]
        gaps += [f"workers that ended without their findings: {self._lost_workers}"] * bool(self._lost_workers)
        gaps += ["the run stopped before its last test"] * self._was_cut_short
        unmeasured = self._patches.unmeasured
        return gaps + [f"calls that could not be measured, as on traced arrays: {unmeasured:,}"] * bool(unmeasured)

    def _audit_error(self) -> str | None:
        if not self._config.option.mlnumerics_audit_fail or self._config.option.collectonly:
            return None
        if any(site.count("vacuous") for site in self._sites):
            return "found vacuous calls"
        return "cannot pass an incomplete audit" if self._helpers or self._lost_workers else None


def _definition(item: pytest.Item) -> tuple[str, int]:
    return str(item.path), (item.location[1] or 0) + 1


def _writable(file: Path) -> Path:
    if file.suffix.lower() not in (*_WRITERS, _PATCH):
        raise pytest.UsageError(f"--mlnumerics-report: the file name must end in .json, .html or .patch, unlike {file}")
    try:
        existed = file.exists()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.open("a").close()
        if not existed:
            file.unlink()
    except OSError as error:
        raise pytest.UsageError(f"--mlnumerics-report: cannot write {file}: {error.strerror}") from None
    return file
