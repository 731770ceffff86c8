"""A user's function and arguments, as a function of a flat list of arrays that can run in any precision."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import _backends
from .._backends import owner, trees
from .._backends.protocols import Flat, Slot
from .._core.dtypes import FLOAT32, FLOAT64, Array, DType, as_dtype, coarser, widen
from .._core.layouts import Layout
from .._core.trees import Path, render


@dataclass(frozen=True)
class Leaf:
    """One floating array that goes in or comes out."""

    name: str
    values: Array  # in float64 or complex128
    dtype: DType
    device: str = "cpu"
    layout: Layout | None = None
    checked: bool = True  # whether it is differentiated
    number: bool = False  # a Python number, which takes the dtype of what it meets

    def dtype_in(self, precision: DType | None) -> DType:
        if precision is None or precision.eps >= self.dtype.eps:
            return self.dtype
        return as_dtype("complex64" if precision is FLOAT32 else "complex128") if self.dtype.is_complex else precision


def coarsest(leaves: Iterable[Leaf]) -> DType:
    """The dtype whose rounding may reach whatever is computed from or into `leaves`."""
    return functools.reduce(coarser, (leaf.dtype for leaf in leaves)).part


class _Hole(NamedTuple):
    """The place of a leaf that each run gets anew."""

    fill: Callable[[Sequence[Any]], Any]
    input: int | None = None


def as_arguments(args: Any) -> tuple[Any, ...]:
    if owner(args) is not None:
        return (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list of arguments, not {type(args).__name__}; write (value,)")
    return tuple(args)


def framework_of(function: Any, args: tuple[Any, ...]) -> str:
    """torch or JAX if anything belongs to one, else NumPy."""
    if not callable(function):
        raise TypeError(f"expected a function, not {type(function).__name__}; the function comes before args")
    leaves = [function, *(leaf for _, leaf in trees.leaves(args))]
    found = {backend.name for leaf in leaves if (backend := owner(leaf))}
    for name in _backends.loaded():
        if any(_backends.autodiff(name).module_state(leaf) is not None for leaf in leaves):
            found.add(name)
    found.discard("numpy")
    if len(found) > 1:
        raise TypeError("args mix frameworks, torch and JAX; convert them to the one that the function uses")
    return found.pop() if found else "numpy"


class Program:
    """Runs never touch the caller's arrays, and each starts from the same random state."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        framework: str,
        *,
        numbers: bool = False,
        convert: bool = False,
        device: str | None = None,
    ) -> None:
        """With `numbers` Python floats are inputs too. With `convert` every array moves to `framework`."""
        self.function, self.framework = function, framework
        self.arrays, self.autodiff = _backends.arrays(framework), _backends.autodiff(framework)
        self._numbers, self._convert, self._device = numbers, convert, device
        self.inputs: list[Leaf] = []
        self._slots: list[tuple[Slot, _Hole]] = []
        self._devices: set[str] = set()
        self._asked: dict[int, bool] = {}
        self._rewind: Callable[[], None] = lambda: None
        self.output_names: list[str] = []
        self._add_module(function, "parameter ")
        self._args = args
        self._holes = [self._add(path, leaf) for path, leaf in trees.leaves(args, empty_nodes=True)]
        if any(self._asked.values()):
            for index, asked in self._asked.items():
                self.inputs[index] = replace(self.inputs[index], checked=asked)
        # With only Python numbers, or with float64 from NumPy, the caller means float64.
        arrays = [leaf for leaf in self.inputs if not leaf.number]
        self.needs_64_bits = any(leaf.dtype.part is FLOAT64 for leaf in arrays or self.inputs)
        if not self.needs_64_bits:
            for index, leaf in enumerate(self.inputs):
                if leaf.number:
                    dtype = self.arrays.describe(self.arrays.from_number(leaf.values.item()))[0] or leaf.dtype
                    self.inputs[index] = replace(leaf, dtype=dtype, values=dtype.round(leaf.values))

    @property
    def checked(self) -> list[int]:
        return [index for index, leaf in enumerate(self.inputs) if leaf.checked]

    def freeze(self) -> None:
        """Differentiate nothing."""
        self.inputs = [replace(leaf, checked=False) for leaf in self.inputs]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around all runs. Afterwards modules and random generators are as they were."""
        rewind_framework = self.autodiff.randomness(sorted(self._devices))
        python = random.getstate()
        numpy: Any = np.random.get_state()

        def rewind() -> None:
            rewind_framework()
            random.setstate(python)
            now: Any = np.random.get_state()
            if isinstance(now, dict) or now[2:] != numpy[2:] or now[1][0] != numpy[1][0]:  # setting it is slow
                np.random.set_state(numpy)

        self._rewind = rewind
        try:
            with self.autodiff.enabled():
                yield
        finally:
            rewind()
            for slot, _ in self._slots:
                slot.assign(slot.value)

    @contextlib.contextmanager
    def precision(self, precision: DType | None) -> Iterator[None]:
        """Around one run. Even a function of NumPy arrays may use JAX inside, so every framework is widened."""
        with contextlib.ExitStack() as stack:
            if precision is FLOAT64 or (self.needs_64_bits and self.framework != "numpy"):
                for name in _backends.loaded():
                    stack.enter_context(_backends.arrays(name).wide())
            yield

    def array(self, leaf: Leaf, values: Array, precision: DType | None = None, layout: Layout | None = None) -> Any:
        """`values` as an array like `leaf`."""
        if leaf.number:
            return self.arrays.from_number(values.item())
        stored = values.astype(leaf.dtype_in(precision).numpy, copy=False)
        return self.arrays.from_numpy(stored, leaf.device, layout)

    def build(self, values: Sequence[Array], precision: DType | None) -> list[Any]:
        """Fresh inputs that hold `values`, each laid out as the caller's is where that can hold them."""
        arrays = []
        for leaf, new in zip(self.inputs, values, strict=True):
            repeats = leaf.layout is not None and leaf.layout.span - leaf.layout.offset < new.size
            array = self.array(leaf, new, precision, None if repeats and new is not leaf.values else leaf.layout)
            arrays.append(self.autodiff.tracked(array) if leaf.checked else array)
        return arrays

    def arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The function's arguments for one run. This also loads the modules and rewinds the generators."""
        self._rewind()
        for slot, hole in self._slots:
            slot.assign(hole.fill(arrays))
        return self._map(lambda hole, leaf: leaf if hole is None else hole.fill(arrays))

    def like_arguments(self, arrays: dict[int, Any]) -> tuple[Any, ...]:
        """A tree shaped like the arguments, with `arrays` by input and no tangent elsewhere."""
        return self._map(
            lambda hole, leaf: self.no_tangent(leaf) if hole is None or hole.input is None else arrays[hole.input]
        )

    def no_tangent(self, leaf: Any) -> Any:
        return leaf if leaf is None or trees.open(leaf) else self.autodiff.no_tangent(leaf)

    def run(self, arrays: Sequence[Any]) -> Any:
        return self.function(*self.arguments(arrays))

    def outputs(self, arrays: Sequence[Any]) -> list[Any]:
        found = self.floating(self.run(arrays))
        self.output_names = list(found)
        return list(found.values())

    def floating(self, tree: Any) -> dict[str, Any]:
        """The floating leaves of an output, by name. One that left the framework comes back as a constant."""
        found = {}
        for path, leaf in trees.leaves(tree):
            backend = owner(leaf)
            if backend is None and isinstance(leaf, float | complex):
                backend, leaf = _backends.NUMPY, np.asarray(leaf)
            if backend is not None and (dtype := backend.describe(leaf)[0]) and dtype.inexact:
                own = leaf if backend is self.arrays else self.arrays.from_numpy(backend.to_numpy(leaf))
                found[f"output{render(path)}"] = own
        return found

    def vjp(self, arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """One gradient for each checked input."""
        return self.autodiff.vjp(self._of_checked(arrays), [arrays[i] for i in self.checked], cotangents)

    def jvp(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """From one tangent for each checked input."""
        return self.autodiff.jvp(self._of_checked(arrays), [arrays[i] for i in self.checked], tangents)

    def read(self, array: Any) -> Array:
        """A wide copy of an array's values."""
        values = (owner(array) or _backends.NUMPY).to_numpy(array)
        wide = widen(values)
        return wide.copy() if wide is values else wide

    def describe(self, name: str, array: Any) -> Leaf:
        dtype, device = self.arrays.describe(array)
        return Leaf(name, self.read(array), dtype or FLOAT64, device)

    def _map(self, replace_leaf: Callable[[_Hole | None, Any], Any]) -> tuple[Any, ...]:
        holes = iter(self._holes)
        return tuple(trees.map(lambda _, leaf: replace_leaf(next(holes), leaf), self._args))

    def _of_checked(self, arrays: Sequence[Any]) -> Flat:
        def function(checked: Sequence[Any]) -> list[Any]:
            merged = dict(enumerate(arrays)) | dict(zip(self.checked, checked, strict=True))
            return self.outputs(list(merged.values()))

        return function

    def _add(self, path: Path, leaf: Any) -> _Hole | None:
        name = f"args{render(path)}"
        if self._numbers and type(leaf) in (float, complex):
            values = np.asarray(leaf)
            return self._add_input(Leaf(name, values, as_dtype(values.dtype), number=True))
        if self._add_module(leaf, f"{name}."):
            return None
        hole = self._add_array(name, leaf, checked=True)
        if hole is not None and hole.input is not None and (source := owner(leaf)):
            self._asked[hole.input] = _backends.autodiff(source.name).asks_for_gradient(leaf)
        return hole

    def _add_module(self, value: Any, prefix: str) -> bool:
        state = self.autodiff.module_state(value)
        for name, slot in (state or {}).items():
            if not any(slot.value is known.value for known, _ in self._slots):
                hole = self._add_array(prefix + name, slot.value, slot.trainable)
                self._slots += [(slot, hole)] if hole else []
            else:  # shared with a module seen before
                self._slots.append((slot, next(h for known, h in self._slots if known.value is slot.value)))
        return state is not None

    def _add_array(self, name: str, array: Any, checked: bool) -> _Hole | None:
        source = owner(array)
        if source is None:
            return None
        dtype, device = source.describe(array)
        if dtype is None:
            if _backends.autodiff(source.name).asks_for_gradient(array):
                raise TypeError(f"{name} is not a dense array; pass a dense one and convert it inside the function")
            return None
        adopted = source is self.arrays or self._convert or (dtype.inexact and self.autodiff.differentiates_numbers)
        target = self.arrays if adopted else source
        device = (self._device or device) if adopted else device
        self._devices.add(device)
        values, layout = source.to_numpy(array), source.layout(array) if target.has_layouts else None
        if adopted and dtype.inexact:
            return self._add_input(Leaf(name, np.array(widen(values)), dtype, device, layout, checked))
        return _Hole(lambda _: target.from_numpy(values, device, layout))

    def _add_input(self, leaf: Leaf) -> _Hole:
        index = len(self.inputs)
        self.inputs.append(leaf)
        return _Hole(lambda arrays: self.autodiff.writable(arrays[index]), index)
