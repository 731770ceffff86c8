"""A check of gradients does not pass a JAX function whose parameters it could not get at."""

from __future__ import annotations

from ... import _backends
from ..._backends import argument_trees
from ..._core.findings import Stop, inconclusive
from ..._report.words.common import Doubt
from ..._run.program import Program
from ..._run.state import reached


def require_reachable_parameters(program: Program) -> None:
    """JAX's arrays cannot be swapped inside a closure, as torch's can inside a module."""
    __tracebackhide__ = True
    if program.framework != "jax" or program.places[0].module:
        return
    passed = {id(leaf.original) for leaf in program.leaves}
    held = [slot.value for module in program.captured for slot in module.slots.values() if slot.trainable]
    for value in filter(_backends.state("jax").is_weights, reached(program.function)):
        held += [leaf for _, leaf in argument_trees.leaves(value["params"])]
    if any(id(array) not in passed and _backends.owner(array) is program.arrays for array in held):
        raise Stop(inconclusive(Doubt.UNREACHED_PARAMETERS()))
