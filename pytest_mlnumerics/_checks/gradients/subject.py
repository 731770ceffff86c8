"""A program at one point and in one precision, seen as a map between flat real vectors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._compare.report import index_text
from ..._core.dtypes import FLOAT64, Array, DType
from ..._core.layouts import Layout, named_layout
from ..._execution.program import Leaf, Program, coarsest
from ..._numerics.differences import Rounding, Slopes, slopes
from .coarseness import measured_rounding, nominal_rounding


def flat(values: Array) -> Array:
    """A complex element becomes two real ones."""
    return np.ascontiguousarray(values).reshape(-1).view(np.float64)


def unflat(vector: Array, like: Array) -> Array:
    return np.ascontiguousarray(vector).view(like.dtype).reshape(like.shape)


def element_name(leaf: Leaf, position: int) -> str:
    element, part = divmod(position, 2) if leaf.dtype.is_complex else (position, None)
    index = index_text(element, leaf.values.shape) if leaf.values.ndim else ""
    return leaf.name + index + ("" if part is None else (".real", ".imag")[part])


class HiddenNoise(NamedTuple):
    """Rounding that does not show at a subject's own point, and was measured elsewhere."""

    outputs: Array | float
    rules: Mapping[tuple[str, int], float]  # in one element of a derivative, by mode and input


_NONE_HIDDEN = HiddenNoise(0.0, {})


class Subject:
    """`precision` None means the caller's own dtypes. All outputs are joined in one vector."""

    def __init__(
        self,
        program: Program,
        precision: DType | None,
        values: Sequence[Array] | None = None,
        hidden: HiddenNoise = _NONE_HIDDEN,
    ) -> None:
        self.program, self.precision, self.hidden = program, precision, hidden
        self.values = [leaf.values for leaf in program.inputs] if values is None else list(values)
        with program.precision(precision):
            arrays = program.outputs(program.build(self.values, precision))
            self.outputs = list(map(program.describe, program.output_names, arrays))
        sizes = [flat(output.values).size for output in self.outputs]
        self.spans = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self.base = self._join([output.values for output in self.outputs])

    def dtype(self, index: int) -> DType:
        return self.program.inputs[index].dtype_in(self.precision).part

    @property
    def coarsest(self) -> DType:
        return coarsest([*self.program.inputs, *self.outputs])

    def output_name(self, position: int) -> str:
        output, span = next(pair for pair in zip(self.outputs, self.spans, strict=True) if position < pair[1].stop)
        return element_name(output, position - span.start)

    def evaluate(self, values: Sequence[Array]) -> Array:
        """The outputs at other inputs, or NaN if the function rejects those."""
        try:
            with self.program.precision(self.precision):
                outputs = self.program.outputs(self.program.build(values, self.precision))
                return self._join(list(map(self.program.read, outputs))).reshape(self.base.shape)
        except Exception:
            return np.full_like(self.base, np.nan)

    def moved(self, index: int, along: Array, step: float) -> Array:
        values = self.values.copy()
        values[index] = unflat(flat(values[index]) + step * along, values[index])
        return self.evaluate(values)

    def slopes(self, index: int, along: Array, steps: Sequence[float]) -> Slopes:
        found = slopes(functools.partial(self.moved, index, along), self.base, steps, self.rounding)
        found.error[np.isinf(self.base)] = 0  # a masked logit: constant, and never weighted
        return found

    def cotangent(self, weights: Array) -> Array:
        """`weights` as the outputs' dtypes hold them, and 0 for an infinite output."""
        weights = np.where(np.isfinite(self.base), weights, 0)
        return self._join([y.dtype.part.round(weights[span]) for y, span in zip(self.outputs, self.spans, strict=True)])

    def pull(
        self, weights: Array, values: Sequence[Array] | None = None, layout: str = "contiguous"
    ) -> dict[int, Array]:
        """The claimed gradient of `weights @ outputs`, by input.

        It runs the forward pass anew, since some kernels overwrite what they saved.
        """
        program, conjugate = self.program, self.program.autodiff.conjugate
        with program.precision(self.precision):
            cotangents = [
                program.array(y, conjugate(unflat(weights[span], y.values)), None, _layout(layout, y))
                for y, span in zip(self.outputs, self.spans, strict=True)
            ]
            gradients = program.vjp(program.build(values or self.values, self.precision), cotangents)
            return {
                i: flat(conjugate(self._read(g, self.values[i])))
                for i, g in zip(program.checked, gradients, strict=True)
            }

    def push(self, index: int, along: Array, values: Sequence[Array] | None = None) -> Array:
        """The claimed slope of every output along a direction in one input."""
        program = self.program
        with program.precision(self.precision):
            tangents = [
                program.array(program.inputs[i], unflat(along, x) if i == index else np.zeros_like(x), self.precision)
                for i, x in enumerate(self.values)
                if program.inputs[i].checked
            ]
            found = program.jvp(program.build(values or self.values, self.precision), tangents)
            joined = self._join([self._read(t, y.values) for t, y in zip(found, self.outputs, strict=True)])
        return np.where(np.isfinite(self.base), joined, 0)

    @functools.cached_property
    def rounding(self) -> Rounding:
        outputs = [(output.dtype, span) for output, span in zip(self.outputs, self.spans, strict=True)]
        if all(self.dtype(index) is FLOAT64 for index in self.program.checked):
            found = measured_rounding(self.evaluate, self.values, self.base, outputs)
        else:
            found = nominal_rounding(self.base, outputs)
        return found._replace(floor=found.floor + self.hidden.outputs)

    def _read(self, array: Any, like: Array) -> Array:
        values = self.program.read(array)
        if values.shape != like.shape:
            raise AssertionError(f"a derivative has shape {values.shape} where {like.shape} belongs")
        return values if values.dtype == like.dtype else values.real.astype(like.dtype)

    @staticmethod
    def _join(arrays: list[Array]) -> Array:
        return flat(arrays[0]) if len(arrays) == 1 else np.concatenate([np.zeros(0), *map(flat, arrays)])


def _layout(name: str, leaf: Leaf) -> Layout | None:
    return None if name == "contiguous" else named_layout(name, leaf.values.shape)
