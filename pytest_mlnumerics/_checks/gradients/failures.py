"""The two ways in which a gradient check stops."""

from __future__ import annotations

from typing import Any

from ..._core.findings import Stop, inconclusive, wrong
from ..._core.messages import Message
from ..._report.words.gradients import Derivative


def wrong_in(mode: str, problem: Message, *notes: Message, **fields: Any) -> Stop:
    """For a derivative that is wrong in "fwd" or "rev" mode."""
    return Stop(wrong(problem, *notes, reason=Derivative.IN_MODE(mode=mode), **fields))


def cannot_tell(problem: Message, *notes: Message) -> Stop:
    return Stop(inconclusive(problem, *notes))
