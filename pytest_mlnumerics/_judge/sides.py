"""One side of a pair: its real results, and the records from which they can be replayed."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace

from .._backends.records import Fingerprint, Gap, Record
from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT64, DType, coarser
from .._core.exceptions import Unsupported, attempt
from .._core.keys import Key
from .._run.elements import scaled
from .._run.leaves import Leaf
from .._run.recording import Recording, make_recording
from .._run.runs import Mode, Results, Run


class Side:
    """It calls the function to record it when it is first asked anything."""

    def __init__(self, results: Results, keys: Collection[Key], loss_scale: float = 1.0) -> None:
        self.results = results
        self._keys, self._loss_scale = keys, loss_scale
        self._replayed: dict[Key, Leaf] = {}
        self._unreplayable: set[Key] = set()

    def record(self) -> None:
        """Now, and not only if it is asked."""
        _ = self._recordings

    def gap(self, key: Key) -> Gap | None:
        """None if a replay shows all that went into this result."""
        recording = self._recordings[key]
        return recording.gap if key in self._reproduced and key not in self._unreplayable else Gap.KERNEL

    def may_vary(self, key: Key) -> bool:
        """Whether this result may differ from run to run. A record that repeats it bit for bit rules that out."""
        return self.gap(key) is not None or bool(self._recordings[key].scatter.get(key))

    def has_record(self, key: Key) -> bool:
        recording = self._recordings[key]
        return recording.record is not None and key in recording.real and key not in self._unreplayable

    def exact(self, keys: Collection[Key]) -> dict[Key, Leaf]:
        """The results of `keys` that have a complete record, in float64."""
        replayed = self.without_noise([key for key in keys if self.gap(key) is None])
        return {key: leaf for key, leaf in replayed.items() if self.gap(key) is None}  # a replay may have found one

    def without_noise(self, keys: Collection[Key]) -> dict[Key, Leaf]:
        """The results of `keys` that have any record, in float64."""
        missing = [key for key in keys if key not in self._replayed and self.has_record(key)]
        for recording, group in self._grouped(missing):
            found = attempt(recording.replay, group)
            if isinstance(found, Unsupported):
                self._unreplayable.update(group)
            else:
                self._replayed |= self._unscaled(found)
        return {key: self._replayed[key] for key in keys if key in self._replayed}

    def recorded(self, keys: Collection[Key]) -> dict[Key, Leaf]:
        """The results of `keys` that have any record, as the recorded run gave them."""
        return self._unscaled({key: self._recordings[key].real[key] for key in keys if self.has_record(key)})

    def rounded(self, keys: Collection[Key], rounding: Rounding) -> dict[Key, Leaf]:
        """A replay with noise. It raises if an operator declines the values that it gets."""
        leaves: dict[Key, Leaf] = {}
        for recording, group in self._grouped(keys):
            leaves |= recording.replay(group, rounding)
        return self._unscaled(leaves)

    def replayed_as(self, run: Run, keys: Collection[Key]) -> dict[Key, Leaf]:
        """A replay on the values of another run. The results of `keys` must have complete records."""
        leaves: dict[Key, Leaf] = {}
        for recording, group in self._grouped(keys):
            leaves |= recording.replay_as(run, group)
        return leaves

    def lines(self, key: Key) -> list[str | None]:
        record = self._recordings[key].record
        return record.lines if record else []

    @property
    def dtypes(self) -> set[DType]:
        """Those in which the function is seen to compute on its inputs."""
        return {dtype for record in self._records for dtype in record.dtypes}

    @property
    def coarsest(self) -> DType:
        """float8 is only stored, and computed with in 16 bits."""
        return functools.reduce(coarser, (dtype for dtype in self.dtypes if not dtype.is_narrow), FLOAT64)

    @property
    def largest_array(self) -> int:
        return max((record.largest_array for record in self._records), default=0)

    @property
    def constants(self) -> frozenset[Fingerprint | None]:
        return frozenset(fingerprint for record in self._records for fingerprint in record.constants())

    @property
    def _records(self) -> list[Record]:
        return [recording.record for recording, _ in self._grouped(self._keys) if recording.record]

    def _grouped(self, keys: Collection[Key]) -> list[tuple[Recording, list[Key]]]:
        groups: dict[Recording, list[Key]] = {}
        for key in keys:
            groups.setdefault(self._recordings[key], []).append(key)
        return list(groups.items())

    @functools.cached_property
    def _recordings(self) -> dict[Key, Recording]:
        """The outputs are those of a plain call, which a differentiated one usually repeats."""
        __tracebackhide__ = True
        run, recordings = self.results.run, {}
        if run.is_differentiated:
            mode = run.mode if any(key.is_derivative for key in self._keys) else Mode.TRACKED
            recording = self._recording(mode, self._keys)
            recordings = {key: recording for key in self._keys if key.is_derivative or self._is_in(recording, key)}
        if others := [key for key in self._keys if key not in recordings]:
            recordings |= dict.fromkeys(others, self._recording(Mode.CALL, others))
        return recordings

    @functools.cached_property
    def _reproduced(self) -> set[Key]:
        return {key for key, recording in self._recordings.items() if self._is_in(recording, key)}

    def _recording(self, mode: Mode, keys: Collection[Key]) -> Recording:
        __tracebackhide__ = True
        run, made = self.results.run, self.results.recordings
        if (run, mode) not in made or not made[run, mode].asked.issuperset(keys):
            vectors = {} if mode in (Mode.CALL, Mode.TRACKED) else run.vectors
            made[run, mode] = make_recording(replace(run, mode=mode, vectors=vectors), keys)
        return made[run, mode]

    def _is_in(self, recording: Recording, key: Key) -> bool:
        return recording.reproduces(key, scaled(self.results[key], self._loss_scale if key.is_derivative else 1))

    def _unscaled(self, leaves: Mapping[Key, Leaf]) -> dict[Key, Leaf]:
        return {key: scaled(leaf, 1 / self._loss_scale if key.is_derivative else 1) for key, leaf in leaves.items()}
