"""NumPy, torch and JAX behind one set of protocols. A framework is imported only when it is needed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import Any, cast

import numpy as np

from .._core import scope
from .._core.arguments import check_name
from .._core.trees import Node, Walker
from .general.arrays import Backend, GeneralArrays, standard_backend
from .labelled import is_labelled, open_labelled
from .numpy.arrays import ARRAYS
from .protocols import Arrays, Autodiff, Module, Runtime, State
from .records import Recorder
from .watching import Guard, Trace

FRAMEWORKS = ("torch", "jax", "numpy")
NUMPY: Arrays = ARRAYS
_owners: dict[type, Arrays | None] = {}
_general: dict[str, Arrays] = {}


def installed(framework: str) -> bool:
    return sys.modules.get(framework) is not None or importlib.util.find_spec(framework) is not None


def arrays(framework: str) -> Arrays:
    return _general.get(framework) or cast(Arrays, _part(framework, "arrays"))


def autodiff(framework: str) -> Autodiff:
    return cast(Autodiff, _part("numpy" if framework in _general else framework, "autodiff"))


def state(framework: str) -> State:
    return cast(State, _part(framework, "state"))


def runtime(framework: str) -> Runtime:
    return cast(Runtime, _part(framework, "runtime"))


def guard(framework: str) -> type[Guard]:
    return cast(type[Guard], _part(framework, "guard")) if framework == "torch" else Guard


def recorder(framework: str) -> Recorder | None:
    return cast(Recorder, _part(framework, "recording")) if framework in ("torch", "jax") else None


def tracing(framework: str) -> Trace:
    if framework not in ("torch", "jax"):
        raise NotImplementedError("only the operations of torch and JAX can be traced")
    return cast(Trace, _part(framework, "tracing"))


def loaded() -> list[str]:
    """The frameworks that something has imported. No other can have made an array."""
    return [name for name in FRAMEWORKS if sys.modules.get(name) is not None]


def owner(value: Any) -> Arrays | None:
    """The backend whose array `value` is."""
    kind = type(value)
    try:
        found = _owners[kind]
    except KeyError:
        found = _owners[kind] = _find_owner(value)
    if found is NUMPY:
        dtype = value.dtype
        return None if dtype.kind in "OUSMmT" or (dtype.names and dtype.itemsize) else found
    return None if found is not None and getattr(value, "is_nested", False) else found


def forget_owners() -> None:
    """After a project has registered backends."""
    _owners.clear()


def _find_owner(value: Any) -> Arrays | None:
    if (registered := scope.current.backend_for(type(value))) is not None:
        return _general_arrays(registered)
    if isinstance(value, np.ndarray | np.generic):
        return NUMPY
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        return NUMPY
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return arrays("torch")
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array | jax.core.Tracer | jax.ShapeDtypeStruct):
        return arrays("jax")
    is_variable = any(state(name).is_variable(value) or state(name).is_ref(value) for name in loaded())
    return _general_arrays(standard) if not is_variable and (standard := standard_backend(value)) else None


def _general_arrays(backend: Any) -> Arrays:
    if not isinstance(backend, Backend) or backend.name in FRAMEWORKS:
        raise TypeError(f"pytest_mlnumerics_backend must return None, or a Backend with a new name, not {backend!r}")
    _general[backend.name] = GeneralArrays(backend)
    return _general[backend.name]


def held_array(value: Any) -> Any:
    """The array in a variable such as an nnx.Param, or else `value`."""
    return (
        value[...] if any(state(name).is_variable(value) or state(name).is_ref(value) for name in loaded()) else value
    )


@functools.cache
def _part(framework: str, part: str) -> object:
    check_name("framework", framework, FRAMEWORKS)
    return getattr(importlib.import_module(f"{__name__}.{framework}.{part}"), part.upper())


def _open(value: Any) -> Node | None:
    return next((node for name in loaded() if (node := arrays(name).open(value))), None)


def module(value: Any) -> Module | None:
    """For a module, one of its methods, or a sparse array."""
    return next((found for name in loaded() if (found := state(name).module(value))), None)


def is_module(value: Any) -> bool:
    return any(state(name).is_module(value) for name in loaded())


def is_distributed() -> bool:
    return any(state(name).is_distributed() for name in loaded())


def _is_state(value: Any) -> bool:
    return any(state(name).is_statistics(value) for name in loaded())


trees = Walker(lambda value: owner(value) is not None, _open, objects=True, labelled=open_labelled)
# A function's arguments, in which a module is one leaf; and its outputs, in which running statistics are.
argument_trees = Walker(lambda value: owner(value) is not None or is_module(value) or is_labelled(value), _open)
output_trees = Walker(
    lambda value: owner(value) is not None or _is_state(value), _open, objects=True, labelled=open_labelled
)
