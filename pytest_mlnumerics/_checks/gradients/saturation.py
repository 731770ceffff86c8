"""A second opinion on a miss at large arguments.

In a saturated softmax, `1 - p` keeps only the rounding of the 1, and the other arguments multiply that. Where `p` is
exactly 1 this noise does not show, in the outputs or in the rule. It does at smaller arguments, so measure it there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..._core.dtypes import FLOAT16, FLOAT64, largest_finite
from ..._core.rounding import noise, random_factors
from .claims import Claim, Settings, WrongDerivative
from .subject import HiddenNoise, Subject, flat

_LARGE = 2.0
_SHRINKS = (1, 0.7, 0.5, 0.35, 0.25, 1 / 8, 1 / 16, 1 / 64)
_Check = Callable[[Subject], float]


def with_second_opinion(
    check: _Check, subject: Subject, indices: Sequence[int], modes: Sequence[str], settings: Settings
) -> float:
    """`check(subject)`. A miss is excused only if there is none at arguments near 1, and measured noise covers it."""
    generator = settings.rng.bit_generator
    state = generator.state
    try:
        return check(subject)
    except WrongDerivative as error:
        if not (_is_within_reach(subject, error.miss) and _passes_near_one(check, subject)):
            raise
    hidden = _hidden_noise(subject, indices, modes, settings)
    generator.state = state  # the same directions, so that a real fault is met again
    return check(Subject(subject.program, subject.precision, subject.values, hidden))


def _is_within_reach(subject: Subject, miss: float) -> bool:
    """Whether rounding times a product of the arguments can be that large."""
    eps, size = float(subject.rounding.eps.max()), min(max(map(largest_finite, subject.values)), 1e30)
    # 16 bits are so noisy anyway that a further allowance would hide real faults.
    return size > _LARGE and eps < FLOAT16.eps and miss <= 64 * eps * size**3 * max(1, largest_finite(subject.base))


def _shrunk(subject: Subject, factor: float) -> Subject | None:
    """With each large argument times `factor`, but no smaller than about 1. None if that leaves the domain."""
    sizes = map(largest_finite, subject.values)
    factors = [max(factor, 2.0 ** -np.frexp(size)[1]) if size > _LARGE else 1 for size in sizes]
    values = [np.asarray(x * k) for x, k in zip(subject.values, factors, strict=True)]
    if not np.array_equal(np.isfinite(subject.evaluate(values)), np.isfinite(subject.base)):
        return None
    return Subject(subject.program, subject.precision, values)


def _passes_near_one(check: _Check, subject: Subject) -> bool:
    if (near := _shrunk(subject, 0)) is None:
        return False
    try:
        check(near)
    except Exception:
        return False
    return True


def _hidden_noise(subject: Subject, indices: Sequence[int], modes: Sequence[str], settings: Settings) -> HiddenNoise:
    rng = np.random.default_rng(0)
    in_outputs, in_rules = np.zeros_like(subject.base), {(mode, index): 0.0 for mode in modes for index in indices}
    for factor in _SHRINKS:
        if (near := _shrunk(subject, factor)) is None:
            continue
        # Each times `factor`, since the derivatives of a norm, and their noise, grow as its arguments shrink.
        found = factor * noise(lambda x: [subject.evaluate(x)], near.values, FLOAT64, 2.0**-16, rng, 6)[0]
        for span in subject.spans:
            in_outputs[span] = np.maximum(in_outputs[span], 2 * found[span].max(initial=0))
        for mode, index in in_rules:
            question = random_factors(rng, near.base if mode == "rev" else flat(near.values[index]))
            measured = Claim(near, index, mode, settings).noise(near.cotangent(question) if mode == "rev" else question)
            in_rules[mode, index] = max(in_rules[mode, index], 8 * factor * measured)
    return HiddenNoise(in_outputs, in_rules)
