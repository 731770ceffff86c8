"""Runs a program under a guard, with its forward and its backward pass apart."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from ... import _backends
from ..._backends.watching import Fills, Guard
from ..._core.exceptions import call_user
from ..._execution.keys import Key, Kind, Results, keyed
from ..._execution.leaves import Leaf, differing_bits
from ..._execution.program import Bound, Program
from ..._execution.runs import Forward

INCOMING = "the incoming gradient for {}"
CLEAN = Fills(0, 0)


@dataclass(frozen=True)
class Case:
    """A program with a cotangent for each output. Without any, there is no backward pass."""

    program: Program
    cotangents: Mapping[str, Leaf]
    mutates: frozenset[str]

    @property
    def tensors(self) -> dict[str, Leaf]:
        """The arguments and the incoming gradients. A module's own arrays stay as they are."""
        passed = {place.key for place in self.program.places}
        leaves = zip(self.program.keys, self.program.leaves, strict=True)
        return {x.name: x for key, x in leaves if key in passed} | {
            INCOMING.format(n): u for n, u in self.cotangents.items()
        }

    def changed(self, changes: Mapping[str, Mapping[str, Any]]) -> Case:
        """With other fields for the leaves and the incoming gradients that are named."""

        def new(name: str, leaf: Leaf) -> Leaf:
            if name not in changes:
                return leaf
            repeats = leaf.layout and leaf.layout.repeats
            # Such a layout could not hold other values.
            dense: dict[str, Any] = {"layout": None} if repeats and "values" in changes[name] else {}
            return replace(leaf, original=None, **{**dense, **changes[name]})

        inputs, constants = (
            tuple(new(x.name, x) for x in part) for part in (self.program.inputs, self.program.constants)
        )
        cotangents = {name: new(INCOMING.format(name), u) for name, u in self.cotangents.items()}
        return replace(self, program=replace(self.program, inputs=inputs, constants=constants), cotangents=cotangents)


@dataclass
class Outcome:
    results: Results = field(default_factory=dict)
    faults: list[tuple[str, str, str]] = field(default_factory=list)  # each with its clause and its pass
    unseen: list[str] = field(default_factory=list)  # why the guard may have missed something
    has_gradients: bool = False
    drew: bool = False
    drew_seed: bool = False


class Trial:
    """One forward pass, made at once, whose backward pass may follow later."""

    def __init__(self, case: Case, guard: Guard, *, twice: bool = False) -> None:
        __tracebackhide__ = True
        self._case, self._guard, self.outcome = case, guard, Outcome()
        self._given: dict[str, Any] = {}
        self.returned: dict[Key, Any] = {}
        self.gradients: dict[Key, Any] = {}
        program = replace(case.program, region=self._adopting, select=self._noting)
        for state in program.randomness:
            state.rewind()
        if case.cotangents:
            self._forward = Forward(program, None, None, twice=twice)
            self.outcome.results |= keyed(Kind.OUTPUT, self._forward.outputs)
        else:
            program.invoke(program.bind(program.build(program.values, None, differentiated=False)))
        written = {Key(Kind.WRITTEN, name): x for name, x in self._given.items() if name in case.mutates}
        self.outcome.results |= {key: Leaf.of(key.name, x) for key, x in (self.returned | written).items()}
        self._look("forward", self.returned, {})

    def backward(self) -> Results:
        """Nothing, if an output's shape does not fit its cotangent. That shows in the outputs."""
        __tracebackhide__ = True
        case, program = self._case, self._case.program
        if not case.cotangents or any(
            y.values.shape != case.cotangents[n].values.shape for n, y in self._forward.outputs.items()
        ):
            return {}
        cotangents = dict(
            zip(map(INCOMING.format, self._forward.outputs), self._forward.incoming(case.cotangents), strict=True)
        )
        for name, array in cotangents.items():
            self._guard.adopt(array, name)
        with self._forward.naming(case.cotangents):
            gradients = self._forward.vjp(list(cotangents.values()))
            keys = (Key(Kind.GRADIENT, program.inputs[index].name) for index in program.checked)
            self.gradients = {key: g for key, g in zip(keys, gradients, strict=True) if g is not None}
            found = keyed(Kind.GRADIENT, self._forward.read(gradients).gradients)
        self._look("backward", self.gradients, cotangents)
        self.outcome.results |= found
        self.outcome.has_gradients = bool(self.gradients)
        return found

    def _adopting(self, program: Program, bound: Bound) -> AbstractContextManager[None]:
        self._given = bound.arrays() if program.arrays.has_layouts else {}
        for name, array in self._given.items():
            self._guard.adopt(array, name)
        return contextlib.nullcontext()

    def _noting(self, tree: Any) -> Any:
        program = self._case.program
        tree = call_user(program.select, tree) if program.select else tree
        if program.arrays.has_layouts or not self._case.cotangents:  # JAX's are traced, and have no values
            self.returned = {Key(Kind.OUTPUT, name): y for name, y in program.named(tree).items()}
        return tree

    def _look(self, which: str, produced: Mapping[Key, Any], cotangents: Mapping[str, Any]) -> None:
        outcome, case = self.outcome, self._case
        outcome.faults += [("bounds", which, fault) for fault in self._guard.faults()]
        outcome.unseen += [
            f"{name} was allocated out of its sight" for name, x in produced.items() if not self._guard.saw(x)
        ]
        before = {leaf.name: leaf for leaf in case.program.leaves} | case.tensors
        for name, array in {**self._given, **cotangents}.items() if case.program.arrays.has_layouts else ():
            is_kept = name in before and name not in case.mutates and before[name].role != "buffer"
            if is_kept and (change := differing_bits(Leaf.of(name, array), before[name])):
                outcome.faults.append(("inputs", which, change))


@contextlib.contextmanager
def guarded(case: Case, fills: Fills | None = CLEAN) -> Iterator[Guard]:
    guard = _backends.guard(case.program.framework)(fills)
    with case.program.running(differentiated=bool(case.cotangents)), guard.watching():
        yield guard


@contextlib.contextmanager
def guarding_call(outcome: Outcome, program: Program, bound: Bound) -> Iterator[None]:
    """Around the caller's own call, in which a stray store could end the process as in any other."""
    guard = _backends.guard(program.framework)(CLEAN)
    with guard.watching():
        for name, array in bound.arrays().items():
            guard.adopt(array, name)
        yield
    outcome.faults += [("bounds", "forward", fault) for fault in guard.faults()]


def run(case: Case, fills: Fills | None = CLEAN) -> Outcome:
    __tracebackhide__ = True
    with guarded(case, fills) as guard:
        trial = Trial(case, guard)
        trial.backward()
        trial.outcome.unseen += guard.blind
        trial.outcome.drew, trial.outcome.drew_seed = guard.saw_draws, guard.saw_seed
        return trial.outcome
