"""The paths that `ignore=` leaves out of a comparison."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

_STEP = re.compile(r"[.\[]")


class Ignored:
    """Each question takes time by the length of its path, however many are ignored."""

    def __init__(self, given: Any) -> None:
        paths = [given] if isinstance(given, str) else list(given)
        if not all(isinstance(path, str) for path in paths):
            raise TypeError(f"""ignore takes paths as reports print them, such as "['step']", not {given!r}""")
        self._given = {_normal(path): path for path in paths}
        self._unmatched = set(self._given)
        self._above = {parent for path in self._given for parent in _parents(path)}

    def __call__(self, path: str) -> bool:
        """Whether `path` is one of them, or lies below one."""
        path = _normal(path)
        matched = [part for part in (*_parents(path), path) if part and part in self._given]
        self._unmatched.difference_update(matched)
        return bool(matched)

    def reaches_below(self, path: str) -> bool:
        return _normal(path) in self._above

    def require_matches(self, paths: Iterable[str]) -> None:
        """Raise for one that has matched nothing so far, and matches none of `paths`."""
        known = list(paths) if self._unmatched else []
        for path in known:
            self(path)
        for unmatched in sorted(self._unmatched):
            some = ", ".join(list(dict.fromkeys(filter(None, known)))[:8]) or "none"
            raise ValueError(
                f"ignore={self._given[unmatched]!r} matches nothing on either side. Paths are like: {some}"
            )


def _parents(path: str) -> list[str]:
    return ["", *(path[: step.start()] for step in _STEP.finditer(path))]


def _normal(path: str) -> str:
    return path.strip().replace('"', "'")
