"""Guards each use of another library's private parts, which an upgrade may break."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

_lost: set[str] = set()


@contextlib.contextmanager
def convenience(what: str) -> Iterator[None]:
    """If the block raises, `what` is gone, with one warning, and the caller's tests still run."""
    try:
        yield
    except Exception as error:
        if what not in _lost:
            _lost.add(what)
            with warnings.catch_warnings():
                warnings.simplefilter("always")  # as an error, it would fail the test after all
                message = f"pytest-mlnumerics can no longer {what} ({type(error).__name__}: {error}); try upgrading it"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
