"""Tells the user's lines from those of the frameworks and of this package."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType

from .scope import PACKAGE

_RUNNERS = tuple(PACKAGE + folder for folder in ("_run", "_checks", "_locating"))
_FRAMEWORKS = ("torch", "jax", "jaxlib", "numpy", "triton", "flax", "equinox", "_pytest", "pluggy", "hypothesis")


@functools.cache
def _folders(*kinds: str) -> tuple[str, ...]:
    return tuple(sysconfig.get_path(kind) + os.sep for kind in kinds)


def is_installed(file: str) -> bool:
    return file.startswith(_folders("purelib", "platlib", "stdlib"))


@functools.cache
def is_users(file: str) -> bool:
    """A model from a library such as transformers is the user's too: its lines are what they can read and change."""
    frameworks = (folder + os.sep for name in _FRAMEWORKS for folder in getattr(sys.modules.get(name), "__path__", ()))
    if file.startswith((PACKAGE, "<frozen", *frameworks)):
        return False
    return file.startswith(_folders("purelib", "platlib")) or not file.startswith(_folders("stdlib"))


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
