"""What a check returns when it has no figures to give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class CheckResult:
    """What a check covered.

        result = check_causal(model, (ids,))
        assert "gradients" in result.checked

    Attributes:
        checked: The names of what was checked and holds.
        skipped: What was left out, each with its reason.
    """

    checked: tuple[str, ...]
    skipped: Mapping[str, str]
