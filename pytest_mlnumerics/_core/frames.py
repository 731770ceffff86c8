"""Tells the user's lines from those of the frameworks and of this package."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType

from .scope import PACKAGE

_RUNNERS = tuple(PACKAGE + folder for folder in ("_execution", "_checks", "_locating"))
_FRAMEWORKS = ("torch", "jax", "jaxlib", "numpy", "triton", "flax", "equinox", "_pytest", "pluggy", "hypothesis")


@functools.cache
def is_users(file: str) -> bool:
    """A model from a library such as transformers is the user's too: its lines are what they can read and change."""
    parts = file.split(os.sep)
    for folder in ("site-packages", "dist-packages"):
        if folder in parts[:-1]:
            return parts[parts.index(folder) + 1] not in _FRAMEWORKS and not file.startswith(PACKAGE)
    return not file.startswith((PACKAGE, "<frozen", sysconfig.get_path("stdlib") + os.sep))


def first_users(lines: Iterable[tuple[str, int]]) -> str | None:
    """Of files and lines, innermost first. Beyond the frame of ours that runs a function lies only its test."""
    for file, line in lines:
        if is_users(file):
            return f"{os.path.basename(file)}:{line}"
        if file.startswith(_RUNNERS):
            break
    return None


def users_line() -> str:
    return first_users(stack(sys._getframe(1))) or "the framework"


def stack(frame: FrameType | None) -> Iterator[tuple[str, int]]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
