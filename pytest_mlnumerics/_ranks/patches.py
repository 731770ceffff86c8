"""Carries a test's `monkeypatch` to the ranks, and undoes it there."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from .._backends.torch import distributed
from .._core import scope
from .._core.exceptions import described


@dataclass(frozen=True)
class Patch:
    """What the caller has made of one attribute or item, of a module or of one of its globals."""

    module: str
    holder: str | None  # the name of that global
    key: Any
    is_item: bool
    value: bytes | None  # None if it was deleted

    def apply(self) -> None:
        target = importlib.import_module(self.module)
        target = target if self.holder is None else getattr(target, self.holder)
        patcher = _monkeypatch_of_rank()
        if self.value is None:
            (patcher.delitem if self.is_item else patcher.delattr)(target, self.key, raising=False)
        elif self.is_item:
            patcher.setitem(target, self.key, distributed.loads(self.value))
        else:
            patcher.setattr(target, self.key, distributed.loads(self.value), raising=False)


def current_patches(sent_by_value: set[str]) -> list[Patch]:
    """Those to modules that a rank imports. Anything else that a function uses is sent as it now is."""
    patches = []
    for target, key, is_item in scope.current.patched():
        if target is os.environ or (home := _home_of(target, sent_by_value)) is None:
            continue
        is_deleted = key not in target if is_item else not hasattr(target, key)
        try:
            value = None if is_deleted else distributed.dumps(target[key] if is_item else _attribute(target, key))
        except Exception as error:
            message = f"the patch of {key!r} in {home[0]} cannot be sent to the ranks ({described(error)})"
            warnings.warn(f"{message}; make it inside the function", stacklevel=2)
        else:
            patches.append(Patch(*home, key, is_item, value))
    return patches


def undo_patches() -> None:
    if _monkeypatch_of_rank.cache_info().currsize:
        _monkeypatch_of_rank().undo()


@contextlib.contextmanager
def sending_monkeypatch() -> Iterator[None]:
    """The fixture arrives as the rank's own, since nobody would undo a copy."""
    pytest = sys.modules.get("pytest")
    reducers = {pytest.MonkeyPatch: lambda _: (_monkeypatch_of_rank, ())} if pytest else {}
    with mock.patch.dict(copyreg.dispatch_table, reducers):
        yield


@functools.cache
def _monkeypatch_of_rank() -> Any:
    return importlib.import_module("pytest").MonkeyPatch()


def _attribute(target: Any, name: str) -> Any:
    """A class would hand out a `staticmethod` as a plain function."""
    return inspect.getattr_static(target, name) if inspect.isclass(target) else getattr(target, name)


def _home_of(target: Any, left_out: set[str]) -> tuple[str, str | None] | None:
    """A module that can be imported and is `target`, or has it as a global."""
    modules = {name: x for name, x in list(sys.modules.items()) if name not in left_out and inspect.ismodule(x)}
    modules = {name: x for name, x in modules.items() if name != "__main__" and vars(x).get("__spec__")}
    if inspect.ismodule(target):
        return next(((name, None) for name, module in modules.items() if module is target), None)
    homes = ((name, key) for name, module in modules.items() for key, x in list(vars(module).items()) if x is target)
    return next(homes, None)
