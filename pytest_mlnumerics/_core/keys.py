"""Names an array of a run. Checks decide by these keys, and only reports turn them into words."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    OUTPUT = enum.auto()
    WRITTEN = enum.auto()  # an argument, a parameter or a buffer, as the call left it
    CHANGE = enum.auto()  # what the call added to that array
    GRADIENT = enum.auto()
    TANGENT = enum.auto()
    ARGUMENT = enum.auto()
    COTANGENT = enum.auto()  # the incoming gradient of an output


class Key(NamedTuple):
    kind: Kind
    name: str  # the path of an output or an input, such as "args[0].weight"

    @property
    def is_derivative(self) -> bool:
        return self.kind in (Kind.GRADIENT, Kind.TANGENT)
