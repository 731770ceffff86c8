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
from .._core.errors import DeviceFault
from .._core.exceptions import described, is_device_fault, is_unsupported
from .checking import current_run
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
class Derivatives:
    outputs: dict[str, Leaf]
    gradients: dict[str, Leaf]  # by the name of the input. In forward mode they are tangents, by that of the output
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


def differentiate(
    program: Program,
    mode: str,
    vectors: Mapping[str, Leaf],
    precision: DType | None = None,
    values: Sequence[Array] | None = None,
) -> Derivatives:
    """`vectors` are cotangents for "rev" and tangents for "fwd", where an input that has none does not move."""
    __tracebackhide__ = True
    if mode == "rev":
        return backward(program, vectors, precision, values)
    with program.running(precision):
        checked = (program.inputs[index] for index in program.checked)
        given = ((x, vectors[x.name].values if x.name in vectors else np.zeros_like(x.values)) for x in checked)
        tangents = [x.array(program.arrays, tangent, precision) for x, tangent in given]
        returned, found = program.jvp(program.build(values or program.values, precision), tangents)
        outputs = {name: Leaf.of(name, y) for name, y in returned.items()}
        results = zip(outputs.values(), found, strict=True)
        return Derivatives(
            outputs, {y.name: _derivative(y, t, "tangent", precision) for y, t in results}, set(outputs), set()
        )


class Forward:
    """A forward pass, made at once, whose backward pass may follow. It needs `program.running()` around both."""

    def __init__(
        self, program: Program, precision: DType | None, values: Sequence[Array] | None, *, twice: bool
    ) -> None:
        __tracebackhide__ = True
        self._program, self._precision = program, precision
        returned, self._pullback = program.vjp(program.build(values or program.values, precision), twice=twice)
        self.outputs = {name: Leaf.of(name, y) for name, y in returned.items()}
        self._differentiable = {name for name, y in returned.items() if program.autodiff.is_differentiable(y)}

    def backward(self, cotangents: Mapping[str, Leaf]) -> Derivatives:
        """The gradients of the sum of `cotangents` times outputs, as `d/d(real) + 1j * d/d(imag)`."""
        __tracebackhide__ = True
        with self.naming(cotangents):
            return self.read(self.vjp(self.incoming(cotangents)))

    @contextlib.contextmanager
    def naming(self, cotangents: Mapping[str, Leaf]) -> Iterator[None]:
        """Around a backward pass, so that the report of a device fault can say what that was given."""
        __tracebackhide__ = True
        try:
            yield
        except RuntimeError as error:
            if not is_device_fault(error):
                raise
            given = ", ".join(u.described() for u in cotangents.values())
            raise DeviceFault(f"{current_run()}, backward, for the incoming gradients of {given}", error) from error

    def incoming(self, cotangents: Mapping[str, Leaf]) -> list[Any]:
        return [incoming_gradient(self._program, y, cotangents.get(name)) for name, y in self.outputs.items()]

    def vjp(self, incoming: Sequence[Any]) -> list[Any]:
        __tracebackhide__ = True
        return self._pullback(incoming)

    def read(self, found: list[Any]) -> Derivatives:
        """It empties `found`, so that each gradient is freed once it is copied."""
        __tracebackhide__ = True
        program, gradients = self._program, {}
        leaves = [program.inputs[index] for index in program.checked]
        unconnected = {leaf.name for leaf, gradient in zip(leaves, found, strict=True) if gradient is None}
        for leaf in leaves:
            gradient = _derivative(leaf, found.pop(0), "gradient", self._precision)
            gradients[leaf.name] = (
                replace(gradient, values=program.autodiff.conjugate(gradient.values))
                if leaf.dtype.is_complex
                else gradient
            )
        return Derivatives(self.outputs, gradients, self._differentiable, unconnected)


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
) -> Derivatives:
    __tracebackhide__ = True
    with differentiating(program, precision, values) as forward:
        return forward.backward(cotangents)


def backward_if_any(program: Program, cotangents: Mapping[str, Leaf]) -> Derivatives | str:
    """Or why there is no backward pass. One that is broken raises."""
    __tracebackhide__ = True
    if not (program.checked and cotangents and program.autodiff.differentiates):
        return "there is nothing to differentiate in torch or JAX"
    try:
        run = backward(program, cotangents)
    except Exception as error:
        if not (is_unsupported(error) and program.autodiff.lacks_mode(error)):
            raise
        return f"f is not differentiable ({described(error)})"
    return run if run.differentiable else "no output has a gradient"


def incoming_gradient(program: Program, output: Leaf, cotangent: Leaf | None) -> Any:
    """An array like `output`, with the values and the layout of `cotangent`."""
    if cotangent is None:
        return None if program.omits_cotangents else output.array(program.arrays, np.zeros_like(output.values))
    return output.array(program.arrays, program.autodiff.conjugate(cotangent.values), None, cotangent.layout)


def changed_outputs(first: Call, differentiated: Derivatives) -> dict[str, Leaf]:
    """Those that a custom rule or a path for gradients gives with other bits than the plain call."""
    __tracebackhide__ = True
    for name, y in first.outputs.items():
        if (found := differentiated.outputs.get(name)) is None or found.described() != y.described():
            now = found.described() if found else "missing"
            raise AssertionError(f"{y.described()} changes when the function is differentiated, to {now}")
    return {
        name: y for name, y in differentiated.outputs.items() if not same_bits(y.values, first.outputs[name].values)
    }


def _derivative(like: Leaf, array: Any, kind: str, precision: DType | None) -> Leaf:
    """A gradient or a tangent as a leaf `like` the array that it belongs to. None stands for zeros."""
    __tracebackhide__ = True
    dtype = like.dtype if kind == "tangent" else like.dtype.in_precision(precision)
    if array is None:
        return Leaf(like.name, np.zeros(like.values.shape, dtype.numpy), dtype, like.backend, like.device)
    values = (backend := owner(array) or NUMPY).to_numpy(array)
    # NumPy promotes as it likes, and a rule may rightly cast to the one dtype that it is written for.
    keeps_dtype = backend is not NUMPY and precision is None and like.role != "number"
    if values.shape != like.values.shape or (keeps_dtype and values.dtype != dtype.numpy):
        raise AssertionError(
            f"the {kind} of {like.name} has dtype {values.dtype} and shape {values.shape},"
            f" where {dtype} and {like.values.shape} belong"
        )
    values = np.array(values if dtype.is_complex else values.real, dtype.numpy, order="C")
    return Leaf(like.name, values, dtype, like.backend, like.device)
