"""Calls a random function again and again, each time with new draws. Every other run of a check repeats its draws."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _backends
from .._backends import argument_trees, output_trees, owner
from .._core.dtypes import Array
from .._core.exceptions import call_user
from .._core.trees import render
from .checking import begin_run
from .prepare import Request
from .state import Snapshot


@contextlib.contextmanager
def fresh_calls(request: Request, seed: int) -> Iterator[FreshCalls]:
    """Afterwards the caller's modules and the global generators are as they were."""
    __tracebackhide__ = True
    arguments = [leaf for _, leaf in argument_trees.leaves((request.args, request.kwargs))]
    modules = list(filter(_backends.is_module, [request.function, *request.held, *arguments, *request.reachable]))
    snapshot = Snapshot(modules, ())
    holders = list(filter(None, map(_backends.module, modules)))
    randomness = [_backends.state(name).randomness() for name in _backends.loaded()]
    try:
        snapshot.protect()
        yield FreshCalls(request, arguments, seed)
    finally:
        snapshot.restore()
        for holder in holders:
            holder.restore(was_held=False)
        for state in randomness:
            state.rewind()


class FreshCalls:
    """Each call gets new keys, and copies of the arrays, since samplers often work in place."""

    def __init__(self, request: Request, arguments: list[Any], seed: int) -> None:
        self._request = request
        self._generators: dict[int, Any] = {}  # copies that go on from call to call, by the original's id
        self._keys: dict[int, Iterator[Any]] = {}
        self._arrays: dict[Any, list[Any]] = {}  # by their backend
        self._copies: dict[Any, list[Any]] = {}
        states = [_backends.state(name) for name in _backends.loaded()]
        for position, value in enumerate(arguments):
            if copies := [copy for state in states if (copy := state.generator_copy(value)) is not None]:
                self._generators[id(value)] = copies[0]
            elif keyed := [state for state in states if state.is_generator(value)]:
                self._keys[id(value)] = keyed[0].new_keys(value, seed * len(arguments) + position)
            elif backend := owner(value):
                self._arrays.setdefault(backend, []).append(value)

    def __call__(self, function: Callable[..., Any]) -> dict[str, Array]:
        """The results of the request's function, or of one that it holds, by name. A later call may write to them."""
        __tracebackhide__ = True
        request, new = self._request, dict(self._generators)
        for backend, arrays in self._arrays.items():
            # An array that cannot be written needs a new copy only if the last one was donated.
            copies = self._copies.get(backend)
            if copies is None or backend.name != "jax" or any(copy.is_deleted() for copy in copies):
                copies = self._copies[backend] = backend.replicas(arrays)
            new |= zip(map(id, arrays), copies, strict=True)

        def renewed(_: Any, value: Any) -> Any:
            return next(self._keys[id(value)]) if id(value) in self._keys else new.get(id(value), value)

        args, kwargs = argument_trees.map(renewed, (request.args, request.kwargs))
        begin_run(_nothing)
        result = call_user(function, *args, **kwargs)
        if request.outputs is not None:
            result = call_user(request.outputs, result)
        if isinstance(result, list) and all(type(value) in (int, float, bool) for value in result):
            result = np.asarray(result)
        leaves = ((f"output{render(path)}", _as_numpy(leaf)) for path, leaf in output_trees.leaves(result))
        return {name: values for name, values in leaves if values is not None}


def _as_numpy(value: Any) -> Array | None:
    """None for what is no number, and for a key that is handed on."""
    if isinstance(value, int | float | complex):
        return np.asarray(value)
    if (backend := owner(value)) is None or (backend.name == "jax" and _backends.state("jax").is_generator(value)):
        return None
    return backend.to_numpy(value)


def _nothing() -> None:
    pass
