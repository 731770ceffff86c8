"""Finds the element behind a suspicious sum, and tests it alone. Only that, or a gross miss, is a failure."""

from __future__ import annotations

import functools
import math

import numpy as np

from ..._core.dtypes import Array
from ..._core.findings import Stop
from ..._core.keys import Key, Kind
from ..._core.messages import Message
from ..._numerics.differences import Slopes, direction, stencils, step_sequence, typical_size
from ..._report.words.gradients import Derivative, Undecided
from .failures import cannot_tell, wrong_in
from .point import Point, element_name, flat
from .rules import BothSlopes, Rule, dot, norm, one_hot

_GROUPS, _ROUNDS, _SUSPECTS = 32, 48, 6
SCREEN_LIMIT = 1 << 17  # above this size the screen could not single out an element either


def steps_for(rule: Rule, along: Array) -> list[float]:
    """The caller's `eps` as the one step, else a full step sequence."""
    if rule.settings.eps is not None:
        return [rule.settings.eps / (typical_size(along) or 1.0)]
    reach = max(1.0, typical_size(flat(rule.point.values[rule.index])) / 2)
    return step_sequence(rule.point.dtype(rule.index), along, reach)


def evened(point: Point, error: Array) -> Array:
    """Weights that keep noisy outputs from drowning the rest, and large output leaves from drowning small ones."""
    typical = [typical_size(error[span]) for span in point.spans]
    quietest = min(filter(None, typical), default=0.0)
    weights = np.ones_like(error)
    for output, span, level in zip(point.outputs, point.spans, typical, strict=True):
        if level:
            share = max(quietest / level, output.dtype.smallest_normal**0.4)
            weights[span] = share * level / np.maximum(error[span], level)
    return np.where(np.isfinite(error), weights, 0)


def typical_step(slopes: Slopes, weights: Array) -> float:
    """The step that served the outputs which carry the signal."""
    importance = np.abs(weights) * np.where(slopes.step > 0, np.abs(slopes.value) + slopes.gap + slopes.error, 0)
    order = np.argsort(slopes.step)
    total = np.cumsum(importance[order])
    return float(slopes.step[order][np.searchsorted(total, total[-1] / 2)]) or float(slopes.step.max())


def bisect(rule: Rule, weights: Array, along: Array, slopes: Slopes) -> int:
    """The element of a direction that is most to blame for its miss."""
    point, step = rule.point, typical_step(slopes, weights)

    def stencil(part: Array) -> tuple[Array, Array]:
        first = next(stencils(functools.partial(point.moved, {rule.index: part}), point.base, [step]))
        return np.nan_to_num(first.slope, posinf=0, neginf=0), np.nan_to_num(np.abs(first.bend), posinf=0)

    # One step serves all outputs here, so leave out those that needed another.
    suited = np.abs(stencil(along)[0] - slopes.value) <= 1000 * np.maximum(slopes.error, typical_size(slopes.error))
    weights = weights * suited if (weights * suited).any() else weights
    kinked = bool(dot(np.abs(weights), slopes.gap))

    def miss(elements: Array) -> float:
        part = np.zeros_like(along)
        part[elements] = along[elements]
        slope, bend = stencil(part)
        excess = abs(rule.along(weights, part) - dot(weights, slope)) - kinked * dot(np.abs(weights), bend)
        return math.inf if math.isnan(excess) else excess

    elements = np.flatnonzero(along)
    while elements.size > 1:
        elements = max(np.array_split(elements, 2), key=miss)
    return int(elements[0])


def screen(rule: Rule, along: Array, slopes: Slopes, signs: Array) -> list[tuple[int, Array]]:
    """The elements most likely to be wrong in a noisy function, each with a cotangent that shows it.

    One wrong element is lost in the rounding of all outputs, but not in that of its own group of outputs.
    There its error follows the sign of its own step, over many directions, while noise does not.
    """
    point, step = rule.point, typical_step(slopes, np.ones_like(signs))
    error = point.slopes({rule.index: along}, [step]).error
    weights = point.cotangent(signs * evened(point, error))
    groups = [slice(part[0], part[-1] + 1) for part in np.array_split(np.arange(signs.size), min(_GROUPS, signs.size))]

    def only(group: slice) -> Array:
        masked = np.zeros_like(weights)
        masked[group] = weights[group]
        return masked

    flips = rule.settings.rng.integers(0, 2, (_ROUNDS, along.size), np.int8) * 2 - 1
    misses = np.empty((len(groups), _ROUNDS))
    for round_, flip in enumerate(flips):
        up, down = (point.moved({rule.index: along * flip}, sign * step) for sign in (1, -1))
        weighted = np.nan_to_num(weights * (up - down) / (2 * step), posinf=0, neginf=0)
        misses[:, round_] = np.add.reduceat(weighted, [group.start for group in groups])
    best = np.zeros(along.size)
    shown_by = np.zeros(along.size, int)
    loudest = 0.0, 0, 0
    for number, group in enumerate(groups):
        miss = misses[number] - np.einsum("ri,i", flips, np.nan_to_num(rule.product(only(group)) * along))
        miss /= norm((weights * error)[group][weights[group] != 0]) or math.inf
        score = np.abs(np.einsum("r,ri", miss, flips))
        shown_by[score > best], best = number, np.maximum(best, score)
        loudest = max(loudest, (float(np.abs(miss).max()), number, int(np.abs(miss).argmax())))
    suspects = [(int(i), only(groups[shown_by[i]])) for i in np.argsort(-best)[:_SUSPECTS]]
    if loudest[0] > 1.5:  # many wrong elements blur each other's signs, but are loud enough to bisect
        group_weights, loud = only(groups[loudest[1]]), along * flips[loudest[2]]
        position = bisect(rule, group_weights, loud, point.slopes({rule.index: loud}, [step]))
        suspects.insert(0, (position, group_weights))
    return suspects


def among_zeros(rule: Rule, along: Array, signs: Array) -> int | None:
    """The element most likely to have lost its gradient. Those with none move alone, so the rest add no noise."""
    along = np.where(rule.product(signs) == 0, along, 0)
    if not along.any():
        return None
    slopes = rule.point.slopes({rule.index: along}, steps_for(rule, along[along != 0]))
    moved = np.abs(slopes.value) > slopes.error + slopes.gap
    return bisect(rule, signs * moved, along, slopes) if moved.any() else None


def confirm(rule: Rule, position: int, weights: Array) -> None:
    """Move one element alone, and raise if the rule's value for it is certainly wrong."""
    point = rule.point
    values = flat(point.values[rule.index])
    along = np.zeros_like(values)
    along[position] = size = direction(
        values[position : position + 1], np.array([2.0]), point.dtype(rule.index), relative=True
    )[0]
    if not size:
        return
    slopes = point.slopes({rule.index: along}, steps_for(rule, along[position : position + 1]))
    resolved = np.isfinite(slopes.error) & np.isfinite(point.base)
    response = np.where(resolved, np.abs(slopes.value) + slopes.gap, 0)
    # One output at a time reads best. Leaving out the outputs that did not move leaves out their noise.
    singles = [span.start + int(response[span].argmax()) for span in point.spans if response[span].any()]
    candidates = [one_hot(response.size, single) for single in singles[:8]]
    candidates += [weights * (response > slopes.error), weights * resolved]
    for cotangent in filter(np.any, candidates):
        both = rule.both_slopes(cotangent, along, slopes)
        if math.isnan(both.claimed) and np.isinf(rule.product(weights)).any():
            continue  # an infinite slope times a weight of zero
        if rule.is_refuted(cotangent, along, both):
            name = element_name(rule.leaf, position)
            if math.isinf(both.claimed) and abs(both.numeric / size) * 2 > point.dtype(rule.index).largest:
                raise cannot_tell(Undecided.OVERFLOW(name=name))
            where = Derivative.AT_ELEMENT(name=name, value=values[position])
            raise wrong_formula(rule, cotangent, along, both, where, size)


def wrong_formula(
    rule: Rule, weights: Array, along: Array, both: BothSlopes, where: Message, unit: float = 1.0
) -> Stop:
    """The slopes are reported per `unit` of the direction."""
    point, dtype = rule.point, rule.point.dtype(rule.index)
    used = np.flatnonzero(weights)
    if used.size == 1:
        of_what = Derivative.OF_OUTPUT(name=point.output_name(int(used[0])))
        unit *= weights[used[0]]
    else:
        names = [y.name for y, span in zip(point.outputs, point.spans, strict=True) if weights[span].any()]
        of_what = Derivative.OF_SUM(names=names)

    claimed, numeric = both.claimed / unit, both.numeric / unit
    gap, error = abs(both.gap / unit), abs(both.likely / unit)
    measured = Derivative.NUMERIC(value=numeric, error=error, dtype=dtype)
    if gap:
        measured = Derivative.NUMERIC_AT_KINK(low=numeric - gap, high=numeric + gap, error=error, dtype=dtype)

    if rule.rounds_coarsely(weights, along, both.miss):
        verdict = Derivative.COARSE_RULE(dtype=rule.leaf.dtype)
    elif point.precision is None and dtype.eps > 1e-10 and not math.isfinite(claimed):
        verdict = Derivative.WRONG_OR_OVERFLOW(dtype=dtype)
    elif claimed == 0:
        verdict = Derivative.GIVES_ZERO()
    elif math.isfinite(claimed) and abs(numeric) > 10 * (error + gap):
        verdict = Derivative.GIVES_MULTIPLE(ratio=claimed / numeric)
    else:
        verdict = Derivative.WRONG_FORMULA()

    notes = where, of_what, Derivative.ANALYTIC(value=claimed), measured, verdict
    return wrong_in(rule.mode, Derivative.WRONG(name=rule.leaf.name), *notes, key=Key(Kind.GRADIENT, rule.leaf.name))
