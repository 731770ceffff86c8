"""A run as data: how a program is to be run, and what came of it. `runner.py` gets from the one to the other."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .._backends.protocols import Randomness
from .._core.dtypes import Array, DType
from .._core.keys import Key, Kind
from .._core.messages import Message
from .leaves import Leaf
from .program import Program

if TYPE_CHECKING:
    from .recording import Recording


class Mode(enum.Enum):
    AS_GIVEN = "as given"  # the caller's own call, on arrays that the function cannot tell from theirs
    CALL = "call"  # in the caller's grad mode, on new arrays
    TRACKED = "tracked"  # the forward pass of a derivative, without the derivative
    REVERSE = "rev"
    FORWARD = "fwd"


@dataclass(frozen=True, eq=False)
class Run:
    program: Program
    dtype: DType | None = None  # to which the floating inputs are widened
    mode: Mode = Mode.CALL
    # In reverse mode the cotangents, by output. In forward mode the tangents, by input. A missing one is zero.
    vectors: Mapping[str, Leaf] = field(default_factory=dict)
    values: Sequence[Array] | None = None  # in place of those of the floating inputs
    picks: Mapping[Key, Array] = field(
        default_factory=dict
    )  # for a result of which only some entries count, their mask

    stores_outputs_in: DType | None = None  # for a widened run, whose backward pass then reads them as a real one does

    @property
    def is_differentiated(self) -> bool:
        return self.mode not in (Mode.AS_GIVEN, Mode.CALL)

    @property
    def cotangents(self) -> Mapping[str, Leaf]:
        return self.vectors if self.mode is Mode.REVERSE else {}

    def with_cotangents(self, cotangents: Mapping[str, Leaf]) -> Run:
        return replace(self, mode=Mode.REVERSE, vectors=cotangents)

    def without_derivative(self) -> Run:
        return replace(self, mode=Mode.CALL, vectors={})


class MemoryFault(NamedTuple):
    clause: str  # of the contract: "bounds", "races" or "inputs"
    is_backward: bool
    problem: Message


@dataclass
class MemoryLog:
    """What a guard saw of a run."""

    faults: list[MemoryFault] = field(default_factory=list)
    gaps: list[Message] = field(default_factory=list)  # why it may have missed something
    saw_draws: bool = False
    saw_seed: bool = False  # a draw from which a kernel may seed a generator of its own
    saw_kernel: bool = False  # one that ran under Triton's interpreter


@dataclass(frozen=True, eq=False)
class Results(Mapping[Key, Leaf]):
    """The arrays that a run gave, and what else it did."""

    run: Run
    leaves: Mapping[Key, Leaf]
    tree: Any = None  # what a plain call returned
    drew: tuple[Randomness, ...] = ()  # the global generators that a plain call moved
    differentiable: frozenset[str] = frozenset()  # the outputs that have a gradient
    unconnected: frozenset[str] = frozenset()  # the inputs to which no path leads, as far as the framework tells
    overwritten: frozenset[str] = frozenset()  # the inputs that a differentiated run wrote, if that was asked
    memory: MemoryLog = field(default_factory=MemoryLog)
    # The records that comparisons have made, by run and mode. A check may compare the same results several times.
    recordings: dict[tuple[Run, Mode], Recording] = field(default_factory=dict)

    def __getitem__(self, key: Key) -> Leaf:
        return self.leaves[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.leaves)

    def __len__(self) -> int:
        return len(self.leaves)

    def of_kind(self, kind: Kind) -> dict[str, Leaf]:
        return {key.name: leaf for key, leaf in self.leaves.items() if key.kind is kind}

    @property
    def outputs(self) -> dict[str, Leaf]:
        return self.of_kind(Kind.OUTPUT)

    @property
    def floating_outputs(self) -> dict[str, Leaf]:
        return {name: leaf for name, leaf in self.outputs.items() if leaf.dtype.inexact}

    @property
    def written(self) -> dict[str, Leaf]:
        return self.of_kind(Kind.WRITTEN)

    @property
    def derivatives(self) -> dict[Key, Leaf]:
        return {key: leaf for key, leaf in self.leaves.items() if key.is_derivative}

    def holding(self, leaves: Mapping[Key, Leaf]) -> Results:
        """The same run with other arrays, such as some of its own."""
        return replace(self, leaves=leaves, tree=None)


def keyed(kind: Kind, leaves: Mapping[str, Leaf]) -> dict[Key, Leaf]:
    return {Key(kind, name): leaf for name, leaf in leaves.items()}
