"""Runs one call on each rank: in our workers, or in the process group that exists already."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from unittest import SkipTest

from .._backends.torch import distributed
from .._capabilities import machine
from .._capabilities.requirements import requirement
from .._core import scope
from .messages import Call, Failure, Randomness, Reply
from .pool import run_on_workers
from .serving import packed_reply, reply_to

_ONE_AT_A_TIME = threading.RLock()  # calls from several threads would pair their collectives wrongly


def run_on_ranks(call_for: Callable[[int], Call], size: int, timeout: float, *, on_cuda: bool) -> list[Reply]:
    """Each rank's reply. If any has failed, its exception is raised."""
    __tracebackhide__ = True
    with _ONE_AT_A_TIME:
        replies = _replies(call_for, size, timeout, on_cuda=on_cuda)
    failures = {rank: reply.failure for rank, reply in enumerate(replies) if reply and reply.failure}
    # A failure must not hide behind another rank's skip.
    for first in sorted(failures.values(), key=lambda failure: failure.is_excused):
        alike = [rank for rank, failure in failures.items() if failure.message == first.message]
        others = f" (and otherwise on {named(failures.keys() - set(alike))})" if len(failures) > len(alike) else ""
        first.raise_in_caller(f"on {named(alike)} of {size}{others}")
    return [reply for reply in replies if reply]


def _replies(call_for: Callable[[int], Call], size: int, timeout: float, *, on_cuda: bool) -> list[Reply | None]:
    __tracebackhide__ = True
    group = distributed.existing_group(timeout)
    if group and group[1] == size:
        return _run_here(call_for(group[0]), group[0], timeout, on_cuda=on_cuda)
    if group and (scope.current.rank is not None or "TORCHELASTIC_RUN_ID" in os.environ):
        raise SkipTest(f"needs {size} ranks; found that this process is one of {group[1]}")
    if os.name != "posix":
        raise SkipTest("needs Linux or macOS to start ranks; on Windows, run the tests under torchrun")
    cards = requirement("cuda", (), {"count": size, "framework": "torch"})
    if on_cuda and (problem := cards.problem(machine.current)):
        scope.current.skip(cards, problem)
    return run_on_workers([call_for(rank) for rank in range(size)], timeout, on_cuda=on_cuda)


def named(ranks: Sequence[int] | set[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


def _run_here(call: Call, rank: int, timeout: float, *, on_cuda: bool) -> list[Reply | None]:
    """Every process runs the same test, so each makes its own rank's call, and then learns of the others."""
    __tracebackhide__ = True
    distributed.prepare_gathering(timeout)
    running, outer = scope.current, scope.current.rank
    try:
        running.rank = rank
        reply = reply_to(call, rank)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # pytest's skip and fail are no Exceptions
        reply = Reply(failure=Failure.of(error))
    finally:
        running.rank = outer
    if not (call.same_seed or reply.failure):
        reply.randomness = Randomness.current(on_cuda=on_cuda)
    try:
        replies = list(map(distributed.loads, distributed.gathered(packed_reply(reply), timeout)))
    except RuntimeError as error:
        if reply.failure:  # the others still wait in a collective
            reply.failure.raise_in_caller(f"on rank {rank}")
        raise TimeoutError(f"rank {rank} has finished, but not all others did within {timeout:g} s") from error
    if replies[0].randomness:  # the rest of the test must draw alike in each process
        replies[0].randomness.restore()
    return replies
