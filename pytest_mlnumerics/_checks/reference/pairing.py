"""Lines a function up with its reference: parameters, outputs, and the cotangent that both share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._backends import owner, trees
from ..._compare.engine import compare, make_options
from ..._compare.report import report
from ..._core.dtypes import FLOAT32, Array
from ..._core.rounding import random_factors
from ..._core.trees import render
from ..._execution.program import Leaf, Program


def pair_parameters(ours: Program, reference: Program, *, grads: bool | None) -> list[str]:
    """Give each reference input the dtype of its namesake. Return notes on those whose values differ."""
    own, theirs = ({leaf.name: leaf for leaf in program.inputs} for program in (ours, reference))
    shapes = [
        {(name, leaf.values.shape) for name, leaf in side.items() if leaf.checked or name in other}
        for side, other in ((own, theirs), (theirs, own))
    ]
    if grads is not False and shapes[0] != shapes[1]:
        only = [
            ", ".join(f"{name} {shape}" for name, shape in sorted(a - b)) or "none" for a, b in (shapes, shapes[::-1])
        ]
        raise ValueError(
            f"parameters are paired by name and shape, and these have no partner. In f: {only[0]}."
            f" In the reference: {only[1]}. Name them alike, pass them in args, or use grads=False"
        )
    differing = []
    for index, leaf in enumerate(reference.inputs):
        if (partner := own.get(leaf.name)) and partner.values.shape == leaf.values.shape:
            values = leaf.values if leaf.dtype is partner.dtype else partner.dtype.round(leaf.values)
            reference.inputs[index] = replace(leaf, values=values, dtype=partner.dtype, checked=partner.checked)
            if not np.array_equal(values, partner.values, equal_nan=True):
                differing.append(leaf.name)
    return [
        f"The modules hold different values for {', '.join(differing)}; load one's state_dict into the other."
    ] * bool(differing)


def check_structure(title: str, ours: Any, baseline: Any, truth: Any) -> None:
    """The trees must match, and every leaf that is not floating must equal the baseline's or the truth's."""
    __tracebackhide__ = True
    if all(leaf is None for _, leaf in trees.leaves(baseline)):
        raise ValueError(f"{title}: the reference returns nothing to compare; return its results, even in-place ones")
    exact = make_options(preset="exact", check_dtype=False)
    exact.margin = None
    true = {render(path): leaf for path, leaf in trees.leaves(truth)}
    for path, left, right, problem in trees.pairs(ours, baseline, strict=False):
        name = f"output{render(path)}"
        if problem is None and _is_floating(left) != _is_floating(right):
            problem = f"dtypes differ: {_kind(left)} and the reference's {_kind(right)}"
        if problem:
            raise AssertionError(f"{title}: {name}: {problem}")
        if not _is_floating(right):
            # Frameworks disagree on the width of an index.
            exact.check_dtype = owner(left) is owner(right)
            comparison = compare(left, right, exact)
            # Rounding can make or break a tie, so that the two runs of the reference pick different indices.
            if comparison.mismatches and compare(left, true.get(render(path), right), exact).mismatches:
                raise AssertionError(f"{title}: {name} must match exactly: {report(comparison)}")


def check_leaves(
    title: str, ours: Mapping[str, Leaf], base: Mapping[str, Leaf], *, dtypes: bool, in_numpy: bool = False
) -> None:
    __tracebackhide__ = True
    for name, theirs in base.items():
        own = ours[name]
        if own.values.shape != theirs.values.shape:
            raise AssertionError(
                f"{title}: {name}: shapes differ: {own.values.shape} and the reference's {theirs.values.shape}"
            )
        # NumPy promotes bfloat16 and float8, which it only borrows, where the other frameworks do not.
        promoted = in_numpy and own.dtype.numpy.kind not in "fc" and theirs.dtype.eps <= FLOAT32.eps
        if own.dtype.is_complex != theirs.dtype.is_complex or (
            dtypes and own.dtype is not theirs.dtype and not promoted
        ):
            raise AssertionError(f"{title}: {name}: dtypes differ: {own.dtype} and the reference's {theirs.dtype}")


def output_names(ours: list[str], theirs: list[str]) -> dict[str, str]:
    """Trees that pair up name their leaves alike, unless a namedtuple faces a tuple."""
    return dict(zip((n for n in ours if n not in theirs), (n for n in theirs if n not in ours), strict=True))


def shared_cotangents(
    ours: Mapping[str, Leaf], true: Mapping[str, Leaf], differentiable: Mapping[str, bool]
) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    found = {}
    for name, leaf in true.items():
        values = ours[name].dtype.round(random_factors(rng, leaf.values))
        found[name] = np.where(np.isfinite(leaf.values) & differentiable[name], values, 0)
    return found


def _is_floating(leaf: Any) -> bool:
    backend = owner(leaf)
    if backend is None:
        return isinstance(leaf, float | complex)
    dtype = backend.describe(leaf)[0]
    return dtype is not None and dtype.inexact


def _kind(leaf: Any) -> str:
    return str(leaf.dtype) if owner(leaf) else type(leaf).__name__
