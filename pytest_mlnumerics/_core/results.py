"""What a check returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class CheckResult:
    """What a check covered. The result of every check is one, and some have further attributes.

        result = check_causal(model, (ids,))
        assert "gradients" in result.checked

    Attributes:
        checked: The names of what was checked and holds.
        skipped: What was left out, each with its reason.
    """

    checked: tuple[str, ...]
    skipped: Mapping[str, str]
