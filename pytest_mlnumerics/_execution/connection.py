"""A gradient of zero proves nothing if the function never read the array that was differentiated."""

from __future__ import annotations

import numpy as np

from .._core.dtypes import largest_finite
from .._core.errors import NothingToDifferentiate
from .._core.exceptions import Unsupported, attempt
from .leaves import same_bits
from .program import Program
from .runs import Derivatives, call
from .state import reached

_FAR = 2.0**10  # times an input's size: past any threshold that it is compared with


def require_connection(program: Program, run: Derivatives, *, of_some: bool) -> None:
    """Raise if the function reads the caller's array in place of a checked one or, `of_some`, reads none at all."""
    __tracebackhide__ = True
    silent = [i for i in program.checked if program.inputs[i].values.size]
    count, silent = len(silent), [i for i in silent if not run.gradients[program.inputs[i].name].values.any()]
    if not silent:
        return
    for index in _reads_original(program, silent):
        if not _is_connected(program, run, [index]):
            raise ValueError(
                f"the function reads your own {program.inputs[index].name}, not the copy that it is given, so that"
                " gradient would go unchecked. Use the argument, or give the module itself as the function"
            )
    if of_some and len(silent) == count and not _is_connected(program, run, silent):
        raise NothingToDifferentiate(
            "nothing to differentiate: no output is connected to any checked argument or parameter."
            " Does the function use its arguments, or variables of the same name outside?"
        )


def _is_connected(program: Program, run: Derivatives, indices: list[int]) -> bool:
    if program.autodiff.records_connections:
        return any(program.inputs[index].name not in run.unconnected for index in indices)
    base = call(program, None, program.values).outputs
    for far in (np.nan, _FAR, -_FAR):
        values = program.values
        for index in indices:
            size = largest_finite(values[index].astype(program.inputs[index].dtype.widened.numpy))
            values[index] = program.inputs[index].dtype.store(np.full(values[index].shape, far * (size or 1)))
        moved = attempt(call, program, None, values)  # if it raises, it has looked at them
        if isinstance(moved, Unsupported) or not all(
            same_bits(y.values, moved.outputs[n].values) for n, y in base.items()
        ):
            return True
    return False


def _reads_original(program: Program, indices: list[int]) -> list[int]:
    held = {id(x) for x in reached(program.function)}
    held |= {id(slot.value) for module in program.captured for slot in module.slots.values()}
    found = [index for index in indices if id(program.inputs[index].original) in held]
    if tracked := [i for i in indices if program.inputs[i].tracked and program.inputs[i].original is not None]:
        with program.running():
            outputs = program.outputs(program.build(program.values, None))
            leads = program.autodiff.sources(list(outputs.values()), [program.inputs[i].original for i in tracked])
        # The record of a tracked array is exact, where holding it is only a hint.
        found = [i for i in found if i not in tracked] + [i for i, led in zip(tracked, leads, strict=True) if led]
    return found
