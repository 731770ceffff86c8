"""Finds races between the programs of one launch, in the log of their accesses.

Two programs may touch one address if both only read, both are atomic, both store the same value, or they are ordered:
the first released an address after its access, and the second acquired that address before its own.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ...._core.dtypes import Array

ProgramId: TypeAlias = tuple[int, int, int]


@dataclass(slots=True)
class Access:
    """One load, store or atomic. Its place in the launch's log is its time."""

    program: ProgramId
    line: str
    addresses: Array  # of the lanes that the mask leaves
    width: int  # in bytes
    writes: bool
    is_atomic: bool
    values: Array | None = None  # the bytes of a plain store
    releases: bool = False
    acquires: bool = False
    tested_at: int | None = None  # when its program first acted on the result of an atomic

    @property
    def kind(self) -> str:
        return "atomic" if self.is_atomic else "store" if self.writes else "load"


class Race(NamedTuple):
    first: Access
    second: Access
    address: int


class _Touches(NamedTuple):
    """Each entry says that an access has touched an address. They are sorted by address, and then by time."""

    addresses: Array
    times: Array
    values: Array


def first_race(log: Sequence[Access]) -> Race | None:
    if not log or log[0].program == log[-1].program or not any(access.writes for access in log):
        return None
    touches = _touches(log)
    order = _Order(log)
    for start, end in _histories(log, touches):
        if times := _unordered_pair(log, order, touches.times[start:end].tolist(), touches.values[start:end].tolist()):
            return Race(log[times[0]], log[times[1]], int(touches.addresses[start]))
    return None


def _touches(log: Sequence[Access]) -> _Touches:
    """Of the accesses that reach into memory which the launch writes. Most loads do not."""
    lows = np.array([access.addresses.min() for access in log])
    highs = np.array([access.addresses.max() + access.width for access in log])
    writes = np.array([access.writes for access in log])
    begun = np.searchsorted(np.sort(lows[writes]), highs)
    ended = np.searchsorted(np.sort(highs[writes]), lows, "right")
    times = np.flatnonzero(begun > ended).tolist()

    unit = min(log[time].width for time in times)  # a wider element counts as several
    addresses, values = [], []
    for access in (log[time] for time in times):
        parts = access.addresses if access.width == unit else access.addresses[:, None] + range(0, access.width, unit)
        addresses.append(parts.reshape(-1))
        values.append(np.zeros(parts.size, f"u{unit}") if access.values is None else access.values.view(f"u{unit}"))
    joined = np.concatenate(addresses)
    order = joined.argsort(kind="stable")
    return _Touches(joined[order], np.repeat(times, list(map(len, addresses)))[order], np.concatenate(values)[order])


def _histories(log: Sequence[Access], touches: _Touches) -> Iterator[tuple[int, int]]:
    """The stretch of `touches` for each address at which two programs may conflict.

    The elements of a tile have the same history, so one of them stands for all.
    """
    addresses, times, values = touches
    starts = np.flatnonzero(np.diff(addresses, prepend=-1))
    ends = np.append(starts[1:], len(addresses))
    programs = np.cumsum([0, *(log[time].program != log[time - 1].program for time in range(1, len(log)))])
    suspect = programs[times[starts]] != programs[times[ends - 1]]
    if not suspect.any():
        return
    writes, is_plain = np.array([(access.writes, not access.is_atomic) for access in log]).T
    suspect &= np.logical_or.reduceat(writes[times], starts) & np.logical_or.reduceat(is_plain[times], starts)

    stores = np.flatnonzero((writes & is_plain)[times])
    changes_value = np.zeros(len(times), np.intp)
    changes_value[stores[1:]] = (values[stores[1:]] != values[stores[:-1]]) & (np.diff(addresses[stores]) == 0)
    marks = np.random.default_rng(0).integers(1 << 62, size=(len(log), 2))
    signatures = np.add.reduceat(marks[times, changes_value], starts)
    for index in np.flatnonzero(suspect)[np.sort(np.unique(signatures[suspect], return_index=True)[1])]:
        yield starts[index], ends[index]


def _unordered_pair(
    log: Sequence[Access], order: _Order, times: Sequence[int], values: Sequence[int]
) -> tuple[int, int] | None:
    """The times of the first two accesses to one address that race."""
    # Those that a later access must still be compared with, by what they do.
    earlier: dict[tuple[bool, bool, int], list[int]] = defaultdict(list)
    for time, value in zip(times, values, strict=True):
        access = log[time]
        does = (access.writes, access.is_atomic, value)
        for other in list(earlier):
            writes, is_atomic, _ = other
            if other == does or not (writes or access.writes) or (is_atomic and access.is_atomic):
                continue
            for before in earlier[other]:
                if not order.holds(before, time):
                    return before, time
            if access.kind == "store":  # what is ordered after this store is ordered after those too
                del earlier[other]
        earlier[does].append(time)
    return None


class _Order:
    """Which accesses the locks, flags and counters of a launch put in order."""

    def __init__(self, log: Sequence[Access]) -> None:
        self._log = log
        self._acquired: dict[ProgramId, list[int]] = defaultdict(list)
        self._released: dict[int, list[int]] = {}  # by address
        self._last_release: dict[tuple[int, ProgramId], int] = {}
        for time, access in enumerate(log):
            if access.acquires and access.tested_at is not None:
                self._acquired[access.program].append(time)
                self._released |= {address: [] for address in access.addresses.tolist()}

        acquired = np.array(list(self._released))
        for time, access in enumerate(log if self._released else ()):
            for address in np.intersect1d(access.addresses, acquired).tolist() if access.releases else ():
                self._released[address].append(time)
                self._last_release[address, access.program] = time

    def holds(self, first: int, second: int) -> bool:
        """It searches back from the second access, since the order may pass through other programs."""
        program = self._log[first].program
        if program == self._log[second].program:
            return True
        pending, followed = [second], dict[int, int]()
        while pending:
            time = pending.pop()
            acquired = list(self._acquired_before(time))
            if any(self._last_release.get((address, program), -1) >= first for address, _ in acquired):
                return True
            for address, when in acquired:
                releases = self._released[address]
                start = followed.get(address, bisect.bisect(releases, first))
                followed[address] = end = max(bisect.bisect_left(releases, when), start)
                pending += releases[start:end]
        return False

    def _acquired_before(self, time: int) -> Iterator[tuple[int, int]]:
        """Each address that the program of an access had acquired by then, and when."""
        for when in self._acquired[self._log[time].program]:
            atomic = self._log[when]
            if atomic.tested_at is not None and atomic.tested_at <= time:
                yield from ((address, when) for address in atomic.addresses.tolist())
