"""What a backend provides to record the operators of a run once, and to replay them in float64."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.blocks import SAMPLE
from .._core.dtypes import Array, DType
from .protocols import Flat
from .rounding import Rounding


class Gap(enum.IntEnum):
    """Why a replay does not show all that a function computes. A later member is the graver."""

    PYTHON = 1  # a value that depends on an input has reached Python, where it may have chosen a branch or a shape
    KERNEL = 2  # something computed out of sight, or in a way that holds only for its own dtype


class Fingerprint(NamedTuple):
    """Tells whether two records have the same constant."""

    dtype: str
    digest: object


class Record(ABC):
    """A replay runs none of the user's code. So it takes the same branches, ends, and has the same random draws."""

    results: list[Any]  # of the real run
    gap: Gap | None = None  # if there is one, what could not be seen is replayed as the data that it was
    dtypes: set[DType]  # those of the results that depend on an input
    largest_array: int  # the number of elements in the largest of those results
    lines: list[str | None]  # the user's lines that made floating results, in the order of their first use

    @abstractmethod
    def replay(self, wanted: Sequence[int], rounding: Rounding | None = None) -> list[Any]:
        """Some of the results, computed in float64. A cast does nothing, unless it is to fewer than 16 bits."""

    @abstractmethod
    def replay_on(self, wanted: Sequence[int], values: Mapping[int, Array]) -> list[Any]:
        """As `replay`, with other float64 values for some of the recorded arrays, by their positions."""

    @abstractmethod
    def repeat(self) -> list[Any]:
        """All results, computed in the recorded dtypes. They differ from the real ones if the record lacks a write."""

    @abstractmethod
    def constants(self) -> set[Fingerprint | None]:
        """The fingerprints of the floating arrays that are neither inputs nor computed."""


# From a function and its arrays to the record of one call, if it can have one. The third argument has None for each
# array that is an input, and for a buffer the dtype that it had before any widening.
Recorder: TypeAlias = Callable[[Flat, Sequence[Any], Sequence[DType | None]], Record | None]


def fingerprint(values: Array) -> Fingerprint | None:
    """It is the same for a transposed copy. Whole numbers, as in a mask, were not rounded, and have none."""
    if all((part == np.round(part)).all() for part in (values.reshape(-1)[:SAMPLE], values)):
        return None
    words = np.ascontiguousarray(values).reshape(-1).view(np.uint16)
    squares = np.einsum("i,i", words, words, dtype=np.uint64)
    return Fingerprint(values.dtype.name, (words.size, int(words.sum(dtype=np.uint64)), int(squares)))
