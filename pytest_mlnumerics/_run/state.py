"""Keeps the caller's objects as they were, and finds what a function reaches without being given it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Collection, Iterable
from typing import Any

from .. import _backends
from .._backends import owner

_DEEPEST = 7  # levels below an argument or a module, of which an object takes two. A cache of layers has five
_FARTHEST = 4  # levels below a function, in the search for what it reaches
_ATOMS = (int, float, bool, complex, str, bytes, type(None))


class Snapshot:
    """The contents of every list, dict, set and `__dict__` below some objects."""

    def __init__(self, roots: Iterable[Any], known: Collection[int]) -> None:
        """`known` has the ids of the arrays that each run replaces anyway."""
        self._contents: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        self._arrays: list[tuple[Any, Any, Any]] = []
        seen: set[int] = set()
        pending = [(root, 0) for root in roots]
        while pending:
            value, depth = pending.pop()
            if type(value) in _ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, list | dict | set):
                self._note(value, known)
            elif _backends.is_module(value):
                depth = 0
            if depth < _DEEPEST:
                pending += [(part, depth + 1) for part in _parts(value)]

    def _note(self, container: Any, known: Collection[int]) -> None:
        if not container:
            self._empty.append(container)
        elif isinstance(container, set):
            self._contents.append((container, set(container)))
        else:
            held = dict(container) if isinstance(container, dict) else list(container)
            self._contents.append((container, held))
            items = held.items() if isinstance(held, dict) else enumerate(held)
            self._arrays += [(container, key, x) for key, x in items if id(x) not in known and _may_be_written(x)]

    def protect(self) -> None:
        """Until `restore`, the arrays that the containers hold are copies."""
        copies: dict[int, Any] = {}
        for container, key, array in self._arrays:
            if id(array) not in copies and (backend := owner(array)):
                copies[id(array)] = backend.replicas([array])[0]
            container[key] = copies[id(array)]

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, held in self._contents:
            if isinstance(held, dict):
                if len(container) != len(held):
                    for key in container.keys() - held.keys():
                        dict.pop(container, key) if type(container) is dict else container.pop(key)
                for key, value in held.items():
                    if container.get(key, self) is not value:
                        container[key] = value
            elif isinstance(held, list):
                container[:] = held
            elif container != held:
                container.clear()
                container.update(held)


def reached(function: Any) -> list[Any]:
    """The modules, weights and arrays that `function` holds in closures, defaults, partials, `self` and globals."""
    held, seen = [], set()
    pending = [(function, 0)]
    while pending:
        value, depth = pending.pop()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if owner(value) is not None or _backends.is_module(value):
            held.append(value)
        elif depth < _FARTHEST:
            held += [value] if "jax" in sys.modules and _backends.state("jax").is_weights(value) else []
            pending += [(part, depth + 1) for part in (*_captured(value), *_parts(value))]
    return held


def _captured(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if not inspect.isfunction(value):
        return [value.__wrapped__] if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()) else []
    cells = []
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            cells.append(cell.cell_contents)
    named = (value.__globals__.get(name) for name in value.__code__.co_names)
    own = [x for x in named if not inspect.isfunction(x) or x.__globals__ is value.__globals__]
    return [*cells, *(value.__defaults__ or ()), *own]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value
    if inspect.ismethod(value):
        return [value.__self__]
    # A logger, a lock or a file is shared with the whole process, and is not the function's state.
    library = type(value).__module__.partition(".")[0]
    is_foreign = library in sys.stdlib_module_names and type(value).__name__ not in ("SimpleNamespace", "Namespace")
    if is_foreign or library in ("_pytest", "hypothesis") or isinstance(value, type) or owner(value) is not None:
        return ()
    if type(value).__module__.startswith("torch.distributed") and not _backends.is_module(value):
        return ()  # what FSDP2 notes about its own progress
    if callable(value) and not _backends.is_module(value):
        return ()
    return [vars(value)] if type(getattr(value, "__dict__", None)) is dict else ()


def _may_be_written(value: Any) -> bool:
    if (backend := owner(value)) is None or not backend.has_layouts:
        return False
    autodiff = _backends.autodiff(backend.name)
    return not (autodiff.is_parameter(value) or autodiff.asks_for_gradient(value))
