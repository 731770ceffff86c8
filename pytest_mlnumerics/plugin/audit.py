"""`--mlnumerics-report` and `--mlnumerics-audit`. This plugin is registered only when one is given."""

from __future__ import annotations

import os
from collections.abc import Generator
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import pytest

from .._audit import formats
from .._audit.patching import Patches
from .._audit.sites import Site, Sites
from .outcomes import failed_lines
from .summary import fail_run, is_worker

if TYPE_CHECKING:
    from .._compare.margin import Margin

_WRITERS = {".json": formats.as_json, ".html": formats.as_html}
_RUNNERS = ("_pytest.", "hypothesis.", "unittest.")
_WORKER_KEY = "mlnumerics_sites"


class AuditPlugin:
    def __init__(self, config: pytest.Config, *, audits: bool) -> None:
        self._config = config
        self._files: list[Path] = []
        self._item: pytest.Item | None = None
        self._sites = Sites()
        # The calls since the last test report, which tells the expected failures from the real ones.
        self._passed, self._failed = Sites(), Sites()
        if audits:
            patches = Patches(self.record, config.getini("python_files"))
            patches.install()
            config.add_cleanup(patches.remove)

    def record(self, check: str, margin: Margin, frame: FrameType) -> None:
        file, line, item = frame.f_code.co_filename, frame.f_lineno, self._item
        if item and frame.f_globals.get("__name__", "").startswith(_RUNNERS):  # the gradcheck marker called
            file, line = _definition(item)
        (self._failed if margin.failed else self._passed).add(
            Site.of(file, line, check, item.nodeid if item else "", margin)
        )

    def pytest_configure(self, config: pytest.Config) -> None:
        if not is_worker(config):
            named = filter(None, config.option.mlnumerics_report or ())
            self._files = [_writable(config.invocation_params.dir / os.path.expanduser(name)) for name in named]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._settle(set())
        self._item = item
        try:
            return (yield)
        finally:
            self._item = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if hasattr(report, "wasxfail"):
            self._passed = Sites()
        failed = report.failed and call.excinfo
        self._settle({*failed_lines(failed.value), _definition(item)} if failed else set())
        return report

    def _settle(self, blamed: set[tuple[str, int]]) -> None:
        """A comparison that failed without failing its test was expected to."""
        passed, failed, self._passed, self._failed = self._passed, self._failed, Sites(), Sites()
        for site in (*passed, *(site for site in failed if (site.file, site.line) in blamed)):
            self._sites.add(site)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for fields in getattr(node, "workeroutput", {}).get(_WORKER_KEY, ()):
            self._sites.add(Site(**fields))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._settle(set())
        config: Any = self._config
        if is_worker(config):
            config.workeroutput[_WORKER_KEY] = list(map(asdict, self._sites))
            return
        for file in self._files:
            file.write_text(_WRITERS[file.suffix.lower()](self._sites, config.rootpath), encoding="utf-8")
        if self._fails_audit():
            fail_run(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("mlnumerics: tolerance used")
        for line in formats.as_lines(self._sites, self._config.rootpath, whole=self._config.option.verbose > 0):
            terminalreporter.line(line)
        for file in self._files:
            terminalreporter.line(f"report written to {file}")
        if self._fails_audit():
            terminalreporter.line("ERROR: --mlnumerics-audit-fail found vacuous calls", red=True, bold=True)

    def _fails_audit(self) -> bool:
        return self._config.option.mlnumerics_audit_fail and any(s.vacuous and s.audited for s in self._sites)


def _definition(item: pytest.Item) -> tuple[str, int]:
    return str(item.path), (item.location[1] or 0) + 1


def _writable(file: Path) -> Path:
    if file.suffix.lower() not in _WRITERS:
        raise pytest.UsageError(f"--mlnumerics-report: the file name must end in .json or .html, unlike {file}")
    try:
        existed = file.exists()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.open("a").close()
        if not existed:
            file.unlink()
    except OSError as error:
        raise pytest.UsageError(f"--mlnumerics-report: cannot write {file}: {error.strerror}") from None
    return file
