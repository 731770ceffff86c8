"""How long each side of an example may be. Only Triton's interpreter is slow enough to set a limit.

A side that has a program for each element passes many blocks while it is still short. A side that lies within a block
costs nothing. The work is counted in operations and not in seconds, so that every machine draws the same examples.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from .. import _backends
from .._core.exceptions import attempt
from .._core.findings import Stop
from .._run.checking import running_check
from .._run.cotangents import cotangents_of
from .._run.guarding import Guarding
from .._run.prepare import CallStyle, Request, prepare
from .._run.runner import session
from .._run.runs import Run
from .autotuning import Tuners
from .examples import LONG_SIDES, SHORT_SIDE, Examples

_SIDES = (7, 17, 33, 65, 129, *LONG_SIDES)


class Reach:
    """Measures passes through an op, forward and backward, each at most once."""

    def __init__(self, f: Callable[..., Any], kwargs: Mapping[str, Any] | None, examples: Examples) -> None:
        self._f, self._kwargs, self._examples = f, kwargs, examples
        self._tuners = Tuners()
        self._works: dict[tuple[str, int], float] = {}
        may_interpret = _backends.state(examples.requests[0].framework).may_interpret()
        self.least_work = self._work("", SHORT_SIDE) if may_interpret else 0

    @property
    def configurations(self) -> int:
        return max(self._tuners.rounds, 1)

    def longest(self, name: str, budget: float, growth: int) -> int:
        """A pass may take `budget` operations, or `growth` times those of the shortest example."""
        allowed, sides = max(budget, growth * self.least_work), [SHORT_SIDE, _SIDES[0]]
        for side in _SIDES[1:]:
            if not self._examples.fits(name, side):
                break
            if self.least_work and (self._foreseen(name, sides, side) > allowed or self._work(name, side) > allowed):
                break
            sides.append(side)
        return sides[-1]

    def _foreseen(self, name: str, sides: list[int], side: int) -> float:
        """Half of what a straight line gives, since work grows in steps. It saves measuring a hopeless side."""
        slope = (self._work(name, sides[-1]) - self.least_work) / (sides[-1] - SHORT_SIDE)
        return slope * side / 2

    def _work(self, name: str, side: int) -> float:
        """The mean over the configurations. If the op raises, it is left to the check to report that."""
        if (name, side) not in self._works:
            request = Request.of(self._f, self._examples.built({name: side}), self._kwargs)
            run = Run(prepare(request, CallStyle(request.framework))).with_cotangents({})
            operations = _backends.state("torch").interpreted_operations
            before = operations()
            with running_check("op_suite"), contextlib.suppress(Stop):
                self._tuners.in_each_configuration(lambda: attempt(_both_passes, run))
            self._works[name, side] = (operations() - before) / self.configurations
        return self._works[name, side]


def _both_passes(run: Run) -> None:
    with session(run, Guarding(frozenset())) as start:  # without the guard, a stray store could end the process
        execution = start(run)
        execution.backward(cotangents_of(execution.results.floating_outputs, 0))
