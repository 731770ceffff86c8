"""Runs an `op_suite` under pytest, and declares each of its tests as a case."""

import contextlib
import io
import tempfile
from pathlib import Path

import hypothesis
import pytest
from _pytest.runner import runtestprotocol

from .cases import PASS, case


class OneCaseForEachTest:
    """A pytest plugin that puts a suite into an empty test module, and declares each of its tests as a case."""

    def __init__(self, make_suite, expected):
        self.make_suite = make_suite
        self.expected = expected

    def pytest_collectstart(self, collector):
        if isinstance(collector, pytest.Module):
            collector.obj.TestOp = self.make_suite()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        def run_test():
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
            for report in reports:
                assert not report.failed, report.longreprtext
            return "skipped" if any(report.skipped for report in reports) else PASS

        expected = self.expected(item.name) if callable(self.expected) else self.expected
        case(item.name, expected=expected, check=run_test)
        return True


def run_suite(make_suite, expected, selection, seed=0):
    """`expected` is the correct verdict of each test, or a function that gives it for a test's name."""
    default = hypothesis.settings.get_profile("default")
    hypothesis.settings.register_profile("no shrinking", default, phases=[hypothesis.Phase.generate], database=None)
    hypothesis.settings.load_profile("no shrinking")
    options = ["-pno:randomly", "-pno:cacheprovider", "--import-mode=importlib", "--tb=line", "-s"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        module = Path(folder, f"test_{Path(folder).name}.py")
        module.touch()
        arguments = [str(module), *options, f"--hypothesis-seed={seed}", "-k", selection]
        exit_code = pytest.main(arguments, [OneCaseForEachTest(make_suite, expected)])
    if exit_code != pytest.ExitCode.OK:
        raise RuntimeError(printed.getvalue())
