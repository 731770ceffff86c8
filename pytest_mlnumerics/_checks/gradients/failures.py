"""The ways in which a gradient check stops."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.findings import Stop, inconclusive, wrong
from ..._core.keys import Key, Kind
from ..._core.messages import Message
from ..._judge.budget import GROSS_ERROR
from ..._report.words.common import Question
from ..._report.words.gradients import Derivative

if TYPE_CHECKING:
    from .rules import Rule, Slope

FEWEST_DIGITS, MOST_DIGITS = 9, 17


class OnKink(Exception):
    """The rule misses where its value is a convention, so its formula must be tested nearby."""


def wrong_in(mode: str, problem: Message, *notes: Message, **fields: Any) -> Stop:
    """For a derivative that is wrong in "fwd" or "rev" mode."""
    return Stop(wrong(problem, *notes, reason=Derivative.IN_MODE(mode=mode), **fields))


def cannot_tell(problem: Message, *notes: Message) -> Stop:
    return Stop(inconclusive(problem, *notes))


def wrong_formula(rule: Rule, slope: Slope, where: Message, unit: float = 1.0) -> Stop:
    """The slopes are reported per `unit` of the direction."""
    point, inputs = rule.point, rule.inputs
    used = np.flatnonzero(slope.weights)
    if used.size == 1:
        of_what = Derivative.OF_OUTPUT(name=point.output_name(int(used[0])))
        unit *= slope.weights[used[0]]
    else:
        names = [y.name for y, span in zip(point.outputs, point.spans, strict=True) if slope.weights[span].any()]
        of_what = Derivative.OF_SUM(names=names)

    claimed, numeric = slope.claimed / unit, slope.numeric / unit
    gap, error = abs(slope.gap / unit), abs(slope.error / unit)
    share = abs(claimed / numeric - 1) if numeric else math.inf
    digits = 3 - math.floor(math.log10(share)) if 0 < share < 1 else 0
    facts = {"error": error, "dtype": inputs.dtype, "digits": min(max(digits, FEWEST_DIGITS), MOST_DIGITS)}
    measured = Derivative.NUMERIC(value=numeric, **facts)
    if gap:
        measured = Derivative.NUMERIC_AT_KINK(low=numeric - gap, high=numeric + gap, **facts)

    notes = [where, of_what, Derivative.ANALYTIC(value=claimed, **facts), measured]
    if rule.rounds_coarsely(slope):
        notes.append(Derivative.COARSE_RULE(dtype=inputs.leaves[0].dtype))
    elif point.precision is None and point.is_noisy and not math.isfinite(claimed):
        notes.append(Derivative.WRONG_OR_OVERFLOW(dtype=inputs.dtype))
    elif claimed == 0:
        notes.append(Derivative.GIVES_ZERO())
    elif math.isfinite(claimed) and abs(numeric) > 10 * (error + gap):
        notes.append(Derivative.GIVES_MULTIPLE(ratio=claimed / numeric, digits=max(digits, 6)))
        if 0 < share < GROSS_ERROR:
            rtol = 10.0 ** math.ceil(math.log10(share))
            notes.append(Question.FORMULA_RTOL(rtol=rtol, now=inputs.settings.formula_rtol))
    else:
        notes.append(Derivative.WRONG_FORMULA())

    names = [leaf.name for leaf in inputs.leaves]
    key = Key(Kind.GRADIENT, names[0]) if len(names) == 1 else None
    return wrong_in(rule.mode, Derivative.WRONG(names=names), *notes, key=key)
