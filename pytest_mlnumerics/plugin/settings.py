"""Reads the values of options as people type them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import pytest

_NAMES = ("torch", "jax", "cuda", "gpu", "mps", "xpu", "tpu", "amp", "dtype", "api", "cpu")


def names(values: list[str]) -> list[str]:
    """The words of a repeatable option or a list in the ini file, split at commas, semicolons and spaces."""
    lines = (uncommented(line) for value in values for line in str(value).splitlines())
    return list(dict.fromkeys(word for line in lines for word in re.findall(r"""[^\s,;"'\[\]]+""", line)))


def uncommented(line: object) -> str:
    """A `#` starts a comment. So does a `;`, unless what follows reads as more of the setting."""
    text = re.sub(r"(^|\s)#.*", "", str(line))
    for found in re.finditer(r"(^|\s);", text):
        rest = text[found.end() :].partition(";")[0]
        words = rest.lower().split()
        is_prose = len(words) > 1 and not re.search("[=,]", rest) and words[0] not in _NAMES
        if is_prose or not text[: found.start()].strip():
            return text[: found.start()]
    return text


@contextlib.contextmanager
def as_usage_error(setting: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{setting}: {error}") from None
