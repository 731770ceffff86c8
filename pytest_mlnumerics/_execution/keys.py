"""What a result of a run is. Checks decide by these keys, and only reports turn them into words."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from .._core.dtypes import widen
from .leaves import Leaf


class Kind(enum.Enum):
    """Each with the way in which reports name it."""

    OUTPUT = "{}"
    WRITTEN = "{} after the call"
    CHANGE = "the change of {}"
    GRADIENT = "gradient of {}"
    TANGENT = "tangent of {}"


class Key(NamedTuple):
    kind: Kind
    name: str  # the path of an output or an input
    when: str = ""  # in which run, if another than the plain one gave other bits

    def __str__(self) -> str:
        return self.kind.value.format(self.name) + self.when

    @property
    def plain(self) -> Key:
        return Key(self.kind, self.name)

    @property
    def is_derivative(self) -> bool:
        return self.kind in (Kind.GRADIENT, Kind.TANGENT)


Results: TypeAlias = dict[Key, Leaf]


def keyed(kind: Kind, leaves: Mapping[str, Leaf], when: str = "") -> Results:
    return {Key(kind, name, when): leaf for name, leaf in leaves.items()}


def change(before: Leaf, after: Leaf) -> Leaf:
    """What a call added to an argument. An optimizer's step may be far under the tolerance of the weights."""
    difference = widen(before.dtype.store(after.values)) - widen(before.values)
    return replace(after, values=np.where(np.isfinite(difference), difference, 0))
