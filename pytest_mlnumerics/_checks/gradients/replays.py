"""Runs a function in a true float64, whatever it takes or casts to inside, by replaying its records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..._core.dtypes import FLOAT64, DType, as_dtype
from ..._core.keys import Kind
from ..._judge.sides import Side
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run


@dataclass(frozen=True)
class Replays:
    """A complete record for each mode."""

    sides: Mapping[Mode, Side]

    @classmethod
    def of(cls, runs: Mapping[Mode, Results]) -> Replays | None:
        """None if any record has a gap."""
        __tracebackhide__ = True
        sides = {}
        for mode, results in runs.items():
            if (program := _with_room(results.run.program)) is not results.run.program:
                results = execute(replace(results.run, program=program))
            sides[mode] = side = Side(results, results.keys())
            if len(side.exact(results.keys())) < len(results):
                return None
        return cls(sides)

    def execute(self, run: Run) -> Results:
        """In place of the runner's, for a forward pass or for the derivatives."""
        __tracebackhide__ = True
        side = self.sides.get(run.mode) or next(iter(self.sides.values()))
        kind = {Mode.REVERSE: Kind.GRADIENT, Mode.FORWARD: Kind.TANGENT}.get(run.mode, Kind.OUTPUT)
        return Results(run, side.replayed_as(run, [key for key in side.results if key.kind is kind]))

    @property
    def coarsest(self) -> DType:
        return max((side.coarsest for side in self.sides.values()), key=lambda dtype: dtype.eps)

    def rounding_of_constants(self, forward: Side) -> float:
        """A constant that only a derivative has, such as erf's 2 / sqrt(pi) in JAX, is known only to its rounding."""
        constants = {constant for side in self.sides.values() for constant in side.constants} - forward.constants
        return max((as_dtype(constant.dtype).eps for constant in constants if constant), default=FLOAT64.eps)


def _with_room(program: Program) -> Program:
    """An expanded input has no memory for elements that differ."""
    if not any(leaf.layout and leaf.layout.repeats for leaf in program.inputs):
        return program
    return replace(program, inputs=tuple(replace(leaf, layout=None) for leaf in program.inputs))
