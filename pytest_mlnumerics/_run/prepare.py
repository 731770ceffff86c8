"""Reads a user's function and arguments into a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .. import _backends
from .._backends import owner
from .._backends.protocols import Module
from .._core.dtypes import FLOAT64, as_dtype
from .leaves import Leaf, selected
from .program import Place, Program, Region, named_leaves, slot_name
from .state import Snapshot, reached


@dataclass(frozen=True)
class Request:
    """A call as the user described it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrt: Any = None
    outputs: Callable[[Any], Any] | None = None
    held: tuple[Any, ...] = ()  # further functions that a run calls, and modules that it reaches
    held_names: tuple[str, ...] = ()  # for their parameters, if those must pair with another request's

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any = None, wrt: Any = None, outputs: Any = None) -> Request:
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}; the function comes before args")
        if owner(args) is not None:
            args = (args,)
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple or list of arguments, not {type(args).__name__}; write (value,)")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        if outputs is not None and not callable(outputs):
            raise TypeError(f"outputs must be a function, such as lambda y: y.logits, not {outputs!r}")
        return cls(function, tuple(args), dict(kwargs or {}), wrt, outputs)

    def holding_captured_modules(self) -> Request:
        """With the torch modules that its functions reach by themselves, which are then widened and checked too."""
        return replace(self, held=(*self.held, *self.captured_modules)) if self.captured_modules else self

    @cached_property
    def captured_modules(self) -> list[Any]:
        """A torch module takes other tensors in place. A JAX module cannot, so it is not among these."""
        if self.framework != "torch":
            return []
        passed = [self.function, *self.held, *(leaf for _, leaf in named_leaves(self.args, self.kwargs))]
        known = {id(getattr(x, "__self__", x)) for x in passed}
        modules = (getattr(x, "__self__", x) for x in self.reachable if _backends.state("torch").is_module(x))
        # A function that also holds one of a module's own tensors would go on using that.
        loose = set(map(id, self.reachable))
        unique = {id(x): x for x in modules if id(x) not in known}.values()
        return [x for x in unique if loose.isdisjoint(map(id, x.parameters()))]

    @cached_property
    def reachable(self) -> list[Any]:
        """The modules and arrays that its functions reach by themselves."""
        return [x for function in (self.function, *self.held) for x in reached(function)]

    @property
    def frameworks(self) -> set[str]:
        """Those that its arrays and modules belong to."""
        leaves = [self.function, *self.held, *(leaf for _, leaf in named_leaves(self.args, self.kwargs))]
        of_arrays = {backend.name for leaf in leaves if (backend := owner(leaf))}
        if "jax" in _backends.loaded() and any(map(_backends.state("jax").is_ref, leaves)):
            of_arrays.add("jax")
        return of_arrays | {name for name in _backends.loaded() if any(map(_backends.state(name).is_module, leaves))}

    @property
    def framework(self) -> str:
        """torch or JAX if anything belongs to one, else NumPy."""
        frameworks = self.frameworks - {"numpy"}
        if len(frameworks) > 1:
            raise TypeError("args mix frameworks, torch and JAX; convert them to the one that the function uses")
        return frameworks.pop() if frameworks else "numpy"


@dataclass(frozen=True)
class CallStyle:
    """One way to hand a request's arguments to its function."""

    framework: str
    convert: bool = False  # every array moves to `framework`
    device: str | None = None
    numbers: bool = False  # Python floats are inputs too
    unaliased: bool = False  # an array that is passed twice is two
    tracked: bool | None = None  # whether the checked arrays ask for gradients; by default as the caller's own do
    region: Region | None = None


def prepare(request: Request, style: CallStyle) -> Program:
    reader = _Reader(style)
    places = [reader.place("", request.function)]
    places += [reader.place(name, leaf) for name, leaf in named_leaves(request.args, request.kwargs)]
    for index, value in enumerate(request.held):  # the first module's parameters are named as if it were the function
        taken = {place.name for place in places if place.module}
        names = ("", kind := type(getattr(value, "__self__", value)).__name__, f"{kind} {len(places)}")
        name = request.held_names[index] if request.held_names else next(x for x in names if x not in taken)
        places.append(reader.place(name, value))
    leaves = _with_selection(reader.leaves, request.wrt)
    if style.tracked is not None:
        leaves = [replace(leaf, tracked=style.tracked and leaf.checked, original=None) for leaf in leaves]
    keys = sorted(range(len(leaves)), key=lambda key: key not in reader.floating)
    ordered = tuple(leaves[key] for key in keys)
    modules = [place.module.value for place in places if place.module]
    passed = {id(getattr(module, "__self__", module)) for module in modules}
    strangers = [x for x in request.reachable if id(getattr(x, "__self__", x)) not in passed]
    if places[0].module and not request.held:  # it is a wrapper, which holds what it reaches
        strangers = []
    captured = [module for x in strangers if _backends.is_module(x) and (module := _backends.module(x))]
    roots = [request.args, *request.kwargs.values(), *modules, *(module.value for module in captured)]
    return Program(
        request.function,
        request.args,
        request.kwargs,
        style.framework,
        ordered[: len(reader.floating)],
        ordered[len(reader.floating) :],
        tuple(keys),
        tuple(places),
        Snapshot(roots, reader.known),
        tuple(captured),
        tuple(_backends.state(name).randomness() for name in _backends.loaded()),
        request.outputs,
        style.region,
        held=request.held,
    )


def _with_selection(leaves: list[Leaf], wrt: Any) -> list[Leaf]:
    """`leaves` with those checked that `wrt` names, or else the arguments that ask for a gradient, if any does."""
    if wrt is not None:
        names = selected("wrt", wrt, [leaf.name for leaf in leaves if leaf.checked])
        return [replace(leaf, checked=leaf.name in names) for leaf in leaves]
    # A Parameter asks by its type, which says nothing of the other arguments.
    if any(leaf.role == "argument" and leaf.tracked for leaf in leaves):
        return [replace(leaf, checked=leaf.tracked) if leaf.role == "argument" else leaf for leaf in leaves]
    return leaves


class _Reader:
    def __init__(self, style: CallStyle) -> None:
        self._style, self._arrays, self._autodiff = (
            style,
            _backends.arrays(style.framework),
            _backends.autodiff(style.framework),
        )
        self.leaves: list[Leaf] = []
        self.floating: set[int] = set()
        self.known: dict[int, int] = {}  # the key of each array, by its id

    def place(self, name: str, value: Any) -> Place:
        if (module := _backends.module(value)) is not None:
            return self._module(name, module)
        if self._style.numbers and type(value) in (float, complex):
            return Place(name, self._number(name, value))
        is_parameter = (source := owner(value)) and _backends.autodiff(source.name).is_parameter(value)
        return Place(
            name, self._array(name, value, "parameter" if is_parameter else "argument", None, self._style.unaliased)
        )

    def _module(self, prefix: str, module: Module) -> Place:
        slots = {}
        for name, slot in module.slots.items():
            full, role = slot_name(prefix, name, slot.is_parameter), "parameter" if slot.is_parameter else "buffer"
            # Two immutable arrays may be one object by chance, as the zeros of two biases are.
            unaliased = not (source := owner(slot.value)) or not source.has_layouts
            role, trainable = ("argument", None) if module.is_array else (role, slot.trainable)
            if (key := self._array(full, slot.value, role, trainable, unaliased)) is not None:
                slots[name] = key
        return Place(prefix, None, module, slots)

    def _number(self, name: str, value: complex) -> int:
        values = np.asarray(value)
        return self._add(Leaf(name, values, as_dtype(values.dtype), role="number", checked=True), floating=True)

    def _array(self, name: str, array: Any, role: str, trainable: bool | None, unaliased: bool) -> int | None:
        if (source := owner(array)) is None:
            return None
        if id(array) in self.known and not unaliased:
            return self.known[id(array)]
        tracked = _backends.autodiff(source.name).asks_for_gradient(array)
        if not source.is_plain(array):
            if tracked and trainable is None:  # a module runs with such a tensor as it is
                raise TypeError(
                    f"{name} is not a plain dense array; pass a dense one and convert it inside the function"
                )
            return None
        leaf = Leaf.of(name, array, role=role, tracked=tracked, original=array)
        leaf = replace(leaf, layout=source.layout(array))
        if self._style.convert and source is not self._arrays:
            layout = leaf.layout if self._arrays.has_layouts else None
            leaf = replace(leaf, backend=self._arrays, device=None, layout=layout, placement=None, original=None)
        if self._style.device and leaf.backend is self._arrays:
            leaf = replace(leaf, device=self._style.device, placement=None, original=None)
        floating = leaf.dtype.inexact and (leaf.backend is self._arrays or self._autodiff.differentiates_numbers)
        if trainable is None:
            trainable = tracked or role == "argument"
        self.known[id(array)] = key = self._add(replace(leaf, checked=floating and trainable), floating=floating)
        return key

    def _add(self, leaf: Leaf, *, floating: bool) -> int:
        if floating:
            self.floating.add(len(self.leaves))
        self.leaves.append(leaf)
        return len(self.leaves) - 1


def with_numbers_narrowed(program: Program) -> Program:
    """Beside narrower arrays, a Python float has the framework's default width."""
    if program.needs_64_bits:
        return program
    inputs = []
    for leaf in program.inputs:
        if leaf.role == "number":
            array = program.arrays.from_number(leaf.values.item())
            dtype = program.arrays.describe(array)[0] if owner(array) else None
            leaf = replace(leaf, dtype=dtype or FLOAT64, data=(dtype or leaf.dtype).store(leaf.values))
        inputs.append(leaf)
    return replace(program, inputs=tuple(inputs))
