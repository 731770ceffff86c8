"""A window must reach as far back as is stated."""

from __future__ import annotations

import bisect
from dataclasses import replace

import numpy as np

from ..._core.findings import Stop, wrong
from ..._report.words.sequences import Cause, Place
from .probes import InGradients, InOutputs, Probe
from .subject import Subject


def require_reach(subject: Subject, probe: Probe, window: int) -> None:
    """Some position must see one that is `window - 1` earlier. Under chunked attention, not all of them do."""
    __tracebackhide__ = True
    probe = replace(probe, dtype=subject.dtypes[-1])
    if window == 1 or _reaches(subject, probe, window - 1):
        return
    reach = bisect.bisect_left(range(1, window - 1), True, key=lambda distance: not _reaches(subject, probe, distance))
    raise Stop(wrong(Place.WINDOW_IS_SHORT(window=window, distance=reach), Cause.SHORT_WINDOW(window=reach + 1)))


def _reaches(subject: Subject, probe: Probe, distance: int) -> bool:
    """A gradient shows an influence that is too faint to change an output's bits."""
    __tracebackhide__ = True
    positions, in_outputs = np.arange(probe.batch.length), InOutputs()
    has_gradients = subject.has_gradients and any(leaf.checked for leaf in probe.batch.sequences)
    # The first cuts settle it for a right window. A wrong one is tried at two windows' worth of them.
    for cut in range(1, min(probe.batch.length - distance, 2 * distance) + 1):
        across = probe.at(positions < cut, positions >= cut - 1 + distance)
        if in_outputs.sizes([across])[0] or (has_gradients and InGradients().sizes([across])[0]):
            return True
    return False
