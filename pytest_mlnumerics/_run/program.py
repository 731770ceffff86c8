"""A user's function and arguments, as an immutable function of a flat list of arrays."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from .. import _backends
from .._backends import NUMPY, argument_trees, output_trees, owner
from .._backends.protocols import Arrays, Autodiff, Draws, Module, Randomness
from .._core.dtypes import FLOAT64, Array, DType
from .._core.errors import DeviceFault
from .._core.exceptions import call_user, is_device_fault
from .._core.trees import Path, render
from .checking import begin_run, current_run
from .leaves import Leaf, coarsest
from .state import Snapshot

_P = TypeVar("_P", bound="Program")
Region: TypeAlias = Callable[["Program", "Bound"], AbstractContextManager[Any]]


class Place(NamedTuple):
    """Where an argument's leaf comes from in each run."""

    name: str
    key: int | None = None  # the `Program.keys` entry of a dense array or a number
    module: Module | None = None
    slots: Mapping[str, int] = {}  # a module's arrays, by key


class Bound(NamedTuple):
    """One run's function and arguments, and a way to read their arrays by name afterwards."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arrays: Callable[[], dict[str, Any]]
    held: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """Runs never touch the caller's objects, and each starts from the same state.

    The flat list has an array for each of `inputs`, and then for each of `constants`.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    framework: str
    inputs: tuple[Leaf, ...]  # the floating arrays, which are widened, moved and differentiated
    constants: tuple[Leaf, ...]
    keys: tuple[int, ...]  # one for each array of the flat list
    places: tuple[Place, ...]  # for the function, for each leaf of args and kwargs, and for each of `held`
    snapshot: Snapshot
    captured: tuple[Module, ...]  # the modules that the function reaches by itself
    randomness: tuple[Randomness, ...]
    select: Callable[[Any], Any] | None = None  # the caller's `outputs=`
    region: Region | None = None  # around the forward pass
    output_names: Mapping[str, str] = field(default_factory=dict)  # those of the program that this is compared with
    held: tuple[Any, ...] = ()  # further functions that a run calls, and modules that it reaches
    draws: Draws | None = None  # those of the program that this is compared with, which it gets in place of its own
    may_use_forward_mode: bool = False  # for a gradient, if the function has no reverse mode

    @property
    def arrays(self) -> Arrays:
        return _backends.arrays(self.framework)

    @property
    def autodiff(self) -> Autodiff:
        return _backends.autodiff(self.framework)

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return self.inputs + self.constants

    @cached_property
    def checked(self) -> list[int]:
        return [index for index, leaf in enumerate(self.inputs) if leaf.checked]

    @property
    def values(self) -> list[Array]:
        return [leaf.values for leaf in self.inputs]

    @property
    def input_dtype(self) -> DType:
        """The coarsest dtype among the inputs, whose rounding may therefore reach any result."""
        return coarsest(self.inputs)

    @cached_property
    def has_aliases(self) -> bool:
        """Whether a checked array is an argument twice."""
        used = [place.key for place in self.places] + list({k for place in self.places for k in place.slots.values()})
        return any(used.count(self.keys[index]) > 1 for index in self.checked)

    @cached_property
    def needs_64_bits(self) -> bool:
        """With only Python numbers, or with float64 from NumPy, the caller means float64."""
        arrays = [leaf for leaf in self.inputs if leaf.role != "number"]
        return any(leaf.dtype.part is FLOAT64 for leaf in arrays or self.inputs)

    def names_by_argument(self) -> dict[int | str, set[str]]:
        """For each position in args and each keyword, the leaves that it holds."""
        name_of = {key: leaf.name for key, leaf in zip(self.keys, self.leaves, strict=True)}
        names: dict[int | str, set[str]] = {argument: set() for argument in (*range(len(self.args)), *self.kwargs)}
        for (argument, _, _), place in zip(argument_leaves(self.args, self.kwargs), self.places[1:], strict=False):
            names[argument] |= {name_of[key] for key in (place.key, *place.slots.values()) if key is not None}
        return names

    def parts(self, **changes: Any) -> dict[str, Any]:
        """Its fields, from which to make a program of a subclass."""
        return {part.name: getattr(self, part.name) for part in fields(Program)} | changes

    def checking(self: _P, names: set[str]) -> _P:
        """The same program, differentiated in `names` alone."""
        return replace(self, inputs=tuple(replace(leaf, checked=leaf.name in names) for leaf in self.inputs))

    @property
    def omits_cotangents(self) -> bool:
        """Whether its backward pass may be given None for an output that is not used."""
        modules = (place.module for place in self.places if place.module)
        return self.autodiff.records_connections and all(module.takes_absent_gradients for module in modules)

    @property
    def takes_numpy(self) -> bool:
        return any(leaf.backend is NUMPY and leaf.role != "number" for leaf in self.inputs)

    @contextlib.contextmanager
    def running(self, precision: DType | None = None, *, differentiated: bool = True) -> Iterator[None]:
        """Around one run with its backward pass. Afterwards the caller's objects and generators are as they were."""
        __tracebackhide__ = True
        begin_run(self._restore)
        is_wide = (
            precision is FLOAT64 or self.needs_64_bits
        ) and "jax" in sys.modules  # any function may use it inside
        wide = _backends.arrays("jax" if is_wide else "numpy").wide()
        try:
            with wide, self.autodiff.enabled() if differentiated else contextlib.nullcontext():
                self.snapshot.protect()
                with self.draws.given() if self.draws else contextlib.nullcontext():
                    yield
        except RuntimeError as error:
            if not is_device_fault(error):
                raise
            arguments = ", ".join(x.described(precision) for x in self.leaves if x.role == "argument")
            raise DeviceFault(f"{current_run()}, with {arguments}", error) from error
        finally:
            self._restore()

    @cached_property
    def _restore(self) -> Callable[[], None]:
        """It does not refer to the program, whose arrays may be freed before the check ends."""
        steps: list[Callable[[], None]] = [
            self.snapshot.restore,
            *(functools.partial(module.restore, was_held=False) for module in self.captured),
        ]
        steps += [functools.partial(place.module.restore, was_held=True) for place in self.places if place.module]
        steps += [state.rewind for state in self.randomness]

        def restore() -> None:
            for step in steps:
                step()

        return restore

    def build(self, values: Sequence[Array], precision: DType | None, *, differentiated: bool = True) -> list[Any]:
        """Fresh arrays that hold `values`, each laid out as the caller's is where that can hold them."""
        arrays = []
        for leaf, new in zip(self.inputs, values, strict=True):
            layout = leaf.layout
            if layout and layout.repeats and not np.array_equal(new, leaf.values):
                layout = None  # it repeats elements that now differ
            array = leaf.array(self.arrays if differentiated else leaf.backend, new, precision, layout)
            arrays.append(self.autodiff.tracked(array) if (leaf.checked if differentiated else leaf.tracked) else array)
        return arrays + [leaf.array(leaf.backend, leaf.values, None, leaf.layout) for leaf in self.constants]

    def replicas(self) -> list[Any]:
        """Arrays that the function cannot tell from the caller's own."""
        replicas: dict[int, Any] = {}
        for backend in {leaf.backend for leaf in self.leaves}:
            own = {i: x.original for i, x in enumerate(self.leaves) if x.backend is backend and x.original is not None}
            replicas.update(zip(own, backend.replicas(list(own.values())), strict=True))
        for index, leaf in enumerate(self.leaves):
            if index not in replicas:
                array = leaf.array(leaf.backend, leaf.values, None, leaf.layout)
                replicas[index] = self.autodiff.tracked(array) if leaf.tracked else array
        return [replicas[index] for index in range(len(replicas))]

    def bind(self, arrays: Sequence[Any], *, writable: bool = True) -> Bound:
        """With `writable`, an argument that is differentiated is handed over in a form that may be changed in place."""
        by_key = dict(zip(self.keys, arrays, strict=True))
        passed = {place.key for place in self.places}
        for key, leaf in zip(self.keys, self.inputs, strict=False):
            if key in passed and (writable or leaf.original is None):
                by_key[key] = self.autodiff.writable(by_key[key])
        readers: dict[str, Callable[[], Mapping[str, Any]]] = {}

        def fill(place: Place, value: Any) -> Any:
            if place.module is not None:
                held = {
                    name: _copied(slot.value) for name, slot in place.module.slots.items() if name not in place.slots
                }
                value, readers[place.name] = place.module.holding(held | {n: by_key[k] for n, k in place.slots.items()})
                return value
            return _copied(value) if place.key is None else by_key[place.key]

        function = fill(self.places[0], self.function) if self.places[0].module else self.function
        args, kwargs = self.map_arguments(fill)
        others = tuple(map(fill, self.places[len(self.places) - len(self.held) :], self.held))

        def read() -> dict[str, Any]:
            current = {name: leaf for name, leaf in named_leaves(args, kwargs) if owner(leaf)}
            for place in self.places:
                for name, array in readers[place.name]().items() if place.module else ():
                    if place.module and name in place.slots and owner(array):
                        current[slot_name(place.name, name, place.module.slots[name].is_parameter)] = array
            return current

        return Bound(function, args, kwargs, read, others)

    def map_arguments(self, function: Callable[[Place, Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pending = list(self.places[:0:-1])

        def mapped(root: str, tree: Any) -> Any:
            def visit(path: Path, leaf: Any) -> Any:
                # An earlier call of the same run may have added a leaf, as to a list of statistics.
                is_known = pending and pending[-1].name == root + render(path)
                return function(pending.pop(), leaf) if is_known else leaf

            return argument_trees.map(visit, tree)

        args = tuple(mapped(f"args[{index}]", x) for index, x in enumerate(self.args))
        return args, {key: mapped(f"kwargs[{key!r}]", x) for key, x in self.kwargs.items()}

    def region_around(self, bound: Bound) -> AbstractContextManager[Any]:
        return self.region(self, bound) if self.region else contextlib.nullcontext()

    def invoke(self, bound: Bound) -> Any:
        __tracebackhide__ = True
        with self.region_around(bound):
            result = call_user(bound.function, *bound.args, **bound.kwargs)
        return result if self.select is None else call_user(self.select, result)

    def named(self, tree: Any) -> dict[str, Any]:
        """The dense arrays and the floats in what the function returned."""
        return {self.output_names.get(name, name): y for name, y in output_arrays(tree).items()}

    def outputs(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """The floating outputs by name. One that left the framework comes back as a constant."""
        outputs = self.named(self.invoke(self.bind(arrays)))
        return {name: self.adopted(y) for name, y in outputs.items() if is_floating(y)}

    def adopted(self, array: Any) -> Any:
        backend = owner(array) or self.arrays
        return array if backend is self.arrays else self.arrays.adopt(np.array(backend.to_numpy(array)), None)

    def vjp(
        self, arrays: Sequence[Any], *, twice: bool = False
    ) -> tuple[dict[str, Any], Callable[[Sequence[Any]], list[Any]]]:
        """The outputs, and a function from their cotangents to a gradient, or None, for each checked input."""
        names: list[str] = []
        function, checked = self._of_checked(arrays, names), [arrays[i] for i in self.checked]
        if self.may_use_forward_mode:
            outputs, pullback = self.autodiff.vjp_by_forward_mode(function, checked)
        else:
            outputs, pullback = self.autodiff.vjp(function, checked, twice=twice)
        return dict(zip(names, outputs, strict=True)), pullback

    def jvp(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
        """The outputs and their tangents, from one tangent for each checked input."""
        names: list[str] = []
        checked = [arrays[i] for i in self.checked]
        outputs, output_tangents = self.autodiff.jvp(self._of_checked(arrays, names), checked, tangents)
        return dict(zip(names, outputs, strict=True)), output_tangents

    def _of_checked(self, arrays: Sequence[Any], names: list[str]) -> Callable[[Sequence[Any]], list[Any]]:
        def function(checked: Sequence[Any]) -> list[Any]:
            merged = dict(enumerate(arrays)) | dict(zip(self.checked, checked, strict=True))
            outputs = self.outputs(list(merged.values()))
            names[:] = outputs
            return list(outputs.values())

        return function


def argument_leaves(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[int | str, str, Any]]:
    """Each leaf with the position or the keyword of its argument, and its own name."""
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for argument, value in arguments:
        root = f"args[{argument}]" if isinstance(argument, int) else f"kwargs[{argument!r}]"
        for path, leaf in argument_trees.leaves(value, empty_nodes=True):
            yield argument, root + render(path), leaf


def named_leaves(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, leaf) for _, name, leaf in argument_leaves(args, kwargs))


def slot_name(module: str, slot: str, is_parameter: bool) -> str:
    """A module that is the function itself has no name."""
    return f"{module}.{slot}" if module else f"{'parameter' if is_parameter else 'buffer'} {slot}"


def output_arrays(tree: Any) -> dict[str, Any]:
    """The arrays of any plain dtype, with sparse ones made dense, and the Python floats."""
    arrays = ((path, numeric(leaf)) for path, leaf in output_trees.leaves(tree))
    return {f"output{render(path)}": array for path, array in arrays if array is not None}


def numeric(leaf: Any) -> Any:
    if (backend := owner(leaf)) is None:
        return np.asarray(leaf) if isinstance(leaf, float | complex) else None
    return dense if backend.describe(dense := backend.densified(leaf))[0] else None


def is_floating(array: Any) -> bool:
    dtype = (owner(array) or NUMPY).describe(array)[0]
    return dtype is not None and dtype.inexact


def floating(tree: Any) -> dict[str, Any]:
    return {name: y for name, y in output_arrays(tree).items() if is_floating(y)}


def _copied(value: Any) -> Any:
    """A key may be donated, a sparse array written, and a generator drawn from."""
    if (backend := owner(value)) is not None:
        return backend.replicas([value])[0]
    copies = (_backends.state(name).generator_copy(value) for name in _backends.loaded())
    return next((copy for copy in copies if copy is not None), value)
