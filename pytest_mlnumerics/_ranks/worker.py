"""The program of a worker process. It watches its caller before it imports anything slow."""

from __future__ import annotations

import faulthandler
import os
import shutil
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import NoReturn

_POLL = 0.2  # seconds


def main(descriptor: str, caller: str, folder: str, device: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    threading.Thread(target=_end_with, args=(int(caller), folder), daemon=True).start()
    with open(os.path.join(folder, f"stack-{rank}"), "a") as stack:
        # Both write from a signal handler, and so work in the middle of a collective or a kernel.
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stack)
        from .serving import serve

        try:
            serve(Connection(int(descriptor)), os.path.join(folder, "store"), rank, size, on_cuda=device == "cuda")
        except (EOFError, ConnectionError):
            _end(folder)


def _end_with(caller: int, folder: str) -> None:
    """A caller that is killed cannot end its workers."""
    while os.getppid() == caller:
        time.sleep(_POLL)
    _end(folder)


def _end(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # with whatever the user's function has started
    sys.exit()
