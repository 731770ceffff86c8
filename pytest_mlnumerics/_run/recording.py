"""Records a run, makes sure that the record shows what the run did, and reads its replays as results."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._backends import NUMPY, owner
from .._backends.records import Gap, Record
from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT64, as_dtype, widen
from .._core.exceptions import Unsupported, attempt
from .._core.keys import Key, Kind
from .elements import has_equal_values, largest_distance, same_bits
from .leaves import Leaf
from .reading import as_wanted, source_of
from .runner import record, vector_values
from .runs import Run

# Sums by atomics come out differently each time. One such run may lie this many times further off than another.
SCATTER_FACTOR = 4


@dataclass(frozen=True, eq=False)
class Recording:
    run: Run
    asked: frozenset[Key]  # the results that it was made for
    record: Record | None  # None if the run cannot be recorded, or if its record lacks a write
    produced: Sequence[Key]  # the key of each of the record's results
    real: Mapping[Key, Leaf]  # what the recorded run gave
    scatter: Mapping[Key, float]  # for each result that differs from run to run, by how much

    @property
    def gap(self) -> Gap | None:
        return self.record.gap if self.record else Gap.KERNEL

    def reproduces(self, key: Key, result: Leaf) -> bool:
        """A compiled function is recorded as its eager code, which says nothing of what the compiler made of it."""
        return key in self.real and _agree(self.real[key], result, self.scatter.get(key, 0.0))

    def replay(self, keys: Collection[Key], rounding: Rounding | None = None) -> dict[Key, Leaf]:
        assert self.record is not None
        wanted = self._positions_of(keys)
        return _read(self.run, [self.produced[index] for index in wanted], self.record.replay(wanted, rounding), keys)

    def replay_as(self, run: Run, keys: Collection[Key]) -> dict[Key, Leaf]:
        """With the checked inputs of another run of the same program and, if it is in the same mode, its vectors."""
        assert self.record is not None
        program, wanted = self.run.program, self._positions_of(keys)
        values = {index: widen(run.values[index]) for index in program.checked} if run.values else {}
        if run.mode is self.run.mode:
            vectors = vector_values(run)
            values |= {index: widen(vector) for index, vector in enumerate(vectors, len(program.leaves))}
        return _read(self.run, [self.produced[index] for index in wanted], self.record.replay_on(wanted, values), keys)

    def _positions_of(self, keys: Collection[Key]) -> list[int]:
        sources = set(map(source_of, keys))
        return [index for index, key in enumerate(self.produced) if key in sources]


def make_recording(run: Run, keys: Collection[Key]) -> Recording:
    """It has no record if anything raises."""
    __tracebackhide__ = True
    found = attempt(_verified, run, frozenset(keys))
    return Recording(run, frozenset(keys), None, (), {}, {}) if isinstance(found, Unsupported) else found


def unverified_record(run: Run) -> Record | None:
    """It shows a run's dtypes and any gap, and is not for replays."""
    __tracebackhide__ = True
    found = attempt(record, run, [Key(Kind.GRADIENT, leaf.name) for leaf in run.program.inputs if leaf.checked])
    return None if isinstance(found, Unsupported) else found[0]


def _verified(run: Run, keys: frozenset[Key]) -> Recording:
    """A kernel may write to any tensor without calling an operator. Then the record gives other results."""
    __tracebackhide__ = True
    made, produced = record(run, keys)
    if made is None:
        return Recording(run, keys, None, (), {}, {})
    real = _read(run, produced, made.results, keys)
    repeated = _read(run, produced, made.repeat(), keys)
    scatter = {}
    if differing := [key for key in real if not _agree(repeated[key], real[key], 0.0)]:
        again = _read(run, produced, made.repeat(), keys)
        scatter = {key: SCATTER_FACTOR * largest_distance(again[key], repeated[key]) for key in differing}
    is_whole = all(_agree(repeated[key], real[key], scatter[key]) for key in differing)
    return Recording(run, keys, made if is_whole else None, produced, real, scatter)


def _agree(first: Leaf, second: Leaf, scatter: float) -> bool:
    if first.shape != second.shape:
        return False
    if same_bits(first, second) or has_equal_values(first, second):
        return True
    return bool(scatter) and largest_distance(first, second) <= scatter


def _read(run: Run, produced: Iterable[Key], arrays: Iterable[Any], keys: Collection[Key]) -> dict[Key, Leaf]:
    return as_wanted(run, {key: _leaf(key.name, array) for key, array in zip(produced, arrays, strict=True)}, keys)


def _leaf(name: str, array: Any) -> Leaf:
    """Nothing writes to a replay's result, so it needs no copy. A model's gradients in float64 are large."""
    backend = owner(array) or NUMPY
    dtype, device = backend.describe(array)
    if dtype is not FLOAT64 or backend.stays_on_device(array):
        return Leaf.of_result(name, array)
    values = backend.to_numpy(array)
    leaf = Leaf(name, values, as_dtype(values.dtype), backend, device)
    return leaf if values.flags.c_contiguous else replace(leaf, data=values.copy())
