"""The paths that `ignore=` leaves out of a comparison."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Ignored:
    def __init__(self, given: Any) -> None:
        paths = [given] if isinstance(given, str) else list(given)
        if not all(isinstance(path, str) for path in paths):
            raise TypeError(f"""ignore takes paths as reports print them, such as "['step']", not {given!r}""")
        self._given = {_normal(path): path for path in paths}
        self._unmatched = set(self._given)

    def __call__(self, path: str) -> bool:
        """Whether `path` is one of them, or lies below one."""
        path = _normal(path)
        matched = [p for p in self._given if path.startswith(p) and path[len(p) : len(p) + 1] in ("", ".", "[") and p]
        self._unmatched.difference_update(matched)
        return bool(matched)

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


def _normal(path: str) -> str:
    return path.strip().replace('"', "'")
