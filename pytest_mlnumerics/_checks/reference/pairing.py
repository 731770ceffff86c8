"""Lines a function up with its reference: parameters, outputs and writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._backends import output_trees, owner
from ..._compare.engine import compare
from ..._core import scope
from ..._core.dtypes import FLOAT32
from ..._core.findings import Report, Stop, wrong
from ..._core.keys import Key, Kind
from ..._core.trees import render
from ..._judge.policy import Policy
from ..._report.words.reference import Reference
from ..._report.words.skips import Part, Why
from ..._run.elements import same_bits
from ..._run.leaves import Leaf, Selectors, selected
from ..._run.program import Program, is_floating, numeric, slot_name
from ..._run.runs import Results
from .captured import captured_names


@dataclass(frozen=True)
class Pairing:
    """The keywords of `check_reference` that say what in `f` corresponds to what in the reference."""

    mutates: Selectors = None
    layers: Mapping[str, Any] = field(default_factory=dict)
    parameters: Callable[..., Any] | None = None


def renamed(reference: Program, layers: Mapping[str, Any]) -> Program:
    """The reference with its parameters named after the layers of f that `layers` pairs them with."""
    prefixes = {
        f"parameter {theirs}.": f"parameter {ours}." for ours, theirs in layers.items() if isinstance(theirs, str)
    }
    inputs = []
    for leaf in reference.inputs:
        if matching := [prefix for prefix in prefixes if leaf.name.startswith(prefix)]:
            innermost = max(matching, key=len)
            leaf = replace(leaf, name=prefixes[innermost] + leaf.name.removeprefix(innermost))
        inputs.append(leaf)
    return replace(reference, inputs=tuple(inputs))


def quantized_parameters(program: Program) -> list[str]:
    """Those that are tensors of a subclass with its own storage, as torchao's are. A run uses them as they are."""
    names = []
    for place in program.places:
        if place.module:
            unread = [
                name for name, slot in place.module.slots.items() if slot.is_parameter and name not in place.slots
            ]
            names += [slot_name(place.name, name, is_parameter=True) for name in unread]
    return names


def require_partners(f: Program, reference: Program) -> None:
    """Raise unless each input that is differentiated has one of the same name and shape on the other side."""
    ours = {leaf.name: leaf for leaf in f.inputs}
    theirs = {leaf.name: leaf for leaf in reference.inputs}
    for name in quantized_parameters(f):
        theirs.pop(name, None)
    for name in captured_names(reference) - {leaf.name for leaf in f.inputs if leaf.checked}:
        ours.pop(name, None)
        theirs.pop(name, None)
    our_shapes = {(name, leaf.shape) for name, leaf in ours.items() if leaf.checked or name in theirs}
    their_shapes = {(name, leaf.shape) for name, leaf in theirs.items() if leaf.checked or name in ours}

    def listed(shapes: set[tuple[str, tuple[int, ...]]]) -> str:
        return ", ".join(f"{name} {shape}" for name, shape in sorted(shapes)) or "none"

    if our_shapes != their_shapes:
        raise ValueError(
            "parameters are paired by name and shape, and these have no partner."
            f" In f: {listed(our_shapes - their_shapes)}."
            f" In the reference: {listed(their_shapes - our_shapes)}. Name them alike, convert them with parameters=,"
            " leave them out of wrt=, or use grads=False"
        )


def like_partners(f: Program, reference: Program) -> tuple[Program, list[str]]:
    """The reference with each input in the dtype of its partner, and the names of those whose values differ."""
    ours = {leaf.name: leaf for leaf in f.inputs}
    inputs, differing = [], []
    for leaf in reference.inputs:
        partner = ours.get(leaf.name)
        if partner is None or partner.shape != leaf.shape:
            inputs.append(replace(leaf, checked=False))
            continue
        if leaf.role == "parameter" and _differ_by_rounding(leaf, partner):
            leaf = replace(leaf, data=partner.data, dtype=partner.dtype, original=None)
        if leaf.dtype is not partner.dtype:
            leaf = replace(leaf, data=partner.dtype.store(leaf.values), dtype=partner.dtype, original=None)
        if same_bits(leaf, partner):
            leaf = replace(leaf, data=partner.data)  # one copy of a model's weights serves both sides
        else:
            differing.append(leaf.name)
        inputs.append(replace(leaf, checked=partner.checked))
    return replace(reference, inputs=tuple(inputs)), differing


def _differ_by_rounding(theirs: Leaf, ours: Leaf) -> bool:
    """As weights do that were converted by different ways. A formula would show that as a fault."""
    if same_bits(theirs, ours):
        return False
    eps = max(theirs.dtype.eps, ours.dtype.eps)
    return bool((np.abs(theirs.computable() - ours.computable()) <= eps * np.abs(ours.computable())).all())


def require_same_structure(ours: Any, theirs: Any, policy: Policy) -> list[str]:
    """The trees must match, and the leaves that are no dense arrays must agree. Return the names of those."""
    __tracebackhide__ = True
    assert policy.closeness is not None
    names, closeness = [], replace(policy.closeness, margin=None)
    for path, actual, expected, difference in output_trees.pairs(ours, theirs, strict=False):
        name = f"output{render(path)}"
        if difference:
            raise Stop(wrong(Reference.STRUCTURE(name=name, difference=difference)))
        if _floats(actual) != _floats(expected):
            raise Stop(wrong(Reference.DTYPES_DIFFER(key=name, ours=_type_name(actual), theirs=_type_name(expected))))
        if _floats(expected) is not None:
            continue
        if (comparison := compare(actual, expected, closeness)).mismatches:
            raise Stop(wrong(Reference.MUST_MATCH(name=name, comparison=comparison)))
        if expected is not None:
            names.append(name)
    return names


def _floats(leaf: Any) -> bool | None:
    """Whether a leaf holds floats or integers. It is None for a leaf that is no dense array."""
    array = numeric(leaf)
    return None if array is None else is_floating(array)


def _type_name(leaf: Any) -> str:
    return str(leaf.dtype) if owner(leaf) else type(leaf).__name__


def require_same_shapes(ours: Mapping[Key, Leaf], theirs: Mapping[Key, Leaf], *, and_dtypes: bool = False) -> None:
    __tracebackhide__ = True
    for key, expected in theirs.items():
        actual = ours[key]
        if actual.shape != expected.shape:
            raise Stop(wrong(Reference.SHAPES_DIFFER(key=key, ours=actual.shape, theirs=expected.shape)))
        is_other_kind = actual.dtype.is_complex != expected.dtype.is_complex
        if is_other_kind or (and_dtypes and not _have_equivalent_dtypes(actual, expected)):
            raise Stop(wrong(Reference.DTYPES_DIFFER(key=key, ours=actual.dtype, theirs=expected.dtype)))


def _have_equivalent_dtypes(actual: Leaf, expected: Leaf) -> bool:
    if actual.dtype is expected.dtype:
        return True
    if not actual.dtype.inexact:  # frameworks disagree on the width of an index
        return actual.backend is not expected.backend
    # NumPy promotes bfloat16 and float8, which it only borrows, where the other frameworks do not.
    is_borrowed = actual.dtype.numpy.kind not in "fc"
    return is_borrowed and expected.backend.name == "numpy" and expected.dtype.eps <= FLOAT32.eps


def require_dtypes_of_arguments(ours: Results, truth: Results) -> None:
    """An output that the reference widens with its arguments must have the dtype of one of them."""
    __tracebackhide__ = True
    dtypes = {leaf.dtype.part for leaf in ours.run.program.inputs}
    for name, true in truth.floating_outputs.items():
        key = Key(Kind.OUTPUT, name)
        dtype = ours[key].dtype
        is_narrowest_complex = dtype.is_complex and dtype.part is FLOAT32
        if dtype.part not in dtypes and dtype is not true.dtype and not is_narrowest_complex:
            raise Stop(wrong(Reference.DTYPE_IS_NO_ARGUMENTS(key=key, ours=dtype, dtypes=sorted(map(str, dtypes)))))


def output_names(ours: Results, theirs: Results) -> dict[str, str]:
    """Ours by theirs. Trees that pair up name their leaves alike, unless a namedtuple faces a tuple."""
    only_ours = [name for name in ours.outputs if name not in theirs.outputs]
    only_theirs = [name for name in theirs.outputs if name not in ours.outputs]
    return dict(zip(only_theirs, only_ours, strict=True))


def compared_writes(ours: Results, theirs: Results, mutates: Selectors, report: Report) -> list[str]:
    """The arguments and buffers whose final values are results. Any other write becomes a skip."""
    our_leaves = {leaf.name: leaf for leaf in ours.run.program.leaves}
    their_names = {leaf.name for leaf in theirs.run.program.leaves}
    named = set() if mutates is None else selected("mutates", mutates, list(our_leaves))
    we_write, they_write = ours.written, theirs.written
    if scope.current.has_used_ranks and (unseen := named - (we_write.keys() & they_write.keys())):
        raise ValueError(f"the ranks write to their own copies of {min(unseen)}; return it, in place of mutates=")

    compared = []
    for name in dict.fromkeys([*we_write, *they_write, *(name for name in our_leaves if name in named)]):
        both_have_it = (name in our_leaves or name in we_write) and (name in their_names or name in they_write)
        is_buffer = name in our_leaves and our_leaves[name].role == "buffer"
        is_ref = name in our_leaves and our_leaves[name].backend.name == "jax"  # which is there to be written
        if both_have_it and (name in named or is_buffer or is_ref or (name in we_write and name in they_write)):
            compared.append(name)
        else:
            report.skip(Part.WRITE(name=name), Why.ONE_SIDE_WRITES(who="f" if name in we_write else "the reference"))
    return compared
