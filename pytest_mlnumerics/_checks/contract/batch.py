"""The clause `batch`: a row of a result depends neither on the other rows nor on their number."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.dtypes import Array, widen
from ..._core.exceptions import Unsupported, attempt
from ..._execution.keys import Key, Kind, Results
from ..._execution.leaves import Leaf
from .agreement import Broken, Contract, unsupported_by_f
from .trials import INCOMING, Case, run


def batch_axes(case: Case, batch_axis: Any) -> dict[str, int]:
    """The axis of each batched argument, by name."""
    count = len(case.program.args)
    each = list(batch_axis) if isinstance(batch_axis, tuple | list) else None
    if any(axis is not None and type(axis) is not int for axis in each or [batch_axis]):
        raise TypeError(f"batch_axis must be an int, or an int or None for each argument, not {batch_axis!r}")
    if each is not None and len(each) != count:
        raise ValueError(f"batch_axis has {len(each)} entries, and args {count}; give one for each argument")
    axes, leaves = {}, replace(case, cotangents={}).tensors
    for name, leaf in leaves.items():
        position = int(name[5 : name.index("]")]) if name.startswith("args[") else None
        axis = batch_axis if each is None else None if position is None else each[position]
        if axis is not None and (each is not None or leaf.values.ndim):
            if not -leaf.values.ndim <= axis < leaf.values.ndim:
                raise ValueError(f"batch_axis={axis} is no axis of {name}, whose shape is {leaf.values.shape}")
            axes[name] = axis % leaf.values.ndim
    sizes = {name: leaves[name].values.shape[axis] for name, axis in axes.items()}
    if len(set(sizes.values())) != 1 or min(sizes.values()) < 2:
        raise ValueError(
            f"batch_axis needs one size, of at least 2, in all batched arguments, and finds {sizes}."
            " Give an axis or None for each argument, as in batch_axis=(0, None)"
        )
    return axes


def check_batch(contract: Contract, arguments: Mapping[str, int]) -> None:
    __tracebackhide__ = True
    case = contract.case
    first, axis = next(iter(arguments.items()))
    size = case.tensors[first].values.shape[axis]
    rows, outputs = np.arange(size), {name: y for name, y in contract.plain.items() if name.kind is Kind.OUTPUT}
    subsets = [rows[: size - 1], rows[-1:]] if size > 2 else [rows[-1:]]
    if isinstance(fewer := attempt(run, _rows(replace(case, cotangents={}), arguments, subsets[0])), Unsupported):
        contract.skipped["batch: another number of rows"] = unsupported_by_f(fewer)
        subsets, results = [], {key: axis for key, y in outputs.items() if y.values.shape[axis : axis + 1] == (size,)}
    else:
        changed = {key: _changed_axes(y, fewer.results[key], size) for key, y in outputs.items()}
        results = {key: axes[0] for key, axes in changed.items() if len(axes) == 1}
    contract.skipped.update(
        {
            f"batch: {name}": "it lacks the axis; select the others with outputs="
            for name in outputs
            if name not in results
        }
    )
    if not results:
        contract.skipped["batch"] = "no output has the axis"
        return
    # A mean over the rows rightly depends on their number, so its gradient is left out too.
    batched = {key.name: axis for key, axis in results.items()}
    unbatched = {
        INCOMING.format(n): {"values": np.zeros_like(u.values)} for n, u in case.cotangents.items() if n not in batched
    }
    if unbatched:
        contract = contract.on(case := case.changed(unbatched))
    inputs = {**arguments, **{INCOMING.format(name): axis for name, axis in batched.items() if name in case.cotangents}}
    results |= {key: axis for name, axis in arguments.items() if (key := Key(Kind.GRADIENT, name)) in contract.plain}
    for kept in (rows[::2], rows[1::2]):
        found = _taken(run(_replaced(case, inputs, kept)).results, results, kept)
        when = f"in rows {kept[0]}::2, when the other rows change"
        contract.require_agreement("batch", when, _put_back(found, contract.plain, results, kept))
    for kept in subsets:
        when = f"with {kept.size} of {size} rows"
        if isinstance(outcome := attempt(run, _rows(case, inputs, kept)), Unsupported):
            contract.skipped["batch: another number of rows"] = unsupported_by_f(outcome)
            continue
        found = contract.require_clean(outcome, "batch", when)
        for key, rows_alone in _taken(contract.plain, results, kept).items():
            if (shape := found[key].values.shape) != rows_alone.values.shape:
                raise Broken("batch", "forward", f"{when}, {key} has shape {shape}, not {rows_alone.values.shape}")
        try:
            contract.require_agreement("batch", when, _put_back(found, contract.plain, results, kept))
        except Broken:
            if not contract.is_random:
                raise
            contract.skipped["batch: another number of rows"] = "the random draws follow it; switch dropout off"


def _changed_axes(whole: Leaf, fewer: Leaf, size: int) -> list[int]:
    if whole.values.ndim != fewer.values.ndim:  # a squeeze has dropped the axis, which is reported later
        return [axis for axis, side in enumerate(whole.values.shape) if side == size][:1]
    sides = zip(whole.values.shape, fewer.values.shape, strict=False)
    changed = [axis for axis, (before, after) in enumerate(sides) if before != after]
    return changed if all(whole.values.shape[axis] == size for axis in changed) else []


def _rows(case: Case, axes: Mapping[str, int], kept: Array) -> Case:
    tensors = case.tensors
    return case.changed({n: {"values": tensors[n].values.take(kept, axis), "layout": None} for n, axis in axes.items()})


def _replaced(case: Case, axes: Mapping[str, int], kept: Array) -> Case:
    """Each other row takes its neighbour's values, which are valid ones, with floats shrunk so that they differ."""
    changes = {}
    for name, axis in axes.items():
        leaf = case.tensors[name]
        values = np.roll(leaf.values, 1, axis)
        if leaf.dtype.inexact:
            values = leaf.dtype.store(widen(values) * np.random.default_rng(0).uniform(0.3, 0.8, values.shape))
        np.moveaxis(values, axis, 0)[kept] = np.moveaxis(leaf.values, axis, 0)[kept]
        changes[name] = {"values": values}
    return case.changed(changes)


def _taken(results: Results, axes: Mapping[Key, int], kept: Array) -> Results:
    return {key: replace(results[key], values=results[key].values.take(kept, axis)) for key, axis in axes.items()}


def _put_back(found: Results, plain: Results, axes: Mapping[Key, int], kept: Array) -> Results:
    """The plain results, with the rows that were found in their places."""
    whole = {key: replace(plain[key], values=plain[key].values.copy()) for key in axes}
    for key, axis in axes.items():
        np.moveaxis(whole[key].values, axis, 0)[kept] = np.moveaxis(found[key].values, axis, 0)
    return whole
