"""The only code that runs a user's function.

`execute` makes one run. A check that needs several passes at once, such as two backward passes through one graph,
opens a `session` and starts each `Execution` itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from .. import _backends
from .._backends.protocols import Flat
from .._backends.records import Record
from .._backends.watching import Guard
from .._core.dtypes import Array
from .._core.errors import DeviceFault
from .._core.exceptions import is_device_fault
from .._core.keys import Key, Kind
from .checking import current_run
from .elements import same_bits
from .guarding import Guarding, MemoryWatch
from .leaves import Leaf
from .passes import Passes
from .reading import as_wanted, changed_arguments, conjugated, read_derivative, source_of
from .runs import Mode, Results, Run, keyed

# Calls a function on a list of arrays, while it watches or changes the function's operations.
Interpreter: TypeAlias = Callable[[Flat, Sequence[Any]], list[Any]]


def execute(
    run: Run,
    keys: Collection[Key] | None = None,
    *,
    guarding: Guarding | None = None,
    interpreter: Interpreter | None = None,
) -> Results:
    """Make a run, and return all of its results, or those of `keys` that it has.

    With `keys` it makes only the passes that they need. An `interpreter` needs `keys`. It gets an array for each of
    the program's leaves, and then one for each cotangent or tangent.
    """
    __tracebackhide__ = True
    if keys is None:
        with session(run, guarding) as start:
            return start(run).finish()

    leaves: dict[Key, Leaf] = {}
    if run.is_differentiated:
        needs_derivative = any(key.is_derivative for key in keys)
        leaves = _wanted_results(run if needs_derivative else replace(run, mode=Mode.TRACKED), keys, interpreter)
    # A differentiated run shows neither its integer outputs nor its writes.
    if missing := [key for key in keys if key not in leaves]:
        leaves |= _wanted_results(run.without_derivative(), missing, interpreter)
    return Results(run, leaves)


@contextlib.contextmanager
def session(run: Run, guarding: Guarding | None = None) -> Iterator[Callable[..., Execution]]:
    """Yield a function that starts an `Execution`. Afterwards the caller's objects and generators are as they were."""
    __tracebackhide__ = True
    guard = Guard(None)
    if guarding is not None:
        guard = _backends.guard(run.program.framework)(guarding.fills, finds_races=guarding.finds_races)

    def start(run: Run, *, keeps_graph: bool = False) -> Execution:
        __tracebackhide__ = True
        if guarding is None:
            return Execution(run, None, keeps_graph)
        for generator in run.program.randomness:  # so that each call of this session draws the same values
            generator.rewind()
        return Execution(run, MemoryWatch(guard, run, guarding.mutates), keeps_graph)

    with run.program.running(run.dtype, differentiated=run.is_differentiated), guard.watching():
        yield start


class Execution:
    """One forward pass, which is made at once. With `keeps_graph`, any number of backward passes may follow."""

    def __init__(self, run: Run, watch: MemoryWatch | None, keeps_graph: bool) -> None:
        __tracebackhide__ = True
        self._run = run
        self.watch = watch
        program = watch.program if watch else run.program
        self._inputs = _inputs(run)
        self._passes = Passes(program, run.mode, self._inputs, _tangents(run), keeps_graph=keeps_graph)
        self._outputs = {name: Leaf.of_result(name, array) for name, array in self._passes.outputs.items()}
        self.results = self._read_forward_pass()

    def _read_forward_pass(self) -> Results:
        __tracebackhide__ = True
        run, passes = self._run, self._passes
        leaves = keyed(Kind.OUTPUT, self._outputs)
        for key, tangent in passes.tangents.items():
            leaves[key] = read_derivative(run, key, self._outputs[key.name], tangent)

        results = Results(run, leaves)
        if self.watch:
            results = Results(run, leaves | self.watch.after_forward(), memory=self.watch.log)
        elif not run.is_differentiated:
            drew = tuple(generator for generator in run.program.randomness if generator.has_moved())
            results = Results(run, leaves | changed_arguments(run, passes), passes.tree, drew)

        if run.mode is Mode.FORWARD:
            return replace(results, differentiable=frozenset(passes.outputs))
        if run.mode is Mode.REVERSE:
            has_gradient = run.program.autodiff.is_differentiable
            names = frozenset(name for name, array in passes.outputs.items() if has_gradient(array))
            return replace(results, differentiable=names)
        return results

    def overwritten_inputs(self) -> frozenset[str]:
        """The floating arguments and parameters that no longer hold the program's values."""
        pairs = zip(self._run.program.inputs, self._inputs, strict=False)
        mutable = [(leaf, array) for leaf, array in pairs if leaf.backend.has_layouts and leaf.role != "number"]
        return frozenset(leaf.name for leaf, array in mutable if not same_bits(Leaf.of_result(leaf.name, array), leaf))

    def finish(self) -> Results:
        """Make the run's own backward pass, if it has one."""
        __tracebackhide__ = True
        return self.backward(self._run.vectors) if self._run.mode is Mode.REVERSE else self.results

    def backward(self, cotangents: Mapping[str, Leaf]) -> Results:
        """The forward pass's results, and the gradients of the sum of `cotangents` times the outputs."""
        __tracebackhide__ = True
        run, watch = self._run.with_cotangents(cotangents), self.watch
        if any(leaf.shape != cotangents.get(name, leaf).shape for name, leaf in self._outputs.items()):
            return self.results  # the check reports the shape of that output, and needs no gradients for that

        incoming = {name: _incoming_gradient(run, leaf) for name, leaf in self._outputs.items()}
        if watch:
            watch.before_backward(incoming)
        with _naming_device_faults(cotangents):
            arrays = self._passes.backward(list(incoming.values()), run.stores_outputs_in)
            unconnected = frozenset(key.name for key, array in arrays.items() if array is None)
            if watch:
                watch.gradients = {key: array for key, array in arrays.items() if array is not None}
            inputs = {leaf.name: leaf for leaf in run.program.inputs}
            gradients = {}
            for key in list(arrays):  # each array is freed as soon as it has been copied
                gradient = read_derivative(run, key, inputs[key.name], arrays.pop(key))
                gradients[key] = conjugated(run, key, gradient)
        if watch:
            watch.after_backward(incoming, cotangents)
        return replace(self.results, run=run, leaves={**self.results, **gradients}, unconnected=unconnected)


def record(run: Run, keys: Collection[Key]) -> tuple[Record | None, list[Key]]:
    """The record of a run, if its framework has those, and the key of each of its results."""
    __tracebackhide__ = True
    program = run.program
    if (recorder := _backends.recorder(program.framework)) is None:
        return None, []
    both_passes, produced = _as_one_function(run, keys)
    with session(run):
        arrays = [*_inputs(run), *_cotangents(run), *_tangents(run)]
        stored_as = [leaf.dtype if leaf.role == "buffer" or not leaf.dtype.inexact else None for leaf in program.leaves]
        stored_as += [None] * (len(arrays) - len(stored_as))
        return recorder(both_passes, arrays, stored_as), produced


def _wanted_results(run: Run, keys: Collection[Key], interpreter: Interpreter | None) -> dict[Key, Leaf]:
    __tracebackhide__ = True
    both_passes, produced = _as_one_function(run, keys)
    with session(run):
        arrays = [*_inputs(run), *_cotangents(run), *_tangents(run)]
        returned = interpreter(both_passes, arrays) if interpreter else both_passes(arrays)
        leaves = {key: Leaf.of_result(key.name, array) for key, array in zip(produced, returned, strict=True)}
    return as_wanted(run, leaves, keys)


def _as_one_function(run: Run, keys: Collection[Key]) -> tuple[Flat, list[Key]]:
    """Both passes as a function of arrays that reads no values, and a list that each call fills with its keys."""
    program = run.program
    wanted = set(map(source_of, keys))
    produced: list[Key] = []

    def both_passes(arrays: Sequence[Any]) -> list[Any]:
        __tracebackhide__ = True
        inputs, vectors = arrays[: len(program.leaves)], arrays[len(program.leaves) :]
        passes = Passes(program, run.mode, inputs, vectors)
        made = {Key(Kind.OUTPUT, name): array for name, array in passes.outputs.items()} | passes.tangents
        made |= {Key(Kind.WRITTEN, name): array for name, array in passes.arguments_after().items()}
        if run.mode is Mode.REVERSE:
            cotangents = dict(zip(run.vectors, vectors, strict=True))
            gradients = passes.backward([cotangents.get(name) for name in passes.outputs], run.stores_outputs_in)
            for index, (key, gradient) in zip(program.checked, gradients.items(), strict=True):
                made[key] = program.autodiff.zeros_like(inputs[index]) if gradient is None else gradient
        produced[:] = [key for key in made if key in wanted]
        return [made[key] for key in produced]

    return both_passes, produced


def _inputs(run: Run) -> list[Any]:
    if run.mode is Mode.AS_GIVEN:
        return run.program.replicas()
    return run.program.build(run.values or run.program.values, run.dtype, differentiated=run.is_differentiated)


def vector_values(run: Run) -> list[Array]:
    """Those of the cotangents, or of a tangent for each checked input, as the framework takes them."""
    program = run.program
    if run.mode is not Mode.FORWARD:
        return [program.autodiff.conjugate(leaf.values) for leaf in run.cotangents.values()]
    checked = (program.inputs[index] for index in program.checked)
    return [
        run.vectors[leaf.name].values if leaf.name in run.vectors else np.zeros_like(leaf.values) for leaf in checked
    ]


def _tangents(run: Run) -> list[Any]:
    if run.mode is not Mode.FORWARD:
        return []
    pairs = zip(run.program.checked, vector_values(run), strict=True)
    return [run.program.inputs[index].array(run.program.arrays, values, run.dtype) for index, values in pairs]


def _cotangents(run: Run) -> list[Any]:
    """For a run whose outputs are not known yet, so that each cotangent keeps its own dtype and device."""
    if run.mode is not Mode.REVERSE:
        return []
    pairs = zip(run.cotangents.values(), vector_values(run), strict=True)
    return [leaf.array(run.program.arrays, values, run.dtype, leaf.layout) for leaf, values in pairs]


def _incoming_gradient(run: Run, output: Leaf) -> Any:
    """An array like `output`, with the values and the layout of its cotangent."""
    program, cotangent = run.program, run.vectors.get(output.name)
    if cotangent is not None:
        return output.array(program.arrays, program.autodiff.conjugate(cotangent.values), None, cotangent.layout)
    if program.omits_cotangents:
        return None
    return output.array(program.arrays, np.zeros(output.shape, output.dtype.numpy))


@contextlib.contextmanager
def _naming_device_faults(cotangents: Mapping[str, Leaf]) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except RuntimeError as error:
        if not is_device_fault(error):
            raise
        described = ", ".join(leaf.described() for leaf in cotangents.values())
        raise DeviceFault(f"{current_run()}, backward, for the incoming gradients of {described}", error) from error
