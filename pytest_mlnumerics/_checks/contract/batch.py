"""The clause `batch`: a row of a result depends neither on the other rows nor on their number."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ..._core.axes import Axes
from ..._core.dtypes import Array, widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Stop
from ..._core.keys import Key, Kind
from ..._report.words.common import Frame
from ..._report.words.contract import Broken, When
from ..._report.words.skips import Part, Why
from ..._run.elements import zeros_like
from ..._run.leaves import Leaf
from ..._run.program import argument_leaves
from ..._run.runs import Results, Run
from .contract import Contract, broken, stop_at
from .tensors import holding, tensors_of, with_tensors

_RowAxes: TypeAlias = Mapping[Key, int]  # for each tensor or result that has rows, the axis along which they lie


def batched_arguments(run: Run, batch_axis: Axes) -> _RowAxes:
    program, tensors = run.program, tensors_of(run)
    batch_axis.require_one_for_each(len(program.args))
    axes = {}
    for argument, name, _ in argument_leaves(program.args, program.kwargs):
        key = Key(Kind.ARGUMENT, name)
        if key in tensors and (axis := batch_axis.axis_of(argument, name, tensors[key].shape)) is not None:
            axes[key] = axis

    sizes = {key.name: tensors[key].shape[axis] for key, axis in axes.items()}
    if len(set(sizes.values())) != 1 or min(sizes.values()) < 2:
        raise ValueError(
            f"batch_axis needs one size, of at least 2, in all batched arguments, and finds {sizes}."
            " Give an axis or None for each argument, as in batch_axis=(0, None)"
        )
    return axes


def check_batch(contract: Contract, arguments: _RowAxes) -> None:
    __tracebackhide__ = True
    first, axis = next(iter(arguments.items()))
    rows = np.arange(tensors_of(contract.run)[first].shape[axis])
    subsets = [rows[:-1], rows[-1:]] if rows.size > 2 else [rows[-1:]]
    if contract.deterministic:  # kernels change their tiles, and so the order of a sum, at powers of two
        counts = {2**power + step for power in range(rows.size.bit_length()) for step in (-1, 0, 1)}
        subsets += [rows[-count:] for count in sorted(counts) if 1 < count < rows.size - 1]

    fewer = attempt(contract.execute, _only_rows(contract.run.without_derivative(), arguments, subsets[0]))
    if isinstance(fewer, Unsupported):
        contract.report.skip(Part.OTHER_ROW_COUNT(), Why.UNSUPPORTED(error=fewer))
        subsets = []
    results = _batched_outputs(contract, fewer, axis, rows.size)
    if not results:
        contract.skip_clause("batch", Why.NO_BATCHED_OUTPUT())
        return

    inputs, unbatched = dict(arguments), {}
    for name, cotangent in contract.run.cotangents.items():
        if Key(Kind.OUTPUT, name) in results:
            inputs[Key(Kind.COTANGENT, name)] = results[Key(Kind.OUTPUT, name)]
        else:  # a mean over the rows rightly depends on their number, so its gradient is left out too
            unbatched[Key(Kind.COTANGENT, name)] = zeros_like(cotangent)
    if unbatched:
        contract = contract.on(with_tensors(contract.run, unbatched))
    for key, axis in arguments.items():
        if Key(Kind.GRADIENT, key.name) in contract.plain:
            results[Key(Kind.GRADIENT, key.name)] = axis

    for kept in rows[::2], rows[1::2]:
        _check_other_rows(contract, inputs, results, kept)
    for kept in subsets:
        _check_fewer_rows(contract, inputs, results, kept, rows.size)


def _batched_outputs(contract: Contract, fewer: Results | Unsupported, axis: int, size: int) -> dict[Key, int]:
    """An output has rows along the one axis that shrinks in a run on `fewer` rows. Without one, its shape must tell."""
    batched = {}
    for name, whole in contract.plain.outputs.items():
        key = Key(Kind.OUTPUT, name)
        if isinstance(fewer, Unsupported):
            axes = [axis] if whole.shape[axis : axis + 1] == (size,) else []
        else:
            axes = _shrunk_axes(whole, fewer[key], size)
        if len(axes) == 1:
            batched[key] = axes[0]
        else:
            contract.report.skip(Part.OF_CLAUSE(clause="batch", part=key), Why.LACKS_BATCH_AXIS())
    return batched


def _shrunk_axes(whole: Leaf, fewer: Leaf, size: int) -> list[int]:
    if len(whole.shape) != len(fewer.shape):  # a squeeze has dropped the axis, which is reported later
        return [axis for axis, side in enumerate(whole.shape) if side == size][:1]
    changed = [axis for axis, side in enumerate(whole.shape) if side != fewer.shape[axis]]
    return changed if all(whole.shape[axis] == size for axis in changed) else []


def _check_other_rows(contract: Contract, inputs: _RowAxes, results: _RowAxes, kept: Array) -> None:
    __tracebackhide__ = True
    changed = contract.execute(_with_other_rows(contract.run, inputs, kept))
    rows = {key: changed[key].values.take(kept, axis) for key, axis in results.items()}
    when = When.OTHER_ROWS_CHANGE(first=kept[0])
    contract.require_agreement("batch", when, _put_back(rows, contract.plain, results, kept))


def _check_fewer_rows(contract: Contract, inputs: _RowAxes, results: _RowAxes, kept: Array, size: int) -> None:
    __tracebackhide__ = True
    when = When.FEWER_ROWS(count=kept.size, total=size)
    fewer = attempt(contract.execute, _only_rows(contract.run, inputs, kept))
    if isinstance(fewer, Unsupported):
        contract.report.skip(Part.OTHER_ROW_COUNT(), Why.UNSUPPORTED(error=fewer))
        return
    stop_at(contract.misuse(fewer.memory.faults, "batch", when))

    for key, axis in results.items():
        whole = contract.plain[key].shape
        expected = (*whole[:axis], kept.size, *whole[axis + 1 :])
        if fewer[key].shape != expected:
            problem = Broken.ROW_SHAPE(key=key, shape=fewer[key].shape, expected=expected)
            raise Stop(broken("batch", Frame.WITH_REASON(reason=when, problem=problem), is_backward=False))

    rows = {key: fewer[key].values for key in results}
    finding = contract.disagreement("batch", when, _put_back(rows, contract.plain, results, kept))
    if finding and contract.is_random:
        contract.report.skip(Part.OTHER_ROW_COUNT(), Why.DRAWS_FOLLOW_ROWS())
    else:
        stop_at(finding)


def _only_rows(run: Run, axes: _RowAxes, kept: Array) -> Run:
    tensors, changed = tensors_of(run), {}
    for key, axis in axes.items():
        changed[key] = replace(tensors[key], data=tensors[key].values.take(kept, axis), layout=None)
    return with_tensors(run, changed)


def _with_other_rows(run: Run, axes: _RowAxes, kept: Array) -> Run:
    """Each other row takes its neighbour's values, which are valid ones. Floats also shrink, so that they differ."""
    tensors, changed = tensors_of(run), {}
    for key, axis in axes.items():
        leaf = tensors[key]
        values = np.roll(leaf.values, 1, axis)
        if leaf.dtype.inexact:
            values = leaf.dtype.store(widen(values) * np.random.default_rng(0).uniform(0.3, 0.8, values.shape))
        np.moveaxis(values, axis, 0)[kept] = np.moveaxis(leaf.values, axis, 0)[kept]
        changed[key] = holding(leaf, values)
    return with_tensors(run, changed)


def _put_back(rows: Mapping[Key, Array], plain: Results, axes: _RowAxes, kept: Array) -> Results:
    """The plain results, with `rows` in the places of those that are `kept`."""
    leaves = {}
    for key, axis in axes.items():
        values = plain[key].values.copy()
        np.moveaxis(values, axis, 0)[kept] = np.moveaxis(rows[key], axis, 0)
        leaves[key] = replace(plain[key], data=values).beside(plain[key])
    return plain.holding(leaves)
