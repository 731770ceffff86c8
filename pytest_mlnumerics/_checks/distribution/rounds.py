"""How often a sampler is called, and after which calls the counts are tested."""

from __future__ import annotations

from dataclasses import dataclass

COARSEST_RESOLUTION = 0.05

_DRAWS = 1 << 21  # by default. They show a tail that is cut off at four standard deviations
_CLASSES = 1 << 29  # that all calls together choose among, by default, since that is what a sampler's time follows
_FEWEST_CALLS, _USUAL_CALLS, _MOST_CALLS = 256, 8192, 65_536
# Beside a reference each batch is one trial of independence, and a failure takes about 60.
_FEWEST_BATCHES = 128
# Half a batch is a prime number of calls, so that a seed with a short period does not cancel between the halves.
_HALVES = (2, 3, 7, 13, 31)
_BATCH_ELEMENTS = 1 << 21
# Doubling the calls leaves 71% of a resolution that chance sets. If it leaves more than this, rounding sets it.
_STALLED_SHARE = 0.9


@dataclass(frozen=True)
class Rounds:
    batch_calls: int
    batches: tuple[int, ...]  # the total after each round
    planned_calls: int

    @classmethod
    def of(cls, calls: int | None, elements: int, classes: int, *, has_reference: bool) -> Rounds:
        wanted = min(_USUAL_CALLS, _DRAWS // elements, _CLASSES // max(classes, 1))
        planned = calls or max(wanted, _FEWEST_CALLS * (1 + has_reference))
        longest = min(planned // _FEWEST_BATCHES, _BATCH_ELEMENTS // elements)
        batch_calls = 2 * max(half for half in _HALVES if 2 * half <= longest or half == _HALVES[0])

        planned_batches = planned // batch_calls
        batches = {planned_batches >> halvings for halvings in range(planned_batches.bit_length())}
        if calls is None:
            batches |= {planned_batches << doublings for doublings in range((_MOST_CALLS // planned).bit_length())}
        return cls(batch_calls, tuple(sorted(batches)), planned_batches * batch_calls)

    @property
    def first_calls(self) -> int:
        """Those of a reference, from which the thresholds are taken."""
        return min(max(self.planned_calls // 16, 16), 256)

    def is_last(self, calls: int, resolution: float, earlier_resolution: float) -> bool:
        has_stalled = _STALLED_SHARE * earlier_resolution < resolution < 1
        return calls >= self.planned_calls and (resolution <= COARSEST_RESOLUTION or has_stalled)
