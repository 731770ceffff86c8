"""Watches how a run uses memory, for `check_contract`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from .. import _backends
from .._backends.watching import Fills, Guard
from .._core.exceptions import call_user
from .._core.keys import Key, Kind
from .._report.words.contract import Broken, Gap
from .elements import difference
from .leaves import Leaf
from .program import Bound, Program
from .runs import MemoryFault, MemoryLog, Run

CLEAN = Fills(0, 0)


class Guarding(NamedTuple):
    """How a run is to be guarded."""

    mutates: frozenset[str]  # the arguments that the function is meant to write
    fills: Fills | None = CLEAN  # None makes no fences
    finds_races: bool = False


class MemoryWatch:
    """Follows one forward pass and its backward passes under a guard."""

    def __init__(self, guard: Guard, run: Run, mutates: frozenset[str]) -> None:
        self._guard = guard
        self._run = run
        self._mutates = mutates
        self._arguments: dict[str, Any] = {}
        self.log = MemoryLog()
        # The arrays themselves, and not copies, so that a later call which overwrites them can be noticed.
        self.returned: dict[Key, Any] = {}
        self.gradients: dict[Key, Any] = {}

    @property
    def program(self) -> Program:
        """The run's program, with hooks that show its arguments and its outputs to this watch."""
        return replace(self._run.program, region=self._adopt_arguments, select=self._note_outputs)

    def after_forward(self) -> dict[Key, Leaf]:
        """Look for faults. Return the results that a differentiated run lacks: integer outputs and meant writes."""
        self._look(self.returned, is_backward=False)
        written = {Key(Kind.WRITTEN, name): x for name, x in self._arguments.items() if name in self._mutates}
        return {key: Leaf.of_result(key.name, array) for key, array in (self.returned | written).items()}

    def before_backward(self, incoming: Mapping[str, Any]) -> None:
        for name, array in incoming.items():
            self._guard.adopt(array, f"the incoming gradient for {name}")

    def after_backward(self, incoming: Mapping[str, Any], cotangents: Mapping[str, Leaf]) -> None:
        self._look(self.gradients, is_backward=True)
        if self._run.program.arrays.has_layouts:
            for name, array in incoming.items():
                self._require_unchanged(Key(Kind.COTANGENT, name), array, cotangents[name], is_backward=True)

    def _adopt_arguments(self, program: Program, bound: Bound) -> AbstractContextManager[None]:
        if program.arrays.has_layouts:
            self._arguments = bound.arrays()
        for name, array in self._arguments.items():
            self._guard.adopt(array, name)
        return contextlib.nullcontext()

    def _note_outputs(self, tree: Any) -> Any:
        program = self._run.program
        if program.select:
            tree = call_user(program.select, tree)
        if program.arrays.has_layouts or not self._run.is_differentiated:  # JAX's are traced, and have no values
            self.returned = {Key(Kind.OUTPUT, name): array for name, array in program.named(tree).items()}
        return tree

    def _look(self, produced: Mapping[Key, Any], *, is_backward: bool) -> None:
        guard, log = self._guard, self.log
        log.faults += _misuses(guard, is_backward=is_backward)
        log.gaps += [Gap.UNSEEN_ALLOCATION(key=key) for key, array in produced.items() if not guard.saw(array)]
        log.gaps += [Gap.BLIND(why=why) for why in guard.blind]
        log.saw_draws, log.saw_seed, log.saw_kernel = guard.saw_draws, guard.saw_seed, guard.saw_kernel

        before = {leaf.name: leaf for leaf in self._run.program.leaves}
        for name, array in self._arguments.items():
            if name in before and name not in self._mutates and before[name].role != "buffer":
                self._require_unchanged(Key(Kind.ARGUMENT, name), array, before[name], is_backward=is_backward)

    def _require_unchanged(self, key: Key, array: Any, before: Leaf, *, is_backward: bool) -> None:
        if change := difference(key, Leaf.of_result(key.name, array), before):
            self.log.faults.append(MemoryFault("inputs", is_backward, change))


@contextlib.contextmanager
def guarded_region(log: MemoryLog, program: Program, bound: Bound) -> Iterator[None]:
    """Around the caller's own call, in which a stray store could end the process as in any other."""
    guard = _backends.guard(program.framework)(CLEAN)
    with guard.watching():
        for name, array in bound.arrays().items():
            guard.adopt(array, name)
        yield
    log.faults += _misuses(guard, is_backward=False)


def _misuses(guard: Guard, *, is_backward: bool) -> list[MemoryFault]:
    return [MemoryFault(clause, is_backward, Broken.MISUSE(text=text)) for clause, text in guard.faults()]
