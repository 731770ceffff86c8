"""What a rank does with a call."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NoReturn, cast

from .._audit.attribution import call_lines
from .._audit.patching import Patches
from .._backends import output_trees
from .._backends.torch import distributed
from .._core import scope
from .._core.dtypes import DType
from .._core.exceptions import call_user
from .._core.tolerances import Layer
from .._core.trees import Path, render
from .messages import Call, Failure, Job, Question, Randomness, Reply, Surroundings, branch_randomness
from .patches import undo_patches

_OWN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def serve(connection: Connection, store: str, rank: int, size: int, *, on_cuda: bool) -> None:
    own = {name: os.environ[name] for name in os.environ if name in _OWN_VARIABLES}
    distributed.start_group(store, rank, size, on_cuda=on_cuda)
    first = distributed.group_progress()
    connection.send_bytes(distributed.dumps(Reply()))
    while True:
        around: Surroundings = distributed.loads(connection.recv_bytes())
        job = connection.recv_bytes()
        os.chdir(around.folder)
        sys.path[:] = around.path
        os.environ.clear()
        os.environ.update(around.environment | own)
        scope.current = running = _RankScope(connection, rank, around.test)
        with warnings.catch_warnings(record=True) as caught, running.auditing():
            reply = _run(job, around, rank)
        reply.warnings = [(str(x.message), x.category, x.filename, x.lineno) for x in caught]
        is_broken = reply.failure is not None and reply.failure.is_device_fault
        reply.randomness, reply.findings = Randomness.current(on_cuda=on_cuda and not is_broken), running.findings()
        if first and not is_broken and (progress := distributed.group_progress()) and progress[0] == first[0]:
            reply.progress = progress[1:]
        sys.stdout.flush()
        connection.send_bytes(packed_reply(reply))


def _run(data: bytes, around: Surroundings, rank: int) -> Reply:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the caller has made the same imports, and has had their warnings
            job: Job = distributed.loads(data)
            for patch in job.patches:
                patch.apply()
        around.randomness.restore()
        with around.settings.applied():
            warnings.resetwarnings()
            cast(list[Any], warnings.filters).extend(job.warning_filters)
            return reply_to(job.call, rank)
    except BaseException as error:  # pytest's skip and fail are no Exceptions
        return Reply(failure=Failure.of(error))
    finally:
        undo_patches()


def reply_to(call: Call, rank: int) -> Reply:
    __tracebackhide__ = True
    if rank and not call.same_seed:
        branch_randomness(rank)
    reply = Reply()

    def sendable(path: Path, leaf: Any, prefix: str = "") -> Any:
        if distributed.is_sharded(leaf):
            reply.whole.add(prefix + render(path))
            leaf = distributed.whole(leaf)
        return distributed.plain(leaf)

    result = call_user(call.function, *call.args, **call.kwargs)
    if inspect.isgenerator(result):  # each state is copied before the next step writes to it
        steps = ((functools.partial(sendable, prefix=f"[{index}]"), state) for index, state in enumerate(result))
        result = [copy.deepcopy(output_trees.map(*step)) for step in steps]
    reply.result = output_trees.map(sendable, result)
    return reply


def packed_reply(reply: Reply) -> bytes:
    try:
        return distributed.dumps(reply)
    except Exception as error:
        unsendable = TypeError(f"the result cannot be sent back ({error}); return tensors, numbers and containers")
        return distributed.dumps(Reply(failure=Failure.of(unsendable), progress=reply.progress))


class _RankScope(scope.Scope):
    """The running test as a rank sees it. What needs pytest is asked of the caller."""

    def __init__(self, connection: Connection, rank: int, settings: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(settings)
        self._connection, self.rank = connection, rank

    def in_caller(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._connection.send_bytes(distributed.dumps(Question(Call(function, args, kwargs))))
        reply: Reply = distributed.loads(self._connection.recv_bytes())
        if reply.failure:
            reply.failure.raise_in_caller(None)
        return reply.result

    def tolerance_layers(self, dtype: DType, device: str) -> Sequence[Layer]:
        layers: Sequence[Layer] = self.in_caller(_of_the_test, "tolerance_layers", dtype, device)
        return layers

    def capabilities(self) -> dict[str, Any]:
        names: list[str] = self.in_caller(lambda: list(scope.current.capabilities()))
        return {name: lambda name=name: self.in_caller(_has_capability, name) for name in names}

    def skip(self, needed: Any, reason: str) -> NoReturn:
        self.in_caller(_of_the_test, "skip", needed, reason)
        raise AssertionError("a skip returned")

    def record(self, check: str, margin: Any) -> None:
        self._record_from(check, margin, scope.caller())

    def _record_from(self, check: str, margin: Any, frame: FrameType) -> None:
        self.in_caller(_of_the_test, "record_at", check, margin, call_lines(frame, self.test_name))

    def auditing(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if self.audited_files is not None:
            (patches := Patches(self._record_from, self.audited_files)).install()
            stack.callback(patches.remove)
        return stack


def _of_the_test(method: str, *args: Any) -> Any:
    return getattr(scope.current, method)(*args)


def _has_capability(name: str) -> bool:
    probe = scope.current.capabilities()[name]
    return bool(probe() if callable(probe) else probe)
