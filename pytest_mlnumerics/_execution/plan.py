"""Decides once how a function is run, by making the caller's own call. An exception in that call reaches them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import _backends
from .._backends import output_trees, owner
from .._core.dtypes import FLOAT32, FLOAT64, DType
from .._core.exceptions import first_supported
from .prepare import Request, Way, prepare, with_numbers_narrowed
from .program import Program, named_leaves
from .runs import Call, call


@dataclass(frozen=True)
class Plan:
    program: Program
    first: Call  # the caller's own call
    skipped: dict[str, str]  # what is left out, and why
    unaliased: Callable[[], Plan]  # the plan with an array that is passed twice as two


def make_plan(request: Request, way: Way | None = None, adapt: Callable[[Program], Program] = lambda x: x) -> Plan:
    """`adapt` is for a function that is not called on the arguments as they are."""
    __tracebackhide__ = True

    def planned(way: Way) -> Plan:
        __tracebackhide__ = True
        program, started = adapt(prepare(request, way)), _accelerators()
        first = call(program)
        if _accelerators() != started:  # the call started one, whose generator was therefore not noted
            return planned(way)
        # NumPy arguments may be meant for JAX, which shows only in what comes back.
        returned = {backend.name for _, leaf in output_trees.leaves(first.tree) if (backend := owner(leaf))}
        if program.framework == "numpy" and "jax" in returned:
            program = replace(program, framework="jax")
        elif "torch" in returned and not program.leaves:  # a factory
            program = replace(program, framework="torch")
        # NumPy's state is slow to read, so it is rewound after each run only for a function that draws from it.
        randomness = tuple(state for state in program.randomness if state in first.drew or not state.is_slow)
        program = with_numbers_narrowed(replace(program, randomness=randomness))
        return Plan(program, first, captured_parameters(program), lambda: planned(replace(way, unaliased=True)))

    way = way or Way(request.framework)
    if way.framework != "torch":
        return first_supported(ways(request, way), planned)
    # A function may need its arguments tracked, to differentiate inside, or untracked, to hand them to NumPy.
    candidates = [way, replace(way, tracked=True), replace(way, tracked=False)]
    return first_supported(candidates, planned, _backends.autodiff("torch").misses_tracking)


def _accelerators() -> list[str]:
    return [device for name in _backends.loaded() for device in _backends.state(name).accelerators()]


def ways(request: Request, way: Way) -> list[Way]:
    """As given, and then with JAX arrays for NumPy's."""
    may_be_jax = way.framework != "torch" and not way.convert and "jax" in _backends.loaded()
    return [way, replace(way, framework="jax", convert=True)] if may_be_jax and "numpy" in request.frameworks else [way]


def wider_precisions(program: Program) -> list[DType]:
    """Those that would widen some input, the widest first."""
    possible = (FLOAT64, FLOAT32) if all(x.backend.has_float64(x.device) for x in program.inputs) else (FLOAT32,)
    return [dtype for dtype in possible if any(leaf.dtype.eps > dtype.eps for leaf in program.inputs)]


def is_random(program: Program, called: Call) -> bool:
    """Whether the function draws from a global generator, or is given a generator or a key."""
    given = [leaf for _, leaf in named_leaves(program.args, program.kwargs)]
    given += [slot.value for place in program.places if place.module for slot in place.module.slots.values()]
    return bool(called.drew) or any(_backends.state(name).is_generator(x) for name in _backends.loaded() for x in given)


def captured_parameters(program: Program) -> dict[str, str]:
    given = {id(leaf.original) for leaf in program.inputs}
    for module in program.captured:
        if any(slot.trainable and id(slot.value) not in given for slot in module.slots.values()):
            name = type(getattr(module.value, "__self__", module.value)).__name__
            way_out = "to widen and check them, give it as the function (with kwargs= and outputs=) or in args"
            return {"a captured module's parameters": f"the function reaches a {name} by itself; {way_out}"}
    return {}
