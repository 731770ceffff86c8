"""Whether stochastic rounding gives each element its own distribution. Only the calls need be independent for that."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._core.findings import Finding, wrong
from ..._numerics.chernoff import evidence_of_too_few, evidence_of_too_many, needed_evidence
from ..._numerics.grids import neighbours
from ..._report.words.quantizer import Cause, Quantizing
from .quantized import Quantized

# An element that always goes to its farther neighbour fails in this many calls, among a billion elements.
CALLS = 64


def biased_element(quantize: Callable[[], Quantized]) -> Finding | None:
    """`quantize` takes the same x each time. An element must go up as often as its place in the step says."""
    __tracebackhide__ = True
    first, has_varied = quantize(), False
    ups, least, most = np.zeros((3, *first.x.shape))
    for _ in range(CALLS):
        quantized = quantize()
        has_varied = has_varied or not np.array_equal(quantized.values, first.values)
        below, above = neighbours(quantized.levels, quantized.targets)
        steps = np.where(below < above, above - below, np.nan)  # an element on a level, or past the last, says nothing
        ups += quantized.chosen >= above
        least += np.nan_to_num((quantized.targets - quantized.slack - below) / steps, nan=0).clip(0, 1)
        most += np.nan_to_num((quantized.targets + quantized.slack - below) / steps, nan=1).clip(0, 1)

    evidence = evidence_of_too_many(ups, CALLS, most / CALLS) + evidence_of_too_few(ups, CALLS, least / CALLS)
    if evidence.max() < needed_evidence(2 * evidence.size):
        return None
    element = np.unravel_index(evidence.argmax(), evidence.shape)
    facts = {"count": int(ups[element]), "calls": CALLS, "expected": (least + most)[element] / (2 * CALLS)}
    return wrong(
        Quantizing.BIASED(),
        Quantizing.BIASED_ELEMENT(element=list(map(int, element)), **facts),
        Quantizing.LIKELY_CAUSE(cause=Cause.UNEVEN_NOISE() if has_varied else Cause.NO_NOISE()),
    )
