"""The fixtures. They have session scope and look up the running test, so that `@given` accepts them."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import pytest

import pytest_mlnumerics

from .._core import scope
from .._core.private import convenience
from .goldens import golden_path
from .running import Running

_TAKEN = pytest.StashKey[list[str]]()


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    # Registered only now, and only under free names, so that another plugin's fixture wins in any load order.
    taken = session.config.stash[_TAKEN] = []
    holder = ModuleType(f"{__name__}.free")
    for fixture in (allclose, assert_close, assert_golden, gradcheck, tolerance):
        with convenience("leave a fixture's name to another plugin"):
            if session._fixturemanager.getfixturedefs(fixture.__name__, session):
                taken.append(fixture.__name__)
        if fixture.__name__ not in taken:
            setattr(holder, fixture.__name__, pytest.fixture(fixture, scope="session"))
    session.config.pluginmanager.register(holder)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [
        f"mlnumerics: the fixture {name!r} is defined elsewhere, and that one wins"
        for name in config.stash.get(_TAKEN, [])
    ]


def assert_close() -> Callable[..., None]:
    """The function `assert_close`, which asserts that arrays, or trees of them, agree up to rounding.

        def test_it(assert_close):
            assert_close(fused(x), plain(x))

    It takes the same arguments, and works under `@given`.
    """
    return pytest_mlnumerics.assert_close


def allclose() -> Callable[..., Any]:
    """`assert_close` as a truth value, which also takes the keywords of pytest-allclose.

    def test_it(allclose):
        assert allclose(fused(x), plain(x))
    """
    from . import allclose_fixture

    return allclose_fixture.allclose


def tolerance() -> Callable[..., Any]:
    """The function `tolerance`, which gives the `rtol` and `atol` that the running test uses.

        def test_it(tolerance):
            assert tolerance("float32").rtol == 1e-5

    It takes the same arguments, and works under `@given`.
    """
    return pytest_mlnumerics.tolerance


def gradcheck() -> Callable[..., Any]:
    """The function `check_grads`, which checks derivatives against finite differences.

        def test_it(gradcheck):
            gradcheck(torch.tanh, torch.randn(8))

    It takes the same arguments, and works under `@given`.
    """
    return pytest_mlnumerics.check_grads


def assert_golden() -> Callable[..., None]:
    """A function that compares with a file beside the test, which `--mlnumerics-update` writes.

    def test_it(assert_golden):
        assert_golden({"loss": loss})
    """
    return _assert_golden


def _assert_golden(tree: Any, name: str | None = None, **closeness: Any) -> None:
    """Assert that a result agrees with the running test's golden file.

        assert_golden(model(x), name="logits")

    Args:
        tree: An array, or a tree of arrays, numbers and strings.
        name: A name, which a second call in one test needs.
        **closeness: The keywords of `assert_close`.
    """
    __tracebackhide__ = True
    rank = scope.current.rank
    if rank is not None and isinstance(name, str | None):
        name = f"{name or ''} rank {rank}".strip()
    scope.current.in_caller(_check_golden, tree, name, closeness)


def _check_golden(tree: Any, name: str | None, closeness: dict[str, Any]) -> None:
    __tracebackhide__ = True
    from .._compare.golden import check_golden

    running = scope.current
    if not isinstance(running, Running) or running.item is None:
        raise ValueError("assert_golden names its file after the running test; call it from a test")
    file = golden_path(running.item, name)
    if file in running.goldens:
        raise ValueError(f"this test has already used the golden named {name!r}; give each call its own name")
    running.goldens[file] = None
    running.goldens[file] = check_golden(tree, file, closeness, update=running.config.option.mlnumerics_update)
