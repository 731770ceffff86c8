"""Reads the values of options as people type them."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator

import pytest


def words(value: object) -> list[str]:
    """Split at spaces, commas, semicolons and a list's brackets, and without quotes and `#` comments."""
    lexer = shlex.shlex(re.sub(r"[^\S\n]", " ", str(value)), posix=True)  # it knows no no-break space
    lexer.whitespace, lexer.whitespace_split = lexer.whitespace + ",;[]", True
    return list(filter(None, lexer))


def names(values: Iterable[object]) -> list[str]:
    """The distinct words of a repeatable option, or of a list in the ini file."""
    return list(dict.fromkeys(word for value in values for word in words(value)))


@contextlib.contextmanager
def as_usage_error(setting: str, given: Iterable[object] = ()) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        hint = ". A `;` separates values; use `#` for a comment" * any(";" in str(value) for value in given)
        raise pytest.UsageError(f"{setting}: {error}{hint}") from None
