"""Decides once how a function is run, and what a check must go without. Exceptions are sorted here alone.

One in the caller's own call reaches the caller. One in a widened run is a refusal.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .. import _backends
from .._backends import output_trees, owner
from .._core.dtypes import FLOAT32, FLOAT64, DType
from .prepare import Request, prepare, with_numbers_narrowed
from .program import Program, named_leaves
from .runs import Call, call

_T = TypeVar("_T")
_S = TypeVar("_S")


@dataclass(frozen=True)
class Plan:
    program: Program
    first: Call  # the caller's own call
    skipped: dict[str, str]  # what is left out, and why
    apart: Callable[[], Plan]  # the plan with an array that is passed twice as two


def is_random(program: Program, called: Call) -> bool:
    """Whether the function draws from a global generator, or is given a generator or a key."""
    given = [leaf for _, leaf in named_leaves(program.args, program.kwargs)]
    given += [slot.value for place in program.places if place.module for slot in place.module.slots.values()]
    return bool(called.drew) or any(
        _backends.autodiff(name).is_generator(x) for name in _backends.loaded() for x in given
    )


def make_plan(request: Request, framework: str | None = None, **options: Any) -> Plan:
    """Make the caller's own call. `options` are those of `prepare`."""
    __tracebackhide__ = True

    def attempt(way: dict[str, Any]) -> Plan:
        __tracebackhide__ = True
        program, first = _first_call(prepare(request, **way))
        # NumPy arguments may be meant for JAX, which shows only in what comes back.
        returned = {backend.name for _, leaf in output_trees.leaves(first.tree) if (backend := owner(leaf))}
        if program.framework == "numpy" and "jax" in returned:
            program = replace(program, framework="jax")
        elif "torch" in returned and not program.leaves:  # a factory
            program = replace(program, framework="torch")
        # NumPy's state is slow to read, so it is rewound after each run only for a function that draws from it.
        randomness = tuple(state for state in program.randomness if state in first.drew or not state.is_slow)
        program = with_numbers_narrowed(replace(program, randomness=randomness))
        return Plan(program, first, hidden_parameters(program), lambda: attempt(way | {"apart": True}))

    return first_that_works(ways(request, framework or request.framework, **options), attempt)


def ways(request: Request, framework: str, **options: Any) -> Iterator[dict[str, Any]]:
    """The keywords of `prepare` for each way to call a function: as given, then with JAX arrays for NumPy's."""
    yield {"framework": framework, **options}
    may_be_jax = framework != "torch" and "jax" in _backends.loaded() and not options.get("convert")
    if may_be_jax and "numpy" in request.frameworks:
        yield {**options, "framework": "jax", "convert": True}


def first_that_works(choices: Iterable[_S], attempt: Callable[[_S], _T]) -> _T:
    """If none works, the exception of the first, which is the one that the caller would have seen."""
    __tracebackhide__ = True
    errors = []
    for choice in choices:
        try:
            return attempt(choice)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def widest(program: Program, attempt: Callable[[DType], _T]) -> tuple[_T | None, dict[str, Exception]]:
    """`attempt` in the widest precision that works and is wider than the program's own, and the refusals."""
    refusals: dict[str, Exception] = {}
    for precision in (FLOAT64, FLOAT32):
        if any(leaf.dtype.eps > precision.eps for leaf in program.inputs):
            try:
                with warnings.catch_warnings(record=True):  # a kernel may warn before it refuses
                    return attempt(precision), refusals
            except Exception as error:
                refusals[precision.name] = error.with_traceback(None)  # whose frames hold the run's arrays
    return None, refusals


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


def hidden_parameters(program: Program) -> dict[str, str]:
    given = {id(leaf.original) for leaf in program.inputs}
    for module in program.hidden:
        if any(slot.trainable and id(slot.value) not in given for slot in module.slots.values()):
            name = type(getattr(module.value, "__self__", module.value)).__name__
            way_out = "to widen and check them, give it as the function (with kwargs= and outputs=) or in args"
            return {"a hidden module's parameters": f"the function reaches a {name} by itself; {way_out}"}
    return {}


def _first_call(program: Program) -> tuple[Program, Call]:
    """A function may need its arguments tracked, to differentiate inside, or untracked, to hand them to NumPy."""
    __tracebackhide__ = True
    try:
        return program, call(program)
    except Exception as error:
        for tracked in (True, False) if program.autodiff.misses_tracking(error) else ():
            inputs = tuple(replace(x, tracked=tracked and x.checked, original=None) for x in program.inputs)
            with contextlib.suppress(Exception):
                return replace(program, inputs=inputs), call(replace(program, inputs=inputs))
        raise
