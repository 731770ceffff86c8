"""Names a test's golden files, writes them once it has passed, and finds those that no test reads any more."""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest

from .._core.files import write_whole
from .running import RUNNING, Running

_SUFFIX = ".safetensors"
_MOST_NAMED = 20


def golden_path(item: pytest.Item, name: str | None) -> Path:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}; assert_golden takes one tree")
    return _folder(item.path) / _file_name(_test_id(item), name)


def _folder(test_file: Path) -> Path:
    return test_file.parent / "goldens" / test_file.stem


def _test_id(item: pytest.Item) -> str:
    """Not the node id, which moves with the root directory and gains a suffix under xdist's groups."""
    return "::".join([node.name for node in item.listchain() if node.path == item.path][1:])


def _readable(test_id: str, name: str | None = None) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", f"{test_id} {name or ''}").strip("-")[:80]


def _file_name(test_id: str, name: str | None) -> str:
    """The hash keeps apart the ids that differ only in case, or in characters that a file name cannot hold."""
    digest = hashlib.sha256(ascii((test_id, name)).encode()).hexdigest()[:10]
    return f"{_readable(test_id, name)}.{digest}{_SUFFIX}"


class _Folder:
    """What the tests of one module did with its goldens."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.passed: dict[str, bool] = {}  # by test id
        self.collected: int | None = None  # the module's tests, if the run was shown all of them

    def unread(self, files: Iterable[str]) -> list[str]:
        by_readable = collections.defaultdict(list)
        for test_id in self.passed:
            by_readable[_readable(test_id)].append(test_id)

        def is_unread(file: str) -> bool:
            readable = file.partition(".")[0]
            ends = [*(dash.start() for dash in re.finditer("-", readable)), len(readable)]
            owners = [
                (test, readable[end + 1 :] or None) for end in ends for test in by_readable.get(readable[:end], ())
            ]
            if certain := [test for test, name in owners if _file_name(test, name) == file]:
                return self.passed[certain[0]]
            return len(self.passed) == self.collected and all(self.passed[test] for test, _ in owners)

        return [file for file in files if file not in self.read and is_unread(file)]


class Goldens:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: collections.Counter[Path] = collections.Counter()
        self._has_folder: dict[Path, bool] = {}  # by test module
        self._folders: dict[str, _Folder] = collections.defaultdict(_Folder)
        self._written = self._withheld = 0

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected[item.path] += 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        result = yield
        running = item.stash.get(RUNNING, None)
        if running and running.is_passing:
            for file, content in running.goldens.items():
                if content is not None:
                    write_whole(file, content)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if running := item.stash.get(RUNNING, None):
            running.is_passing &= report.passed and not hasattr(report, "wasxfail")
            if item.path not in self._has_folder:
                self._has_folder[item.path] = _folder(item.path).is_dir()
            if report.when == "teardown" and (running.goldens or self._has_folder[item.path]):
                vars(report)["mlnumerics_goldens"] = self._facts(item, running)
        return report

    def _facts(self, item: pytest.Item, running: Running) -> dict[str, Any]:
        """Plain values only, which xdist carries to the summary."""
        is_part = any("::" in str(arg) for arg in self._config.args) or self._config.getoption("lf", False)
        return {
            "folder": str(_folder(item.path)),
            "test": _test_id(item),
            "passed": running.is_passing,
            "read": [file.name for file in running.goldens],
            "changed": sum(content is not None for content in running.goldens.values()),
            "collected": None if is_part else self._collected[item.path],
        }

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if facts := getattr(report, "mlnumerics_goldens", None):
            folder = self._folders[facts["folder"]]
            folder.read.update(facts["read"])
            folder.passed[facts["test"]], folder.collected = facts["passed"], facts["collected"]
            self._written += facts["changed"] * facts["passed"]
            self._withheld += facts["changed"] * (not facts["passed"])

    def lines(self) -> list[str]:
        """For the end of the run."""
        lines = [f"golden files written: {self._written}"] * bool(self._written)
        lines += [f"golden files not written, since their tests did not pass: {self._withheld}"] * bool(self._withheld)
        unread = [
            Path(name, file)
            for name, folder in self._folders.items()
            for file in folder.unread(sorted(file.name for file in Path(name).glob(f"*{_SUFFIX}")))
        ]
        shown = unread if self._config.option.verbose > 0 else unread[:_MOST_NAMED]
        lines += ["golden files that no test reads, and that you may delete:"] * bool(unread)
        lines += [f"  {file}" for file in shown]
        return lines + [f"  and {len(unread) - len(shown):,} more; -v lists all"] * (shown != unread)
