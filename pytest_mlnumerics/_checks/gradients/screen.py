"""Picks the elements that are most likely to be wrong in a function whose noise hides them in any sum."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..._core.dtypes import Array
from .directional import Reading
from .point import norm
from .rules import Rule
from .search import bisect, evened, quiet_level, typical_step

GROUPS = 32  # of outputs. Each takes one backward pass
ROUNDS = 48  # each takes two calls
SUSPECTS = 4
# Above this many elements the screen could not single one out either.
LARGEST_SIZE = 1 << 17
# A group that misses by this many times its error has enough wrong elements for a bisection.
LOUD_MISS = 1.5


def suspects(rule: Rule, reading: Reading, steps: Sequence[float]) -> Iterator[tuple[int, Array]]:
    """Positions among the inputs, each with a cotangent that shows it. `rule` is in reverse mode."""
    if (lost := _among_zeros(rule, reading.along, steps)) is not None:
        yield lost, rule.point.weights
    if rule.point.is_16_bit and max(reading.along.size, rule.point.size) <= LARGEST_SIZE and reading.slopes.step.any():
        yield from _by_correlation(rule, reading)


def _among_zeros(rule: Rule, along: Array, steps: Sequence[float]) -> int | None:
    """The element most likely to have lost its gradient. Those with none move alone, so the rest add no noise."""
    weights = rule.point.weights
    along = np.where(rule.product(weights) == 0, along, 0)
    if not along.any():
        return None
    slopes = rule.inputs.slopes(along, steps)
    has_moved = np.abs(slopes.value) > slopes.error + slopes.gap
    return bisect(rule, weights * has_moved, along, slopes) if has_moved.any() else None


def _by_correlation(rule: Rule, reading: Reading) -> Iterator[tuple[int, Array]]:
    """One wrong element is lost in the rounding of all outputs, but not in that of its own group of outputs.

    There its error follows the sign of its own step, over many directions, while noise does not.
    """
    inputs, point, along = rule.inputs, rule.point, reading.along
    step = typical_step(reading.slopes, point.weights)
    slopes = inputs.slopes(along, [step])
    error = slopes.error
    weights = point.cotangent(evened(point.weights, error, quiet_level(point.weights, slopes)))
    groups = [slice(part[0], part[-1] + 1) for part in np.array_split(np.arange(point.size), min(GROUPS, point.size))]

    def only(group: slice) -> Array:
        masked = np.zeros_like(weights)
        masked[group] = weights[group]
        return masked

    flips = inputs.settings.rng.integers(0, 2, (ROUNDS, along.size), np.int8) * 2 - 1
    numeric = np.empty((len(groups), ROUNDS))
    for number, flip in enumerate(flips):
        up, down = (inputs.moved(along * flip, sign * step) for sign in (1, -1))
        weighted = np.nan_to_num(weights * (up - down) / (2 * step), posinf=0, neginf=0)
        numeric[:, number] = np.add.reduceat(weighted, [group.start for group in groups])

    best, shown_by = np.zeros(along.size), np.zeros(along.size, int)
    loudest = 0.0, 0, 0
    for number, group in enumerate(groups):
        misses = numeric[number] - np.einsum("ri,i", flips, np.nan_to_num(rule.product(only(group)) * along))
        misses /= norm((weights * error)[group][weights[group] != 0]) or math.inf
        score = np.abs(np.einsum("r,ri", misses, flips))
        shown_by[score > best], best = number, np.maximum(best, score)
        loudest = max(loudest, (float(np.abs(misses).max()), number, int(np.abs(misses).argmax())))

    if loudest[0] > LOUD_MISS:  # many wrong elements blur each other's signs
        group_weights, loud = only(groups[loudest[1]]), along * flips[loudest[2]]
        yield bisect(rule, group_weights, loud, inputs.slopes(loud, [step])), group_weights
    for position in np.argsort(-best)[:SUSPECTS]:
        yield int(position), only(groups[shown_by[position]])
