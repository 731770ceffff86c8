"""What the tests of a distribution have in common: arrays of evidence, and the share of the rate that each gets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.dtypes import Array
from ..._core.findings import Bar
from ..._core.messages import Message
from ..._numerics.chernoff import needed_evidence

# No output has more families than this, and neither have the tests of independence.
FAMILIES = 16


class Suspicion(NamedTuple):
    problem: Message
    notes: tuple[Message, ...] = ()
    histogram: tuple[Bar, ...] = ()


class Family(NamedTuple):
    """Tests of one kind, such as one for each offset."""

    evidence: Array
    describe: Callable[..., Suspicion]  # from an index into `evidence`
    tests: int | None = None  # how many there are, if `evidence` has only those that may have failed


@dataclass(frozen=True)
class Shares:
    """Divides the rate of false alarms evenly among the rounds, the outputs, their families, and a family's tests."""

    rounds: int
    outputs: int

    def needed(self, tests: int) -> float:
        return needed_evidence(self.rounds * (self.outputs + 1) * FAMILIES * tests)

    def clearest_failure(self, families: Iterable[Family]) -> Suspicion | None:
        clearest, largest = None, 1.0
        for count, family in enumerate(families):
            assert count < FAMILIES
            if family.evidence.size:
                ratio = family.evidence.max() / self.needed(family.tests or family.evidence.size)
                if ratio > largest:
                    index = np.unravel_index(family.evidence.argmax(), family.evidence.shape)
                    clearest, largest = family.describe(*map(int, index)), ratio
        return clearest
