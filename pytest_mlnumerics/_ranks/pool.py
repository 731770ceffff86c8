"""Worker processes that form one process group, and are kept from call to call."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path

from .._backends.torch import distributed
from .._core import scope
from .._core.frames import is_users
from .messages import Call, Failure, Question, Reply, Surroundings, packed

_STARTING = 300.0  # seconds. Importing torch in many processes on a cold disk is slow
_GRACE = 0.3  # seconds that the others get after one rank has failed. If they finish too, the workers are kept
_PROGRAM = f"import sys; from {__package__}.worker import main; main(*sys.argv[1:])"
# How gloo and NCCL say that another rank has gone.
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|ncclRemoteError")
_pools: dict[tuple[int, bool, int], Pool] = {}  # by size, use of CUDA, and the process that owns it


def run_on_workers(calls: Sequence[Call], timeout: float, *, on_cuda: bool) -> list[Reply | None]:
    """One call for each rank. None stands for a rank that was ended because another had failed."""
    __tracebackhide__ = True
    data = list(map(packed, calls))
    key, is_reusable = (len(calls), on_cuda, os.getpid()), False
    if key in _pools and not _pools[key].is_alive():
        _pools.pop(key).stop()
    try:
        if key not in _pools:
            _pools[key] = Pool()
            _pools[key].start(len(calls), on_cuda=on_cuda)
        replies = _pools[key].run(distributed.dumps(Surroundings.current(on_cuda=on_cuda)), data, timeout)
        # Ranks that have made different numbers of collective calls would pair them wrongly in the next call.
        progress = {reply and reply.progress for reply in replies}
        is_reusable = len(progress) == 1 and None not in progress
    finally:
        if not is_reusable and key in _pools:
            _pools.pop(key).stop()
    for reply in filter(None, replies):
        scope.current.add_findings(reply.findings)
    if replies[0] and replies[0].randomness:
        replies[0].randomness.restore()
    # The ranks have applied the caller's filters.
    for text, category, file, line in dict.fromkeys(x for reply in filter(None, replies) for x in reply.warnings):
        warnings.showwarning(category(text), category, file, line)
    return replies


@atexit.register
def stop_workers() -> None:
    for key in [key for key in _pools if key[-1] == os.getpid()]:
        _pools.pop(key).stop()


class Pool:
    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="mlnumerics-ranks-"))
        self._workers: list[subprocess.Popen[bytes]] = []
        self._connections: list[multiprocessing.connection.Connection] = []

    def start(self, size: int, *, on_cuda: bool) -> None:
        __tracebackhide__ = True
        loopback = socket.if_indextoname(1)
        shared = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "PYTHONUNBUFFERED": "1"}
        shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "PYTHONPATH": os.pathsep.join(sys.path)}
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            self._connections.append(ours)
            arguments = theirs.fileno(), os.getpid(), self._folder, "cuda" if on_cuda else "cpu"
            with theirs, self._file("out", rank).open("ab") as out, self._file("err", rank).open("ab") as err:
                worker = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
                    env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C reaches the caller alone, which then ends the whole session
                )
            self._workers.append(worker)
        self._replies(_STARTING)

    def run(self, surroundings: bytes, calls: Sequence[bytes], timeout: float) -> list[Reply | None]:
        __tracebackhide__ = True
        for connection, call in zip(self._connections, calls, strict=True):
            connection.send_bytes(surroundings)
            connection.send_bytes(call)
        return self._replies(timeout)

    def is_alive(self) -> bool:
        return all(worker.poll() is None for worker in self._workers)

    def stop(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
        for worker, connection in zip(self._workers, self._connections, strict=False):
            worker.wait()
            connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _replies(self, timeout: float) -> list[Reply | None]:
        __tracebackhide__ = True
        replies: dict[int, Reply] = {}
        deadline, has_failed = time.monotonic() + timeout, False
        ended: set[int] = set()
        try:
            while waiting := [x for rank, x in enumerate(self._connections) if rank not in replies]:
                ready = wait(waiting, min(_GRACE, max(deadline - time.monotonic(), 0)))
                for rank in (rank for rank, x in enumerate(self._connections) if x in ready):
                    if reply := self._receive(rank):
                        if ended and reply.failure and _LOST_PEER.search(reply.failure.message):
                            reply = Reply(failure=replies[min(ended)].failure)
                        replies[rank] = reply
                        if reply.failure and not reply.failure.is_excused and not has_failed:
                            deadline, has_failed = time.monotonic() + _GRACE, True
                # After a skip the others may yet fail, so they go on. Its end frees any that wait for it.
                for rank in [] if ready else [rank for rank, reply in replies.items() if reply.failure]:
                    self._workers[rank].kill()
                    replies[rank].progress = None
                    ended.add(rank)
                # A process that it has started may still hold a dead worker's connection open.
                for rank, worker in enumerate(self._workers):
                    if rank not in ended and worker.poll() is not None:
                        raise self._crash(rank)
                if time.monotonic() >= deadline and len(replies) < len(self._workers):
                    if has_failed:
                        break
                    raise self._hang(timeout, set(replies))
        finally:
            self._show_output()
        return [replies.get(rank) for rank in range(len(self._workers))]

    def _receive(self, rank: int) -> Reply | None:
        """None for a question, which is answered."""
        __tracebackhide__ = True
        try:
            data = self._connections[rank].recv_bytes()
        except (EOFError, ConnectionError):
            raise self._crash(rank) from None
        message: Reply | Question = distributed.loads(data)
        if isinstance(message, Reply):
            return message
        try:
            answer = Reply(message.call.function(*message.call.args, **message.call.kwargs))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest's skip and fail are no Exceptions
            answer = Reply(failure=Failure.of(error))
        self._connections[rank].send_bytes(distributed.dumps(answer))
        return None

    def _crash(self, rank: int) -> RuntimeError:
        status = self._workers[rank].wait()
        cause = f" ({signal.Signals(-status).name})" if -status in set(signal.Signals) else ""
        line = f", at {found}" if (found := self._line(rank)) else ""
        return RuntimeError(f"rank {rank} of {len(self._workers)} crashed with exit status {status}{cause}{line}")

    def _hang(self, timeout: float, finished: set[int]) -> TimeoutError:
        for worker in self._workers:
            worker.send_signal(signal.SIGUSR1)
        time.sleep(_GRACE)
        places = (
            "has finished" if rank in finished else f"is at {self._line(rank) or 'an unknown line'}"
            for rank in range(len(self._workers))
        )
        lines = "".join(f"\n  rank {rank} {place}" for rank, place in enumerate(places))
        return TimeoutError(
            f"the ranks did not finish within {timeout:g} s. Do all make the same collective calls?{lines}"
        )

    def _line(self, rank: int) -> str | None:
        """The innermost of the user's in the main thread, which the stack dump lists last."""
        dump = file.read_text(errors="replace") if (file := self._file("stack", rank)).exists() else ""
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump.rpartition("(most recent call first)")[2])
        users = (frame for frame in frames if is_users(frame[0]) and frame[0] != "<string>")
        return next((f"{file}:{line}, in {name}" for file, line, name in users), None)

    def _show_output(self) -> None:
        for rank in range(len(self._workers)):
            for name, stream in (("out", sys.stdout), ("err", sys.stderr)):
                if (file := self._file(name, rank)).exists() and (text := file.read_text(errors="replace")):
                    os.truncate(file, 0)
                    stream.write("".join(f"[rank {rank}] {line}\n" for line in text.splitlines()))

    def _file(self, kind: str, rank: int) -> Path:
        return self._folder / f"{kind}-{rank}"
