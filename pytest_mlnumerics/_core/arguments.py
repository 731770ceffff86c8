"""Checks of a caller's arguments, with messages that name the fix. The plugin loads this, so it needs no NumPy."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any


def check_name(what: str, name: object, known: Collection[str]) -> None:
    if name not in tuple(known):  # a tuple, since `name` may not be hashable
        raise ValueError(unknown(what, name, known))


def check_keywords(given: Iterable[str], known: Collection[str], where: str = "") -> None:
    for keyword in given:
        if keyword not in known:
            raise TypeError(where + unknown("keyword", keyword, known))


def checked_number(name: str, value: Any) -> float:
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}")
    return float(value)


def checked_flag(name: str, value: Any) -> bool:
    """A string such as "False" would be true."""
    if isinstance(value, str | bytes) or value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def checked_grads(grads: Any, wrt: Any) -> bool | None:
    if grads is not None and not isinstance(grads, bool):
        raise TypeError(f"grads must be None, True or False, not {grads!r}")
    if grads is False and wrt is not None:
        raise ValueError("wrt selects gradients, and so has no effect with grads=False; leave one out")
    return grads


def checked_int(name: str, value: Any, least: int, hint: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}{hint}")
    return int(value)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name, with the nearest known one."""
    import difflib

    choices = list(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{hint} Use one of: {', '.join(choices)}."
