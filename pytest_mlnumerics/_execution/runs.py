"""One run of a program, read into plain arrays: a call, or a call with its backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backends import NUMPY, owner
from .._backends.protocols import Randomness
from .._core.dtypes import Array, DType
from .leaves import Leaf, same_bits
from .program import Program


@dataclass(frozen=True)
class Call:
    """What a call returned, and what it did."""

    tree: Any
    outputs: dict[str, Leaf]  # the floating ones
    integers: dict[str, Leaf]
    written: dict[str, Leaf]  # the arguments, parameters and buffers that it changed, as it left them
    drew: tuple[Randomness, ...]  # the global generators that it moved


@dataclass(frozen=True)
class Backward:
    outputs: dict[str, Leaf]
    gradients: dict[str, Leaf]  # by the name of the input
    differentiable: set[str]  # among the outputs
    unconnected: set[str]  # among the inputs, as far as the framework tells


def call(program: Program, precision: DType | None = None, values: Sequence[Array] | None = None) -> Call:
    """In the caller's grad mode. With no `precision` and no `values`, it is the caller's own call."""
    __tracebackhide__ = True
    with program.running(precision, differentiated=False):
        if precision is None and values is None:
            arrays = program.replicas()
        else:
            arrays = program.build(values or program.values, precision, differentiated=False)
        bound = program.bind(arrays, writable=precision is not None or values is not None)
        before = bound.arrays()
        tree = program.invoke(bound)
        given = {leaf.name: (leaf, leaf.values) for leaf in program.leaves}
        given |= {leaf.name: (leaf, new) for leaf, new in zip(program.inputs, values or (), strict=False)}
        written = {}
        for name, array in bound.arrays().items():
            backend = owner(array)
            is_ours = array is before.get(name)
            if backend is None or not backend.is_plain(array):
                continue
            if is_ours and (name not in given or not backend.has_layouts):  # an alias, or immutable
                continue
            now = backend.to_numpy(array)
            if name not in given or not same_bits(now, given[name][1].astype(now.dtype, copy=False)):
                written[name] = Leaf.of(name, array, role=given[name][0].role if name in given else "argument")
        found = {name: Leaf.of(name, y) for name, y in program.named(tree).items()}
        outputs = {name: y for name, y in found.items() if y.dtype.inexact}
        integers = {name: y for name, y in found.items() if name not in outputs}
        return Call(tree, outputs, integers, written, tuple(state for state in program.randomness if state.has_moved()))


def evaluate(program: Program, precision: DType | None, values: Sequence[Array]) -> dict[str, Leaf]:
    """The outputs of the function that is differentiated."""
    __tracebackhide__ = True
    with program.running(precision):
        return {name: Leaf.of(name, y) for name, y in program.outputs(program.build(values, precision)).items()}


def forward_mode(
    program: Program,
    tangents: Mapping[str, Leaf],
    precision: DType | None = None,
    values: Sequence[Array] | None = None,
) -> tuple[dict[str, Leaf], dict[str, Leaf]]:
    """The outputs and their tangents. An input that has none in `tangents` does not move."""
    __tracebackhide__ = True
    with program.running(precision):
        checked = (program.inputs[index] for index in program.checked)
        seeds = [
            x.array(
                program.arrays, tangents[x.name].values if x.name in tangents else np.zeros_like(x.values), precision
            )
            for x in checked
        ]
        returned, found = program.jvp(program.build(values or program.values, precision), seeds)
        outputs = {name: Leaf.of(name, y) for name, y in returned.items()}
        return outputs, {name: derivative(y, t) for (name, y), t in zip(outputs.items(), found, strict=True)}


class Forward:
    """A forward pass whose backward pass may follow."""

    def __init__(
        self, program: Program, precision: DType | None, values: Sequence[Array] | None, *, twice: bool
    ) -> None:
        __tracebackhide__ = True
        self._program, self._precision = program, precision
        returned, self._pullback = program.vjp(program.build(values or program.values, precision), twice=twice)
        self.outputs = {name: Leaf.of(name, y) for name, y in returned.items()}
        self._differentiable = {name for name, y in returned.items() if program.autodiff.is_differentiable(y)}

    def backward(self, cotangents: Mapping[str, Leaf]) -> Backward:
        """The gradients of the sum of `cotangents` times outputs, as `d/d(real) + 1j * d/d(imag)`."""
        __tracebackhide__ = True
        program, gradients = self._program, {}
        found = self._pullback([seed(program, y, cotangents.get(name)) for name, y in self.outputs.items()])
        leaves = [program.inputs[index] for index in program.checked]
        unconnected = {leaf.name for leaf, gradient in zip(leaves, found, strict=True) if gradient is None}
        for leaf in leaves:  # each is freed once it is copied
            gradient = derivative(replace(leaf, dtype=leaf.dtype.in_precision(self._precision)), found.pop(0))
            gradients[leaf.name] = replace(gradient, values=program.autodiff.conjugate(gradient.values))
        return Backward(self.outputs, gradients, self._differentiable, unconnected)


@contextlib.contextmanager
def differentiating(
    program: Program, precision: DType | None = None, values: Sequence[Array] | None = None, *, twice: bool = False
) -> Iterator[Forward]:
    """With `twice`, the forward pass takes any number of backward passes."""
    __tracebackhide__ = True
    with program.running(precision):
        yield Forward(program, precision, values, twice=twice)


def backward(
    program: Program,
    cotangents: Mapping[str, Leaf],
    precision: DType | None = None,
    values: Sequence[Array] | None = None,
) -> Backward:
    __tracebackhide__ = True
    with differentiating(program, precision, values) as forward:
        return forward.backward(cotangents)


def seed(program: Program, output: Leaf, cotangent: Leaf | None) -> Any:
    """An array like `output`, with the values and the layout of `cotangent`."""
    if cotangent is None:
        return output.array(program.arrays, np.zeros_like(output.values))
    return output.array(program.arrays, program.autodiff.conjugate(cotangent.values), None, cotangent.layout)


def derivative(like: Leaf, array: Any) -> Leaf:
    """A gradient or a tangent as a leaf `like` the array that it belongs to. None stands for zeros."""
    if array is None:
        values = np.zeros(like.values.shape, like.dtype.numpy)
    else:
        values = (owner(array) or NUMPY).to_numpy(array)
        if values.shape != like.values.shape:
            raise AssertionError(f"a derivative has shape {values.shape} where {like.values.shape} belongs")
        values = np.array(values if like.dtype.is_complex else values.real, like.dtype.numpy, order="C")
    return Leaf(like.name, values, like.dtype, like.backend, like.device)
