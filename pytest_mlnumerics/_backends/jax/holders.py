"""What holds JAX arrays without being an equinox or nnx module: bound linen modules, partials, transforms and refs."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ..._core.exceptions import call_user
from ..protocols import Module, Slot
from . import modules

Held = tuple[Any, Callable[[], Mapping[str, Any]]]
_JITTED = type(jax.jit(abs))
_LIBRARIES = ("jax.", "flax.", "equinox.")
_DEEPEST = 6  # closures within closures. Each transform takes two


def holder_of(value: Any, depth: int = 0) -> Module | None:
    if kind := modules.kind_of(value):
        return kind(value)
    if is_bound_linen(value):
        return BoundLinen(value)
    if is_ref(value):
        return Ref(value)
    if isinstance(value, jax.tree_util.Partial) and (partial := Partial(value)).slots:
        return partial
    if isinstance(value, _JITTED) or (type(value).__name__ == "JitWrapped" and "flax.nnx" in sys.modules):
        return Jitted(value, inner) if (inner := holder_of(getattr(value, "__wrapped__", None), depth)) else None
    if inspect.isfunction(value) and value.__globals__.get("__name__", "").startswith(_LIBRARIES) and depth < _DEEPEST:
        held = (holder_of(content, depth + 1) for content in _contents(value))
        return Transformed(value, inner) if (inner := next(filter(None, held), None)) else None
    return None


def is_bound_linen(value: Any) -> bool:
    linen, module = sys.modules.get("flax.linen"), value.__self__ if inspect.ismethod(value) else value
    return linen is not None and isinstance(module, linen.Module) and module.scope is not None


def is_ref(value: Any) -> bool:
    return isinstance(value, getattr(jax, "Ref", ()))


class BoundLinen(Module):
    """Each run binds the module anew. The collection "params" has its parameters, and the others its buffers."""

    def __init__(self, value: Any) -> None:
        self.value = value
        bound: Any = value.__self__ if inspect.ismethod(value) else value
        self._unbound, variables = bound.unbind()
        self._options = {"mutable": bound.scope.mutable, "rngs": dict(bound.scope.rngs)}
        self._structure: Any = jax.tree_util.tree_structure(variables)
        self._leaves = _linen_leaves(variables)
        parameters = _linen_leaves({"params": variables.get("params", {})})
        self.slots = {name: Slot(x, name in parameters, name in parameters) for name, x in self._leaves.items()}

    def holding(self, arrays: Mapping[str, Any]) -> Held:
        bound = self._unbound.bind(self._structure.unflatten([arrays[name] for name in self._leaves]), **self._options)
        called = getattr(bound, self.value.__name__) if inspect.ismethod(self.value) else bound
        return called, lambda: _linen_leaves(bound.variables)


def _linen_leaves(variables: Any) -> dict[str, Any]:
    leaves = jax.tree_util.tree_flatten_with_path(variables)[0]
    return {modules.dotted(path).removeprefix("params."): leaf for path, leaf in leaves}


class Partial(Module):
    """Its arrays are named by position or keyword, or as in a bound module if they are linen's variables."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._structure: Any
        self._leaves, self._structure = jax.tree_util.tree_flatten(value)
        names = [modules.dotted(path) for path, _ in jax.tree_util.tree_flatten_with_path(value.args)[0]]
        names += [modules.dotted(path) for path, _ in jax.tree_util.tree_flatten_with_path(value.keywords)[0]]
        is_linen = any(name.startswith("0.params.") for name in names)
        self._names = [name.removeprefix("0.").removeprefix("params.") if is_linen else name for name in names]
        self.slots = {}
        for full, name, leaf in zip(names, self._names, self._leaves, strict=True):
            is_parameter = not is_linen or full.startswith("0.params.")
            self.slots |= {name: Slot(leaf, is_parameter, is_parameter)} if modules.is_array(leaf) else {}

    def holding(self, arrays: Mapping[str, Any]) -> Held:
        return self._structure.unflatten(list(map(arrays.get, self._names, self._leaves))), lambda: arrays


class Jitted(Module):
    """A module under `jit`, whose arrays would be constants of the compiled code. Here they are its arguments."""

    def __init__(self, value: Any, inner: Module) -> None:
        self.value, self.slots, self._inner = value, inner.slots, inner
        self._compiled = jax.jit(self._call, static_argnums=0)

    def _call(self, static: Any, arrays: Mapping[str, Any], traced: list[Any]) -> Any:
        structure, settings = static
        leaves = [setting if array is None else array for (_, setting), array in zip(settings, traced, strict=True)]
        args, kwargs = structure.unflatten(leaves)
        return call_user(self._inner.holding(arrays)[0], *args, **kwargs)

    def holding(self, arrays: Mapping[str, Any]) -> Held:
        def call(*args: Any, **kwargs: Any) -> Any:
            # Whatever is no array is static, since the caller may have declared it so.
            leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
            settings = tuple((type(x), None if modules.is_array(x) else x) for x in leaves)
            traced = [x if modules.is_array(x) else None for x in leaves]
            return call_user(self._compiled, (structure, settings), dict(arrays), traced)

        return call, lambda: arrays


class Transformed(Module):
    """A module under `vmap`, `checkpoint` or another transform that closes over it. Each run gets a new closure."""

    def __init__(self, value: Any, inner: Module) -> None:
        self.value, self.slots, self._inner = value, inner.slots, inner

    def holding(self, arrays: Mapping[str, Any]) -> Held:
        held, read = self._inner.holding(arrays)
        old = self.value
        pairs = zip(old.__closure__, _contents(old), strict=True)
        cells = tuple(types.CellType(held) if content is self._inner.value else cell for cell, content in pairs)
        new = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        return new, read


def _contents(function: Any) -> list[Any]:
    contents: list[Any] = []
    for cell in function.__closure__ or ():
        contents.append(None)
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            contents[-1] = cell.cell_contents
    return contents


class Ref(Module):
    """An argument that may be written. Each run gets a new one."""

    is_array = True

    def __init__(self, value: Any) -> None:
        self.value, self.slots = value, {"value": Slot(value[...], False, True)}

    def holding(self, arrays: Mapping[str, Any]) -> Held:
        ref = jax.new_ref(arrays["value"])
        return ref, lambda: {"value": ref[...]}
