"""Runs an equinox or flax.nnx module with other arrays in place of its own. Neither library is imported here."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..protocols import Enter, Leave, Module, Slot


def kind_of(value: Any) -> Callable[[Any], Module] | None:
    if (equinox := sys.modules.get("equinox")) and (isinstance(value, equinox.Module) or is_state(value)):
        return EquinoxModule
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(_owner(value), getattr(nnx, "Pytree", None) or nnx.Object):
        return NnxModule
    return None


def is_state(value: Any) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(value, equinox.nn.State)


class _JaxModule(Module):
    def layers(self) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def visit(prefix: str, value: Any, above: tuple[int, ...]) -> None:
            is_module = kind_of(value) is not None
            if is_module and prefix and callable(value):
                found[prefix] = value
            if id(value) not in above:
                parts = (
                    vars(value) if is_module else dict(enumerate(value)) if isinstance(value, list | tuple) else value
                )
                for key, part in parts.items() if isinstance(parts, dict) else ():
                    visit(f"{prefix}.{key}".lstrip("."), part, (*above, id(value)))

        visit("", _owner(self.value), ())
        return found

    @contextlib.contextmanager
    def watching(self, enter: Enter, leave: Leave) -> Iterator[None]:
        """These libraries have no hooks, so the layers' classes are patched."""
        layers = self.layers()
        names = {id(layer): name for name, layer in layers.items()}

        def announcing(original: Callable[..., Any]) -> Callable[..., Any]:
            def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
                if id(layer) not in names:
                    return original(layer, *args, **kwargs)
                enter(names[id(layer)], args, kwargs)
                result = None
                try:
                    result = original(layer, *args, **kwargs)
                    return result
                finally:
                    leave(result)

            return call

        kinds = {next(base for base in type(x).__mro__ if "__call__" in vars(base)) for x in layers.values()}
        with contextlib.ExitStack() as undo:
            for kind in kinds:
                undo.callback(type.__setattr__, kind, "__call__", vars(kind)["__call__"])
                type.__setattr__(kind, "__call__", announcing(kind.__call__))
            yield


class EquinoxModule(_JaxModule):
    """An immutable pytree. Its arrays are parameters, and its Python numbers are settings."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._structure: Any
        found, self._structure = jax.tree_util.tree_flatten_with_path(value)
        self._leaves = {dotted(path): leaf for path, leaf in found}
        trainable = not is_state(value)
        self.slots = {name: Slot(x, trainable, trainable) for name, x in self._leaves.items() if is_array(x)}

    def holding(self, arrays: Mapping[str, Any]) -> tuple[Any, Callable[[], Mapping[str, Any]]]:
        return self._structure.unflatten([*{**self._leaves, **arrays}.values()]), lambda: arrays


class NnxModule(_JaxModule):
    """Each run gets a clone, in which statistics and random streams may move."""

    def __init__(self, value: Any) -> None:
        self.value, self._nnx = value, sys.modules["flax.nnx"]
        self._graph, state = self._nnx.split(_owner(value))
        self._structure: Any = jax.tree_util.tree_structure(state)
        self._leaves = _named(state)
        parameters = _named(self._nnx.state(_owner(value), self._nnx.Param))
        self.slots = {
            name: Slot(x, name in parameters, name in parameters) for name, x in self._leaves.items() if is_array(x)
        }

    def holding(self, arrays: Mapping[str, Any]) -> tuple[Any, Callable[[], Mapping[str, Any]]]:
        clone = self._nnx.merge(self._graph, self._structure.unflatten([*{**self._leaves, **arrays}.values()]))
        called = getattr(clone, self.value.__name__) if inspect.ismethod(self.value) else clone
        return called, lambda: _named(self._nnx.state(clone))

    def restore(self, *, was_held: bool) -> None:
        """A module that a function reaches by itself has no clone."""
        now = self._leaves if was_held else _named(self._nnx.state(_owner(self.value)))
        if any(now.get(name) is not leaf for name, leaf in self._leaves.items()):
            self._nnx.update(_owner(self.value), self._structure.unflatten(self._leaves.values()))


def dotted(path: Any) -> str:
    """A name as torch writes it, so that a port pairs with its source."""
    steps = (next(getattr(step, field) for field in ("name", "idx", "key") if hasattr(step, field)) for step in path)
    return ".".join(str(step) for step in steps if step != "__self__")


def _owner(value: Any) -> Any:
    return value.__self__ if inspect.ismethod(value) else value


def _named(state: Any) -> dict[str, Any]:
    found = jax.tree_util.tree_flatten_with_path(state)[0]
    return {".".join(str(step.key) for step in path if hasattr(step, "key")): leaf for path, leaf in found}


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)
