"""How unlikely a count is, by a bound that holds for any number of trials.

Let S count the successes of n independent trials, whose probabilities average at most p. For any t > 0, Markov's
inequality gives P(S >= k) <= E[exp(t S)] / exp(t k). That expectation is a product of n terms, and the logarithm is
concave, so it is at most (1 - p + p exp(t))^n. The best t leaves Chernoff's bound, for k > n p:

    P(S >= k) <= exp(-evidence),  where evidence = k log(k / (n p)) + (n - k) log((n - k) / (n - n p)).

So a test that fails at an evidence of log(1 / rate) or more has false alarms at no more than that rate. By the union
bound, m such tests keep the same rate together if each asks for log(m / rate), however they depend on each other.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._core.dtypes import Array

FALSE_ALARM_RATE = 1e-9  # of a whole check


def evidence_of_too_many(count: Any, trials: Any, probability: Any) -> Array:
    """It is zero where the count is no more than expected."""
    count, trials = np.asarray(count, float), np.asarray(trials, float)
    expected, others = trials * probability, trials - count
    with np.errstate(all="ignore"):
        of_others = np.where(others > 0, others * np.log(others / (trials - expected)), 0)
        return np.where(count > expected, count * np.log(count / expected) + of_others, 0)


def evidence_of_too_few(count: Any, trials: Any, probability: Any) -> Array:
    return evidence_of_too_many(np.subtract(trials, count), trials, 1 - np.asarray(probability))


def evidence_of_wins(wins: Any, losses: Any) -> Array:
    """The sign test, for two sides that are as likely to win. Given which trials are ties, the rest are coin tosses.

    It grows with the wins and falls with the losses, so it is safe to count a doubtful win as none, or as a loss.
    """
    return evidence_of_too_many(wins, np.add(wins, losses), 0.5)


def needed_evidence(tests: float) -> float:
    """What each of so many tests must ask for, so that all together keep the rate."""
    return math.log(tests / FALSE_ALARM_RATE)
