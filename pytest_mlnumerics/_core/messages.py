"""What a check has to say, as a record. Only `_report` turns a message into text."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Message:
    topic: Wording
    facts: Mapping[str, Any]


class Wording(enum.Enum):
    """The base of the enums in `_report/words`. A member's value is a template, and calling it gives a message."""

    def __call__(self, **facts: Any) -> Message:
        return Message(self, facts)
