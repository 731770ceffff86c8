"""Reads the arrays that a run has made into leaves."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._backends import NUMPY, owner
from .._core.findings import Stop, wrong
from .._core.keys import Key, Kind
from .._report.words.common import Backward
from .elements import change, picked, same_bits
from .leaves import Leaf
from .passes import Passes
from .runs import Run


def changed_arguments(run: Run, passes: Passes) -> dict[Key, Leaf]:
    """The arguments, parameters and buffers that a plain call has written or replaced."""
    before = {leaf.name: leaf for leaf in run.program.leaves}
    for leaf, values in zip(run.program.inputs, run.values or (), strict=False):
        before[leaf.name] = replace(leaf, data=values)

    changed = {}
    for name, array in passes.arguments_after().items():
        backend = owner(array)
        if backend is None or not backend.is_plain(array):
            continue
        is_alias_or_immutable = name not in before or not backend.has_layouts
        if is_alias_or_immutable and array is passes.arguments_before.get(name):
            continue
        if name not in before:
            changed[Key(Kind.WRITTEN, name)] = Leaf.of_result(name, array)
            continue
        after = Leaf.of_result(name, array, role=before[name].role)
        if not same_bits(after, before[name].cast(after.dtype)):
            changed[Key(Kind.WRITTEN, name)] = after
    return changed


def read_derivative(run: Run, key: Key, like: Leaf, array: Any) -> Leaf:
    """A gradient or a tangent, as a leaf `like` the array that it belongs to. None stands for zeros."""
    __tracebackhide__ = True
    dtype = like.dtype if key.kind is Kind.TANGENT else like.dtype.in_precision(run.dtype)
    if array is None:
        return Leaf(like.name, np.zeros(like.shape, dtype.numpy), dtype, like.backend, like.device)

    derivative = Leaf.of_result(like.name, array if owner(array) else np.asarray(array))
    # NumPy promotes as it likes, and a rule may rightly cast to the one dtype that it is written for.
    must_keep_dtype = derivative.backend is not NUMPY and run.dtype is None and like.role != "number"
    if derivative.shape != like.shape or (must_keep_dtype and derivative.dtype is not dtype):
        facts = {"dtype": derivative.dtype, "shape": derivative.shape}
        raise Stop(wrong(Backward.MALFORMED(key=key, **facts, expected_dtype=dtype, expected_shape=like.shape)))

    if not derivative.is_on_host:
        return derivative.cast(dtype)
    values = derivative.values if dtype.is_complex else derivative.values.real
    return Leaf(like.name, np.asarray(values, dtype.numpy, order="C"), dtype, like.backend, like.device)


def conjugated(run: Run, key: Key, leaf: Leaf) -> Leaf:
    """A complex gradient as `d/d(real) + 1j * d/d(imag)`, whatever its framework's convention is."""
    if key.kind is Kind.GRADIENT and leaf.dtype.is_complex:
        return replace(leaf, data=run.program.autodiff.conjugate(leaf.values))
    return leaf


def source_of(key: Key) -> Key:
    """The array of a run from which a result is read."""
    return Key(Kind.WRITTEN, key.name) if key.kind is Kind.CHANGE else key


def as_wanted(run: Run, made: Mapping[Key, Leaf], keys: Collection[Key]) -> dict[Key, Leaf]:
    """Those of `keys` that can be read from the arrays that a run has made."""
    before = {leaf.name: leaf for leaf in run.program.leaves}
    leaves = {}
    for key in keys:
        leaf = made.get(source_of(key))
        if leaf is None or (key.kind is Kind.CHANGE and key.name not in before):
            continue
        leaf = change(before[key.name], leaf) if key.kind is Kind.CHANGE else conjugated(run, key, leaf)
        leaves[key] = picked(leaf, run.picks[key]) if key in run.picks else leaf
    return leaves
