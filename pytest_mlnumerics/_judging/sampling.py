"""Runs each side again at nearby inputs, and keeps what that shows of the elements in doubt."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from .._core.dtypes import FLOAT32, FLOAT64, Array, DType, largest_finite, widen
from .._execution.leaves import Leaf
from .._numerics import nearby
from .._numerics.budget import Bounds, Elements, Limits
from .._numerics.probe import Probe

# From values for an experiment's inputs to the results, by name.
Runner: TypeAlias = Callable[[Sequence[Array]], Mapping[str, Leaf]]
_SECOND_DIFFERENCE = 6**0.5  # the noise of `a + b - 2 * c`, in units of that of one


@dataclass(frozen=True)
class Experiment:
    inputs: Sequence[nearby.Input]
    ours: Runner
    truth: Runner
    wide: DType  # the truth's precision
    baseline: Runner | None = None
    is_own_baseline: bool = False  # whether the truth is no wider than the baseline, and so is the baseline

    @property
    def has_baseline(self) -> bool:
        return self.baseline is not None or self.is_own_baseline


@dataclass(frozen=True)
class Watched:
    """One leaf's elements in doubt and its probes. A complex element counts as two real ones."""

    positions: Array
    probes: Array
    parts: int
    elements: Elements
    probe: Probe
    truth: tuple[Array, Array]

    @classmethod
    def of(cls, ours: Array, truth: Array, positions: Array, unit: Array, probes: Array) -> Watched:
        parts = 2 if truth.dtype.kind == "c" else 1
        here, there = _at(truth, positions), _at(truth, probes)
        elements = Elements(here, _at(ours, positions) - here, np.repeat(unit, parts))
        return cls(positions, probes, parts, elements, Probe(there, _at(ours, probes) - there), (here, there))

    @property
    def keepers(self) -> list[Elements | Probe]:
        return [self.elements, self.probe]

    def pick(self, leaf: Leaf) -> tuple[Array, Array]:
        return _at(leaf.values, self.positions), _at(leaf.values, self.probes)

    def bounds(self, tolerance: Array, z: float, limits: Limits) -> Bounds:
        found = self.elements.bounds(np.repeat(tolerance, self.parts), z, limits)
        return found if self.parts == 1 else Bounds(*(np.hypot(part[::2], part[1::2]) for part in found))


_Picked: TypeAlias = dict[str, tuple[Array, Array]]


def sample_truth(experiment: Experiment, watched: Mapping[str, Watched], *, briefly: bool = False) -> None:
    """How large each element's terms are, and how noisy it is in the truth's own precision. `briefly` takes half."""
    rng = np.random.default_rng(0)
    for weight, values in nearby.shrunk(experiment.inputs, rng, 2 if briefly else 1):
        with contextlib.suppress(Exception):  # these inputs may be outside the function's domain
            for name, (elements, probes) in _picked(experiment.truth, values, watched).items():
                watched[name].elements.add_terms(weight * elements)
                watched[name].probe.add_terms(weight * probes)
    with contextlib.suppress(Exception):
        # The largest of 8 differences of two runs is about twice the noise of one.
        ratio = max(x.eps for x in experiment.inputs) / experiment.wide.eps / 2
        nearest = nearby.within_ulps(experiment.inputs, experiment.wide, rng)
        centre = _picked(experiment.truth, next(nearest), watched)
        for values in itertools.islice(nearest, nearby.PAIRS // 2 - 1 if briefly else None):
            for name, found in _picked(experiment.truth, values, watched).items():
                for part, keeper in enumerate(watched[name].keepers):
                    keeper.add_wide_noise((found[part] - centre[name][part]) * ratio)


def sample_errors(experiment: Experiment, watched: Mapping[str, Watched]) -> Iterator[int]:
    """Add the errors of both sides at nearby inputs, and yield the number of samples after each."""
    far = nearby.smooth_reach(experiment.wide) if experiment.is_own_baseline else nearby.FAR
    count, mirrored = 0, None
    for number, (near, values) in enumerate(nearby.pairs(experiment.inputs, far, np.random.default_rng(1))):
        try:
            truth, ours = (_picked(runner, values, watched) for runner in (experiment.truth, experiment.ours))
            baseline = _picked(experiment.baseline, values, watched) if experiment.baseline else None
        except Exception:  # these inputs are outside the function's domain
            mirrored = None
            continue
        for name, leaf in watched.items():
            for part, keeper in enumerate(leaf.keepers):
                true, error = truth[name][part], None
                if baseline is not None:
                    error = baseline[name][part] - true
                elif mirrored is not None:
                    error = (true + mirrored[name][part] - 2 * leaf.truth[part]) / _SECOND_DIFFERENCE
                keeper.add(true, ours[name][part], error, near=near)
        mirrored = truth if experiment.is_own_baseline and number % 2 == 0 else None
        yield (count := count + 1)


def sample_jumps(experiment: Experiment, watched: Mapping[str, Watched]) -> None:
    """Look for jumps that a rounded intermediate result can reach, and a move of the inputs by their own eps cannot."""
    runs = (_picked(experiment.truth, x, watched) for x in nearby.across(experiment.inputs, np.random.default_rng(0)))
    with contextlib.suppress(Exception):
        for one, other in zip(runs, runs, strict=True):
            for name, leaf in watched.items():
                leaf.elements.add_mirrored(one[name][0], other[name][0])


def sample_absorbed(experiment: Experiment, watched: Mapping[str, Watched]) -> None:
    """Look for the rounding of a sum whose small term moves too little within ULPs to round anew."""
    eps = max(x.eps for x in experiment.inputs)
    for inside in (dtype for dtype in (FLOAT64, FLOAT32) if dtype.eps < eps and experiment.wide is FLOAT64):
        with contextlib.suppress(Exception):
            line = nearby.in_line(experiment.inputs, inside, np.random.default_rng(0))
            runs = (_picked(experiment.truth, values, watched) for values in line)
            for (down, centre), (_, up) in itertools.pairwise(itertools.pairwise(runs)):
                for name, leaf in watched.items():
                    for part, keeper in enumerate(leaf.keepers):
                        noise = (up[name][part] + down[name][part] - 2 * centre[name][part]) / _SECOND_DIFFERENCE
                        keeper.add_absorbed_noise(noise * (eps / inside.eps))


def unsaturated(
    experiment: Experiment, truth: Mapping[str, Leaf]
) -> Iterator[tuple[Experiment, Mapping[str, Leaf], dict[str, Leaf]]]:
    """Shrunk inputs, our results there, and the true ones of the leaves in `truth` that are largest there."""

    def points() -> Iterator[tuple[int, tuple[float, list[Array]]]]:
        return enumerate(nearby.shrunk(experiment.inputs, np.random.default_rng(0)))

    best = {name: (largest_finite(widen(leaf.values)), -1) for name, leaf in truth.items()}
    for number, (weight, values) in points():
        with contextlib.suppress(Exception):  # these inputs may be outside the function's domain
            results = experiment.truth(values)
            best = {n: max(best[n], (weight * largest_finite(widen(results[n].values)), number)) for n in best}
    for number, (_, values) in points():
        if names := [name for name in best if best[name][1] == number]:
            try:
                ours, results = experiment.ours(values), experiment.truth(values)
            except Exception:  # or outside ours alone
                continue
            inputs = [x._replace(values=new) for x, new in zip(experiment.inputs, values, strict=True)]
            yield replace(experiment, inputs=inputs), ours, {name: results[name] for name in names}


def _picked(runner: Runner, values: Sequence[Array], watched: Mapping[str, Watched]) -> _Picked:
    results = runner(values)
    return {name: leaf.pick(results[name]) for name, leaf in watched.items()}


def _at(values: Array, positions: Array) -> Array:
    picked = widen(values.reshape(-1)[positions])
    return picked.view(picked.real.dtype)
