"""The exceptions and warnings that checks raise, and the wording that they share."""

from __future__ import annotations

from collections.abc import Iterable


class InconclusiveCheck(AssertionError):
    """The check could not tell right from wrong. The message says why, and what would help."""


class StructureMismatch(AssertionError, ValueError):
    """Two objects differ in type, keys, length, shape, dtype or device."""


class UncheckedResultWarning(UserWarning):
    """Nobody looked at the result of `allclose`."""


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name, with the nearest known one."""
    import difflib

    choices = list(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{hint} Use one of: {', '.join(choices)}."
