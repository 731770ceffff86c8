"""What a backend provides to watch a run: a guard on its memory, and a trace of its operations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from .._core.dtypes import Array
from .protocols import Flat


class Fills(NamedTuple):
    """The bytes that a guard writes."""

    empty: int  # into memory that is allocated and not initialised
    fence: int  # around each tensor


class Misuse(NamedTuple):
    clause: str  # of the contract: "bounds" or "races"
    text: str


class Guard:
    """Watches how a framework's memory is used. This base class sees nothing."""

    sees_memory = False
    saw_draws = False  # also from a generator of the function's own
    saw_seed = False  # a draw from which a kernel may make its own
    saw_kernel = False  # one that ran under Triton's interpreter
    blind: Sequence[str] = ()  # why it could not do all of its work

    def __init__(self, fills: Fills | None, *, of_a_test: bool = False, finds_races: bool = False) -> None:
        """With no `fills` it makes no fences, but still checks the accesses of an interpreted kernel.

        In a check it fences every result of an operator, and makes random draws independent of the layout. The guard
        `of_a_test` fences only what is allocated, filled or copied, and changes no draw.
        """

    def watching(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def adopt(self, array: Any, name: str) -> None:
        """Put fences around an array that exists already."""

    def faults(self) -> list[Misuse]:
        """The stray accesses and the races since it was last asked."""
        return []

    def saw(self, array: Any) -> bool:
        """Whether `array` was allocated in its sight."""
        return True


class Site(NamedTuple):
    line: str | None  # the user's
    layer: str = ""


class Operation(NamedTuple):
    """One whose result holds a NaN or an infinity."""

    number: int  # in the order of execution
    name: str
    site: Site
    operands: Sequence[Any]
    result: Array
    within: str | None = None  # the framework's function, or the forward operator, of which it is a step
    forward_values: Array | None = None  # what that forward operator was given
    is_opaque: bool = False


Origins: TypeAlias = frozenset[int]  # the numbers of the operations at which an array's bad values may have begun
# From an operation and its operands' origins to those of its result, and whether to make that finite.
Observer: TypeAlias = Callable[[Operation, Origins], tuple[Origins, bool]]
# From a function, its inputs, their origins, an observer and the names of layers by id, to each result and its origins.
Trace: TypeAlias = Callable[
    [Flat, Sequence[Any], Sequence[Origins], Observer, Mapping[int, str]], Sequence[tuple[Any, Origins]]
]
