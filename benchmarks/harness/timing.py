"""Measures time and memory. Ours and the peer take turns, and each keeps its best time."""

import contextlib
import ctypes
import math
import re
import timeit
from pathlib import Path


def best_times(*calls, rounds=3, number=1):
    times = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(rounds + 1)]
    return [min(column) for column in zip(*times[1:], strict=True)]


def extra_bytes(call):
    """The rise of the process's peak during one call, which only Linux lets a process reset."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        call()
        return math.nan
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def duration(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"


def megabytes(count):
    return f"{count / 1e6:,.0f} MB"


def failing(check):
    def fails(*args):
        with contextlib.suppress(AssertionError):
            check(*args)
            raise SystemExit("this check should have failed")

    return fails
