"""The hooks around a run and around each test. Each checks for our markers, then delegates."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from .._core.arguments import check_name
from . import outcomes
from .goldens import Goldens
from .lost_suites import DECLARED, lost_suites
from .markers import our_marks
from .running import RUNNING, SHARED, Running, Shared
from .settings import as_usage_error, names, words
from .summary import Summary


def pytest_configure(config: pytest.Config) -> None:
    shared = config.stash[SHARED] = Shared()
    with as_usage_error("the pytest configuration"):
        lines, preset = config.getini("mlnumerics_tolerances"), config.getini("mlnumerics_preset")
    with as_usage_error("--mlnumerics-require", required := _required(config)):
        shared.required = names(required)
    with as_usage_error("mlnumerics_check_dtype"):
        shared.check_dtype = config.getini("mlnumerics_check_dtype")
    with as_usage_error("mlnumerics_framework", [framework := config.getini("mlnumerics_framework")]):
        if named := " ".join(words(framework)).lower():
            from .._backends import FRAMEWORKS

            shared.framework = named
            check_name("framework", named, FRAMEWORKS)
    if lines or preset:
        from .tolerances import ini_layers

        shared.ini_layers = ini_layers(lines, preset)
    stack = contextlib.ExitStack()
    stack.enter_context(Running(config).entered())
    config.add_cleanup(stack.close)
    config.pluginmanager.register(goldens := Goldens(config), "mlnumerics-goldens")
    config.pluginmanager.register(Summary(config, goldens), "mlnumerics-summary")


def _required(config: pytest.Config) -> list[str]:
    return [*config.option.mlnumerics_require, *config.getini("mlnumerics_require")]


def pytest_plugin_registered(plugin: object) -> None:
    backends = sys.modules.get("pytest_mlnumerics._backends")
    if backends and hasattr(plugin, "pytest_mlnumerics_backend"):
        backends.forget_owners()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if "TORCHELASTIC_RUN_ID" in os.environ:  # before any test makes a tensor on "cuda", which would be card 0 for all
        from .._backends.torch.distributed import take_own_card

        take_own_card()
    if config.stash[SHARED].required:
        from .requires import checked_names

        with as_usage_error("--mlnumerics-require", _required(config)):
            config.stash[SHARED].required = checked_names(config.stash[SHARED].required)
    if config.option.mlnumerics_devices or config.option.mlnumerics_dtypes:
        from .matrix import wanted

        wanted(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = our_marks(metafunc.definition)
    if "devices" in marks or "dtypes" in marks:
        from .matrix import parametrize

        parametrize(metafunc, marks)
    if "ranks" in marks:
        from . import ranks

        ranks.parametrize(metafunc, marks)


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> list[pytest.Class] | None:
    return list(lost_suites(collector, obj)) if name == DECLARED and isinstance(collector, pytest.Module) else None


def _may_lose_marks() -> bool:
    return "parameterized" in sys.modules or "absl.testing.parameterized" in sys.modules


def pytest_itemcollected(item: pytest.Item) -> None:
    if _may_lose_marks():
        from .lost_marks import restore

        restore(item)
    if marks := our_marks(item):
        from .labels import label

        label(item, marks)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if _may_lose_marks():
        from .lost_marks import is_leftover

        items[:] = (item for item in items if not is_leftover(item))
    if config.option.mlnumerics_devices or config.option.mlnumerics_dtypes:
        from .matrix import narrow

        narrow(config, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    running = item.stash[RUNNING] = Running(item.config, item)
    try:
        with running.entered():
            return (yield)
    finally:
        del item.stash[RUNNING]


# After pytest's own skip markers, which run first, and before the fixtures, which run last.
def pytest_runtest_setup(item: pytest.Item) -> None:
    __tracebackhide__ = True
    if running := item.stash.get(RUNNING, None):
        running.goldens, running.is_passing = {}, True  # a plugin may rerun the test
        if running.marks:
            from .preparation import prepare

            prepare(item, running)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> None:
    # A wider fixture outlives the test, so it must not be built under the test's settings.
    if request.scope == "function":
        _enter_switches(request.node)


def _enter_switches(item: pytest.Item) -> None:
    running = item.stash.get(RUNNING, None)
    if running and running.switches:
        stack = contextlib.ExitStack()
        item.addfinalizer(stack.close)
        while running.switches:
            stack.enter_context(running.switches.pop())


# Innermost, so that Hypothesis's plugin has seen the test function before we wrap it.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    __tracebackhide__ = True
    running = item.stash.get(RUNNING, None)
    if running is None:
        return (yield)
    _enter_switches(item)
    if "hypothesis" in sys.modules and "torch" in sys.modules:
        from .._core.under_hypothesis import replay_torchs_draws

        replay_torchs_draws()
    with contextlib.ExitStack() as stack:
        is_guarded = "guard_memory" in running.marks or item.config.option.mlnumerics_guard
        if is_guarded and "ranks" not in running.marks:
            from .guard import guarding

            stack.enter_context(guarding(is_marked="guard_memory" in running.marks))
        for region in running.autocasts:
            stack.enter_context(region)
        if "gradcheck" in running.marks:
            from .gradcheck import checking

            stack.enter_context(checking(item, running))
        if "ranks" in running.marks:
            from .ranks import on_each_rank

            stack.enter_context(on_each_rank(item, running, is_guarded=is_guarded))
        with outcomes.TalliedExamples(running):
            result = yield
    outcomes.require_read_rejections(running)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, object, object]:
    __tracebackhide__ = True
    result = yield
    if running := item.stash.get(RUNNING, None):
        outcomes.require_read_rejections(running)
    return result


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if running := item.stash.get(RUNNING, None):
        outcomes.annotate(report, call, running)
    return report
