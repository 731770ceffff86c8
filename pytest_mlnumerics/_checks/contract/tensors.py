"""The tensors that a caller hands to a run, which the clauses lay out anew or give other values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..._core.dtypes import Array
from ..._core.keys import Key, Kind
from ..._run.leaves import Leaf
from ..._run.runs import Run, keyed


def tensors_of(run: Run) -> dict[Key, Leaf]:
    """The arguments and the incoming gradients. A module's own arrays are not among them."""
    program = run.program
    passed = {place.key for place in program.places}
    arguments = {leaf.name: leaf for key, leaf in zip(program.keys, program.leaves, strict=True) if key in passed}
    return keyed(Kind.ARGUMENT, arguments) | keyed(Kind.COTANGENT, run.cotangents)


def with_tensors(run: Run, changed: Mapping[Key, Leaf]) -> Run:
    def new(kind: Kind, leaf: Leaf) -> Leaf:
        key = Key(kind, leaf.name)
        return replace(changed[key], original=None) if key in changed else leaf

    inputs = tuple(new(Kind.ARGUMENT, leaf) for leaf in run.program.inputs)
    constants = tuple(new(Kind.ARGUMENT, leaf) for leaf in run.program.constants)
    cotangents = {name: new(Kind.COTANGENT, leaf) for name, leaf in run.cotangents.items()}
    return replace(run, program=replace(run.program, inputs=inputs, constants=constants), vectors=cotangents)


def holding(leaf: Leaf, values: Array) -> Leaf:
    """`leaf` with other values. A layout that repeats elements could not hold them, and becomes contiguous."""
    if leaf.layout and leaf.layout.repeats:
        return replace(leaf, data=values, layout=None)
    return replace(leaf, data=values)
