"""A gradient of zero proves nothing if the function never read the array that was differentiated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends.protocols import Flat
from .._core.dtypes import largest_finite
from .._core.errors import NothingToDifferentiate
from .._core.exceptions import Unsupported, attempt
from .._core.keys import Key, Kind
from .elements import is_all_zero, same_bits
from .runner import execute
from .runs import Mode, Results, Run
from .state import reached

# An input is set to this many times its size, which is past any threshold that the function may compare it with.
_FAR_FACTOR = 2.0**10


def require_connection(results: Results, *, of_some: bool) -> None:
    """Raise if the function reads the caller's array in place of a checked one or, `of_some`, reads none at all.

    An input for which `results` have no gradient counts as having one of zeros.
    """
    __tracebackhide__ = True
    program = results.run.program
    gradients = results.of_kind(Kind.GRADIENT)
    checked = {index: program.inputs[index].name for index in program.checked if program.inputs[index].size}
    silent = [index for index, name in checked.items() if name not in gradients or is_all_zero(gradients[name])]
    if not silent:
        return
    for index in _originals_that_are_read(results, silent):
        if not _is_connected(results, [index]):
            raise ValueError(
                f"the function reads your own {checked[index]}, not the copy that it is given, so that"
                " gradient would go unchecked. Use the argument, or give the module itself as the function"
            )
    if of_some and len(silent) == len(checked) and not _is_connected(results, silent):
        raise NothingToDifferentiate(
            "nothing to differentiate: no output is connected to any checked argument or parameter."
            " Does the function use its arguments, or variables of the same name outside?"
        )


def _is_connected(results: Results, indices: list[int]) -> bool:
    program = results.run.program
    if program.autodiff.records_connections:
        return any(program.inputs[index].name not in results.unconnected for index in indices)

    plain = execute(Run(program))
    for factor in (np.nan, _FAR_FACTOR, -_FAR_FACTOR):
        values = program.values
        for index in indices:
            dtype = program.inputs[index].dtype
            size = largest_finite(values[index].astype(dtype.widened.numpy))
            values[index] = dtype.store(np.full(values[index].shape, factor * (size or 1)))
        moved = attempt(execute, Run(program, values=values))
        if isinstance(moved, Unsupported):  # it raises, so it has looked at them
            return True
        if not all(same_bits(output, moved.outputs[name]) for name, output in plain.floating_outputs.items()):
            return True
    return False


def _originals_that_are_read(results: Results, indices: list[int]) -> list[int]:
    """The inputs among `indices` whose original, the caller's own array, the function seems to reach by itself."""
    program = results.run.program
    held = {id(array) for array in reached(program.function)}
    held |= {id(slot.value) for module in program.captured for slot in module.slots.values()}
    # Autograd's record of a tracked array is exact, where holding an array is only a hint.
    tracked = [i for i in indices if program.inputs[i].tracked and program.inputs[i].original is not None]
    read = [i for i in indices if i not in tracked and id(program.inputs[i].original) in held]

    def follow_graph(function: Flat, arrays: Sequence[Any]) -> list[Any]:
        outputs = function(arrays)
        is_source = program.autodiff.sources(outputs, [program.inputs[index].original for index in tracked])
        read.extend(index for index, leads_back in zip(tracked, is_source, strict=True) if leads_back)
        return outputs

    if tracked:
        keys = [Key(Kind.OUTPUT, name) for name in results.floating_outputs]
        execute(Run(program, mode=Mode.TRACKED), keys, interpreter=follow_graph)
    return read
