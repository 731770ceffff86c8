"""Measures how far a right result may be from the truth."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..._core import rounding
from ..._core.dtypes import FLOAT32, FLOAT64, Array, DType, finite_size, largest_finite
from ..._core.tolerances import default_rtol
from ..._execution.program import Leaf, coarsest
from ..._numerics.differences import typical_size
from .runs import Side


class Allowance(NamedTuple):
    """For each result, what is added to the default tolerance."""

    trusted: Mapping[str, Array]
    claimed: Mapping[str, Array]  # the same, if the baseline's errors were all rounding


class Budget(Protocol):
    @property
    def description(self) -> str: ...

    def allowances(self) -> Iterator[Allowance]:
        """Ever better measured, and ever more costly. Most checks need none of them."""


@dataclass
class BaselineBudget:
    """`factor` times the baseline's rounding error among elements of like magnitude."""

    truth: Side
    baseline: Side
    true: Mapping[str, Leaf]
    base: Mapping[str, Leaf]
    cotangents: Mapping[str, Array]
    factor: float
    dust: Callable[[], Mapping[str, Array]]  # what is allowed where the baseline has no error to go by

    @property
    def description(self) -> str:
        return f"plus {self.factor:g} times the baseline's rounding error among elements of like magnitude"

    def allowances(self) -> Iterator[Allowance]:
        errors = [_error(self.base[name].values, leaf.values) for name, leaf in self.true.items()]
        plain = {}
        for (name, leaf), error in zip(self.true.items(), errors, strict=True):
            size = np.abs(leaf.values)
            # Errors within the default tolerance need no explaining.
            small = error <= default_rtol(self.base[name].dtype) * (size + typical_size(size.ravel()))
            plain[name] = self._licence(error * small, leaf)
        yield Allowance(plain, plain)
        yield self._measured(errors, plain)

    def _measured(self, errors: list[Array], plain: Mapping[str, Array]) -> Allowance:
        inputs, rng = self.baseline.program.inputs, np.random.default_rng(0)
        if not inputs:
            return Allowance(plain, plain)
        own = coarsest([*inputs, *self.base.values()])
        wide = self.truth.precision or coarsest(inputs)
        run_truth, run_baseline = (
            functools.partial(side.attempt, self.true, list(self.cotangents)) for side in (self.truth, self.baseline)
        )
        values = [*(leaf.values for leaf in inputs), *self.cotangents.values()]
        # A baseline can be lucky, so try it again a few ULPs away.
        worst, total = errors, errors
        tries = rounding.JITTERS if self.truth.precision else 0
        for _ in range(tries):
            near = [rounding.jitter(leaf.values, leaf.dtype, 6 * leaf.dtype.eps, rng) for leaf in inputs]
            near += self.cotangents.values()
            again = list(map(_error, run_baseline(near), run_truth(near)))
            worst, total = list(map(np.maximum, worst, again)), list(map(np.add, total, again))
        if wide.eps <= FLOAT32.eps:
            noises = rounding.predicted_noise(run_truth, values, wide, own.eps, rng, self._unit())
        else:
            noises = [np.zeros(error.shape) for error in errors]
        jumps = functools.cache(lambda: rounding.jumps(run_truth, values, own.eps, rng))
        trusted, claimed, dust = {}, {}, self.dust()
        for number, (name, leaf) in enumerate(self.true.items()):
            noise, mean = rounding.among_like(noises[number], leaf.values), total[number] / (tries + 1)
            explained = own.eps * np.abs(leaf.values) + _underflow(own)
            if _is_biased(mean, explained + 2 * noise) or (worst[number] > 4 * explained + 12 * noise).any():
                explained = explained + jumps()[number]
            honest = worst[number] * (worst[number] <= 4 * explained + 12 * noise)
            if _is_biased(mean, explained + 2 * noises[number]):
                honest = np.zeros_like(honest)
            # Even where the baseline cancels exactly, another formula has its accumulator's noise.
            floor = 3 * noise * min(1, FLOAT32.eps / own.eps)
            if name not in self.cotangents:  # a gradient such as `1 - tanh(x)**2` runs out of digits in the truth too
                floor = floor + FLOAT64.eps * self._unit()
            trusted[name] = self._licence(np.maximum(honest, floor), leaf) + dust.get(name, 0)
            claimed[name] = self._licence(np.maximum(worst[number], floor), leaf) + dust.get(name, 0)
        return Allowance(trusted, claimed)

    def _unit(self) -> float:
        sizes = (largest_finite(self.true[name].values) for name in self.cotangents)
        return min(1.0, max(sizes, default=0.0))

    def _licence(self, error: Array, leaf: Leaf) -> Array:
        return self.factor * rounding.among_like(error, leaf.values)


@dataclass
class SensitivityBudget:
    """For a run that rounds to `dtype` on the way: what such rounding of the inputs does to the plain run."""

    plain: Side
    true: Mapping[str, Leaf]
    cotangents: Mapping[str, Array]
    dtype: DType

    @property
    def description(self) -> str:
        return f"plus twice what rounding the inputs to {self.dtype} does to elements of like magnitude"

    def allowances(self) -> Iterator[Allowance]:
        rng = np.random.default_rng(0)
        moves = self._moves(1.5 * self.dtype.eps, 2, rng)
        yield self._allowance(moves)
        further = self._moves(1.5 * self.dtype.eps, rounding.JITTERS - 2, rng)
        moves = [np.asarray(np.maximum(*pair)) for pair in zip(moves, further, strict=True)]
        yield self._allowance(moves)
        # Pure cancellation, such as the gradient of attention's key bias, does not respond to the inputs. It is
        # noise, which any move at all reshuffles, and which grows with the eps.
        largest = max(largest_finite(leaf.values) for leaf in self.true.values())
        stirred = self._moves(8 * FLOAT32.eps, 4, rng)
        for move, stir, leaf in zip(moves, stirred, self.true.values(), strict=True):
            cancelled = (32 * stir > move) & (4 * move > np.abs(leaf.values))
            noise = float(move[cancelled].max(initial=0)) / FLOAT32.eps
            move[cancelled] = np.maximum(move[cancelled], self.dtype.eps * min(noise, 2 * largest))
        yield self._allowance(moves)

    def _moves(self, reach: float, tries: int, rng: np.random.Generator) -> list[Array]:
        """How far each result moves, at most, when the inputs move by a relative `reach`."""
        values = [*(leaf.values for leaf in self.plain.program.inputs), *self.cotangents.values()]
        worst = [np.zeros(leaf.values.shape) for leaf in self.true.values()]
        for _ in range(tries):
            near = [rounding.jitter(x, FLOAT64, reach, rng) for x in values]
            moved = self.plain.attempt(self.true, list(self.cotangents), near)
            for found, results, leaf in zip(worst, moved, self.true.values(), strict=True):
                np.maximum(found, _error(results, leaf.values), out=found)
        return worst

    def _allowance(self, moves: Sequence[Array]) -> Allowance:
        pairs = zip(self.true.items(), moves, strict=True)
        found = {name: 2 * rounding.among_like(move, leaf.values) for (name, leaf), move in pairs}
        return Allowance(found, found)


def _error(values: Array, truth: Array) -> Array:
    """NaN and infinity give no licence."""
    return finite_size(values - truth)


def _underflow(dtype: DType) -> float:
    """Hardware may flush the subnormals of the dtypes with float32's range."""
    return dtype.smallest_normal if dtype.smallest_normal < 1e-30 else 2 * dtype.subnormal


def _is_biased(mean_error: Array, explained: Array) -> bool:
    """Whether most elements are steadily further off than rounding puts them, as with a different eps."""
    return 2 * int(np.count_nonzero(mean_error > explained)) > max(int(np.count_nonzero(mean_error)), 1)
