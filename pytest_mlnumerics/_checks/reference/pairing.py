"""Lines a function up with its reference: parameters, outputs and writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._backends import output_trees, owner
from ..._compare.engine import compare
from ..._compare.report import report
from ..._core.dtypes import FLOAT32
from ..._core.trees import render
from ..._execution.keys import Results
from ..._execution.leaves import Leaf, same_bits, selected
from ..._execution.program import Program, is_floating, numeric, slot_name
from ..._execution.runs import Call
from .terms import Terms


def renamed(reference: Program, layers: Mapping[str, Any]) -> Program:
    """The reference with its parameters named after the layers of f that `layers` pairs them with."""
    pairs = [
        (f"parameter {theirs}.", f"parameter {ours}.") for ours, theirs in layers.items() if isinstance(theirs, str)
    ]

    def name(leaf: Leaf) -> str:
        old, new = max(
            (pair for pair in pairs if leaf.name.startswith(pair[0])), key=lambda p: len(p[0]), default=("", "")
        )
        return new + leaf.name[len(old) :]

    return replace(reference, inputs=tuple(replace(leaf, name=name(leaf)) for leaf in reference.inputs))


def quantized_parameters(program: Program) -> list[str]:
    """Those that are tensors of a subclass with its own storage, as torchao's are. A run uses them as they are."""
    return [
        slot_name(place.name, name, True)
        for place in program.places
        for name, slot in (place.module.slots.items() if place.module else ())
        if slot.is_parameter and name not in place.slots
    ]


def with_partners(ours: Program, reference: Program, *, gradients: bool) -> tuple[Program, list[str]]:
    """The reference with each input in the dtype of its namesake, and notes on those whose values differ."""
    own, theirs = ({leaf.name: leaf for leaf in program.inputs} for program in (ours, reference))
    for name in quantized_parameters(ours):
        theirs.pop(name, None)
    shapes = [
        {(name, leaf.values.shape) for name, leaf in side.items() if leaf.checked or name in other}
        for side, other in ((own, theirs), (theirs, own))
    ]
    if gradients and shapes[0] != shapes[1]:
        only = [
            ", ".join(f"{name} {shape}" for name, shape in sorted(a - b)) or "none" for a, b in (shapes, shapes[::-1])
        ]
        raise ValueError(
            f"parameters are paired by name and shape, and these have no partner. In f: {only[0]}."
            f" In the reference: {only[1]}. Name them alike, convert them with parameters=, leave them out of wrt=,"
            " or use grads=False"
        )
    inputs, differing = [], []
    for leaf in reference.inputs:
        partner = own.get(leaf.name)
        if partner is None or partner.values.shape != leaf.values.shape:
            inputs.append(replace(leaf, checked=False))
            continue
        if leaf.dtype is not partner.dtype:
            leaf = replace(leaf, values=partner.dtype.store(leaf.values), dtype=partner.dtype, original=None)
        is_same = same_bits(leaf.values, partner.values)
        inputs.append(replace(leaf, checked=partner.checked, values=partner.values if is_same else leaf.values))
        differing += [] if is_same else [leaf.name]
    names = ", ".join(differing[:6]) + (f" and {len(differing) - 6} more" if len(differing) > 6 else "")
    notes = [f"The modules hold different values for {names}; load one's state_dict into the other."]
    return replace(reference, inputs=tuple(inputs)), notes if differing else []


def check_structure(terms: Terms, ours: Any, theirs: Any) -> list[str]:
    """The trees must match, and the leaves that are no dense arrays must agree. Return the names of those."""
    __tracebackhide__ = True
    names, options = [], replace(terms.options, margin=None)
    for path, left, right, problem in output_trees.pairs(ours, theirs, strict=False):
        name = f"output{render(path)}"
        kinds = [None if (array := numeric(leaf)) is None else is_floating(array) for leaf in (left, right)]
        if problem is None and kinds[0] != kinds[1]:
            problem = f"dtypes differ: {_kind(left)} and the reference's {_kind(right)}"
        if problem:
            raise AssertionError(f"{terms.title}: {name}: {problem}")
        if kinds[1] is None:
            names += [name] if right is not None else []
            if (comparison := compare(left, right, options)).mismatches:
                raise AssertionError(f"{terms.title}: {name} must match: {report(comparison)}")
    return names


def check_leaves(title: str, ours: Results, theirs: Results, *, dtypes: bool) -> None:
    __tracebackhide__ = True
    for name, other in theirs.items():
        own = ours[name]
        if own.values.shape != other.values.shape:
            raise AssertionError(
                f"{title}: {name}: shapes differ: {own.values.shape} and the reference's {other.values.shape}"
            )
        # NumPy promotes bfloat16 and float8, which it only borrows, where the other frameworks do not.
        promoted = other.backend.name == "numpy" and own.dtype.numpy.kind not in "fc" and other.dtype.eps <= FLOAT32.eps
        # Frameworks disagree on the width of an index.
        promoted = promoted if own.dtype.inexact else own.backend is not other.backend
        if own.dtype.is_complex != other.dtype.is_complex or (dtypes and own.dtype is not other.dtype and not promoted):
            raise AssertionError(f"{title}: {name}: dtypes differ: {own.dtype} and the reference's {other.dtype}")


def check_dtypes_without_baseline(title: str, ours: Mapping[str, Leaf], truth: Mapping[str, Leaf], f: Program) -> None:
    """An output that the reference widens with its arguments must have the dtype of one of them."""
    __tracebackhide__ = True
    given = {leaf.dtype.part for leaf in f.inputs}
    for name, true in truth.items():
        own = ours[name].dtype
        # No framework has complex numbers that narrow.
        if own.part not in given and own is not true.dtype and not (own.is_complex and own.part is FLOAT32):
            raise AssertionError(
                f"{title}: {name}: dtypes differ: {own}, where the reference's follows its arguments'"
                f" ({', '.join(sorted(map(str, given)))}). Pass check_dtype=False if that is meant"
            )


def output_names(ours: Call, theirs: Call) -> dict[str, str]:
    """Ours by theirs. Trees that pair up name their leaves alike, unless a namedtuple faces a tuple."""
    own, other = (called.outputs | called.integers for called in (ours, theirs))
    return dict(zip((n for n in other if n not in own), (n for n in own if n not in other), strict=True))


def compared_writes(
    f: Program, ours: Call, reference: Program, theirs: Call, mutates: Any
) -> tuple[list[str], dict[str, str]]:
    """The arguments and buffers whose final values are results, and what is said of the other writes."""
    own, other = ({leaf.name: leaf for leaf in program.leaves} for program in (f, reference))
    named = set() if mutates is None else selected("mutates", mutates, list(own))
    compared, skipped = [], {}
    for name in dict.fromkeys([*ours.written, *theirs.written, *(name for name in own if name in named)]):
        in_both = (name in own or name in ours.written) and (name in other or name in theirs.written)
        is_buffer = name in own and own[name].role == "buffer"
        if in_both and (name in named or is_buffer or (name in ours.written and name in theirs.written)):
            compared.append(name)
        else:
            who = "f" if name in ours.written else "the reference"
            skipped[f"a write to {name}"] = f"only {who} makes it; name the argument in mutates= to compare it"
    return compared, skipped


def _kind(leaf: Any) -> str:
    return str(leaf.dtype) if owner(leaf) else type(leaf).__name__
