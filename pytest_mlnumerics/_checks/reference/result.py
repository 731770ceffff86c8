"""Ends a reference check: a failure gets its place and its notes, and a pass its figures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..._core import scope
from ..._core.findings import Finding
from ..._core.keys import Kind
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._judge.policy import Policy
from ..._report.conclusion import conclude
from ..._report.words.reference import Reference
from .comparison import Compared
from .pairing import Pairing
from .places import locate


@dataclass(frozen=True)
class ReferenceResult(CheckResult):
    """What a reference check covered, and how sharply.

        assert not check_reference(kernel, plain, (x,)).skipped

    Attributes:
        checked: Every output, gradient, written argument and buffer that was compared.
        skipped: What was left out, each with its reason.
        resolution: The smallest relative error of a whole result that would have failed, where that is largest.
        used: The largest error, as a share of its budget.
    """

    resolution: float
    used: float


def conclude_comparison(compared: Compared, pairing: Pairing, policy: Policy) -> ReferenceResult:
    __tracebackhide__ = True
    report = compared.report
    if report.wrong:
        report.location = locate(compared, pairing, policy)
        report.notes[:0] = _ranks_at_fault(report.wrong)

    result = conclude(policy, report)
    measurements = [finding.measurement for finding in report.findings if finding.measurement]
    resolution = max((measurement.resolution for measurement in measurements), default=0.0)
    used = max((measurement.used for measurement in measurements), default=0.0)
    return ReferenceResult(result.checked, result.skipped, resolution, used)


def _ranks_at_fault(wrong: Sequence[Finding]) -> Iterator[Message]:
    """For each output that `on_ranks` has concatenated, if only some of the ranks' parts are wrong."""
    for finding in wrong:
        key, measurement = finding.key, finding.measurement
        if key is None or measurement is None or key.kind is not Kind.OUTPUT or key.name not in scope.current.shards:
            continue
        axis, sizes = scope.current.shards[key.name]
        shape = measurement.actual.shape
        if shape[axis : axis + 1] == (sum(sizes),):
            indices = np.unravel_index(measurement.wrong_elements(), shape)[axis]
            ranks = np.unique(np.searchsorted(np.cumsum(sizes), indices, side="right"))
            if len(ranks) < len(sizes):
                yield Reference.WRONG_RANKS(key=key, ranks=ranks)


def merged(results: Sequence[ReferenceResult]) -> ReferenceResult:
    checked: dict[str, None] = {}
    skipped: dict[str, str] = {}
    for result in results:
        checked |= dict.fromkeys(result.checked)
        skipped |= result.skipped
    resolution = max(result.resolution for result in results)
    return ReferenceResult(tuple(checked), skipped, resolution, max(result.used for result in results))
