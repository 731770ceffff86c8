"""A program at one point and in one precision, seen as a map between flat real vectors."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._compare.report import index_text
from ..._core.dtypes import FLOAT64, Array, DType, coarser, widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.keys import Kind
from ..._numerics.differences import Rounding, Slopes, slopes
from ..._run.leaves import Leaf, coarsest
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run
from .rounding import measured_rounding, nominal_rounding


def flat(values: Array) -> Array:
    """In float64. A complex element becomes two real ones."""
    return np.ascontiguousarray(widen(values)).reshape(-1).view(np.float64)


def unflat(vector: Array, like: Array) -> Array:
    vector = np.ascontiguousarray(vector)
    return (vector.view(np.complex128) if like.dtype.kind == "c" else vector).reshape(like.shape)


def element_name(leaf: Leaf, position: int) -> str:
    element, part = divmod(position, 2) if leaf.dtype.is_complex else (position, None)
    index = index_text(element, leaf.values.shape) if leaf.values.ndim else ""
    return leaf.name + index + ("" if part is None else (".real", ".imag")[part])


class Point:
    """`precision` None means the caller's own dtypes. All outputs are joined in one vector, `base`.

    `inside` is a dtype that the function is known to round to, whatever it is given.
    """

    def __init__(
        self,
        program: Program,
        precision: DType | None,
        values: Sequence[Array] | None = None,
        inside: DType | None = None,
    ) -> None:
        self.program, self.precision, self.inside, self.is_bounded = program, precision, inside, True
        self._stored = program.values if values is None else list(values)
        self.results = self._forward_pass(values)
        self.outputs = [leaf.on_host() for leaf in self.results.values()]
        sizes = [output.values.size * (2 if output.dtype.is_complex else 1) for output in self.outputs]
        self.spans = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self.size = sum(sizes)

    def with_inside(self, inside: DType) -> Point:
        return Point(self.program, self.precision, self.results.run.values, inside)

    def unbounded(self) -> Point:
        """The same point, from which differences may leave [0, 1]."""
        point = copy.copy(self)
        point.is_bounded = False
        return point

    def _forward_pass(self, values: Sequence[Array] | None) -> Results:
        __tracebackhide__ = True
        return execute(Run(self.program, self.precision, Mode.TRACKED, values=values))

    @functools.cached_property
    def values(self) -> list[Array]:
        return list(map(widen, self._stored))

    @functools.cached_property
    def base(self) -> Array:
        return _joined([output.values for output in self.outputs])

    def dtype(self, index: int) -> DType:
        own = self.program.inputs[index].dtype.in_precision(self.precision).part
        return coarser(own, self.inside or own)

    @property
    def coarsest(self) -> DType:
        return coarsest([*self.program.inputs, *self.outputs])

    def output_name(self, position: int) -> str:
        output, span = next(pair for pair in zip(self.outputs, self.spans, strict=True) if position < pair[1].stop)
        return element_name(output, position - span.start)

    @functools.cached_property
    def probabilities(self) -> list[int]:
        """The inputs that lie in [0, 1]. Outside it a loss may hit a device-side assert, which ends the process."""
        return [
            i for i, x in enumerate(self.values) if x.dtype.kind == "f" and x.size and x.min() >= 0 and x.max() <= 1
        ]

    def evaluate(self, values: Sequence[Array]) -> Array:
        """The outputs at other inputs, or NaN if those are outside the function's domain."""
        if self.is_bounded and not all(values[i].min() >= 0 and values[i].max() <= 1 for i in self.probabilities):
            return np.full_like(self.base, np.nan)
        results = attempt(self._forward_pass, values)
        if not isinstance(results, Unsupported):
            outputs = _joined([leaf.values for leaf in results.values()])
            if outputs.size == self.base.size:
                return outputs
        return np.full_like(self.base, np.nan)

    def moved(self, along: Mapping[int, Array], step: float) -> Array:
        """Where a probability would leave [0, 1], the outputs are extrapolated from three points inside."""
        values, inward = self.values.copy(), {}
        for index, direction in along.items():
            moved = direction * step
            moved += flat(values[index])
            values[index] = moved = unflat(moved, values[index])
            if self.is_bounded and index in self.probabilities and not 0 <= moved.min() <= moved.max() <= 1:
                inward[index] = moved.clip(0, 1) - moved
        if not inward:
            return self.evaluate(values)
        near, middle, far = (self.evaluate([x + k * inward.get(i, 0) for i, x in enumerate(values)]) for k in (1, 2, 3))
        return np.asarray(far + 3 * (near - middle))

    def slopes(self, along: Mapping[int, Array], steps: Sequence[float]) -> Slopes:
        measured = slopes(functools.partial(self.moved, along), self.base, steps, self.rounding)
        measured.error[np.isinf(self.base)] = 0  # a masked logit: constant, and never weighted
        return measured

    def cotangent(self, weights: Array) -> Array:
        """`weights` as the outputs' dtypes hold them, and 0 for an infinite output."""
        weights = np.where(np.isfinite(self.base), weights, 0)
        return _joined([y.dtype.part.round(weights[span]) for y, span in zip(self.outputs, self.spans, strict=True)])

    def by_output(self, vector: Array) -> dict[str, Array]:
        return {y.name: unflat(vector[span], y.values) for y, span in zip(self.outputs, self.spans, strict=True)}

    def vjp(self, weights: Array, values: Sequence[Array] | None = None) -> dict[int, Array]:
        """The rule's gradient of `weights @ outputs`, by input."""
        run = Run(self.program, self.precision, Mode.REVERSE, self.vectors(weights), values or self._stored)
        gradients = execute(run).of_kind(Kind.GRADIENT)
        return {index: flat(gradients[self.program.inputs[index].name].values) for index in self.program.checked}

    def jvp(self, along: Mapping[int, Array], values: Sequence[Array] | None = None) -> Array:
        """The rule's slope of every output along a direction."""
        tangents = {}
        for index, vector in along.items():
            leaf = self.program.inputs[index]
            tangents[leaf.name] = replace(leaf, data=unflat(vector, leaf.values))
        results = execute(Run(self.program, self.precision, Mode.FORWARD, tangents, values or self._stored))
        return np.where(np.isfinite(self.base), _joined([leaf.values for leaf in results.derivatives.values()]), 0)

    @functools.cached_property
    def rounding(self) -> Rounding:
        outputs = [
            (coarser(output.dtype, self.inside or FLOAT64), span)
            for output, span in zip(self.outputs, self.spans, strict=True)
        ]
        in_float64 = all(self.dtype(index) is FLOAT64 for index in self.program.checked)
        return (measured_rounding if in_float64 else nominal_rounding)(self.evaluate, self.values, self.base, outputs)

    def vectors(self, vector: Array) -> dict[str, Leaf]:
        """Cotangents in the outputs' dtypes."""
        values = self.by_output(vector)
        return {y.name: replace(y, data=y.dtype.store(values[y.name]), role="vector") for y in self.outputs}


def _joined(arrays: list[Array]) -> Array:
    return flat(arrays[0]) if len(arrays) == 1 else np.concatenate([np.zeros(0), *map(flat, arrays)])
