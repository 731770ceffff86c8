"""One run of a program, read into plain arrays: a call, or a call with its backward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backends import NUMPY, output_trees, owner
from .._backends.protocols import Randomness
from .._core.dtypes import Array, DType
from .._core.layouts import named_layout
from .._core.trees import render
from .leaves import Leaf, same_bits
from .program import Program, floating, is_floating


@dataclass(frozen=True)
class Call:
    """What a call returned, and what it did."""

    tree: Any
    outputs: dict[str, Leaf]  # the floating ones
    others: dict[str, Any]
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
        outputs = {name: Leaf.of(name, y) for name, y in floating(tree).items()}
        others = {f"output{render(path)}": y for path, y in output_trees.leaves(tree) if not is_floating(y)}
        return Call(tree, outputs, others, written, tuple(state for state in program.randomness if state.has_moved()))


def evaluate(program: Program, precision: DType | None, values: Sequence[Array]) -> dict[str, Leaf]:
    """The outputs of the function that is differentiated."""
    __tracebackhide__ = True
    with program.running(precision):
        return {name: Leaf.of(name, y) for name, y in program.outputs(program.build(values, precision)).items()}


def forward_mode(
    program: Program,
    tangents: Mapping[str, Array],
    precision: DType | None = None,
    values: Sequence[Array] | None = None,
) -> tuple[dict[str, Leaf], dict[str, Leaf]]:
    """The outputs and their tangents. An input that has none in `tangents` does not move."""
    __tracebackhide__ = True
    with program.running(precision):
        checked = (program.inputs[index] for index in program.checked)
        seeds = [x.array(program.arrays, tangents.get(x.name, np.zeros_like(x.values)), precision) for x in checked]
        returned, found = program.jvp(program.build(values or program.values, precision), seeds)
        outputs = {name: Leaf.of(name, y) for name, y in returned.items()}
        return outputs, {name: derivative(y, t) for (name, y), t in zip(outputs.items(), found, strict=True)}


def backward(
    program: Program,
    cotangents: Mapping[str, Array],
    precision: DType | None = None,
    values: Sequence[Array] | None = None,
    layout: str = "contiguous",
    known: Mapping[str, Leaf] | None = None,
) -> Backward:
    """The gradients of the sum of `cotangents` times outputs, as `d/d(real) + 1j * d/d(imag)`.

    It runs the forward pass anew, since some kernels overwrite what they saved. An output that is `known` from an
    earlier run is not held twice.
    """
    __tracebackhide__ = True
    autodiff = program.autodiff
    with program.running(precision):
        returned, pullback = program.vjp(program.build(values or program.values, precision))
        outputs = {name: Leaf.of(name, y) for name, y in returned.items()}
        outputs |= {n: y for n, y in (known or {}).items() if n in outputs and same_bits(y.values, outputs[n].values)}
        differentiable = {name for name, y in returned.items() if autodiff.is_differentiable(y)}
        found = pullback([seed(program, y, cotangents.get(name), layout) for name, y in outputs.items()])
        del returned, pullback  # the graph, before the gradients are copied
        gradients, unconnected = {}, set()
        for index in reversed(program.checked):
            leaf, gradient = program.inputs[index], found.pop()
            if gradient is None:
                unconnected.add(leaf.name)
            gradients[leaf.name] = derivative(replace(leaf, dtype=leaf.dtype.in_precision(precision)), gradient)
        conjugated = {name: replace(g, values=autodiff.conjugate(g.values)) for name, g in reversed(gradients.items())}
        return Backward(outputs, conjugated, differentiable, unconnected)


def seed(program: Program, output: Leaf, values: Array | None, layout: str = "contiguous") -> Any:
    """A cotangent like `output`."""
    values = np.zeros_like(output.values) if values is None else program.autodiff.conjugate(values)
    laid_out = None if layout == "contiguous" else named_layout(layout, values.shape)
    return output.array(program.arrays, values, None, laid_out)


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
