"""A program whose arguments are a batch of sequences, and which may call its function on parts of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..._backends import NUMPY, argument_trees, owner
from ..._core.axes import Axes
from ..._core.dtypes import Array, DType, largest_finite, widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.trees import Path, render
from ..._run.leaves import Leaf, coarsest
from ..._run.prepare import Request
from ..._run.program import Bound, Program, argument_leaves
from .layouts import Layout

Arrays = dict[str, Any]
Cut = Callable[[Any, int], Any]  # from an argument and its axis of positions to the part that one call gets


@dataclass(frozen=True, eq=False)
class Batch(Program):
    """Its outputs have one entry on axis 0 for each real position, row by row, or if pooled one for each row.

    So any two arrangements of the same batch give outputs of the same shapes.
    """

    axes: Mapping[str, int] = field(kw_only=True)  # of each sequence among the arguments. With 0 there is one row
    real: Array = field(kw_only=True)  # rows by positions: false where a row is padded
    arrange: Callable[[Batch, Bound], Arrays] = field(kw_only=True)  # makes the calls
    layouts: Mapping[str, Layout] = field(kw_only=True)  # of the outputs that are checked
    row_axes: Mapping[str, int] = field(kw_only=True, default_factory=dict)  # of the arguments that have only rows
    # Makes one call, and returns more than its outputs: the search for a layer adds those of each layer.
    tap: Callable[[Bound, Callable[[], Arrays]], Arrays] | None = field(kw_only=True, default=None)
    state: frozenset[str] = field(kw_only=True, default=frozenset())  # the leaves that make up a step's cache

    @property
    def input_dtype(self) -> DType:
        """The full pass does not read a cache, so a narrow one excuses no error."""
        return coarsest(leaf for leaf in self.inputs if leaf.name not in self.state)

    @property
    def rows(self) -> int:
        return int(self.real.shape[0])

    @property
    def length(self) -> int:
        return int(self.real.shape[1])

    @property
    def has_rows(self) -> bool:
        return all(self.axes.values())

    @property
    def sequences(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.name in self.axes]

    def invoke(self, bound: Bound) -> Any:
        return self.arrange(self, bound)

    def named(self, tree: Any) -> Arrays:
        return dict(tree)

    def call(self, bound: Bound, cut: Cut, *extra: Array, row: int | None = None) -> Arrays:
        """The outputs of one call, on a part of each sequence and with `extra` after the other arguments."""
        like = self.sequences[0]
        shards = like.backend.shards_of_rows(like.placement) if self.has_rows else 1

        def outputs(part: Bound, extra: Iterable[Array]) -> Arrays:
            placement = like.backend.rows_placement(like.placement)
            added = [like.backend.adopt(values.copy(), like.device, None, placement) for values in extra]
            return self.tapped(bound, lambda: Program.invoke(self, part._replace(args=(*part.args, *added))))

        part, rows = self.cut(bound, cut, row), self.rows if row is None else 1
        if rows % shards == 0 or any(values.ndim == 1 for values in extra):  # offsets, of sequences in one row
            return outputs(part, extra)
        if not isinstance(found := attempt(outputs, part, extra), Unsupported):
            return found
        # A function that is mapped over devices needs as many rows on each, so rows are repeated.
        repeated = np.arange(math.lcm(rows, shards)) % rows
        filled = self.cut(part, lambda x, _: taken(x, 0, repeated), repeated)
        found = outputs(filled, (values[repeated] for values in extra))
        return {name: taken(y, 0, np.arange(rows)) if y.shape[:1] == repeated.shape else y for name, y in found.items()}

    def tapped(self, bound: Bound, run: Callable[[], Any]) -> Arrays:
        def outputs() -> Arrays:
            return Program.named(self, run())

        return self.tap(bound, outputs) if self.tap else outputs()

    def cut(self, bound: Bound, cut: Cut, row: int | Array | None = None) -> Bound:
        """With a `row`, the arguments that have only rows are cut down to it."""

        def mapped(root: str, tree: Any) -> Any:
            def visit(path: Path, leaf: Any) -> Any:
                name = root + render(path)
                if row is not None and name in self.row_axes:
                    return taken(leaf, self.row_axes[name], np.atleast_1d(row))
                return cut(leaf, self.axes[name]) if name in self.axes else leaf

            return argument_trees.map(visit, tree)

        args = tuple(mapped(f"args[{index}]", x) for index, x in enumerate(bound.args))
        return bound._replace(args=args, kwargs={k: mapped(f"kwargs[{k!r}]", x) for k, x in bound.kwargs.items()})

    def with_rows(self, rows: Array) -> Batch:
        """The given rows, which may repeat."""
        if np.array_equal(rows, np.arange(self.rows)):
            return self
        axes = {**dict.fromkeys(self.axes, 0), **self.row_axes}
        values = {leaf.name: leaf.values.take(rows, axes[leaf.name]) for leaf in self.leaves if leaf.name in axes}
        return replace(self.with_values(values), real=self.real[rows])

    def with_values(self, values: Mapping[str, Array]) -> Batch:
        def new(leaf: Leaf) -> Leaf:
            return replace(leaf, data=values[leaf.name], layout=None, original=None) if leaf.name in values else leaf

        return replace(self, inputs=tuple(map(new, self.inputs)), constants=tuple(map(new, self.constants)))

    def changed(self, where: Array, others: Mapping[str, Array]) -> Batch:
        """With the values of `others` at the positions that `where` marks."""
        leaves = (leaf for leaf in self.sequences if leaf.name in others)
        return self.with_values({x.name: np.where(self.spread(where, x), others[x.name], x.values) for x in leaves})

    def spread(self, where: Array, sequence: Leaf) -> Array:
        """A mask over rows and positions, in the shape of an argument."""
        shape = [1] * sequence.values.ndim
        shape[0], shape[self.axes[sequence.name]] = self.rows, self.length
        return np.broadcast_to(where.reshape(shape), sequence.values.shape)

    def is_pooled(self, output: str) -> bool:
        return output in self.layouts and self.layouts[output].positions is None

    def entries(self, where: Array, output: str) -> Array:
        """A mask over rows and positions, as one over the first axis of an output."""
        return np.asarray(where.any(axis=1) if self.is_pooled(output) else where[self.real])

    def other_values(self, seed: int, scale: float) -> dict[str, Array]:
        """For each sequence, valid values that differ at each element. Floats are up to `scale` times as large."""
        rng, others = np.random.default_rng(seed), {}
        for leaf in self.sequences:
            values = leaf.values
            if leaf.dtype.inexact:
                # A neighbour's value has the sign that its feature needs.
                neighbours = widen(np.roll(values, 1, self.axes[leaf.name]))
                largest = largest_finite(neighbours) or 1.0
                limit = 1.0 if largest <= 1 else leaf.dtype.largest  # a probability stays one
                factor = min(scale, limit / largest)
                others[leaf.name] = leaf.dtype.store(neighbours * factor * rng.uniform(0.5, 1, values.shape))
            elif (ids := np.unique(values)).size > 1:
                steps = rng.integers(1, ids.size, values.shape)
                others[leaf.name] = ids[(np.searchsorted(ids, values) + steps) % ids.size]
        return others


def taken(array: Any, axis: int, *indices: Array) -> Any:
    """`array` indexed with one array for each axis from `axis` on."""
    return (owner(array) or NUMPY).taken(array, axis, *indices)


class Size(NamedTuple):
    rows: int
    length: int

    @classmethod
    def of(cls, shape: tuple[int, ...], axis: int) -> Size:
        """With positions on axis 0, there is one row."""
        return cls(shape[0] if axis else 1, shape[axis])


def sequence_axes(request: Request, axis: Axes) -> tuple[dict[str, int], Size]:
    """The axis of positions of each sequence by name, and the size that they share."""
    axis.require_one_for_each(len(request.args))
    axes, sizes = {}, {}
    for argument, name, leaf in argument_leaves(request.args, {}):
        if owner(leaf) and (own_axis := axis.axis_of(argument, name, tuple(leaf.shape))) is not None:
            axes[name], sizes[name] = own_axis, Size.of(tuple(leaf.shape), own_axis)
    if not axes:
        raise ValueError("args hold no sequence; pass arrays with rows on axis 0 and positions on `axis`")
    if len(set(sizes.values())) > 1 or len(set(map(bool, axes.values()))) > 1:
        each = "; ".join(f"{name} has {rows} rows of length {length}" for name, (rows, length) in sizes.items())
        raise ValueError(
            f"the sequences differ in length or in rows: {each}."
            " If one is no sequence, give an axis or None for each argument, as in axis=(1, None)"
        )

    # A keyword argument has no entry in `axis`, so it is a sequence if it has the shape of one.
    first_axis, size = next(iter(axes.values())), next(iter(sizes.values()))
    for _, name, leaf in argument_leaves((), request.kwargs):
        if owner(leaf) and len(leaf.shape) > first_axis and Size.of(tuple(leaf.shape), first_axis) == size:
            axes[name] = first_axis
    return axes, size


def axes_of_rows(request: Request, batch_axis: Axes, sequences: Mapping[str, int], rows: int) -> dict[str, int]:
    """The axis of rows of each argument that is no sequence, by name."""
    batch_axis.require_one_for_each(len(request.args))
    axes: dict[str, int] = {}
    for argument, name, leaf in argument_leaves(request.args, request.kwargs):
        axis = batch_axis.axis_of(argument, name, tuple(leaf.shape)) if owner(leaf) and name not in sequences else None
        if axis is not None and leaf.shape[axis] != rows:
            raise ValueError(
                f"batch_axis says that {name} has {leaf.shape[axis]} rows, and the sequences have {rows}."
                " Give an axis or None for each argument, as in batch_axis=(None, 0, None)"
            )
        axes |= {} if axis is None else {name: axis}
    if batch_axis.first is not None and not axes:
        raise ValueError("batch_axis is for arguments that are no sequences; leave those out, as in axis=(1, None)")
    return axes
