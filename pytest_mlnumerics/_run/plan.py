"""Decides once how a function is run, by making the caller's own call. An exception in that call reaches them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import _backends
from .._backends import output_trees, owner
from .._core.dtypes import FLOAT32, FLOAT64, DType
from .._core.exceptions import first_supported
from .._core.findings import Skip
from .._report.words.skips import Part, Why
from .prepare import CallStyle, Request, prepare, with_numbers_narrowed
from .program import Program, named_leaves
from .runner import execute
from .runs import Mode, Results, Run


@dataclass(frozen=True)
class Plan:
    program: Program
    first: Results  # the caller's own call
    skips: list[Skip]
    unaliased: Callable[[], Plan]  # the plan with an array that is passed twice as two


def make_plan(
    request: Request, style: CallStyle | None = None, adapt: Callable[[Program], Program] = lambda x: x
) -> Plan:
    """`adapt` is for a function that is not called on the arguments as they are."""
    __tracebackhide__ = True

    def planned(style: CallStyle) -> Plan:
        __tracebackhide__ = True
        program, started = adapt(prepare(request, style)), _accelerators()
        first = execute(Run(program, mode=Mode.AS_GIVEN))
        if _accelerators() != started:  # the call started one, whose generator was therefore not noted
            return planned(style)
        # NumPy arguments may be meant for JAX, which shows only in what comes back.
        returned = {backend.name for _, leaf in output_trees.leaves(first.tree) if (backend := owner(leaf))}
        if program.framework == "numpy" and "jax" in returned:
            program = replace(program, framework="jax")
        elif "torch" in returned and not program.leaves:  # a factory
            program = replace(program, framework="torch")
        # NumPy's state is slow to read, so it is rewound after each run only for a function that draws from it.
        randomness = tuple(state for state in program.randomness if state in first.drew or not state.is_slow)
        program = with_numbers_narrowed(replace(program, randomness=randomness))
        first = replace(first, run=Run(program))
        return Plan(program, first, unchecked_parameters(program), lambda: planned(replace(style, unaliased=True)))

    style = style or CallStyle(request.framework)
    if style.framework != "torch":
        return first_supported(possible_styles(request, style), planned)
    # A function may need its arguments tracked, to differentiate inside, or untracked, to hand them to NumPy.
    candidates = [style, replace(style, tracked=True), replace(style, tracked=False)]
    return first_supported(candidates, planned, _backends.autodiff("torch").misses_tracking)


def _accelerators() -> list[str]:
    return [device for name in _backends.loaded() for device in _backends.state(name).accelerators()]


def possible_styles(request: Request, style: CallStyle) -> list[CallStyle]:
    """As given, and then with JAX arrays for NumPy's."""
    may_be_jax = style.framework != "torch" and not style.convert and "jax" in _backends.loaded()
    return (
        [style, replace(style, framework="jax", convert=True)]
        if may_be_jax and "numpy" in request.frameworks
        else [style]
    )


def wider_precisions(program: Program) -> list[DType]:
    """Those that would widen some input, the widest first."""
    possible = (FLOAT64, FLOAT32) if all(x.backend.has_float64(x.device) for x in program.inputs) else (FLOAT32,)
    return [dtype for dtype in possible if any(leaf.dtype.eps > dtype.eps for leaf in program.inputs)]


def is_random(program: Program, called: Results) -> bool:
    """Whether the function draws from a global generator, or is given a generator or a key."""
    values = [leaf for _, leaf in named_leaves(program.args, program.kwargs)]
    values += [slot.value for place in program.places if place.module for slot in place.module.slots.values()]
    return bool(called.drew) or any(
        _backends.state(name).is_generator(x) for name in _backends.loaded() for x in values
    )


def unchecked_parameters(program: Program) -> list[Skip]:
    """The trainable ones that are no plain tensors, or that the function reaches by itself."""
    slots = [(name, x) for p in program.places if p.module for name, x in p.module.slots.items() if name not in p.slots]
    if names := [name for name, slot in slots if slot.trainable]:
        return [Skip(Part.QUANTISED_PARAMETERS(), Why.QUANTISED(names=names))]
    passed = {id(leaf.original) for leaf in program.inputs}
    for module in program.captured:
        if any(slot.trainable and id(slot.value) not in passed for slot in module.slots.values()):
            name = type(getattr(module.value, "__self__", module.value)).__name__
            return [Skip(Part.CAPTURED_PARAMETERS(), Why.CAPTURED_MODULE(module=name))]
    return []
