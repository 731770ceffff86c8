"""Which examples a test of a suite runs, and in which of a tuned kernel's configurations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from hypothesis import strategies as st

from .._core.exceptions import adding_to_errors
from .autotuning import Tuners
from .examples import LONG_SIDES, Examples
from .overflow import where_reference_is_finite
from .reach import Reach
from .trials import Trials


class Effort(NamedTuple):
    examples: int  # that are drawn. Hypothesis's first few are tiny.
    interpreted_examples: int  # the same under Triton's interpreter
    passes: int  # an example costs about as much as this many passes, forward and backward
    long_sides: int  # how many of the lengths each side takes, from the longest down
    growth: int = 2  # a long example may always cost the interpreter this many times what the shortest does


EFFORTS = {
    "reference": Effort(examples=40, interpreted_examples=25, passes=4, long_sides=len(LONG_SIDES), growth=6),
    "grads": Effort(examples=15, interpreted_examples=4, passes=45, long_sides=1),
    "contract": Effort(examples=20, interpreted_examples=6, passes=28, long_sides=1),
    "autocast": Effort(examples=10, interpreted_examples=5, passes=5, long_sides=0),
    "transforms": Effort(examples=4, interpreted_examples=2, passes=12, long_sides=0),  # each is compiled
}
# The interpreter makes about 10,000 operations a second. These are for all drawn examples, and for each long one.
_DRAWN_BUDGET, _LONG_BUDGET = 40_000, 30_000


class Schedule:
    def __init__(self, trials: Trials, check: Callable[..., None], effort: Effort, max_examples: int | None) -> None:
        self._trials, self._check, self._effort, self._max_examples = trials, check, effort, max_examples
        self._tuners = Tuners()
        self._number = 0  # of the configuration that was drawn with the example

    def run_strategy(self, arguments: st.SearchStrategy[Any]) -> None:
        __tracebackhide__ = True
        self._trials.run(arguments, self._max_examples or self._effort.examples, self._in_each)
        if self._tuners.rounds:
            self._trials.run_fixed(arguments, self._while_tuning, count=2)  # the first is the simplest there is

    def run_signature(self, examples: Examples, reach: Reach, accepts: Callable[[Any], bool]) -> None:
        __tracebackhide__ = True
        longest = {}
        if reach.least_work:  # the interpreter is too slow for each example in each configuration
            budget = _DRAWN_BUDGET / self._effort.interpreted_examples / self._effort.passes
            longest = {name: reach.longest(name, budget, growth=2) for name in examples.free_sides}
            both = st.tuples(examples.drawn(longest).filter(accepts), st.integers(0, 1000)).map(self._note_number)
            self._trials.run(both, self._max_examples or self._effort.interpreted_examples, self._in_the_drawn_one)
        else:
            drawn = examples.drawn(longest).filter(accepts)
            self._trials.run(drawn, self._max_examples or self._effort.examples, self._in_each)

        short, long_sides = examples.with_sides({}).filter(accepts), list(self._long_sides(examples, reach, longest))
        if self._tuners.rounds:
            self._trials.run_fixed(short, self._while_tuning)
        if reach.configurations > 1 and not long_sides:
            self._trials.run_fixed(short, self._in_each)
        for name, side in long_sides:
            with adding_to_errors([f"with {name} = {side}; if the op is not meant for that, give its sizes in dims="]):
                self._trials.run_fixed(examples.with_sides({name: side}).filter(accepts), self._in_each)
        for arguments in examples.with_large_values() if "reference" in self._trials.keywords else ():
            self._trials.run_fixed(arguments, self._where_finite)

    def _long_sides(self, examples: Examples, reach: Reach, drawn: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        budget = _LONG_BUDGET / self._effort.passes / reach.configurations
        for name in examples.free_sides if self._effort.long_sides else ():
            longest = reach.longest(name, budget, self._effort.growth)
            sides = [side for side in LONG_SIDES if side < longest] + [longest]
            if longest > drawn.get(name, 0):
                yield from ((name, side) for side in sides[-self._effort.long_sides :])

    def _note_number(self, drawn: tuple[Any, int]) -> Any:
        arguments, self._number = drawn
        return arguments

    def _in_the_drawn_one(self, **call: Any) -> None:
        __tracebackhide__ = True
        self._tuners.in_configuration(self._number, functools.partial(self._check, **call))

    def _in_each(self, **call: Any) -> None:
        __tracebackhide__ = True
        self._tuners.in_each_configuration(functools.partial(self._check, **call))

    def _while_tuning(self, **call: Any) -> None:
        __tracebackhide__ = True
        self._tuners.while_tuning(functools.partial(self._check, **call))

    def _where_finite(self, **call: Any) -> None:
        __tracebackhide__ = True
        if judged := where_reference_is_finite(call):
            self._in_each(**judged)
