"""The `ranks` marker."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from .._core.arguments import check_keywords, checked_flag, checked_int
from .markers import OWN_LABEL, Marks
from .running import Running

_ARGUMENTS = ("world_size", "rank")


def parametrize(metafunc: pytest.Metafunc, marks: Marks) -> None:
    mark = marks["ranks"][0]
    check_keywords(mark.kwargs, ["same_seed", "timeout"], "the ranks marker: ")
    given = mark.args[0] if len(mark.args) == 1 and isinstance(mark.args[0], list | tuple) else mark.args or (2,)
    sizes = list(dict.fromkeys(checked_int("each size in the ranks marker", size, 1) for size in given))
    if not sizes:
        raise ValueError("the ranks marker got an empty list; name some sizes, or leave it bare")
    for name, fixtures in metafunc._arg2fixturedefs.items():
        if any("rank" in fixture.argnames for fixture in fixtures):
            raise TypeError(f"the fixture {name!r} takes `rank`, but is set up once for all ranks; use it in the test")
    metafunc.fixturenames.extend(name for name in _ARGUMENTS if name not in metafunc.fixturenames)
    metafunc.parametrize(_ARGUMENTS, [pytest.param(size, None, id=f"{size}ranks") for size in sizes])


def check_test(item: Any) -> None:
    if hasattr(getattr(item, "obj", None), "hypothesis"):
        raise TypeError(
            "the ranks marker does not go with @given, since each rank would draw; use on_ranks in the test"
        )
    if "world_size" not in getattr(getattr(item, "callspec", None), "params", ()):
        raise TypeError(f"pytest cannot parametrize a TestCase over ranks; use on_ranks in the test. {OWN_LABEL}")
    if inspect.iscoroutinefunction(item.obj):
        raise TypeError("the ranks marker cannot run an async test; use on_ranks in the test")


def needs_cuda(item: pytest.Item, running: Running) -> bool:
    """Whether its case is on CUDA or, outside the matrix, its markers ask for a GPU."""
    return running.device.startswith("cuda") if running.device else item.get_closest_marker("needs_gpu") is not None


@contextlib.contextmanager
def on_each_rank(item: Any, running: Running, *, is_guarded: bool) -> Iterator[None]:
    """Around the call of a marked test, whose body then runs on the ranks."""
    from .._ranks.adapter import checked_timeout
    from .._ranks.messages import Call
    from .._ranks.running import run_on_ranks
    from .._ranks.splitting import uses_cuda

    test, size = item.obj, item.callspec.params["world_size"]
    timeout = checked_timeout(running.marks["ranks"][0].kwargs.get("timeout", 60))
    same_seed = checked_flag("same_seed", running.marks["ranks"][0].kwargs.get("same_seed", True))
    body = _guarded(test) if is_guarded else test

    @functools.wraps(test)
    def everywhere(**arguments: Any) -> Any:
        __tracebackhide__ = True

        def call_for(rank: int) -> Call:
            return Call(body, (), arguments | ({"rank": rank} if "rank" in arguments else {}), same_seed)

        on_cuda = needs_cuda(item, running) or uses_cuda(list(arguments.values()))
        return run_on_ranks(call_for, size, timeout, on_cuda=on_cuda)[0].result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(item, "obj", everywhere)
        yield


def _guarded(test: Callable[..., Any]) -> Callable[..., Any]:
    from .guard import guarding

    @functools.wraps(test)
    def guarded(**arguments: Any) -> Any:
        with guarding(is_marked=True):
            return test(**arguments)

    return guarded
