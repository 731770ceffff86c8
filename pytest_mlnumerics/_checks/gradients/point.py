"""A program at one point and in one precision, seen as a map between flat real vectors."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._compare.report import index_text
from ..._core.dtypes import FLOAT32, FLOAT64, Array, DType, coarser, widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.keys import Kind
from ..._judge.sides import Side
from ..._numerics.differences import Rounding, Slopes, slopes, typical_size
from ..._run.cotangents import random_factors
from ..._run.leaves import Leaf, coarsest
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run
from .rounding import NOT_FLOAT64, may_be_residue, measured_rounding, nominal_rounding

# Noise above this is more than float64's, even where a float32 part is nearly saturated.
PART_FLOAT32 = 2.0**-40
# Noise of up to this many of its eps is still float32's.
FLOAT32_SLACK = 128
# Outputs whose weights differ by more than this factor lie partly in a tail.
UNEVEN = 1e-4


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


@dataclass
class Calls:
    """How a point is run, really or in a replay, and how often it has been."""

    execute: Callable[[Run], Results] = execute
    are_exact: bool = False  # whether a complete record shows that they compute in float64 throughout
    count: int = 0

    def make(self, run: Run) -> Results:
        __tracebackhide__ = True
        self.count += 1
        return self.execute(run)


class Point:
    """All outputs are joined in one vector, `base`."""

    def __init__(
        self,
        results: Results,
        modes: Sequence[str],
        rng: np.random.Generator,
        inside: DType | None = None,
        calls: Calls | None = None,
        forward: Side | None = None,
    ) -> None:
        """`results` have the outputs, and `forward` the record of the function in the caller's own dtypes.

        `inside` is a dtype that the function is known to round to, whatever it is given.
        """
        run = results.run
        self.program: Program = run.program
        self.precision = run.dtype  # None means the caller's own dtypes
        self.modes, self.rng, self.inside, self.is_bounded = modes, rng, inside, True
        self.calls = calls or Calls()
        self.results = results
        self.forward = forward or Side(results, results.keys())
        self._stored = run.program.values if run.values is None else list(run.values)
        self.outputs = [leaf.on_host() for leaf in results.outputs.values()]
        sizes = [output.values.size * (2 if output.dtype.is_complex else 1) for output in self.outputs]
        self.spans = [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self.size = sum(sizes)
        self._typical_gradients: dict[int, tuple[float, float]] = {}

    def with_inside(self, inside: DType) -> Point:
        return Point(self.results, self.modes, self.rng, inside, self.calls, self.forward)

    def at(self, values: Sequence[Array]) -> Point:
        point = Point(self._forward_pass(values), self.modes, self.rng, self.inside, self.calls, self.forward)
        return point.moving(self.movable)

    def moving(self, indices: Sequence[int]) -> Point:
        """The same point, at which only these inputs are tested and moved."""
        point = copy.copy(self)
        point.movable = list(indices)
        return point

    def unbounded(self) -> Point:
        """The same point, from which differences may leave [0, 1]."""
        point = copy.copy(self)
        point.is_bounded = False
        return point

    def _forward_pass(self, values: Sequence[Array] | None) -> Results:
        __tracebackhide__ = True
        return self.calls.make(Run(self.program, self.precision, Mode.TRACKED, values=values))

    @functools.cached_property
    def values(self) -> list[Array]:
        return list(map(widen, self._stored))

    @functools.cached_property
    def base(self) -> Array:
        return joined([output.values for output in self.outputs])

    @functools.cached_property
    def movable(self) -> list[int]:
        """The checked inputs that have a finite element."""
        return [index for index in self.program.checked if np.isfinite(self.values[index]).any()]

    def dtype(self, index: int) -> DType:
        own = self.program.inputs[index].dtype.in_precision(self.precision).part
        return coarser(own, self.inside or own)

    @property
    def coarsest(self) -> DType:
        return coarsest([*self.program.inputs, *self.outputs])

    @functools.cached_property
    def eps(self) -> float:
        """That of the dtype in which the function seems to compute."""
        return max(float(self.rounding.eps.max()), *(self.dtype(index).eps for index in self.movable))

    @property
    def is_noisy(self) -> bool:
        return self.eps >= NOT_FLOAT64

    @property
    def is_16_bit(self) -> bool:
        """Or as noisy, as TF32 is."""
        return self.eps > FLOAT32_SLACK * FLOAT32.eps

    @property
    def inner_dtype(self) -> DType:
        """A float32 part of a float64 run shows in its noise."""
        dtype = max(map(self.dtype, self.movable), key=lambda dtype: dtype.eps)
        return FLOAT32 if dtype.eps < PART_FLOAT32 < self.eps else dtype

    @property
    def largest_array(self) -> int:
        """The size of the largest array that the function is seen to compute with."""
        return max(self.forward.largest_array, *(leaf.size for leaf in (*self.program.inputs, *self.outputs)))

    @functools.cached_property
    def weights(self) -> Array:
        """A random cotangent. Each output counts relative to its size, so that large ones do not drown small ones."""
        weights = np.empty(self.size)
        for span, typical in zip(self.spans, self._typical_outputs, strict=True):
            np.divide(self._unit, np.abs(self.base[span]) + typical, out=weights[span])
        for output, span in zip(self.outputs, self.spans, strict=True):
            if output.dtype.part is not FLOAT64:  # in which a gradient must not underflow
                np.maximum(weights[span], output.dtype.smallest_normal**0.2, out=weights[span])
        weights *= random_factors(self.rng, weights)
        return self.cotangent(weights)

    @functools.cached_property
    def has_uneven_weights(self) -> bool:
        sizes = np.abs(self.weights[self.weights != 0])
        return bool(sizes.size and sizes.min() < UNEVEN * sizes.max())

    @functools.cached_property
    def _typical_outputs(self) -> list[float]:
        return [typical_size(self.base[span]) or 1.0 for span in self.spans]

    @property
    def _unit(self) -> float:
        """The size of a weighted output."""
        return min(self._typical_outputs)

    def plain_effect(self, index: int) -> float:
        """That of one element, if the outputs grow in proportion to the inputs. In a tail they grow far faster."""
        return self._unit * math.sqrt(max(1, self.size / self.values[index].size))

    @functools.cached_property
    def backward(self) -> Results:
        """The reverse run for `weights`."""
        __tracebackhide__ = True
        return self.calls.make(self.results.run.with_cotangents(self.vectors(self.weights)))

    @functools.cached_property
    def gradients(self) -> dict[int, Array]:
        return self._by_input(self.backward)

    def effect(self, index: int, along: Array) -> float:
        """By how much the weighted outputs move along a direction of one input, according to the rule."""
        if "rev" in self.modes:
            return norm(self.gradients[index] * along)
        return norm(self.weights * self.jvp({index: along}))

    def typical_gradient(self, index: int, steepest: float = 1.0) -> float:
        """The size of a typical element of `gradients`, up to `steepest` times that of a plain function."""
        if index not in self._typical_gradients:
            if "rev" in self.modes:
                typical = typical_size(self.gradients[index])
            else:
                along = random_factors(self.rng, flat(self.values[index]))
                typical = typical_size(self.weights * self.jvp({index: along})) * min(1, self.size / along.size) ** 0.5
            plain = self.plain_effect(index) / (typical_size(flat(self.values[index])) or 1.0)
            self._typical_gradients[index] = typical, plain
        typical, plain = self._typical_gradients[index]
        return min(typical, steepest * plain)

    def output_name(self, position: int) -> str:
        output, span = next(pair for pair in zip(self.outputs, self.spans, strict=True) if position < pair[1].stop)
        return element_name(output, position - span.start)

    @functools.cached_property
    def probabilities(self) -> list[int]:
        """The inputs that lie in [0, 1]. Outside it a loss may hit a device-side assert, which ends the process."""
        return [
            i for i, x in enumerate(self.values) if x.dtype.kind == "f" and x.size and x.min() >= 0 and x.max() <= 1
        ]

    def kept_inside(self, index: int, values: Array, move: Array) -> Array:
        """`values + move`, except that a probability stays one."""
        moved: Array = values + move
        return np.where((moved < 0) | (moved > 1), values - move, moved) if index in self.probabilities else moved

    def evaluate(self, values: Sequence[Array]) -> Array:
        """The outputs at other inputs, or NaN if those are outside the function's domain."""
        if self.is_bounded and not all(values[i].min() >= 0 and values[i].max() <= 1 for i in self.probabilities):
            return np.full_like(self.base, np.nan)
        return self._outputs_at(values)

    def _outputs_at(self, values: Sequence[Array]) -> Array:
        results = attempt(self._forward_pass, values)
        if not isinstance(results, Unsupported):
            outputs = joined([leaf.values for leaf in results.values()])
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
            return self._outputs_at(values)
        near, middle, far = (self.evaluate([x + k * inward.get(i, 0) for i, x in enumerate(values)]) for k in (1, 2, 3))
        return np.asarray(far + 3 * (near - middle))

    def slopes(self, along: Mapping[int, Array], steps: Sequence[float]) -> Slopes:
        measured = slopes(functools.partial(self.moved, along), self.base, steps, self.rounding)
        measured.error[np.isinf(self.base)] = 0  # a masked logit: constant, and never weighted
        return measured

    def cotangent(self, weights: Array) -> Array:
        """`weights` as the outputs' dtypes hold them, and 0 for an infinite output."""
        weights = np.where(np.isfinite(self.base), weights, 0)
        return joined([y.dtype.part.round(weights[span]) for y, span in zip(self.outputs, self.spans, strict=True)])

    def by_output(self, vector: Array) -> dict[str, Array]:
        return {y.name: unflat(vector[span], y.values) for y, span in zip(self.outputs, self.spans, strict=True)}

    def vjp(self, weights: Array, values: Sequence[Array] | None = None) -> dict[int, Array]:
        """The rule's gradient of `weights @ outputs`, by input."""
        if weights is self.weights and values is None:
            return self.gradients
        run = Run(self.program, self.precision, Mode.REVERSE, self.vectors(weights), values or self._stored)
        return self._by_input(self.calls.make(run))

    def _by_input(self, backward: Results) -> dict[int, Array]:
        gradients = backward.of_kind(Kind.GRADIENT)
        return {index: flat(gradients[self.program.inputs[index].name].values) for index in self.program.checked}

    def jvp(self, along: Mapping[int, Array], values: Sequence[Array] | None = None) -> Array:
        """The rule's slope of every output along a direction."""
        # A tangent of the size of a tiny or huge input could leave a narrow dtype's range on the way.
        scale = 2.0 ** math.frexp(max(float(np.abs(vector).max(initial=0)) for vector in along.values()))[1]
        tangents = {}
        for index, vector in along.items():
            leaf = self.program.inputs[index]
            tangents[leaf.name] = replace(leaf, data=unflat(vector / scale, leaf.values))
        results = self.calls.make(Run(self.program, self.precision, Mode.FORWARD, tangents, values or self._stored))
        slopes = joined([leaf.values for leaf in results.derivatives.values()])
        return np.where(np.isfinite(self.base), slopes * scale, 0)

    @functools.cached_property
    def rounding(self) -> Rounding:
        outputs = [
            (coarser(output.dtype, self.inside or FLOAT64), span)
            for output, span in zip(self.outputs, self.spans, strict=True)
        ]
        may_hide_casts = not self.calls.are_exact or may_be_residue(self.values, self.base, self.spans)
        is_measured = may_hide_casts and all(self.dtype(index) is FLOAT64 for index in self.program.checked)
        rounding = (measured_rounding if is_measured else nominal_rounding)(
            self.evaluate, self.values, self.base, outputs
        )
        if not self.calls.are_exact:
            return rounding
        # What cancels in float64 looks as noisy as float32, and a step function as if it rounded. Neither is so.
        return rounding._replace(eps=np.full(self.size, FLOAT64.eps), hidden_eps=FLOAT64.eps)

    def vectors(self, vector: Array) -> dict[str, Leaf]:
        """Cotangents in the outputs' dtypes."""
        values = self.by_output(vector)
        return {y.name: replace(y, data=y.dtype.store(values[y.name]), role="vector") for y in self.outputs}


def joined(arrays: list[Array]) -> Array:
    return flat(arrays[0]) if len(arrays) == 1 else np.concatenate([np.zeros(0), *map(flat, arrays)])


def dot(weights: Array, values: Array) -> float:
    """A value with no weight does not count, even if it is NaN."""
    total = float(np.einsum("i,i", weights, values))
    return total if math.isfinite(total) else float((weights * values)[weights != 0].sum())


def norm(values: Array) -> float:
    if 1e-200 < (squares := float(np.einsum("i,i", values, values))) < math.inf:
        return math.sqrt(squares)
    largest = float(np.abs(values).max(initial=0))
    return largest * math.sqrt(dot(values / largest, values / largest)) if 0 < largest < math.inf else largest


def one_hot(size: int, position: int) -> Array:
    vector = np.zeros(size)
    vector[position] = 1
    return vector
